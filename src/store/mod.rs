//! Where states live. A store makes each verb atomic for one limiter's stack of limits.

#[cfg_attr(not(feature = "python"), allow(dead_code, reason = "the command line uses it"))]
pub(crate) mod admin;
pub(crate) mod local;
mod open;
#[cfg(feature = "redis")]
mod redis;
pub(crate) mod shm;
mod stats;

use std::time::Duration;

use smallvec::SmallVec;

#[cfg(all(feature = "python", feature = "redis"))]
pub(crate) use self::redis::fallback::AUTOMATIC_URI;
pub use self::{open::OnStoreError, stats::Stats};
pub(crate) use self::{open::Settings, stats::Event};
use crate::{
    Rate, Result,
    algorithm::{NEVER, Receipt},
};

/// A digest of a key, which means something only to the store that made it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct KeyId(pub(crate) u128);

impl KeyId {
    /// The budget of calls that have no key. No key's digest is zero.
    pub(crate) const NONE: Self = Self(0);
}

/// One value for each stacked limit.
pub(crate) type PerLimit<T> = SmallVec<[T; 4]>;

/// What a decision is to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    /// Spend nothing.
    Peek,
    /// Spend now, if every limit allows it. A paced limit may start the turn up to `lateness`
    /// nanoseconds ago, where it was free by then.
    Take { lateness: u64 },
    /// Book the first turn that every limit allows, if it is at most `patience` nanoseconds away.
    Reserve { patience: u64 },
}

impl Mode {
    pub(crate) const TAKE: Self = Self::Take { lateness: 0 };
}

/// What one limit said to one request.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Reading {
    pub(crate) cost: u64,
    /// Nanoseconds until this limit would admit the cost: zero if it does, or [`NEVER`].
    pub(crate) wait: u64,
    pub(crate) limit: u64,
    /// After the charge, if one was made.
    pub(crate) remaining: u64,
    pub(crate) reset_after: u64,
    pub(crate) receipt: Receipt,
}

/// A store's answer to one request.
#[derive(Clone, Debug, Default)]
pub(crate) struct Outcome {
    pub(crate) readings: PerLimit<Reading>,
    /// Nanoseconds until a booked turn.
    pub(crate) delay: u64,
    /// Tells the store, when the cost is settled, whether the key was reset meanwhile.
    pub(crate) generation: u64,
    /// Whether the shared store failed and `on_store_error` answered instead.
    pub(crate) degraded: bool,
}

impl Outcome {
    /// The answer of a limiter that has one limit.
    #[inline]
    pub(crate) fn single(reading: Reading, generation: u64) -> Self {
        let mut outcome = Self { generation, ..Self::default() };
        outcome.readings.push(reading);
        outcome
    }

    /// Nanoseconds until every limit would admit the request. Zero means that it is admitted.
    #[inline]
    pub(crate) fn wait(&self) -> u64 {
        self.readings.iter().map(|reading| reading.wait).max().unwrap_or(NEVER)
    }
}

/// A wait as users see it.
pub(crate) fn duration(nanos: u64) -> Duration {
    if nanos == NEVER { Duration::MAX } else { Duration::from_nanos(nanos) }
}

pub(crate) type Change = Box<dyn FnOnce() + Send>;

/// The verbs of a store. Slices have one item for each stacked limit, which callers have checked.
pub(crate) trait Store: Send + Sync {
    /// The digest of a key's bytes.
    fn identify(&self, key: &[u8]) -> KeyId;

    /// Charges all the costs or none. A limit whose cost is zero admits it unless paused.
    fn decide(&self, key: KeyId, costs: &[u64], mode: Mode) -> Result<Outcome>;

    /// A refusal of these costs that still holds, if the store knows of one without the network.
    #[cfg_attr(not(feature = "python"), allow(dead_code))]
    fn remembered(&self, _key: KeyId, _costs: &[u64]) -> Option<Outcome> {
        None
    }

    /// Takes on a change that the caller cannot wait for. It is made at the next
    /// [`Self::catch_up`], decision or reset, and must itself call none of those.
    #[cfg_attr(not(feature = "python"), allow(dead_code))]
    fn defer(&self, change: Change) {
        change();
    }

    #[cfg_attr(not(any(feature = "python", feature = "redis")), allow(dead_code))]
    fn catch_up(&self) {}

    /// Corrects an admission to its true `costs`.
    fn settle(&self, key: KeyId, admission: &Outcome, costs: &[u64]) -> Result<()>;

    /// Forgets the spending and pause of one key, or with `None` of every key and the limiter.
    fn reset(&self, key: Option<KeyId>) -> Result<()>;

    /// Admits nothing for `nanos`, for one key or with `None` for any.
    fn pause(&self, key: Option<KeyId>, nanos: u64) -> Result<()>;

    /// Changes every rate or, if one is out of range, none.
    fn set_rate(&self, rates: &[Rate]) -> Result<()>;

    /// The rates in force, each as permits in its declared period.
    fn counts(&self) -> Result<PerLimit<f64>>;

    fn record(&self, event: Event);

    fn stats(&self) -> Result<Stats>;
}

/// An open store. The local one is named so that its decisions can be inlined.
#[allow(
    clippy::large_enum_variant,
    reason = "there is one for each limiter, and a box would cost a load"
)]
pub(crate) enum Backend {
    /// Private or shared memory.
    Local(local::Local),
    /// A server, whose calls block on the network.
    #[cfg_attr(not(feature = "redis"), allow(dead_code))]
    Remote(Box<dyn Store>),
}

impl Backend {
    #[inline]
    pub(crate) fn store(&self) -> &dyn Store {
        match self {
            Self::Local(local) => local,
            Self::Remote(remote) => &**remote,
        }
    }
}
