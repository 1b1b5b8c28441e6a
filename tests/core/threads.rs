//! Real threads, racing.

use std::{sync::Barrier, thread};

use tidegate::*;

use crate::support::*;

/// Starts the threads together, and adds up what they return.
fn race(threads: usize, work: impl Fn(usize) -> usize + Sync) -> usize {
    let (start, work) = (&Barrier::new(threads), &work);
    thread::scope(|scope| {
        let run = |number| {
            scope.spawn(move || {
                start.wait();
                work(number)
            })
        };
        let running: Vec<_> = (0..threads).map(run).collect();
        running.into_iter().map(|thread| thread.join().unwrap()).sum()
    })
}

#[test]
fn eight_threads_are_admitted_exactly_the_limit() {
    // Periods so long that the real clock adds nothing.
    for policy in bursting("1000/year").into_iter().chain([rate("1000/hour").into()]) {
        let limiter = Limiter::new(policy).unwrap();
        assert_eq!(race(8, |_| passes(250, || limiter.allow())), 1_000, "{policy}");
        let stats = limiter.stats().unwrap();
        assert_eq!((stats.allowed, stats.refused), (1_000, 1_000));
    }
}

#[test]
fn eight_threads_are_admitted_exactly_the_limit_on_each_of_ten_thousand_new_keys() {
    // Each thread asks for a quarter of a key's limit, in parts, so twice the limit is asked for.
    let limiter = KeyedLimiter::new("1000/hour").unwrap();
    let admitted = race(8, |_| (0..10_000).map(|key| passes(5, || limiter.allow_n(key, 50))).sum());
    assert_eq!(admitted * 50, 1_000 * 10_000);
    // With that total, no key had more unless another had less.
    assert!((0..10_000).all(|key| limiter.peek(key).remaining() == 0));
}

#[test]
fn racing_threads_never_pass_the_tighter_of_stacked_limits() {
    let (limiter, _) = keyed("50/day; 20/hour");
    let admitted = race(8, |_| (0..500).map(|key| passes(5, || limiter.allow(key))).sum());
    assert_eq!(admitted, 20 * 500);
    assert!((0..500).all(|key| limiter.peek(key).limits().map(|it| it.remaining).eq([30, 0])));
}

#[test]
fn threads_that_add_across_roll_overs_all_count() {
    for policy in [Policy::from(rate("1000/hour")), SlidingLog::new(rate("1000/hour")).into()] {
        let (limiter, clock) = keyed(policy);
        let call = || {
            clock.advance(secs(4));
            limiter.allow("key")
        };
        assert_eq!(race(2, |_| passes(400, call)), 800);
        assert_eq!(limiter.peek("key").remaining(), 200);
    }
}

#[test]
fn two_threads_far_below_a_billion_a_second_are_never_refused() {
    let limiter = Limiter::new(TokenBucket::new(rate("1,000,000,001/s"))).unwrap();
    assert_eq!(race(2, |_| passes(100_000, || limiter.allow())), 200_000);
}

#[test]
fn threads_that_keep_reusing_slots_admit_each_key_once_a_period() {
    for policy in bursting("1/s") {
        let (limiter, clock) = keyed(policy);
        for round in 0..20 {
            let keys = round * 100..round * 100 + 300;
            let admitted = race(4, |_| keys.clone().filter(|key| limiter.allow(key)).count());
            assert_eq!(admitted, 300, "{policy}");
            clock.advance(secs(1));
        }
    }
}

#[cfg(unix)]
#[test]
fn a_child_forked_among_calls_and_waiters_never_hangs() {
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

    let limiter = KeyedLimiter::new(LeakyBucket::new(rate("5000/s"))).unwrap();
    let done = AtomicBool::new(false);
    let fork = || {
        // SAFETY: the child only uses the limiter and the allocator, which is made ready for
        // `fork`, and leaves without running destructors. The alarm ends it if it hangs.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::alarm(20);
                let served = (0..3).all(|_| limiter.acquire("key", None).is_ok());
                libc::_exit(i32::from(!(served && limiter.allow("new"))));
            }
            let mut status = -1;
            libc::waitpid(child, &mut status, 0);
            status == 0
        }
    };
    let healthy = race(4, |number| {
        if number == 0 {
            let healthy = passes(20, fork);
            done.store(true, Relaxed);
            return healthy;
        }
        for stranger in (0..50_000).take_while(|_| !done.load(Relaxed)) {
            _ = limiter.allow(stranger);
            limiter.acquire("key", None).unwrap();
        }
        0
    });
    assert_eq!(healthy, 20);
}
