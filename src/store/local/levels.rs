//! The memory of the table: levels of buckets that are added as it grows and never move, and the
//! overflow slots for when it cannot.
//!
//! An extent is written once, with `Release`, and read with `Acquire`, so its memory is backed
//! before anyone touches it. The count of levels follows it in the same way.

use super::{
    memory::UNIT,
    slot::Slot,
    space::{Root, Space, Use},
};
use crate::{
    sys::sync::{AtomicU64, MODEL, Mappable, Ordering::*},
    types::rate::SECOND,
};

/// How many slots a key may be in, on each level.
pub(super) const WIDTH: usize = if MODEL { 2 } else { 8 };
pub(super) const MOST_LEVELS: usize = if MODEL { 2 } else { 32 };
/// The buckets of the first levels: 1 KiB, 64 KiB and 1 MiB.
const FIRST_LEVELS: [u64; 3] = [8, 512, 8192];

/// Two cache lines, which processors fetch as a pair.
#[derive(Default)]
#[cfg_attr(not(tidegate_loom), repr(C, align(128)))]
pub(super) struct Bucket(pub(super) [Slot; WIDTH]);

// SAFETY: atomic integers.
unsafe impl Mappable for Bucket {}

/// Where a run of buckets is: its offset in units, and in the low 23 bits its length.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Extent(u64);

impl Extent {
    const NONE: Self = Self(0);
    /// Stands for the root's own few overflow slots.
    const SPARE: Self = Self(1);
    const MOST_BUCKETS: u64 = (1 << 23) - 1;

    fn new(offset: u64, buckets: u64) -> Self {
        Self((offset / UNIT) << 23 | buckets)
    }

    #[inline(always)]
    fn offset(self) -> u64 {
        (self.0 >> 23) * UNIT
    }

    #[inline(always)]
    fn buckets(self) -> usize {
        (self.0 & Self::MOST_BUCKETS) as usize
    }
}

/// Each level scatters keys differently.
#[inline(always)]
fn scatter(hash: u64, level: usize, range: usize) -> usize {
    let bits = hash.rotate_left(level as u32 * 19).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    ((u128::from(bits) * range as u128) >> 64) as usize
}

impl Root {
    #[inline(always)]
    pub(super) fn level_count(&self) -> usize {
        (self.level_count.load(Acquire) as usize).min(MOST_LEVELS)
    }

    /// Notes that this many keys have been inserted in all. New keys go to the newest level, but
    /// until it has had about as many as the others hold, most are on the one before.
    #[inline]
    pub(super) fn note_insertions(&self, count: usize, insertions: u64) {
        let (newest, noted) = (count as u64 - 1, self.fullest_level.load(Relaxed));
        if noted < newest {
            let is_fullest = insertions >= self.buckets(count - 1) * (WIDTH as u64 + 2);
            let fullest = newest - u64::from(!is_fullest);
            if noted < fullest {
                self.fullest_level.fetch_max(fullest, Relaxed);
            }
        }
    }

    /// How many buckets the first `count` levels have.
    pub(super) fn buckets(&self, count: usize) -> u64 {
        self.levels[..count].iter().map(|it| Extent(it.load(Acquire)).buckets() as u64).sum()
    }
}

impl Space {
    #[inline(always)]
    fn buckets(&self, extent: Extent) -> &[Bucket] {
        self.slice(extent.offset(), extent.buckets()).unwrap_or_default()
    }

    /// The bucket of a hash on one level. A corrupt level has none.
    #[inline(always)]
    pub(super) fn bucket(&self, root: &Root, level: usize, hash: u64) -> Option<&Bucket> {
        let buckets = self.buckets(Extent(root.levels[level].load(Acquire)));
        buckets.get(scatter(hash, level, buckets.len()))
    }

    /// The same, if the level is in memory that this process has seen.
    #[inline(always)]
    pub(super) fn known_bucket(
        &self,
        level: &AtomicU64,
        index: usize,
        hash: u64,
    ) -> Option<&Bucket> {
        let extent = Extent(level.load(Acquire));
        let offset = extent.offset()
            + scatter(hash, index, extent.buckets()) as u64 * size_of::<Bucket>() as u64;
        self.known_slice(offset, 1)?.first()
    }

