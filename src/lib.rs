//! A lock-free rate limiter whose number is true: "100/minute" admits 100, however many threads,
//! processes or hosts ask.
//!
//! ```
//! use tidegate::{KeyedLimiter, Limiter, TokenBucket};
//!
//! let limiter = Limiter::new(TokenBucket::new("10/s".parse()?).burst(20))?;
//! assert!(limiter.allow());
//!
//! let per_user = KeyedLimiter::new("100/minute")?;
//! let admitted = (0..150).filter(|_| per_user.allow("alice")).count();
//! assert_eq!(admitted, 100);
//! # Ok::<(), tidegate::Error>(())
//! ```

mod algorithm;
mod clock;
mod error;
mod fork;
mod key;
mod limiter;
mod policy;
#[cfg(feature = "python")]
mod python;
mod rate;
mod store;
mod sync;
#[cfg(feature = "tower")]
pub mod tower;
#[cfg(any(feature = "tower", feature = "python"))]
mod web;

#[cfg(feature = "tower")]
pub use self::tower::RateLimitLayer;
pub use self::{
    clock::ManualClock,
    error::{Error, Result},
    key::Key,
    limiter::{Adaptive, Builder, Cost, Decision, KeyedLimiter, Limiter, Standing},
    policy::{
        FixedWindow, IntoPolicies, LeakyBucket, Policy, SlidingLog, SlidingWindow, TokenBucket,
        WarmUp,
    },
    rate::Rate,
    store::{OnStoreError, Stats},
};
