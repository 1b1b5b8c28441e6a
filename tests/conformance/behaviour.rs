//! What users can rely on, whatever the store.

use std::{thread, time::Duration};

use tidegate::*;

use crate::{
    server::eventually,
    stores::{Store, behaviours},
};

const SECOND: Duration = Duration::from_secs(1);
pub const HOUR: Duration = Duration::from_secs(3_600);

pub fn rate(text: &str) -> Rate {
    text.parse().unwrap()
}

/// The policies that admit a whole period's count at once.
pub fn bursty(text: &str) -> [Policy; 4] {
    let rate = rate(text);
    [
        FixedWindow::new(rate).into(),
        SlidingWindow::new(rate).into(),
        SlidingLog::new(rate).into(),
        TokenBucket::new(rate).into(),
    ]
}

pub fn every_policy(text: &str) -> Vec<Policy> {
    let paced = [LeakyBucket::new(rate(text)).into(), WarmUp::new(rate(text), HOUR).into()];
    bursty(text).into_iter().chain(paced).collect()
}

pub fn admitted(limiter: &KeyedLimiter, key: &str, calls: usize) -> usize {
    let limiter = crate::transports::Caller::from(limiter.clone());
    let decisions = (0..calls).map(|_| limiter.check(key));
    decisions.inspect(|it| assert!(!it.degraded(), "{it:?}")).filter(Decision::allowed).count()
}

