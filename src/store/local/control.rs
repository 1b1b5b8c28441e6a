//! What is changed while traffic flows, for all of a limiter's stacked limits at once.

use super::{cell::Tag, counters::Counters};
use crate::{
    algorithm::Cell,
    sync::{AtomicU64, MODEL, Mappable, Ordering::*},
};

/// Keys share this many sets of [`Notes`]. Sharing one can only make a refund smaller.
const NOTES: usize = if MODEL { 2 } else { 16 };

/// What a refund must know of a key beyond its state.
#[derive(Default)]
#[repr(C)]
pub(super) struct Notes {
    /// How often it was reset.
    pub(super) resets: AtomicU64,
    /// The time of its latest booked turn.
    pub(super) booked: AtomicU64,
}

/// A cell as a refund sees it: gone, once its key has been reset.
pub(super) struct UntilReset<'a, C> {
    pub(super) cell: C,
    pub(super) notes: &'a Notes,
    /// The count of resets at the admission.
    pub(super) generation: u64,
}

impl<C: Cell> Cell for UntilReset<'_, C> {
    /// The count is read after the state, so a state from after a reset shows that reset.
    fn load(&self) -> Option<u64> {
        self.cell.load().filter(|_| self.notes.resets.load(Relaxed) == self.generation)
    }

    fn replace(&self, old: u64, new: u64) -> bool {
        self.cell.replace(old, new)
    }

    fn words(&self) -> &[AtomicU64] {
        self.cell.words()
    }
}

// Notes and pauses are `Relaxed`. Each is one word that guards no data. A note is written before
// the state that it concerns, whose `Release` carries it. A pause binds the calls that start after
// it returned, which coherence ensures.
#[derive(Default)]
#[repr(C)]
pub(super) struct Control {
    /// Whether a rate has ever been set. Until then, decisions do not read the tuning.
    retuned: AtomicU64,
    /// Until when the whole limiter is paused.
    pub(super) paused: AtomicU64,
    /// Until when any single key may be.
    pub(super) keys_paused: AtomicU64,
    notes: [Notes; NOTES],
    pub(super) counters: Counters,
}

// SAFETY: atomic integers and padding.
unsafe impl Mappable for Control {}

impl Control {
    /// `Relaxed`: a caller who misses the flag is concurrent with the change, and goes before it.
    #[inline(always)]
    pub(super) fn is_retuned(&self) -> bool {
        self.retuned.load(Relaxed) != 0
    }

    /// `SeqCst`, so that the flag is out before the caller reads the clock to date its change.
    pub(super) fn start_retuning(&self) {
        self.retuned.swap(1, SeqCst);
    }

    #[inline(always)]
    pub(super) fn may_be_paused(&self) -> bool {
        self.paused.load(Relaxed) | self.keys_paused.load(Relaxed) != 0
    }

    /// Until when the whole limiter, and any single key, is paused. A pause that is over is
    /// cleared, so that it costs later decisions nothing.
    pub(super) fn pauses(&self, now: u64) -> (u64, u64) {
        let read = |word: &AtomicU64| {
            let until = word.load(Relaxed);
            if (1..=now).contains(&until) {
                let _ = word.compare_exchange(until, 0, Relaxed, Relaxed);
            }
            until
        };
        (read(&self.paused), read(&self.keys_paused))
    }

    #[inline]
    pub(super) fn notes(&self, key: Tag) -> &Notes {
        &self.notes[(key.0 >> 2) as usize % NOTES]
    }

    pub(super) fn all_notes(&self) -> &[Notes] {
        &self.notes
    }
}
