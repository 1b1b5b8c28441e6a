//! A window's history: a ring of snapshots in a block, in order of expiry.
//!
//! The block's head says which entries are valid: `length` of them, from `oldest`. The oldest has
//! always expired. The entry after the last valid one is always spare, so the next snapshot can be
//! written there before the head is swapped.
//!
//! Entries are overwritten only after the head has moved past them. So what was read from a ring
//! is true if the head is still the same afterwards.

use super::super::{
    Cell,
    block::{Block, Link, Word},
    state::LARGEST_TOTAL,
};

/// A block, and its head as it was loaded.
#[derive(Clone, Copy)]
pub(super) struct Ring<'a> {
    pub(super) block: Block<'a>,
    pub(super) generation: u64,
    pub(super) head: Word,
}

/// The permits admitted between two snapshots. Totals wrap.
#[inline(always)]
pub(super) fn between(earlier: Word, later: Word) -> u64 {
    later.total().wrapping_sub(earlier.total()) & LARGEST_TOTAL
}

#[inline(always)]
pub(super) fn head(expiry: u64, total: u64, oldest: usize, length: usize) -> Word {
    Word::new(expiry, total, (oldest << 14 | length) as u64)
}

impl<'a> Ring<'a> {
    #[inline(always)]
    pub(super) fn load(block: Block<'a>, generation: u64) -> Self {
        Self { block, generation, head: block.head_of(generation) }
    }

    #[inline(always)]
    pub(super) fn length(self) -> usize {
        self.head.low() as usize & 0x3FFF
    }

    #[inline(always)]
    pub(super) fn capacity(self) -> usize {
        self.block.entries.len()
    }

    /// The index in the block of the entry that is `position` after the oldest.
    #[inline(always)]
    fn index(self, position: usize) -> usize {
        let index = (self.head.low() >> 14) as usize + position;
        if index >= self.capacity() { index - self.capacity() } else { index }
    }

    #[inline(always)]
    pub(super) fn get(self, position: usize) -> Word {
        self.block.entry(self.index(position))
    }

    #[inline(always)]
    pub(super) fn oldest(self) -> Word {
        self.block.entry((self.head.low() >> 14) as usize)
    }

    /// Whether the oldest entry is still the newest that has expired at the microsecond `seen`.
    #[inline(always)]
    pub(super) fn starts_at_base(self, seen: u64) -> bool {
        (if self.length() > 1 { self.get(1) } else { self.head }).expiry() > seen
    }

    /// The first position from `start` whose entry passes `test`, given that all later ones do too.
    /// Steady traffic finds it in one or two steps.
    #[inline(always)]
    pub(super) fn first(self, start: usize, test: impl Fn(Word) -> bool) -> usize {
        if start >= self.length() || test(self.get(start)) {
            return start;
        }
        self.search(start + 1, test)
    }

    #[inline(never)]
    fn search(self, start: usize, test: impl Fn(Word) -> bool) -> usize {
        let (mut low, mut high, mut middle) = (start, self.length(), start);
        while low < high {
            if test(self.get(middle)) {
                high = middle;
            } else {
                low = middle + 1;
            }
            middle = low.midpoint(high);
        }
        low
    }

    /// Swaps in a head with `cost` more permits, which drops the entries before `base`.
    #[inline(always)]
    pub(super) fn advance(self, base: usize, expiry: u64, cost: u64, snapshots: usize) -> bool {
        let length = self.length() - base + snapshots;
        let next = head(expiry, self.head.total() + cost, self.index(base), length);
        self.block.replace_head(self.head, next)
    }

    /// Copies the head to the spare entry. That is a true snapshot whether or not the head moves on.
    pub(super) fn write_snapshot(self) -> bool {
        let snapshot = Word::new(self.head.expiry(), self.head.total(), self.generation);
        self.block.write_entry(self.index(self.length()), snapshot, self.head)
    }

    /// Copies the base over the next snapshot, whose permits then expire with the one after it. The
    /// copy is as true as the base is, whether or not the head moves on.
    pub(super) fn drop_after(self, base: usize) -> bool {
        self.block.write_entry(self.index(base + 1), self.get(base), self.head)
    }

    /// Raises the total of an entry by up to `permits`, if it expires before `before`. Returns the
    /// entry, or `None` if the window is no longer in this block.
    pub(super) fn raise(self, position: usize, before: u64, permits: u64) -> Option<Word> {
        loop {
            let entry = self.get(position);
            // Loaded after the entry, so its total is at least the entry's.
            let head = self.block.head_of(self.generation);
            if head.status() != self.head.status() {
                return None;
            }
            let total = entry.total() + permits.min(between(entry, head));
            let raised = Word::new(entry.expiry(), total, self.generation);
            if entry.expiry() >= before
                || self.block.replace_entry(self.index(position), entry, raised)
            {
                return Some(entry);
            }
        }
    }

    /// Fills a new block, of more than `entries` entries, with these snapshots and this head.
    /// Nothing links to it yet.
    pub(super) fn build(
        cell: &impl Cell<'a>,
        now: u64,
        entries: usize,
        snapshots: impl Iterator<Item = Word>,
        newest: Word,
    ) -> Option<(Self, Link)> {
        let draft = cell.allocate(entries, now)?;
        let mut length = 0;
        for snapshot in snapshots {
            draft.write_entry(length, snapshot.expiry(), snapshot.total()).then_some(())?;
            length += 1;
        }
        let head = head(newest.expiry(), newest.total(), 0, length);
        let ring = Self { block: draft.block, generation: draft.link.generation, head };
        draft.finish(head).then_some((ring, draft.link))
    }

    /// Frees the block, unless its head has changed.
    pub(super) fn free(self) -> bool {
        self.block.replace_head(self.head, Word::FREE)
    }

    /// Prepares a block for a repair that undoes its move, once its head has become `moved`. The old
    /// head, which [`Self::write_snapshot`] has copied, and the base trade places with the first two
    /// entries. Those are on the header's page, and no other snapshot is needed to count right.
    pub(super) fn keep_head(self, base: usize, moved: Word) {
        let trade = |front: usize, other: usize| {
            let (displaced, kept) = (self.block.entry(front), self.block.entry(other));
            self.block.write_entry(front, kept, moved);
            self.block.write_entry(other, displaced, moved);
        };
        let (head, base) = (self.index(self.length()), self.index(base));
        // The ring is full, so the spare entry is just before the base.
        match base {
            0 => trade(1, head),
            1 => {}
            2 => trade(0, base),
            _ => {
                trade(0, head);
                trade(1, base);
            }
        }
    }
}
