//! What the tests share.

use std::time::Duration;

use proptest::test_runner::{Config, RngSeed};
use tidegate::*;

/// The key of calls that have none.
pub const NO_KEY: Option<&str> = None;
/// The smallest `max_memory` there is.
pub const LEAST_MEMORY: u64 = 64 << 10;
pub const YEAR: Duration = Duration::from_secs(365 * 86_400);

pub fn rate(text: &str) -> Rate {
    text.parse().unwrap()
}

pub fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// A limiter on a manual clock.
pub fn keyed(policy: impl IntoPolicies) -> (KeyedLimiter, ManualClock) {
    let clock = ManualClock::new();
    (KeyedLimiter::builder(policy).clock(clock.clone()).build().unwrap(), clock)
}

/// A limiter on a manual clock.
pub fn unkeyed(policy: impl IntoPolicies) -> (Limiter, ManualClock) {
    let clock = ManualClock::new();
    (Limiter::builder(policy).clock(clock.clone()).build().unwrap(), clock)
}

/// The policies that admit their whole count at once.
pub fn bursting(text: &str) -> [Policy; 4] {
    let rate = rate(text);
    [
        FixedWindow::new(rate).into(),
        SlidingWindow::new(rate).into(),
        SlidingLog::new(rate).into(),
        TokenBucket::new(rate).into(),
    ]
}

pub fn every_policy(text: &str) -> Vec<Policy> {
    let paced = [LeakyBucket::new(rate(text)).into(), WarmUp::new(rate(text), secs(10)).into()];
    bursting(text).into_iter().chain(paced).collect()
}

/// How many of `calls` pass.
pub fn passes(calls: usize, allow: impl Fn() -> bool) -> usize {
    (0..calls).filter(|_| allow()).count()
}

/// The same cases on every run. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` search further.
pub fn seeded(cases: u32) -> Config {
    let asked = Config::default();
    Config {
        cases: if std::env::var_os("PROPTEST_CASES").is_some() { asked.cases } else { cases },
        rng_seed: match asked.rng_seed {
            RngSeed::Random => RngSeed::Fixed(1),
            seed => seed,
        },
        failure_persistence: None,
        ..asked
    }
}
