//! How much memory a store takes, and what happens when there is no more.

use std::{fs, os::unix::fs::MetadataExt, time::Duration};

use tidegate::{KeyedLimiter, ManualClock};

use crate::support::*;

fn bytes_taken() -> u64 {
    fs::metadata(only_file()).unwrap().blocks() * 512
}

fn flood(limiter: &KeyedLimiter) {
    assert!((0..30_000).all(|key| admitted(limiter, key, 3) <= 2));
    assert!(limiter.stats().unwrap().overflowed > 0);
}

fn assert_exact(limiter: &KeyedLimiter, keys: u32) {
    assert!((0..keys).all(|key| admitted(limiter, key, 3) == 2));
    assert_eq!(limiter.stats().unwrap().overflowed, 0);
}

#[test]
fn two_hundred_default_limits_start_in_under_16_mb() {
    isolated(|| {
        for name in 0..200 {
            assert!(open("shm://app", &format!("route {name}"), "100/minute").allow("key"));
        }
        assert!(bytes_taken() < 16_000_000, "{}", bytes_taken());
    });
}

#[test]
fn a_flooded_limit_leaves_the_others_exact() {
    isolated(|| {
        let open = |name| builder("shm://app", name, "2/hour").max_memory(4 << 20).build().unwrap();
        let (earlier, flooded) = (open("earlier"), open("flooded"));
        assert!(flooded.allow_n("blocked", 2));
        flood(&flooded);
        assert!(!flooded.allow("blocked"));
        assert_exact(&earlier, 1_000);
        assert_exact(&open("later"), 500);
        assert!(bytes_taken() <= 4 << 20);
    });
}

#[test]
fn a_flooded_limit_leaves_room_on_a_small_file_system() {
    isolated_with_mounts(|| {
        mount(&base(), 4 << 20);
        flood(&open("shm://app", "flooded", "2/hour"));
        assert_exact(&open("shm://app", "other", "2/hour"), 1_000);
        assert_exact(&open("shm://another", "other", "2/hour"), 500);
    });
}

#[test]
fn ever_new_names_leave_room_for_the_keys_of_old_ones() {
    isolated(|| {
        let open = |name: u32| {
            builder("shm://app", &name.to_string(), "2/hour").max_memory(4 << 20).build()
        };
        let first = open(0).unwrap();
        let error = (1..1_000).find_map(|name| open(name).err()).unwrap();
        assert!(error.to_string().contains("no room for the limiter"), "{error}");
        assert_exact(&first, 1_000);
        assert!(!open(0).unwrap().allow(0));
    });
}

#[test]
fn the_creator_s_max_memory_binds_later_openers() {
    isolated(|| {
        builder("shm://app", "api", "2/hour").max_memory(256 << 10).build().unwrap();
        flood(&open("shm://app", "api", "2/hour"));
        assert!(bytes_taken() <= 256 << 10);
    });
}

#[test]
fn on_a_full_tmpfs_decisions_overflow_until_there_is_room() {
    isolated_with_mounts(|| {
        mount(&base(), 8 << 20);
        let clock = ManualClock::new();
        let open = |name, policy| builder("shm://app", name, policy).clock(clock.clone()).build();
        let limiters = policies().map(|(policy, limit)| (open("api", policy).unwrap(), limit));
        assert!(limiters[..3].iter().all(|(limiter, _)| limiter.allow("early")));
        let filler = fill(&base());

        for (limiter, limit) in &limiters {
            let counts: Vec<_> = (0..2_000).map(|key| admitted(limiter, key, 4) as u64).collect();
            assert_eq!(counts.iter().max(), Some(limit));
            assert!(limiter.stats().unwrap().overflowed > 0);
            limiter.pause(Duration::from_secs(1), "paused").unwrap();
        }
        assert!(limiters[..3].iter().all(|(limiter, _)| admitted(limiter, "early", 4) == 2));
        assert_eq!(warnings("no memory for more keys"), limiters.len());
        let error = open("new", policies()[0].0).unwrap_err();
        assert!(error.to_string().contains("no room"), "{error}");
        let error = builder("shm://new", "api", "1/hour").build().unwrap_err();
        assert!(error.to_string().contains("No space left"), "{error}");
        assert_eq!(files(&base()).len(), 1);

        fs::remove_file(filler).unwrap();
        clock.advance(Duration::from_secs(86_400));
        for (limiter, limit) in &limiters {
            assert!((0..500).all(|key| admitted(limiter, key, 4) as u64 == *limit));
        }
    });
}
