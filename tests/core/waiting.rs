//! Blocking waits. Those that need a line run on the real clock, with periods so long that only a
//! refund or a reset releases anyone.

use std::{
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use tidegate::*;

use crate::support::*;

#[track_caller]
fn refusal(result: Result<Decision>) -> Decision {
    match result {
        Err(Error::RateLimited(refusal)) => *refusal,
        other => panic!("expected a refusal, not {other:?}"),
    }
}

/// Starts a waiter, and returns once it is in line. That shows in the wait that a newcomer is
/// quoted, which each waiter here lengthens by most of an hour at least.
fn join_line(limiter: &KeyedLimiter, cost: u64) -> JoinHandle<Decision> {
    let quote = || refusal(limiter.acquire("key", Some(Duration::ZERO))).retry_after();
    let (before, clone) = (quote(), limiter.clone());
    let waiter = thread::spawn(move || clone.acquire_n("key", cost, None).unwrap());
    eventually(|| quote() > before + secs(1_800));
    waiter
}

#[track_caller]
fn eventually(is_so: impl Fn() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed() < secs(30), "it never happened");
        thread::sleep(ms(1));
    }
}

fn drained_bucket(burst: u64) -> KeyedLimiter {
    let limiter = KeyedLimiter::new(TokenBucket::new(rate("1/hour")).burst(burst)).unwrap();
    assert!(limiter.allow_n("key", burst));
    limiter
}

#[test]
fn waiters_are_served_in_order_so_a_large_cost_is_not_starved() {
    let limiter = drained_bucket(4);
    // No two neighbours fit in the bucket together.
    let mut line = Vec::from([4, 1, 4, 2, 3].map(|cost| join_line(&limiter, cost)));
    while !line.is_empty() {
        limiter.reset("key").unwrap();
        eventually(|| line.iter().any(JoinHandle::is_finished));
        assert!(line[1..].iter().all(|later| !later.is_finished()));
        assert!(line.remove(0).join().unwrap().allowed());
    }
}

#[test]
fn a_waiting_key_holds_up_no_other() {
    let limiter = drained_bucket(1);
    let waiter = join_line(&limiter, 1);
    assert!(limiter.acquire("other", Some(Duration::ZERO)).is_ok());
    assert!(!waiter.is_finished());
    limiter.reset_all().unwrap();
    assert!(waiter.join().unwrap().allowed());
}

#[test]
fn a_refund_releases_a_waiter() {
    let limiter = KeyedLimiter::new("1/hour").unwrap();
    let admission = limiter.check("key");
    let waiter = join_line(&limiter, 1);
    admission.settle(0).unwrap();
    eventually(|| waiter.is_finished());
    assert!(!limiter.allow("key"));
}

#[test]
fn a_wait_known_to_outlast_its_timeout_fails_at_once_and_uncharged() {
    let (limiter, clock) = unkeyed("1/month");
    assert!(limiter.allow());
    let month = refusal(limiter.acquire(Some(secs(5)))).retry_after();
    assert_eq!((month, clock.now()), (secs(30 * 86_400), Duration::ZERO));
    limiter.acquire(Some(month)).unwrap();
    assert_eq!(clock.now(), month);
}

#[test]
fn a_timeout_counts_the_waiters_ahead() {
    let limiter = drained_bucket(1);
    let waiter = join_line(&limiter, 1);
    let wait = refusal(limiter.acquire("key", Some(secs(5_400)))).retry_after();
    assert!((secs(7_000)..=secs(7_200)).contains(&wait), "{wait:?}");
    limiter.reset("key").unwrap();
    assert!(waiter.join().unwrap().allowed());
}

#[test]
fn a_full_leaky_bucket_refuses_the_next_waiter() {
    let limiter = KeyedLimiter::new(LeakyBucket::new(rate("1/hour")).capacity(3)).unwrap();
    assert!(limiter.allow("key"));
    // The turn in progress is now less than a whole token, and so takes no room.
    thread::sleep(ms(1));
    let line = [1, 2].map(|cost| join_line(&limiter, cost));
    assert!(refusal(limiter.acquire("key", None)).retry_after() > secs(3_000));
    for waiter in line {
        limiter.reset("key").unwrap();
        assert!(waiter.join().unwrap().allowed());
    }
}

#[test]
fn a_window_saturated_by_waiters_never_releases_three_in_a_period() {
    let (limiter, clock) = unkeyed("2 per 10 seconds");
    let release = |call: u64| {
        clock.advance(ms(call * 37 % 900));
        limiter.acquire(None).unwrap();
        clock.now()
    };
    let times: Vec<_> = (0..200).map(release).collect();
    assert!(times.windows(3).all(|three| three[2] - three[0] >= secs(10)));
    assert!(times[199] < secs(1_050));
}

#[test]
fn threads_waiting_on_the_real_clock_are_never_released_early() {
    let (limiter, start) = (Limiter::new("2/50ms").unwrap(), Instant::now());
    let wait = || limiter.acquire(None).map(|_| start.elapsed()).unwrap();
    let mut times =
        thread::scope(|scope| [(); 8].map(|()| scope.spawn(wait)).map(|it| it.join().unwrap()));
    times.sort();
    for (turn, time) in (0..).zip(times) {
        assert!(time + Duration::from_micros(10) >= ms(turn / 2 * 50), "{times:?}");
    }
}
