//! The keyed table under a cap.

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
    // At this cap the fourth level is the last, and half of the table.
    let bytes = 150 << 10;
    let ((limiter, _), slots) = (capped(TokenBucket::new(rate("9/hour")), bytes), bytes / 16);
    (0..2 * slots).for_each(|key| _ = limiter.allow(key));
    let held = 2 * slots - overflowed(&limiter);
    assert!((slots * 3 / 4..slots).contains(&held), "{held} keys in room for {slots}");
}
