//! A slot, which keys take in turn, and the [`Cell`] through which an algorithm uses one.
//!
//! Loads are `Acquire` and swaps `AcqRel`, so whoever sees a state also sees the block that it
//! links to. If it then reads the clock, that is no earlier than its writer did.

use super::{Shared, table::Access};
use crate::{
    algorithm::{
        Cell, SetRate, SwapCell,
        block::{Block, Draft, Link},
        bucket_state::OWN_META,
        state::{Kind, State},
    },
    sys::sync::{AtomicU128, MODEL, Mappable, Swap, Wide, unlikely},
};

const META_MASK: u64 = (1 << State::META_BITS) - 1;
/// The hash of a private limiter's unkeyed budget, which is not in the table.
pub(super) const UNKEYED: u64 = 0;
/// Turns a key's hash into that of its second state.
pub(super) const SECOND_STATE: u64 = 0xA076_1D64_78BD_6424;

/// The 40 bits of a hash that a slot keeps. Other bits choose its buckets, so two keys are taken for
/// one only if all 62 are alike, or about once in 10^10 insertions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Fingerprint(u64);

impl Fingerprint {
    #[inline(always)]
    pub(super) fn of(hash: u64) -> Self {
        Self(hash << 22 & !META_MASK)
    }
}

/// What a slot holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Entry {
    pub(super) fingerprint: Fingerprint,
    pub(super) state: State,
}

impl Entry {
    pub(super) const VACANT: Self = Self { fingerprint: Fingerprint(0), state: State::EMPTY };

    #[inline(always)]
    fn pack(self) -> u128 {
        u128::from(self.state.word) << 64
            | u128::from(self.fingerprint.0 | u64::from(self.state.meta))
    }
}

/// A fingerprint and a state in one atomic, so that a late swap cannot land in a slot that has
/// passed to another key.
#[derive(Default)]
#[repr(transparent)]
pub(super) struct Slot(AtomicU128);

// SAFETY: one atomic integer.
unsafe impl Mappable for Slot {}

impl Slot {
    #[inline(always)]
    pub(super) fn load(&self) -> Entry {
        let both = self.0.get();
        let (tag, word) = (both as u64, (both >> 64) as u64);
        Entry {
            fingerprint: Fingerprint(tag & !META_MASK),
            state: State { word, meta: (tag & META_MASK) as u32 },
        }
    }

    /// Whether it has this fingerprint, which is cheaper to ask than to load it.
    #[inline(always)]
    pub(super) fn has(&self, fingerprint: Fingerprint) -> bool {
        self.0.half::<0>() ^ fingerprint.0 <= META_MASK
    }

    #[inline(always)]
    pub(super) fn replace(&self, old: Entry, new: Entry) -> bool {
        self.0.replace(old.pack(), new.pack())
    }
}

/// A slot that is not a key's yet, and becomes so with the key's first write.
pub(super) struct Pending {
    /// What the slot holds until then.
    pub(super) seen: Entry,
    /// The state that the key starts from.
    pub(super) state: State,
    /// Whether it is an overflow slot, which all the keys of a limit share.
    pub(super) is_overflow: bool,
}

/// A slot, for as long as it belongs to this hash.
#[derive(Clone, Copy)]
pub(super) struct SlotRef<'a> {
    pub(super) shared: &'a Shared,
    pub(super) slot: &'a Slot,
    pub(super) hash: u64,
    pub(super) pending: Option<&'a Pending>,
}

impl<'a> SlotRef<'a> {
    #[inline(always)]
    pub(super) fn new(shared: &'a Shared, slot: &'a Slot, hash: u64) -> Self {
        Self { shared, slot, hash, pending: None }
    }

    /// Starts to load the block that the state links to, while the caller reads the clock. The two
    /// halves may be of different states, which is harmless here.
    #[inline(always)]
    pub(super) fn prefetch_block(&self) {
        let kind = || State { word: 0, meta: self.slot.0.half::<0>() as u32 }.kind();
        if !MODEL && kind() == Kind::Link {
            self.shared.space.prefetch(self.slot.0.half::<1>() & Link::ADDRESS_MASK);
        }
    }

    /// The slot of an unkeyed budget's second state follows that of its first.
    #[inline(always)]
    fn unkeyed_second(&self) -> Option<Self> {
        let later = &self.shared.later_unkeyed;
        let mut slots = std::iter::once(&self.shared.first_unkeyed).chain(later);
        let first = slots.position(|slot| std::ptr::eq(slot, self.slot))?;
        Some(Self { slot: later.get(first)?, ..*self })
    }

    /// The slot of its second state, if that is easy to find.
    #[inline(always)]
    fn second_quickly(&self) -> Option<Self> {
        match self.unkeyed_second() {
            None if self.is_one_keys() && !MODEL => {
                self.shared.find_quickly(self.hash ^ SECOND_STATE)
            }
            unkeyed => unkeyed,
        }
    }

    /// An overflow slot has no history, and no second state: one key's traffic must not warm another.
    fn is_one_keys(&self) -> bool {
        !self.pending.is_some_and(|pending| pending.is_overflow)
    }
}

