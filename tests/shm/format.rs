//! The file format. Processes of different releases share files, so whatever changes a number here
//! needs a new format version.

#![cfg(all(target_pointer_width = "64", any(target_arch = "x86_64", target_arch = "aarch64")))]

use std::{fs, os::unix::fs::MetadataExt, time::Duration};

use tidegate::ManualClock;

use crate::support::*;

#[test]
fn the_name_header_and_record_are_as_documented() {
    isolated(|| {
        builder("shm://My-App", "api", "100/minute").max_memory(1 << 20).build().unwrap();
        let (path, boot) = (only_file(), fs::read("/proc/sys/kernel/random/boot_id").unwrap());
        let (words, boot) = (words(&path), rapidhash::v3::rapidhash_v3(&boot));

        assert!(path.ends_with(format!("{boot:016x}-my-app.store")), "{path:?}");
        let mode = |path| fs::metadata(path).unwrap().mode() & 0o777;
        assert_eq!((mode(path.parent().unwrap()), mode(&path)), (0o700, 0o600));
        assert_eq!(words[0].to_ne_bytes(), *b"tidegate");
        assert_eq!(words[1..5], [1, checksum(&words[3..47]), 1 << 20, boot]);
        assert!(words[7..15].iter().all(|seed| *seed != 0));
        assert_eq!(words[64..66], [8192, 8192]);

        let record = &words[only_record(&words)..][..13];
        assert_eq!(record[..3], [checksum(&record[1..]), 0, 4096]);
        let name = u64::from_ne_bytes(*b"api\0\0\0\0\0");
        assert_eq!(record[4..], [3, 1, 2, 100, 1, 60_000_000_000, 20, 0, name]);
        assert_eq!(words[128..512].iter().position(|list| *list != 0), Some(151));
    });
}

/// The same calls under the same seed leave the same bytes. That pins the key hash, where keys
/// land, and what each state means.
#[test]
fn blocks_tables_and_the_key_hash_are_pinned() {
    /// Which stripe counts the calls depends on the process, so that word is left out.
    const CALLS: u64 = 211;
    const PINNED: [(u64, u64); 6] = [
        (4480, 1537481923633756359),
        (5480, 13921501690033488889),
        (5376, 12112409233413351513),
        (4480, 8025075453524118),
        (4480, 10512050363402588033),
        (4736, 16924348924337623258),
    ];

    isolated(|| {
        let found = policies().map(|(policy, _)| {
            drop(open("shm://app", "api", policy));
            let path = only_file();
            edit_header(&path, |header| {
                let mut random = Random(1);
                header[7..15].fill_with(|| random.below(u64::MAX));
            });

            let clock = ManualClock::new();
            let limiter = builder("shm://app", "api", policy).clock(clock.clone()).build().unwrap();
            for call in 0..CALLS {
                // Some keys come back later, and there are keys of every length that the hash tells apart.
                let key = (call > 0).then(|| "k".repeat(call as usize % 140));
                assert!(limiter.allow(key), "{policy}, call {call}");
                clock.advance(Duration::from_secs(if call == 139 { 3_400 } else { 1 }));
            }
            limiter.set_rate(&["2/hour".parse().unwrap()]).unwrap();
            limiter.pause(Duration::from_secs(1), "k").unwrap();
            limiter.reset("kk").unwrap();

            let mut words = words(&path);
            fs::remove_file(path).unwrap();
            drop(limiter);
            words.iter_mut().filter(|word| **word == CALLS).for_each(|word| *word = 0);
            (words[only_record(&words) + 3], checksum(&words[64..]))
        });
        assert_eq!(found, PINNED, "each policy's block size, and a digest of its file");
    });
}
