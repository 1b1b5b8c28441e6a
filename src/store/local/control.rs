//! What is changed while traffic flows, for all of a limiter's stacked limits at once.

use super::{cell::Tag, counters::Counters};
use crate::sync::{AtomicU64, MODEL, Mappable, Ordering::*};

/// Keys share this many sets of [`Notes`]. Sharing one can only make a refund smaller.
const NOTES: usize = if MODEL { 1 } else { 16 };

/// A feature that has been used. Until then, decisions skip all of its work.
#[derive(Clone, Copy)]
pub(super) enum Used {
    SetRate = 1,
    Pause = 2,
}

/// What a refund must know of a key beyond its state.
#[derive(Default)]
#[repr(C)]
pub(super) struct Notes {
    /// How often it was reset.
    pub(super) resets: AtomicU64,
    /// The time of its latest booked turn.
    pub(super) booked: AtomicU64,
}

// Notes and pauses are `Relaxed`. Each is one word that guards no data. A note is written before
// the state that it concerns, whose `Release` carries it. A pause binds the calls that start after
// it returned, which coherence ensures.
#[derive(Default)]
#[repr(C)]
pub(super) struct Control {
    used: AtomicU64,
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
    pub(super) fn has(&self, feature: Used) -> bool {
        self.used.load(Relaxed) & feature as u64 != 0
    }

    /// `SeqCst`, so that the flag is out before the caller reads the clock to date its change.
    pub(super) fn start(&self, feature: Used) {
        self.used.fetch_or(feature as u64, SeqCst);
    }

    #[inline]
    pub(super) fn notes(&self, key: Tag) -> &Notes {
        &self.notes[(key.0 >> 2) as usize % NOTES]
    }

    pub(super) fn all_notes(&self) -> &[Notes] {
        &self.notes
    }
}