impl<'a> Cell<'a> for SlotRef<'a> {
    #[inline(always)]
    fn load(&self) -> Option<State> {
        let entry = self.slot.load();
        match self.pending {
            None if entry.fingerprint != Fingerprint::of(self.hash) => {
                unlikely();
                None
            }
            None => (!entry.state.is_claim()).then_some(entry.state),
            Some(pending) => (entry == pending.seen).then_some(pending.state),
        }
    }

    #[inline(always)]
    fn replace(&self, old: State, new: State) -> bool {
        self.swap(old, new).commit()
    }

    #[inline(always)]
    fn is_own(&self) -> bool {
        self.pending.is_none()
    }

    #[inline(always)]
    fn block(&self, link: Link) -> Option<Block<'a>> {
        self.shared.space.block(link.address)
    }

    #[inline(always)]
    fn is_durable(&self) -> bool {
        self.shared.space.is_durable
    }

    fn allocate(&self, entries: usize, now: u64) -> Option<Draft<'a>> {
        self.is_one_keys().then(|| self.shared.space.draft_history(entries, now))?
    }

    fn is_short_of_history(&self, now: u64) -> bool {
        self.shared.space.is_short_of_history(now)
    }

    #[inline(always)]
    fn second(&self) -> State {
        let in_table = || self.is_one_keys().then(|| self.shared.find(self.hash ^ SECOND_STATE))?;
        let state = self.second_quickly().and_then(|it| it.load());
        state.or_else(|| in_table()?.load()).unwrap_or(State::EMPTY)
    }

    #[inline(always)]
    fn update_second(&self, change: impl Fn(State) -> Option<State>) {
        if let Some(second) = self.second_quickly() {
            while let Some(old) = second.load() {
                if change(old).is_none_or(|new| second.replace(old, new)) {
                    return;
                }
            }
        }
        if self.is_one_keys() {
            _ = self.shared.update(self.hash ^ SECOND_STATE, Access::Write, &change);
        }
    }

    fn tuning_at(&self, index: u8) -> Option<SetRate> {
        self.shared.set_rate_at(index)
    }
}

impl<'a> SwapCell<'a> for SlotRef<'a> {
    #[inline(always)]
    fn known_block(&self, link: Link) -> Option<Block<'a>> {
        self.shared.space.known_block(link.address)
    }

    #[inline(always)]
    fn swap(&self, old: State, new: State) -> Swap<'a> {
        let fingerprint = Fingerprint::of(self.hash);
        let old = self.pending.map_or(Entry { fingerprint, state: old }, |pending| pending.seen);
        Swap {
            atomic: &self.slot.0,
            old: old.pack(),
            new: Entry { fingerprint, state: new }.pack(),
        }
    }
}

/// A cell that gives only the states that pass a test, which runs after each load. It allocates
/// no history.
#[derive(Clone, Copy)]
pub(super) struct Filtered<'a, F> {
    pub(super) cell: SlotRef<'a>,
    pub(super) test: F,
}

impl<'a, F: Fn(State) -> bool + Copy> Cell<'a> for Filtered<'a, F> {
    #[inline(always)]
    fn load(&self) -> Option<State> {
        let state = self.cell.load()?;
        (self.test)(state).then_some(state)
    }

    #[inline(always)]
    fn replace(&self, old: State, new: State) -> bool {
        self.cell.replace(old, new)
    }

    #[inline(always)]
    fn is_own(&self) -> bool {
        self.cell.is_own()
    }

    fn block(&self, link: Link) -> Option<Block<'a>> {
        self.cell.block(link)
    }

    fn is_durable(&self) -> bool {
        self.cell.is_durable()
    }

    #[inline(always)]
    fn second(&self) -> State {
        self.cell.second()
    }

    #[inline(always)]
    fn update_second(&self, change: impl Fn(State) -> Option<State>) {
        self.cell.update_second(change);
    }

    fn tuning_at(&self, index: u8) -> Option<SetRate> {
        self.cell.tuning_at(index)
    }
}

/// A private token bucket's unkeyed slot, while it holds plain credit. Using half of it at a time is
/// quicker than using the whole, and this is the one path short enough for that to show.
#[derive(Clone, Copy)]
pub(super) struct CreditRef<'a> {
    slot: &'a Slot,
    state: Option<State>,
}

impl<'a> CreditRef<'a> {
    /// The word is read first. If it is from a state of another kind, it has been replaced by the time
    /// that the tag shows credit. An admission's swap then fails, and a refusal must be checked with [`Self::is_current`].
    #[inline(always)]
    pub(super) fn load(slot: &'a Slot) -> Self {
        let (word, tag) = (slot.0.half::<1>(), slot.0.half::<0>());
        Self { slot, state: (tag == u64::from(OWN_META)).then_some(State { word, meta: OWN_META }) }
    }

    #[inline(always)]
    pub(super) fn is_current(self) -> bool {
        Some(self.slot.load().state) == self.state
    }
}

impl<'a> Cell<'a> for CreditRef<'a> {
    #[inline(always)]
    fn load(&self) -> Option<State> {
        self.state
    }

    #[inline(always)]
    fn replace(&self, old: State, new: State) -> bool {
        self.slot.0.replace_high(OWN_META.into(), old.word, new.word)
    }

    fn is_own(&self) -> bool {
        true
    }
}
