//! Finding a block: for a window's history, or pinned for a limiter's own data.
//!
//! The blocks of each size form a circular list that only grows. A caller tries the few after the
//! list's cursor, and adds a new block there only if all are in use. So the blocks that expire soon
//! come to be spread among those that last, and the list stays a small multiple of what is in use.
//!
//! History and pinned blocks have lists of their own, since a pinned block's contents are not
//! protected against the late writes of a stalled window.

use super::{
    memory::UNIT,
    space::{Root, Space, Use},
};
use crate::{
    algorithm::{
        block::{Block, Draft, HEADER_UNITS, Link, Status, Word},
        state::{END_OF_TIME, MICROSECOND, to_nanos},
    },
    sys::sync::{AtomicU64, AtomicU128, MODEL, Mappable, Ordering::*},
    types::rate::SECOND,
};

/// A block of class `c` has `SMALLEST << c` units of 16 bytes.
pub(super) const CLASSES: usize = 12;
const SMALLEST: usize = if MODEL { 6 } else { 8 };
/// The classes that history grows through. They are few, so that one key's old block fits another.
const HISTORY_CLASSES: [u64; 7] = [0, 2, 4, 6, 7, 9, 11];

/// How many blocks a caller tries before it adds one, and if it cannot.
const TRIES: usize = if MODEL { 1 } else { 4 };
const TRIES_WHEN_FULL: usize = if MODEL { 1 } else { 32 };
/// How long a caller has to fill a block of history.
const DRAFT_LEASE: u64 = 10 * SECOND;
/// How long history stays coarse after there was no room for it.
const SHORTAGE: u64 = 60 * SECOND;

/// A block's address is its offset plus its class.
#[inline(always)]
fn offset_and_units(address: u64) -> (u64, usize) {
    (address & Link::ADDRESS_MASK & !(UNIT - 1), SMALLEST << (address % 16))
}

fn entries(class: u64) -> usize {
    (SMALLEST << class) - HEADER_UNITS
}

