//! Mending a store of which a power cut kept only some of the latest pages.
//!
//! Each slot and each block's header is whole, since neither crosses a page. What may be wrong is
//! how they refer to each other. Nobody else may use the store meanwhile, so `Relaxed` will do.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{
    memory::{Memory, UNIT},
    record::Record,
    slot::Entry,
    space::Space,
};
use crate::{
    algorithm::{
        block::{Link, Status, Word},
        sliding,
        state::State,
    },
    sys::sync::{Ordering::Relaxed, detect_wide_atomics},
};

pub(crate) fn repair(memory: Arc<dyn Memory>) {
    detect_wide_atomics();
    let space = Space::shared(memory);
    let Some(root) = space.root() else { return };
    let status =
        |link: Link| space.block(link.address).map(|it| it.head_of(link.generation).status());

    // Every block that can still be found, and whether it belongs on a list of pinned ones.
    let mut blocks = BTreeMap::new();
    for (is_pinned, cursors) in [false, true].into_iter().zip(&root.cursors) {
        for (class, cursor) in (0..).zip(cursors) {
            let mut address = cursor.swap(0, Relaxed);
            while let Some(block) =
                space.block(address).filter(|_| address > UNIT && address % UNIT == class)
                && blocks.insert(address, is_pinned).is_none()
            {
                address = block.next();
            }
        }
    }

    // A key may now be in two slots. Every search must find the newer, so all start on one level.
    root.fullest_level.store((root.level_count() as u64).saturating_sub(1), Relaxed);

    let mut pinned = BTreeSet::new();
    for slot in space.slots(root) {
        let old = slot.load();
        let state = match old.state.link() {
            Some(link) if matches!(status(link), Some(Status::Pinned { .. })) => {
                pinned.insert(link.address);
                old.state
            }
            Some(link) => match sliding::repair(link, |link| space.block(link.address)) {
                Some(history) => {
                    blocks.insert(history.address, false);
                    State::from_link(history)
                }
                None => State::EMPTY,
            },
            None if old.state.is_claim() => State::EMPTY,
            None => continue,
        };
        slot.replace(
            old,
            if state == State::EMPTY { Entry::VACANT } else { Entry { state, ..old } },
        );
    }

    for address in pinned.clone() {
        let records = space.contents::<Record>(address).unwrap_or_default();
        for word in records.iter().take(1).flat_map(Record::attachments) {
            let address = word.load(Relaxed);
            let head = space.block(address).filter(|_| address > UNIT).map(|it| it.head().status());
            if !matches!(head, Some(Status::Pinned { .. })) || !pinned.insert(address) {
                word.store(0, Relaxed);
            }
        }
    }
    blocks.extend(pinned.iter().map(|address| (*address, true)));

    for (address, is_pinned) in blocks {
        let cursor = root.cursors[usize::from(is_pinned)].get((address % UNIT) as usize);
        let (Some(block), Some(cursor)) = (space.block(address), cursor) else { continue };
        if is_pinned && !pinned.contains(&address) {
            block.replace_head(block.head(), Word::FREE);
        }
        space.link_block(cursor, cursor.load(Relaxed), address);
    }
}
