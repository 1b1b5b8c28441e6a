//! Blocks: memory for what does not fit in a slot, such as a window's history.
//!
//! A block is never handed back. Its *head* says until when it is in use, and after that any caller
//! may claim it, so a killed process leaks nothing. Each claim starts a new *generation*. A
//! [`Link`] names the generation, so an old link is seen to lead nowhere.
//!
//! A caller may stall for any time and wake to find its block in other hands. So it writes to an
//! entry in three steps: load the entry, see that the head is unchanged, compare and swap the entry.
//! The swap then either fails or comes before the next owner's own write.
//!
//! Loads are `Acquire` and swaps `AcqRel`. Whoever sees a head also sees the generation and the
//! entries that were written before it, and whoever sees an entry sees the head that its writer saw.

use super::state::{END_OF_TIME, LARGEST_TOTAL};
use crate::sys::sync::{AtomicU128, Swap, Wide};

/// The head, and the generation beside the address of the next block of the same size.
pub(crate) const HEADER_UNITS: usize = 2;
const GENERATION_MASK: u64 = (1 << 26) - 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Link {
    /// Where the block is and how large, as the store chooses to say it.
    pub(crate) address: u64,
    pub(crate) generation: u64,
}

impl Link {
    pub(crate) const ADDRESS_MASK: u64 = (1 << 48) - 1;
}

/// A head or an entry: from the top, an expiry in microseconds (51 bits), a running total (49), and
/// 28 bits that hold a head's place in its ring, or an entry's generation.
///
/// A head whose low 14 bits are zero is no window's. The next two bits then give its [`Status`], 74
/// more are that status's value, and the rest are the top of the expiry.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Word(u128);

/// What a head says of its block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Status {
    Free,
    /// Claimed, and being filled.
    Draft,
    /// Its window has gone on in a larger block.
    Moved(Link),
    /// Kept until this many holders have let go.
    Pinned {
        holders: u32,
    },
    Window,
}

impl Word {
    pub(crate) const FREE: Self = Self(0);

    #[inline(always)]
    pub(super) fn new(expiry: u64, total: u64, low: u64) -> Self {
        let total = u128::from(total & LARGEST_TOTAL);
        Self(u128::from(expiry.min(END_OF_TIME)) << 77 | total << 28 | u128::from(low))
    }

    #[inline(always)]
    pub(crate) fn expiry(self) -> u64 {
        (self.0 >> 77) as u64
    }

    #[inline(always)]
    pub(super) fn total(self) -> u64 {
        (self.0 >> 28) as u64 & LARGEST_TOTAL
    }

    #[inline(always)]
    pub(super) fn low(self) -> u64 {
        self.0 as u64 & ((1 << 28) - 1)
    }

    /// This head with `permits` more, which expire at a time before [`END_OF_TIME`].
    #[inline(always)]
    pub(super) fn add(self, permits: u64, expiry: u64) -> Self {
        let rest = self.0.wrapping_add(u128::from(permits) << 28) & ((1 << 77) - 1);
        Self(u128::from(expiry) << 77 | rest)
    }

    fn special(status: u128, generation: u64, value: u64, expiry: u64) -> Self {
        let expiry = u128::from(expiry.div_ceil(1 << 13).min(END_OF_TIME >> 13));
        Self(expiry << 90 | u128::from(value) << 42 | u128::from(generation) << 16 | status << 14)
    }

    pub(super) fn moved(to: Link, expiry: u64) -> Self {
        Self::special(2, to.generation, to.address, expiry)
    }

    /// The generation keeps a late holder from counting itself in a later use of the block.
    pub(crate) fn pinned(generation: u64, holders: u32) -> Self {
        Self::special(3, generation, holders.into(), END_OF_TIME)
    }

