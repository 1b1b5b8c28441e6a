//! Memory: what keys and history take, and what happens under a cap.

use tidegate::*;

use crate::support::*;

fn capped(policy: impl IntoPolicies, bytes: u64) -> (KeyedLimiter, ManualClock) {
    let clock = ManualClock::new();
    (KeyedLimiter::builder(policy).max_memory(bytes).clock(clock.clone()).build().unwrap(), clock)
}

fn overflowed(limiter: &KeyedLimiter) -> u64 {
    limiter.stats().unwrap().overflowed
}

#[test]
fn a_blocked_key_stays_blocked_through_a_million_other_keys() {
    let (limiter, _) = capped("1/hour", LEAST_MEMORY);
    assert!(limiter.allow("blocked"));
    let admitted = (0..1_000_000).filter(|key| limiter.allow(key)).count();
    assert_eq!(limiter.check("blocked").retry_after(), secs(3_600));
    // Each admission needs a place of its own, and no place is smaller than this.
    assert!(admitted as u64 <= LEAST_MEMORY / 16, "{admitted}");
}

#[test]
fn no_key_of_a_flood_is_admitted_twice_even_once_there_is_room() {
    for policy in every_policy("1/hour") {
        let (limiter, clock) = capped(policy, LEAST_MEMORY);
        // These take the slots, and give them up early.
        let early: Vec<_> = (0..)
            .take_while(|_| overflowed(&limiter) == 0)
            .filter(|key| limiter.allow(key))
            .collect();
        clock.advance(secs(1));
        let admitted: Vec<_> = (10_000..20_000).filter(|key| limiter.allow(key)).collect();
        assert!(overflowed(&limiter) > 5_000 && !admitted.is_empty(), "{policy}");
        early.iter().for_each(|key| limiter.reset(key).unwrap());
        assert!(admitted.iter().all(|key| !limiter.allow(key)), "{policy}");
    }
}

#[test]
fn keys_that_owe_nothing_make_room_by_themselves() {
    for policy in every_policy("1/s") {
        let (limiter, clock) = capped(policy, LEAST_MEMORY);
        for key in 0..20_000 {
            assert!(limiter.allow(key), "{policy}");
            clock.advance(secs(1));
        }
        assert_eq!(overflowed(&limiter), 0, "{policy}");
    }
}

#[test]
fn a_full_table_holds_keys_in_most_of_its_memory() {
    let bytes = 150 << 10;
    let ((limiter, _), slots) = (capped(TokenBucket::new(rate("9/hour")), bytes), bytes / 16);
    (0..2 * slots).for_each(|key| _ = limiter.allow(key));
    let held = 2 * slots - overflowed(&limiter);
    assert!((slots * 3 / 4..slots).contains(&held), "{held} keys in room for {slots}");
}

#[test]
fn the_default_cap_holds_five_million_one_off_keys() {
    let (limiter, _) = keyed("5/minute");
    std::thread::scope(|scope| {
        for half in [0..2_500_000, 2_500_000..5_000_000] {
            scope.spawn(|| {
                assert!(half.into_iter().all(|key: u32| limiter.allow(key.to_le_bytes())))
            });
        }
    });
    assert_eq!(overflowed(&limiter), 0);
}

#[test]
fn paused_keys_never_hold_up_others_and_a_reset_ends_any_pause() {
    let (limiter, _) = keyed("5/minute");
    (0..300_000).for_each(|key| limiter.pause(secs(3_600), key).unwrap());
    assert!((300_000..302_000).all(|key| limiter.allow(key)));
    for key in (0..300_000).step_by(150) {
        assert!(!limiter.allow(key));
        limiter.reset(key).unwrap();
        assert!(limiter.allow(key));
    }
}

#[test]
fn a_stack_counts_the_refusals_that_come_from_overflow() {
    let (limiter, _) = capped("2/minute; 1/hour", LEAST_MEMORY);
    (0..20_000).for_each(|key| _ = limiter.allow(key));
    let before = overflowed(&limiter);
    let refused = (20_000..20_100).filter(|key| !limiter.allow(key)).count()
        + (20_100..20_200).filter(|key| !limiter.check(key).allowed()).count();
    assert!(refused > 0 && overflowed(&limiter) - before >= refused as u64);
}

#[test]
fn a_flooded_limiter_can_still_pause_its_flooders() {
    let (limiter, _) = capped("5/hour", 1 << 20);
    (0..100_000).for_each(|key| _ = limiter.allow(key));
    assert!(overflowed(&limiter) > 0);
    (0..100).for_each(|key| limiter.pause(secs(60), key).unwrap());
}

