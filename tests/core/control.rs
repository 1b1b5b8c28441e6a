//! Settling, pausing, resetting and changing the rate.

use std::time::Duration;

use tidegate::*;

use crate::support::*;

#[test]
fn a_drained_limit_has_nothing_available_after_its_rate_changes() {
    let (limiter, _) = unkeyed(TokenBucket::new(rate("10/s")));
    assert!(limiter.allow_n(10));
    for new in ["1000/s", "1/s", "0/s", "10/s"] {
        limiter.set_rate(&[rate(new)]).unwrap();
        let peek = limiter.peek();
        assert_eq!((peek.allowed(), peek.remaining(), peek.limit()), (false, 0, 10), "{new}");
    }
}

#[test]
fn a_rate_out_of_range_changes_no_limit_of_the_stack() {
    let declared = [rate("100/s"), rate("10/minute"), rate("5/hour")];
    let (limiter, _) = unkeyed([
        Policy::from(TokenBucket::new(declared[0])),
        SlidingWindow::new(declared[1]).into(),
        SlidingLog::new(declared[2]).into(),
    ]);
    for rates in [
        "100001/s; 5/minute; 1/hour",
        "1/11s; 5/minute; 1/hour",
        "50/s; 161/minute; 1/hour",
        "50/s; 5/second; 1/hour",
        "50/s; 2.5/minute; 1/hour",
        "50/s; 5/minute; 6/hour",
        "50/s; 5/minute",
    ] {
        let result = limiter.set_rate(&Rate::parse_all(rates).unwrap());
        assert!(matches!(result, Err(Error::Invalid(_))), "{rates}");
        assert_eq!(limiter.rates().unwrap(), declared);
    }
    let edges = Rate::parse_all("100000/s; 160/minute; 0/hour").unwrap();
    limiter.set_rate(&edges).unwrap();
    assert_eq!(limiter.rates().unwrap(), edges);
}

#[test]
fn a_warm_up_that_is_polled_soon_passes_every_poll() {
    let (limiter, clock) = unkeyed(WarmUp::new(rate("10/s"), ms(500)));
    let poll = || {
        let allowed = limiter.allow();
        clock.advance(ms(120));
        allowed
    };
    assert!(passes(10, poll) < 10);
    assert_eq!(passes(100, poll), 100);
}

#[test]
fn a_settled_warm_up_paces_as_if_the_true_cost_had_been_known() {
    let policy = WarmUp::new(rate("10/s"), secs(4));
    for true_cost in [0, 1, 7, 30] {
        let ((settled, _), (known, _)) = (unkeyed(policy), unkeyed(policy));
        settled.check_n(20).settle(true_cost).unwrap();
        assert!(known.allow_n(true_cost));
        for _ in 0..40 {
            let [settled, known] = [&settled, &known].map(|it| it.reserve(None).unwrap().delay());
            assert!(settled.abs_diff(known) < Duration::from_micros(5), "{settled:?} {known:?}");
        }
    }
}

#[test]
fn an_excess_is_charged_past_the_limit_and_waited_off() {
    let (limiter, _) = unkeyed(TokenBucket::new(rate("10/s")));
    limiter.check().settle(30).unwrap();
    assert_eq!(limiter.peek().retry_after(), ms(2_100));
}

#[test]
fn a_refund_after_a_reset_mints_nothing() {
    for policy in every_policy("1/hour") {
        let (limiter, _) = keyed(policy);
        let forgiven = limiter.check("key");
        limiter.reset("key").unwrap();
        assert!(limiter.allow("key"));
        forgiven.settle(0).unwrap();
        assert!(!limiter.allow("key"), "{policy}");
    }
}

#[test]
fn calls_that_are_each_refunded_never_use_up_a_limit() {
    for policy in every_policy("3/minute") {
        let (limiter, clock) = keyed(policy);
        for _ in 0..200 {
            limiter.check("key").settle(0).unwrap();
            clock.advance(ms(700));
        }
        assert_eq!(limiter.peek("key").remaining(), limiter.peek("other").remaining(), "{policy}");
    }
}

#[test]
fn overlapping_pauses_end_at_the_latest_and_spare_other_keys() {
    let (limiter, _) = keyed("10/s");
    limiter.pause(secs(9), "alice").unwrap();
    limiter.pause(secs(2), "alice").unwrap();
    assert!(limiter.allow("bob") && limiter.allow(NO_KEY));
    limiter.pause_all(secs(5)).unwrap();
    assert_eq!(limiter.peek("alice").retry_after(), secs(9));
    assert_eq!(limiter.peek("bob").retry_after(), secs(5));
}

#[test]
fn a_refund_after_the_key_has_lost_its_slot_mints_nothing() {
    for policy in bursting("5/s") {
        let (limiter, clock) = keyed(policy);
        let late: Vec<_> = (0..20).map(|key| limiter.check_n(key, 5)).collect();
        clock.advance(secs(2));
        (100..2_000).for_each(|stranger| assert!(limiter.allow(stranger)));
        for (key, admission) in late.into_iter().enumerate() {
            assert!(limiter.allow_n(key, 5));
            admission.settle(0).unwrap();
            assert!(!limiter.allow(key), "{policy}");
        }
    }
}

#[test]
fn a_pause_does_not_fill_a_leaky_buckets_queue() {
    let (limiter, clock) = unkeyed(LeakyBucket::new(rate("10/s")).capacity(5));
    limiter.pause(secs(3)).unwrap();
    assert!(!limiter.allow());
    limiter.acquire(None).unwrap();
    assert_eq!(clock.now(), secs(3));
}

#[test]
fn a_refund_is_untouched_by_other_keys_resets_and_reservations() {
    let bucket = TokenBucket::new("10/hour".parse().unwrap());
    let limiter = KeyedLimiter::builder(bucket).clock(ManualClock::new()).build().unwrap();
    let admission = limiter.check_n("mine", 10);
    for other in 0..500 {
        limiter.reset(other).unwrap();
        assert!(limiter.allow_n(other, 10));
        assert!(!limiter.reserve_n(other, 10, None).unwrap().delay().is_zero());
    }
    admission.settle(0).unwrap();
    assert_eq!(limiter.peek("mine").remaining(), 10);
}
