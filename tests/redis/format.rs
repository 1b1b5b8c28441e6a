//! What is kept in Redis, and for how long.

use std::{collections::BTreeMap, time::Duration};

use tidegate::*;

use crate::{
    admitted, open, rate,
    server::{Server, eventually},
    try_open,
};

const HOUR: Duration = Duration::from_secs(3_600);

fn lifetime(server: &Server, key: &str) -> Duration {
    Duration::from_millis(server.ask(&format!("PTTL {key}")))
}

fn fields(server: &Server, key: &str) -> BTreeMap<String, Vec<u8>> {
    server.ask(&format!("HGETALL {key}"))
}

fn doubles(bytes: &[u8]) -> Vec<f64> {
    bytes.as_chunks().0.iter().map(|double| f64::from_le_bytes(*double)).collect()
}

/// If this has to change, so does the version in the keys' names.
#[test]
fn format_one_is_pinned() {
    let (server, clock) = (Server::start(), ManualClock::new());
    let policies: [Policy; 3] = [
        FixedWindow::new(rate("10/minute")).into(),
        SlidingWindow::new(rate("10/minute")).into(),
        TokenBucket::new(rate("10/second")).into(),
    ];
    let limiter = KeyedLimiter::builder(policies).storage_uri(server.uri()).name("api");
    let limiter = limiter.clock(clock.clone()).build().unwrap();
    assert!(limiter.allow_n("alice", 2));
    clock.advance(Duration::new(5, 7));
    assert!(limiter.allow("alice"));
    limiter.pause(HOUR, "alice").unwrap();
    limiter.pause_all(HOUR).unwrap();

    let (budget, control) = (
        "tidegate:1:a412a5f666e53660:{8fcaa33f19eb36cf143315ff279b7bfa}",
        "tidegate:1:a412a5f666e53660:{a412a5f666e536600e2cd6cda83c1853}:control",
    );
    assert_eq!(server.budgets(), [budget]);
    let mut budget = fields(&server, budget);
    // After the version, stamp and expiry come the times of writing, the pause and the booking.
    let times = [(5e6_f64, 7_u16), (3_605e6, 7), (0.0, 0)];
    let times =
        times.map(|(micros, nanos)| [&micros.to_le_bytes()[..], &nanos.to_le_bytes()].concat());
    assert_eq!(budget.remove("0").unwrap()[24..], times.concat());
    let states: Vec<_> = budget.iter().map(|(name, it)| (name.as_str(), doubles(it))).collect();
    let expected = [
        ("A", vec![1.0, 3.0]),
        ("B", vec![65e6, 3.0, 3.0, 0.0, 1.0, 1.0, 60e6]),
        ("B1", vec![60e6, 2.0]),
        ("C", vec![238.0, 438_912.0, 5e6, 0.0]),
    ];
    assert_eq!(states, expected);

    let control = fields(&server, control);
    let words = control["settings"].as_chunks().0.iter().map(|word| u64::from_le_bytes(*word));
    let window = [10, 1, 60_000_000_000, 10, 0];
    let bucket = [10, 1, 1_000_000_000, (1_u64 << 58).div_ceil(20), 0];
    let settings = [&[0, 0, 0, 3_605_000_000_007][..], &window, &window, &bucket].concat();
    assert_eq!(words.collect::<Vec<_>>(), settings);
    assert!(["version", "created", "declared"].iter().all(|field| control.contains_key(*field)));
}

#[test]
fn every_key_expires_but_not_while_it_owes() {
    let hourly = rate("1/hour");
    for (policy, least, most) in [
        (Policy::from(FixedWindow::new(hourly)), 0, 1),
        (SlidingWindow::new(hourly).into(), 1, 1),
        (SlidingLog::new(hourly).into(), 1, 1),
        (TokenBucket::new(hourly).into(), 1, 2),
        (LeakyBucket::new(hourly).into(), 1, 2),
        (WarmUp::new(hourly, 10 * HOUR).into(), 12, 26),
    ] {
        let server = Server::start();
        let limiter = open(&server.uri(), policy);
        assert!(limiter.peek("k").allowed() && limiter.allow_n("k", 0));
        limiter.reset("k").unwrap();
        assert_eq!(server.budgets(), [""; 0], "nothing was spent");
        assert!(limiter.allow("k"));
        let (budget, slack) = (&server.budgets()[0], Duration::from_secs(30));
        let kept = lifetime(&server, budget);
        assert!(kept + slack > least * HOUR && kept < most * HOUR + slack, "{policy}: {kept:?}");

        let years = 20_000 * HOUR;
        limiter.pause(years, "k").unwrap();
        limiter.pause_all(years).unwrap();
        assert!(server.keys().iter().all(|key| lifetime(&server, key) + slack > years));
    }
}

#[test]
fn an_idle_key_leaves() {
    let server = Server::start();
    assert!(open(&server.uri(), "1/50ms").allow("k"));
    eventually("it has left", || server.budgets().is_empty());
}

#[test]
fn a_lower_rate_keeps_a_drained_bucket_for_longer() {
    let server = Server::start();
    let limiter = open(&server.uri(), TokenBucket::new(rate("100/minute")));
    assert!(limiter.allow_n("k", 100));
    limiter.set_rate(&[rate("10/hour")]).unwrap();
    eventually("it is kept until full", || lifetime(&server, &server.budgets()[0]) > 9 * HOUR);
}

#[test]
fn a_long_log_is_exact_and_refunds_its_oldest_permit() {
    let server = Server::start();
    let limiter = open(&server.uri(), SlidingLog::new(rate("5000/hour")));
    let oldest = limiter.check("k");
    assert_eq!(admitted(&limiter, "k", 5_010), 4_999);
    oldest.settle(0).unwrap();
    assert_eq!(admitted(&limiter, "k", 3), 1);
}

#[test]
fn a_policy_that_doubles_cannot_hold_is_refused() {
    let uri = Server::stopped("").uri();
    for policy in [
        Policy::from(FixedWindow::new(rate("1,000,000,000,000,000/year"))),
        FixedWindow::new(rate("0.7/day")).into(),
        TokenBucket::new(rate("1/year")).burst(10).into(),
        LeakyBucket::new(rate("1/year")).capacity(10).into(),
        WarmUp::new(rate("1,000,000,000/s"), 1_000 * HOUR).into(),
    ] {
        assert!(KeyedLimiter::new(policy).is_ok(), "{policy}");
        let error = try_open(&uri, policy, OnStoreError::Local).unwrap_err();
        assert!(
            matches!(&error, Error::Invalid(it) if it.contains("Redis cannot hold")),
            "{error}"
        );
    }
}

/// On the server's clock such a bucket's credit has passed 64 bits.
#[test]
fn the_fastest_and_slowest_buckets_keep_their_rates() {
    let server = Server::start();
    for (text, burst) in [("50,000,000,000/second", 180_000_000_000_000), ("1/year", 5)] {
        let limiter = open(&server.uri(), TokenBucket::new(rate(text)).burst(burst));
        let refill = rate(text).period().mul_f64(burst as f64 / rate(text).count());
        assert!(limiter.allow_n("k", burst));
        let wait = limiter.check_n("k", burst).retry_after();
        assert!(wait <= refill && wait + Duration::from_secs(30) > refill, "{text}: {wait:?}");
    }
}