    #[inline(always)]
    pub(crate) fn status(self) -> Status {
        if self.0 & 0x3FFF != 0 {
            return Status::Window;
        }
        let generation = (self.0 >> 16) as u64 & GENERATION_MASK;
        let value = (self.0 >> 42) as u64 & Link::ADDRESS_MASK;
        match self.0 >> 14 & 3 {
            0 => Status::Free,
            1 => Status::Draft,
            2 => Status::Moved(Link { address: value, generation }),
            _ => Status::Pinned { holders: value as u32 },
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Block<'a> {
    header: &'a [AtomicU128; HEADER_UNITS],
    pub(crate) entries: &'a [AtomicU128],
}

/// A block that its claimant is filling. Nobody else follows a link to it yet.
pub(crate) struct Draft<'a> {
    pub(crate) block: Block<'a>,
    pub(crate) link: Link,
    head: Word,
}

impl<'a> Block<'a> {
    #[inline(always)]
    pub(crate) fn new(units: &'a [AtomicU128]) -> Option<Self> {
        units.split_first_chunk().map(|(header, entries)| Self { header, entries })
    }

    #[inline(always)]
    pub(crate) fn head(self) -> Word {
        Word(self.header[0].get())
    }

    /// The head, as a link of this generation sees it. The generation is read second, since a
    /// claimant changes it before the head means anything again.
    #[inline(always)]
    pub(crate) fn head_of(self, generation: u64) -> Word {
        let head = self.head();
        if self.generation() == generation { head } else { Word::FREE }
    }

    #[inline(always)]
    pub(super) fn generation(self) -> u64 {
        self.header[1].half::<0>()
    }

    #[inline(always)]
    pub(crate) fn replace_head(self, old: Word, new: Word) -> bool {
        self.head_swap(old, new).commit()
    }

    #[inline(always)]
    pub(super) fn head_swap(self, old: Word, new: Word) -> Swap<'a> {
        Swap { atomic: &self.header[0], old: old.0, new: new.0 }
    }

    /// Out of range, which only a corrupt head can be, it reads as zero.
    #[inline(always)]
    pub(super) fn entry(self, index: usize) -> Word {
        if index < self.entries.len() { Word(self.entries[index].get()) } else { Word::FREE }
    }

    pub(super) fn replace_entry(self, index: usize, old: Word, new: Word) -> bool {
        self.entries.get(index).is_none_or(|entry| entry.replace(old.0, new.0))
    }

    /// Writes an entry while the head stands. False means that the head has changed.
    pub(super) fn write_entry(self, index: usize, new: Word, head: Word) -> bool {
        loop {
            let old = self.entry(index);
            if self.head() != head {
                return false;
            }
            if old == new || self.replace_entry(index, old, new) {
                return true;
            }
        }
    }

    /// The address of the next block in its store's circular list.
    pub(crate) fn next(self) -> u64 {
        self.header[1].half::<1>()
    }

    /// Changes the next block's address, if it is `old`.
    pub(crate) fn replace_next(self, old: u64, new: u64) -> bool {
        self.header[1].update(|both| {
            ((both >> 64) as u64 == old).then_some(u128::from(new) << 64 | u128::from(both as u64))
        })
    }

    /// Claims the block until the microsecond `until`, if it is not in use at `now`.
    pub(crate) fn claim(self, address: u64, now: u64, until: u64) -> Option<Draft<'a>> {
        let (old, last) = (self.head(), self.generation());
        let generation = last.wrapping_add(1) & GENERATION_MASK;
        let head = Word::special(1, generation, 0, until);
        // A claimant that stalls here past `until` may race the next one. Only one of them can
        // raise the generation from what both read, and the other gives up.
        let raise =
            |both: u128| (both as u64 == last).then_some(both >> 64 << 64 | generation as u128);
        (old.expiry() <= now && self.replace_head(old, head)).then_some(())?;
        if !self.header[1].update(raise) {
            self.replace_head(head, Word::FREE);
            return None;
        }
        Some(Draft { block: self, link: Link { address, generation }, head })
    }
}

impl Draft<'_> {
    /// False means that the claim has run out, and the block has passed to another caller.
    pub(super) fn write_entry(&self, index: usize, expiry: u64, total: u64) -> bool {
        // With the generation in it, no entry equals one that an earlier owner may be waiting to swap.
        self.block.write_entry(index, Word::new(expiry, total, self.link.generation), self.head)
    }

    /// Gives the block its first head. False means that the claim has run out.
    pub(crate) fn finish(&self, head: Word) -> bool {
        self.block.replace_head(self.head, head)
    }
}