#[test]
fn an_even_caller_at_99_8_percent_of_a_bare_rate_is_never_refused() {
    for count in [1, 2, 7, 100, 499, 1_000, 30_011, 1_000_000] {
        let (limiter, clock) = unkeyed(Rate::new(count, secs(60)).unwrap());
        for call in 0..(count * 5 / 4).max(3_000) {
            clock.advance_to(secs(60).mul_f64(call as f64 / (0.998 * count as f64)));
            assert!(limiter.allow(), "call {call} at {count}/minute");
        }
    }
}

#[test]
fn ninety_nine_calls_a_day_never_reach_three_thousand_a_month() {
    let (limiter, clock) = keyed("3000/month");
    for call in 0..99 * 90 {
        clock.advance(secs(86_400) / 99);
        assert!(limiter.allow("customer"), "call {call}");
    }
}

#[test]
fn history_that_has_expired_serves_other_keys() {
    let (limiter, clock) = capped("10/minute", 256 << 10);
    for round in 0..20 {
        let keys = round * 100..round * 100 + 100;
        for _ in 0..10 {
            assert!(keys.clone().all(|key| limiter.allow(key)));
            clock.advance(secs(1));
        }
        clock.advance(secs(52));
        // Only a key with its whole history has exactly its first three permits back.
        assert!(keys.clone().all(|key| limiter.peek(key).remaining() == 3), "round {round}");
        clock.advance(secs(60));
    }
}

#[test]
fn history_gets_coarser_when_memory_is_short_and_every_key_keeps_its_own_budget() {
    let (limiter, clock) = capped("100/minute", LEAST_MEMORY);
    // Sixty a minute each, for more keys than could have a fine history.
    for second in 0..300 {
        assert!((0..60).all(|key| limiter.allow(key)), "second {second}");
        clock.advance(secs(1));
    }
    assert!((0..60).all(|key| passes(100, || limiter.allow(key)) <= 41));
    assert_eq!(overflowed(&limiter), 0);
}

#[test]
fn a_slowed_bucket_is_not_forgotten_at_the_time_when_it_would_have_been_full() {
    let (limiter, clock) = capped(TokenBucket::new(rate("100/minute")), LEAST_MEMORY);
    assert!(limiter.allow_n("drained", 100));
    limiter.set_rate(&[rate("1/minute")]).unwrap();
    clock.advance(secs(120));
    (0..20_000).for_each(|key| _ = limiter.allow(key));
    assert_eq!(limiter.peek("drained").remaining(), 2);
}

/// Lets half a day pass, in which other keys take every slot that the table thinks is free.
fn pass_half_a_day(limiter: &KeyedLimiter, clock: &ManualClock) {
    clock.advance(secs(43_190));
    (0..8_000).for_each(|key| _ = limiter.pause(secs(1), key));
    clock.advance(secs(10));
}

#[test]
fn a_key_that_keeps_calling_at_a_rate_of_zero_keeps_what_it_spent() {
    let (limiter, clock) = capped(TokenBucket::new(rate("100/minute")), LEAST_MEMORY);
    assert!(limiter.allow_n("drained", 90));
    limiter.set_rate(&[rate("0/minute")]).unwrap();
    for _ in 0..10 {
        pass_half_a_day(&limiter, &clock);
        assert!(!limiter.allow("drained"));
    }
    limiter.set_rate(&[rate("100/minute")]).unwrap();
    assert_eq!(limiter.peek("drained").remaining(), 10);
}

#[test]
fn a_refused_key_keeps_a_deep_debt_for_as_long_as_a_lower_rate_needs() {
    let (limiter, clock) = capped(TokenBucket::new(rate("100/hour")), LEAST_MEMORY);
    limiter.check("deep").settle(1_100).unwrap();
    limiter.set_rate(&[rate("10/hour")]).unwrap();
    for _ in 0..8 {
        pass_half_a_day(&limiter, &clock);
        assert!(!limiter.allow("deep"));
    }
    // 96 hours have paid off 960 of the 1,000 that it was below empty.
    assert_eq!(limiter.peek("deep").retry_after().as_secs_f64().round(), 41.0 * 360.0);
}

#[test]
fn a_key_that_keeps_calling_at_a_rate_of_zero_stays_warm() {
    let (limiter, clock) = capped(WarmUp::new(rate("10/second"), secs(2)), LEAST_MEMORY);
    let turn = || limiter.acquire("warm", None).unwrap().reset_after();
    let (cold, warm) = (turn(), (0..40).map(|_| turn()).min().unwrap());
    assert!(warm < cold / 2, "{warm:?} and {cold:?}");
    limiter.set_rate(&[rate("0/second")]).unwrap();
    for _ in 0..10 {
        pass_half_a_day(&limiter, &clock);
        assert!(!limiter.allow("warm"));
    }
    limiter.set_rate(&[rate("10/second")]).unwrap();
    assert!(turn().abs_diff(warm) < warm / 100);
}
