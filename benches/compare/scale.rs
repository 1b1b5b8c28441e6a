//! How time and memory grow with the number of keys and the length of a log.

use std::{hint::black_box, time::Duration};

use governor::{Quota, RateLimiter};
use tidegate::*;

use crate::{harness::*, subjects};

/// A bucket so slow that every key still owes, and so deep that every call is admitted.
pub fn owing_bucket() -> (Policy, Quota) {
    let quota = subjects::scarce_quota().allow_burst(100_000.try_into().unwrap());
    (TokenBucket::new("1/hour".parse().unwrap()).burst(100_000).into(), quota)
}

pub fn uncapped(policy: Policy) -> KeyedLimiter {
    KeyedLimiter::builder(policy).max_memory(16 << 30).build().unwrap()
}

/// Full logs, whose every entry has a time of its own.
pub fn logs() {
    let [short, long] = [100, 10_000].map(|count| {
        let (clock, step) = (ManualClock::new(), Duration::from_micros(10));
        let log = SlidingLog::new(Rate::new(count, step * count as u32).unwrap());
        let limiter = Limiter::builder(log).clock(clock.clone()).build().unwrap();
        let admit = move |limiter: &Limiter| {
            clock.advance(step);
            limiter.allow()
        };
        assert!((0..count).all(|_| admit(&limiter)));
        (limiter, admit)
    });
    let [a, b, c, d] = medians([
        case(true, || long.1(&long.0)),
        case(true, || short.1(&short.0)),
        case(false, || long.0.check_n(5_000).allowed()),
        case(false, || short.0.check_n(50).allowed()),
    ]);
    row("Scale", "full log of 10,000, admitted", a).beside("log of 100", b).must(0.2).print();
    row("Scale", "full log of 10,000, half of it refused", c)
        .beside("log of 100", d)
        .must(0.2)
        .print();
}

pub fn keys() {
    for (count, label) in
        [(100_000, "100,000"), (1_000_000, "1,000,000"), (10_000_000, "10,000,000")]
    {
        let (keys, (policy, quota)) = (subjects::keys(count), owing_bucket());
        let (ours, theirs) = (uncapped(policy), RateLimiter::keyed(quota));
        let mut cases = [
            keyed(true, &keys, |key| ours.allow(key)),
            keyed(true, &keys, |key| theirs.check_key(key).is_ok()),
        ];
        let mut bytes = [0.0; 2];
        let first: [f64; 2] = std::array::from_fn(|which| {
            let before = resident();
            let took = cases[which](count);
            bytes[which] = (resident() - before) / count as f64;
            took.as_nanos() as f64 / count as f64
        });
        let [a, b, miss] = {
            let [ours, theirs] = cases;
            medians([ours, theirs, cache_misses(bytes[0] as usize * count)])
        };
        row("Scale", &format!("{label} keys that owe"), a).beside("governor", b).print();
        row("Scale", "the same", a).beside("one dependent load in as much memory", miss).print();
        row("Scale", "the same, first insertion", first[0]).beside("governor", first[1]).print();
        row("Memory", &format!("bucket, a key of {label}"), bytes[0]).unit("B").print();
    }
}

/// Follows a random cycle through this many bytes.
fn cache_misses(bytes: usize) -> Case<'static> {
    let mut next: Vec<usize> = (0..(bytes / size_of::<usize>()).max(2)).collect();
    for index in (1..next.len()).rev() {
        let random = (index as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        next.swap(index, (random ^ random >> 29) as usize % index);
    }
    let mut at = 0;
    case(true, move || {
        at = black_box(next[at]);
        true
    })
}

pub fn memory() {
    let window = Policy::from("100/hour".parse::<Rate>().unwrap());
    let grown = |work: &mut dyn FnMut()| {
        let before = resident();
        work();
        resident() - before
    };
    let mut unused = Vec::with_capacity(1_000);
    let bytes = grown(&mut || unused.resize_with(1_000, || Limiter::new(window).unwrap()));
    row("Memory", "an unused limiter", bytes / 1e3).unit("B").print();

    // A key's ring takes no memory until a second sub-window writes to it.
    let clock = ManualClock::new();
    let limiter =
        KeyedLimiter::builder(window).max_memory(16 << 30).clock(clock.clone()).build().unwrap();
    let bytes = grown(&mut || {
        for _ in 0..3 {
            assert!((0..1_000_000).all(|key| limiter.allow(key)));
            clock.advance(Duration::from_secs(600));
        }
    });
    row("Memory", "default window, a key of 1,000,000", bytes / 1e6).unit("B").print();

    let limiter = KeyedLimiter::builder(window).max_memory(8 << 20).build().unwrap();
    assert!(limiter.allow_n("blocked", 100));
    let mut mebibytes = 0.0;
    for million in 1..=3 {
        mebibytes +=
            grown(&mut || (0..1_000_000).for_each(|key| _ = limiter.allow((million, key))))
                / 1048576.0;
        row("Memory", &format!("8 MiB cap, after {million},000,000 one-off keys"), mebibytes)
            .unit("MiB")
            .print();
    }
    assert!(!limiter.allow("blocked"));
}

/// This process's resident bytes.
fn resident() -> f64 {
    let rollup =
        std::fs::read_to_string("/proc/self/smaps_rollup").expect("measuring memory needs Linux");
    let line = rollup.lines().find_map(|line| line.strip_prefix("Anonymous:")).unwrap();
    line.trim().trim_end_matches(" kB").parse::<f64>().unwrap() * 1024.0
}