behaviours! {
    fn threads_on_the_real_clock_admit_exactly_the_limit(store) {
        for policy in bursty("100/year") {
            let limiters = store.pair(policy);
            let total: usize = thread::scope(|scope| {
                let sharers = limiters.iter().cycle().take(4);
                let threads = sharers.map(|it| scope.spawn(|| admitted(it, "k", 60)));
                let threads: Vec<_> = threads.collect();
                threads.into_iter().map(|thread| thread.join().unwrap()).sum()
            });
            assert_eq!(total, 100, "{policy}");
        }
    }

    fn odd_keys_and_no_key_each_have_a_budget(store) {
        let (limiter, _) = store.manual("1/hour");
        let long = "k".repeat(100_000);
        let keys = ["", "{", "}", "{}", "{a}b", "{a}c", "*", "a\r\nb", "\0", "é", &long];
        for expected in [true, false] {
            assert_eq!(limiter.allow(None::<&str>), expected);
            keys.iter().for_each(|key| assert_eq!(limiter.allow(key), expected, "{key:.9}"));
        }
    }

    fn retry_after_is_when_the_call_passes_and_not_before(store) {
        for policy in every_policy("7/minute") {
            let (limiter, clock) = store.manual(policy);
            for _ in 0..3 {
                clock.advance(Duration::from_micros(1_234_567));
                while limiter.allow("k") {}
                clock.advance(limiter.check("k").retry_after() - Duration::from_nanos(1));
                assert!(!limiter.allow("k"), "{policy}");
                clock.advance(Duration::from_nanos(1));
                assert!(limiter.allow("k"), "{policy}");
            }
        }
    }

    fn a_stack_is_charged_wholly_or_not_at_all(store) {
        let (limiter, _) = store.manual("5/day; 1/minute");
        assert_eq!(admitted(&limiter, "k", 5), 1);
        let left: Vec<_> = limiter.peek("k").limits().map(|it| it.remaining).collect();
        assert_eq!(left, [4, 0]);
        assert!(limiter.allow_n("k", [4, 0]) && !limiter.allow_n("k", [1, 0]));
    }

    fn a_pause_leaves_a_slowed_bucket_its_debt(store) {
        let per_day = |count| Rate::new(count, Duration::from_secs(86_400)).unwrap();
        let (limiter, clock) = store.manual(TokenBucket::new(per_day(24)).burst(1));
        assert!(limiter.check("k").allowed());
        limiter.set_rate(&[per_day(1)]).unwrap();
        clock.advance(Duration::from_secs(12 * 3_600));
        assert!(!limiter.check("k").allowed());
        limiter.pause(Duration::from_secs(1), "k").unwrap();
        clock.advance(Duration::from_secs(2));
        assert!(!limiter.check("k").allowed());
    }

    fn peeking_and_a_cost_of_zero_spend_nothing(store) {
        for policy in every_policy("1/hour") {
            let (limiter, _) = store.manual(policy);
            assert!(limiter.peek("k").allowed() && limiter.allow_n("k", 0), "{policy}");
            assert_eq!(admitted(&limiter, "k", 2), 1, "{policy}");
            assert!(!limiter.peek("k").allowed() && limiter.allow_n("k", 0), "{policy}");
        }
    }

    fn what_can_never_fit_is_refused_for_ever(store) {
        let cases = bursty("5/second").map(|policy| (policy, 6)).into_iter();
        let cases = cases.chain(every_policy("5/second").into_iter().map(|it| (it, u64::MAX)));
        for (policy, cost) in cases.chain(every_policy("0/second").into_iter().map(|it| (it, 1))) {
            let (limiter, _) = store.manual(policy);
            assert_eq!(limiter.check_n("k", cost).retry_after(), Duration::MAX, "{policy}");
            assert!(matches!(limiter.acquire_n("k", cost, None), Err(Error::RateLimited(_))));
        }
    }

    fn waiters_and_reservations_are_paced(store) {
        let (limiter, clock) = store.manual(LeakyBucket::new(rate("2/second")).capacity(3));
        (0..3).for_each(|_| drop(limiter.acquire("k", None).unwrap()));
        assert_eq!(clock.now(), SECOND);
        let delays = (0..3).map(|_| limiter.reserve("k", None).ok().map(|turn| turn.delay()));
        assert_eq!(delays.collect::<Vec<_>>(), [Some(SECOND / 2), Some(SECOND), None]);
    }

    fn a_warm_up_reaches_its_rate_and_cools_when_idle(store) {
        let (limiter, clock) = store.manual(WarmUp::new(rate("10/second"), SECOND));
        let gap = || limiter.acquire("k", None).unwrap().reset_after().as_millis();
        let gaps: Vec<_> = (0..7).map(|_| gap()).collect();
        assert_eq!(gaps, [280, 240, 200, 160, 120, 100, 100]);
        clock.advance(2 * SECOND);
        assert_eq!(gap(), 280);
    }

    fn settling_returns_a_surplus_and_charges_an_excess(store) {
        for policy in bursty("100/hour") {
            let (limiter, _) = store.manual(policy);
            let decision = limiter.check_n("k", 100);
            assert!(!limiter.allow("k"));
            decision.settle(30).unwrap();
            assert_eq!(limiter.peek("k").remaining(), 70, "{policy}");
            limiter.check("k").settle(90).unwrap();
            assert!(!limiter.allow("k"), "{policy}");
        }
    }

    fn a_refund_that_is_late_or_follows_a_reset_mints_nothing(store) {
        for policy in bursty("10/hour") {
            let (limiter, clock) = store.manual(policy);
            let forget: [&dyn Fn(); 3] = [
                &|| clock.advance(HOUR),
                &|| limiter.reset("k").unwrap(),
                &|| limiter.reset_all().unwrap(),
            ];
            for forget in forget {
                limiter.reset("k").unwrap();
                let old = limiter.check_n("k", 10);
                forget();
                assert!(limiter.allow_n("k", 10), "{policy}");
                old.settle(0).unwrap();
                assert!(!limiter.allow("k"), "{policy}");
            }
        }
    }

    fn pauses_end_at_the_latest_and_hold_only_their_key(store) {
        let (limiter, clock) = store.manual("100/hour");
        limiter.pause(5 * SECOND, "k").unwrap();
        limiter.pause(SECOND, "k").unwrap();
        assert_eq!(limiter.check("k").retry_after(), 5 * SECOND);
        assert!(limiter.allow("other"));
        limiter.pause_all(2 * SECOND).unwrap();
        assert_eq!(limiter.check("other").retry_after(), 2 * SECOND);
        clock.advance(2 * SECOND);
        assert!(limiter.allow("other") && !limiter.allow("k"));
        limiter.reset("k").unwrap();
        assert!(limiter.allow("k"));
        limiter.pause(Duration::MAX, "k").unwrap();
        limiter.pause_all(Duration::MAX).unwrap();
        assert!(!limiter.allow("other"));
        limiter.reset_all().unwrap();
        assert!(limiter.allow("k"));
    }

    fn a_new_rate_is_no_fresh_burst(store) {
        for policy in bursty("10/hour") {
            let (limiter, clock) = store.manual(policy);
            clock.advance(HOUR / 2);
            assert_eq!(admitted(&limiter, "k", 12), 10);
            for text in ["5/hour", "0/hour", "10/hour"] {
                limiter.set_rate(&[rate(text)]).unwrap();
                assert_eq!(limiter.rates().unwrap(), [rate(text)]);
                assert!(!limiter.allow("k"), "{policy} at {text}");
            }
            assert!(matches!(limiter.set_rate(&[rate("99999/hour")]), Err(Error::Invalid(_))));
            assert_eq!(limiter.rates().unwrap(), [rate("10/hour")]);
        }
    }

    fn sharers_see_each_others_spending_and_controls(store) {
        let [one, other] = store.pair("5/hour");
        assert!(one.allow_n("k", 3));
        assert_eq!(other.peek("k").remaining(), 2);
        other.reset("k").unwrap();
        assert_eq!(admitted(&one, "k", 6), 5);

        // Nothing takes over a second to arrive, and a slow machine only waits longer.
        other.reset_all().unwrap();
        thread::sleep(SECOND);
        assert_eq!(one.check("k").remaining(), 4);
        other.set_rate(&[rate("2/hour")]).unwrap();
        other.pause_all(HOUR).unwrap();
        thread::sleep(SECOND);
        let refusal = one.check("new");
        assert!(refusal.limit() == 2 && refusal.retry_after() > HOUR / 2, "{refusal:?}");
    }

    fn stats_cover_every_sharer(store) {
        let [one, other] = store.pair("3/hour");
        assert_eq!(admitted(&one, "k", 2) + admitted(&other, "k", 5), 3);
        drop(one.peek("k"));
        eventually("the counts agree", || {
            let stats = one.stats().unwrap();
            (stats.allowed, stats.refused, stats.degraded) == (3, 4, 0)
        });
    }

    fn another_name_or_period_is_another_budget(store) {
        let limiters = [store.real("1/hour"), store.real("1/hour")];
        assert!(limiters.iter().all(|limiter| limiter.allow("k")));
        let declared = ["1/hour", "1/day"].map(|it| store.builder("same", it).build().unwrap());
        assert!(declared.iter().all(|limiter| limiter.allow("k")));
    }
}
