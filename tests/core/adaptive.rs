//! Following a provider's capacity.

use tidegate::*;

use crate::support::*;

fn steered(policy: impl IntoPolicies, floor: &str) -> (Adaptive, Limiter, ManualClock) {
    let (limiter, clock) = unkeyed(policy);
    (Adaptive::new(limiter.clone(), &Rate::parse_all(floor).unwrap()).unwrap(), limiter, clock)
}

fn count(limiter: &Limiter) -> f64 {
    limiter.rates().unwrap()[0].count()
}

#[test]
fn a_volley_of_failures_cuts_the_rate_once_and_pauses() {
    let (adaptive, limiter, clock) = steered("100/s; 1000/minute", "1/s; 1/minute");
    for _ in 0..50 {
        adaptive.overloaded(Some(secs(2))).unwrap();
        clock.advance(ms(10));
    }
    assert_eq!(limiter.rates().unwrap(), [rate("50/s"), rate("500/minute")]);
    assert_eq!(limiter.peek().retry_after(), ms(1_990));
}

#[test]
fn the_rate_falls_to_the_floor_and_climbs_back_to_the_declared_one() {
    for policy in every_policy("100/s") {
        let (adaptive, limiter, clock) = steered(policy, "420/minute");
        for _ in 0..10 {
            adaptive.overloaded(None).unwrap();
            clock.advance(secs(2));
        }
        assert_eq!(count(&limiter), 7.0, "{policy}");
        let climb = (0..40).map(|_| {
            adaptive.succeeded().unwrap();
            clock.advance(secs(1));
            count(&limiter)
        });
        let climb: Vec<_> = climb.collect();
        assert!(climb.is_sorted() && climb[0] < 20.0, "{policy}: {climb:?}");
        assert_eq!(climb[39], 100.0, "{policy}");
    }
}

#[test]
fn a_rate_that_was_set_to_zero_stays_there() {
    let (adaptive, limiter, clock) = steered("100/s", "10/s");
    limiter.set_rate(&[rate("0/s")]).unwrap();
    adaptive.overloaded(None).unwrap();
    clock.advance(secs(60));
    adaptive.succeeded().unwrap();
    assert_eq!(count(&limiter), 0.0);
}

#[test]
fn a_floor_out_of_range_is_refused() {
    let (limiter, _) = unkeyed(TokenBucket::new(rate("100/s")));
    for floor in ["0/s", "101/s", "1/minute", "1/s; 1/s"] {
        let error = Adaptive::new(limiter.clone(), &Rate::parse_all(floor).unwrap()).unwrap_err();
        assert!(error.to_string().contains("floor"), "{error}");
    }
}

#[test]
fn overload_never_raises_a_rate_that_was_set_below_the_floor() {
    let (adaptive, limiter, _) = steered("100/s", "10/s");
    limiter.set_rate(&[rate("2/s")]).unwrap();
    adaptive.overloaded(None).unwrap();
    assert_eq!(count(&limiter), 2.0);
}
