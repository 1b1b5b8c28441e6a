use std::{fmt, sync::Arc, time::Duration};

use super::nanos;
use crate::sync::{AtomicU64, Ordering::*};

/// A clock for tests. It starts at zero and moves only when told to, or when a limiter waits on it.
/// Clones show the same time.
///
/// ```
/// use std::time::Duration;
/// use tidegate::{Limiter, ManualClock};
///
/// let clock = ManualClock::new();
/// let limiter = Limiter::builder("1/hour").clock(clock.clone()).build()?;
/// assert!(limiter.allow() && !limiter.allow());
/// clock.advance(Duration::from_secs(3600));
/// assert!(limiter.allow());
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct ManualClock(Arc<AtomicU64>);

// The orderings are all `Relaxed`: the time is one word that only rises, and it guards no other
// data. Coherence alone keeps a reader from seeing an earlier time than whoever it synchronised with.
impl ManualClock {
    /// A clock that reads zero.
    pub fn new() -> Self {
        Self::default()
    }

    /// The time since zero.
    pub fn now(&self) -> Duration {
        Duration::from_nanos(self.nanos())
    }

    /// Moves the clock on.
    pub fn advance(&self, by: Duration) {
        let _ = self.0.fetch_update(Relaxed, Relaxed, |now| Some(now.saturating_add(nanos(by))));
    }

    /// Moves the clock on to `time`. Like the real clock, it ignores a step backwards.
    pub fn advance_to(&self, time: Duration) {
        self.0.fetch_max(nanos(time), Relaxed);
    }

    #[inline]
    pub(crate) fn nanos(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

impl fmt::Debug for ManualClock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ManualClock").field(&self.now()).finish()
    }
}