    /// The buckets of a hash on the first `count` levels, newest first, where most keys are.
    #[inline(always)]
    pub(super) fn candidates<'a>(
        &'a self,
        root: &'a Root,
        count: usize,
        hash: u64,
    ) -> impl Iterator<Item = &'a Bucket> {
        (0..count).rev().filter_map(move |level| self.bucket(root, level, hash))
    }

    /// Every slot of the table.
    pub(super) fn slots<'a>(&'a self, root: &'a Root) -> impl Iterator<Item = &'a Slot> {
        let levels = root.levels[..root.level_count()].iter();
        levels.flat_map(|level| self.buckets(Extent(level.load(Acquire)))).flat_map(|it| &it.0)
    }

    /// Adds a level to a table that was seen to have `count`. False means that there is no room.
    #[cold]
    pub(super) fn grow(&self, root: &Root, count: usize, now: u64) -> bool {
        let Some(level) = root.levels.get(count) else { return false };
        // `Relaxed`: the time only saves system calls.
        if level.load(Acquire) == 0 && now >= root.retry_at.load(Relaxed) {
            let held = root.buckets(count);
            // Growing by less than double keeps the unused part of the table small.
            let wanted =
                if MODEL { 1 } else { FIRST_LEVELS.get(count).copied().unwrap_or(held * 2 / 3) };
            let new = wanted.min(self.allowance(root, Use::Table, true).0 / UNIT);
            if new < (held / 32).max(1) || !self.install(root, level, Use::Table, new) {
                root.retry_at.store(now.saturating_add(SECOND), Relaxed);
            }
        }
        let grown = level.load(Acquire) != 0;
        if grown {
            root.level_count.fetch_max(count as u64 + 1, AcqRel);
        }
        grown
    }

    /// The overflow slots that a hash may share, if any key has ever needed them.
    #[inline]
    pub(super) fn overflow_bucket<'a>(&'a self, root: &'a Root, hash: u64) -> Option<&'a Bucket> {
        let extent = Some(Extent(root.overflow.load(Acquire))).filter(|it| *it != Extent::NONE)?;
        let buckets = if extent == Extent::SPARE { &[] } else { self.buckets(extent) };
        Some(buckets.get(scatter(hash, MOST_LEVELS, buckets.len())).unwrap_or(&root.spare_slots))
    }

    /// Whether any key has needed the overflow slots. `Relaxed`: it only decides what is counted.
    pub(super) fn has_overflowed(&self) -> bool {
        self.root().is_some_and(|root| root.overflow.load(Relaxed) != 0)
    }

    /// Every overflow slot.
    pub(super) fn overflow_slots<'a>(&'a self, root: &'a Root) -> impl Iterator<Item = &'a Slot> {
        let extent = Some(Extent(root.overflow.load(Acquire))).filter(|it| it.offset() > 0);
        let buckets = extent.into_iter().flat_map(|extent| self.buckets(extent));
        buckets.chain([&root.spare_slots]).flat_map(|bucket| &bucket.0)
    }

    /// Sets the overflow slots up. They never change afterwards, or what they hold would be lost.
    pub(super) fn start_overflow(&self, root: &Root) {
        if root.overflow.load(Acquire) == 0 {
            let buckets = self.allowance(root, Use::Overflow, true).0 / UNIT;
            if buckets < 2 || !self.install(root, &root.overflow, Use::Overflow, buckets) {
                _ = root.overflow.compare_exchange(0, Extent::SPARE.0, Release, Relaxed);
            }
        }
    }

    /// Backs some buckets with memory and publishes them, unless somebody else has done so.
    fn install(&self, root: &Root, place: &AtomicU64, purpose: Use, buckets: u64) -> bool {
        let buckets = buckets.min(Extent::MOST_BUCKETS);
        let Some(offset) = self.allocate::<Bucket>(root, purpose, buckets as usize) else {
            return false;
        };
        if place.compare_exchange(0, Extent::new(offset, buckets).0, Release, Relaxed).is_err() {
            // SAFETY: never published, and never written to.
            unsafe { self.release::<Bucket>(root, purpose, offset, buckets as usize) };
        }
        true
    }

    /// # Safety
    ///
    /// The store must be private, and nobody may use it afterwards.
    pub(super) unsafe fn release_levels(&self, root: &Root) {
        let extents = root.levels.iter().chain([&root.overflow]).map(|it| Extent(it.load(Acquire)));
        for extent in extents.filter(|extent| extent.offset() > 0) {
            // SAFETY: the caller's contract.
            unsafe { self.release::<Bucket>(root, Use::Table, extent.offset(), extent.buckets()) };
        }
    }
}