impl Space {
    #[inline(always)]
    pub(super) fn block(&self, address: u64) -> Option<Block<'_>> {
        let (offset, units) = offset_and_units(address);
        Block::new(self.slice(offset, units)?)
    }

    #[inline(always)]
    pub(super) fn known_block(&self, address: u64) -> Option<Block<'_>> {
        let (offset, units) = offset_and_units(address);
        Block::new(self.known_slice(offset, units)?)
    }

    /// A block for history, with more than `outgrown` entries.
    pub(super) fn draft_history(&self, outgrown: usize, now: u64) -> Option<Draft<'_>> {
        let class = HISTORY_CLASSES.into_iter().find(|class| entries(*class) > outgrown)?;
        let root = self.make_root()?;
        let (allowance, total) = self.allowance(root, Use::History, false);
        // The last eighth of the store's history is for first blocks, which matter most. Blocks that
        // are not needed yet come only from its first half.
        let allowance = allowance.saturating_sub(match (outgrown, class) {
            (0, _) => total / 4,
            (_, 0) => 0,
            _ => total / 16,
        });
        let until = now.saturating_add(DRAFT_LEASE) / MICROSECOND;
        let draft = self.draft(root, Use::History, class, allowance, now / MICROSECOND, until);
        if draft.is_none() && outgrown > 0 {
            // `Relaxed`: it guards no data, and either value is safe.
            root.short_until.store(now.saturating_add(SHORTAGE), Relaxed);
        }
        draft
    }

    pub(super) fn is_short_of_history(&self, now: u64) -> bool {
        self.root().is_some_and(|root| now < root.short_until.load(Relaxed))
    }

    fn draft(
        &self,
        root: &Root,
        purpose: Use,
        class: u64,
        allowance: u64,
        now: u64,
        until: u64,
    ) -> Option<Draft<'_>> {
        let cursor = &root.cursors[usize::from(purpose == Use::Records)][class as usize];
        let (now, units) = (now.min(END_OF_TIME - 1), SMALLEST << class);
        let may_add = (units * size_of::<AtomicU128>()) as u64 <= allowance;
        // `AcqRel` and `Acquire`, so that whoever finds a block sees that it is backed and linked.
        let mut last = cursor.load(Acquire);
        let tries = if may_add { TRIES } else { TRIES_WHEN_FULL };
        // A new block goes before the last one tried, so that the next time round it is among the
        // tries. One place further on it would be missed, and the list would grow on every round.
        let mut before_last = last;
        for _ in 0..if last == 0 { 0 } else { tries } {
            before_last = last;
            let next = self.block(last)?.next();
            last = Some(next).filter(|next| *next >= UNIT && next % UNIT == class)?;
            if let Some(draft) = self.block(last)?.claim(last, now, until) {
                cursor.store(last, Release);
                return Some(draft);
            }
        }
        let added = may_add
            .then(|| self.allocate::<AtomicU128>(root, purpose, units + self.padding(units)))
            .flatten();
        let Some(address) = added.map(|offset| offset | class) else {
            if last != 0 {
                cursor.store(last, Release);
            }
            return None;
        };
        let draft = self.block(address)?.claim(address, now, until)?;
        self.link_block(cursor, before_last, address).map(|()| draft)
    }

    /// Equal blocks lie an odd number of units apart, so that their heads spread over the cache. The
    /// pool sees to that for a private store.
    fn padding(&self, units: usize) -> usize {
        if self.memory().is_some() && units > 2 * SMALLEST { SMALLEST } else { 0 }
    }

    /// Puts a block on a list, after the block `last` or, if that is zero, as its first.
    pub(super) fn link_block(&self, cursor: &AtomicU64, mut last: u64, address: u64) -> Option<()> {
        let block = self.block(address)?;
        block.replace_next(block.next(), address);
        if last == 0 {
            match cursor.compare_exchange(0, address, AcqRel, Acquire) {
                Ok(_) => return Some(()),
                Err(first) => last = first,
            }
        }
        let before = self.block(last)?;
        loop {
            let after = before.next();
            block.replace_next(block.next(), after);
            if before.replace_next(after, address) {
                cursor.store(address, Release);
                return Some(());
            }
        }
    }

    /// The nanosecond from which a link may be forgotten.
    pub(super) fn link_expiry(&self, link: Link) -> u64 {
        let head = self.block(link.address).map_or(Word::FREE, |it| it.head_of(link.generation));
        if matches!(head.status(), Status::Pinned { .. }) {
            u64::MAX
        } else {
            to_nanos(head.expiry())
        }
    }

    /// Frees the window that a link leads to, if it expires by `now`. That stops a caller with an
    /// earlier time from charging it after the link has gone. False means that it is still in use.
    pub(super) fn free_expired(&self, link: Link, now: u64) -> bool {
        let Some(block) = self.block(link.address) else { return true };
        let head = block.head_of(link.generation);
        match head.status() {
            Status::Free | Status::Draft => true,
            Status::Pinned { .. } => false,
            Status::Window | Status::Moved(_) => {
                to_nanos(head.expiry()) <= now && block.replace_head(head, Word::FREE)
            }
        }
    }

    /// A zeroed block with room for `bytes`, which has one holder.
    pub(super) fn pin(&self, bytes: usize) -> Option<Link> {
        let fits = |class: &u64| entries(*class) * size_of::<AtomicU128>() >= bytes;
        let (class, root) = ((0..CLASSES as u64).find(fits)?, self.make_root()?);
        let draft = [false, true].into_iter().find_map(|measure| {
            let (allowance, _) = self.allowance(root, Use::Records, measure);
            self.draft(root, Use::Records, class, allowance, 0, END_OF_TIME)
        })?;
        // A new block is zero already, which spares loom a step for each word.
        if !MODEL || draft.link.generation != 1 {
            let words = self.contents::<AtomicU64>(draft.link.address)?;
            // `Relaxed`: the swap of the head publishes them.
            words.iter().for_each(|word| word.store(0, Relaxed));
        }
        draft.finish(Word::pinned(draft.link.generation, 1)).then_some(draft.link)
    }

    /// What a pinned block holds. It is the caller's for as long as it is a holder.
    pub(super) fn contents<T: Mappable>(&self, address: u64) -> Option<&[T]> {
        const { assert!(align_of::<T>() <= align_of::<AtomicU128>()) };
        let entries = self.block(address).filter(|_| address >= UNIT)?.entries;
        let count = size_of_val(entries) / size_of::<T>();
        // SAFETY: the same bytes, aligned as checked above. Any bytes are a valid `Mappable`.
        Some(unsafe { std::slice::from_raw_parts(entries.as_ptr().cast(), count) })
    }

    /// Changes the number of a pinned block's holders, and returns the new number. `None` means
    /// that the block is no longer the one that the link led to. At zero the block is free.
    pub(super) fn add_holders(&self, link: Link, change: i32) -> Option<u32> {
        let block = self.block(link.address)?;
        loop {
            let head = block.head_of(link.generation);
            let Status::Pinned { holders } = head.status() else { return None };
            // Holders that never let go, such as those of a named limiter, stick at the top.
            let holders =
                if holders == u32::MAX { holders } else { holders.saturating_add_signed(change) };
            let new =
                if holders == 0 { Word::FREE } else { Word::pinned(link.generation, holders) };
            if block.replace_head(head, new) {
                return Some(holders);
            }
        }
    }

    /// Lets go of a pinned block that has one holder.
    pub(super) fn unpin(&self, address: u64) {
        if let Some(block) = self.block(address).filter(|_| address >= UNIT) {
            block.replace_head(block.head(), Word::FREE);
        }
    }

    /// # Safety
    ///
    /// The store must be private, and nobody may use it afterwards.
    pub(super) unsafe fn release_blocks(&self, root: &Root) {
        for first in root.cursors.iter().flatten().map(|cursor| cursor.load(Acquire)) {
            let mut address = first;
            while let Some(block) = (address != 0).then(|| self.block(address)).flatten() {
                let ((offset, units), next) = (offset_and_units(address), block.next());
                // SAFETY: the caller's contract. Each block is in its list once.
                unsafe { self.release::<AtomicU128>(root, Use::History, offset, units) };
                address = if next == first { 0 } else { next };
            }
        }
    }
}
