//! The atomics that decisions run on: std's, or loom's under `--cfg tidegate_loom`, so that the
//! shipped code is the checked code.

pub(crate) use std::sync::atomic::Ordering;

pub(crate) use imp::{AtomicU64, AtomicU128, Backoff, Packed, fence};

/// Whether this build is for model checking, which shrinks tables to a few slots.
pub(crate) const MODEL: bool = cfg!(tidegate_loom);

/// A type that can live in a mapping that other threads and processes write to.
///
/// # Safety
///
/// It must consist of atomics alone, hold no pointer, be valid for every bit pattern, and have
/// all zeros as its `Default`.
pub(crate) unsafe trait Mappable: Default + Sync {}

// SAFETY: one atomic integer.
unsafe impl Mappable for AtomicU64 {}
// SAFETY: one atomic integer.
unsafe impl Mappable for AtomicU128 {}

#[cfg(not(tidegate_loom))]
mod imp {
    pub(crate) use std::sync::atomic::{AtomicU64, fence};

    /// A typed value in one atomic word.
    pub(crate) use atomic::Atomic as Packed;
    pub(crate) use portable_atomic::AtomicU128;

    // `atomic` would otherwise fall back to a spinlock.
    const _: () = assert!(Packed::<u64>::is_lock_free());

    /// Bounded spinning after a lost race. It waits for nobody, so it keeps a loop lock-free.
    pub(crate) struct Backoff(crossbeam_utils::Backoff);

    impl Backoff {
        #[inline(always)]
        pub(crate) fn new() -> Self {
            Self(crossbeam_utils::Backoff::new())
        }

        #[cold]
        pub(crate) fn spin(&self) {
            self.0.spin();
        }
    }
}

#[cfg(tidegate_loom)]
#[path = "model.rs"]
mod imp;
