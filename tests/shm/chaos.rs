//! Workers that are stopped and killed at any instruction.

use std::{
    fs, ptr,
    sync::atomic::{AtomicU64, Ordering::SeqCst},
};

use tidegate::KeyedLimiter;

use crate::support::*;

const SEED: u64 = 0x71DE_6A7E;
const VICTIMS: usize = 4;
/// A round's jobs are two limits in a new store, and one in a store small enough to overflow.
const JOBS: usize = 3;
/// Enough for a table to grow twice.
const KEYS: usize = 150;

/// What the victims were doing, and how many were then killed.
#[derive(Clone, Copy, Debug, Default)]
struct Strikes {
    creating: u64,
    growing: u64,
    deciding: u64,
    kills: u64,
}

struct Round {
    number: usize,
    admitted: &'static [AtomicU64],
}

impl Round {
    fn overflows(job: usize) -> bool {
        job >= 2
    }

    fn open(&self, job: usize) -> (KeyedLimiter, u64) {
        let (policy, limit) = policies()[(self.number + job) % 6];
        let max_memory = if Self::overflows(job) { 64 << 10 } else { 64 << 20 };
        let builder = builder(&format!("shm://chaos-{}", job / 2), "limit", policy);
        (builder.max_memory(max_memory).build().unwrap(), limit)
    }

    /// Asks once for each key of each job. `opening` says whether it is opening a limiter.
    fn work(&self, opening: &AtomicU64) {
        for job in 0..JOBS {
            opening.store(1, SeqCst);
            let (limiter, _) = self.open(job);
            opening.store(0, SeqCst);
            for key in 0..KEYS {
                self.admitted[job * KEYS + key].fetch_add(limiter.allow(key).into(), SeqCst);
            }
        }
    }

    /// Opens each store afresh and spends what is left. A killed worker may have taken one permit
    /// without counting it. Returns how many decisions overflowed.
    fn audit(&self, kills: u64) -> u64 {
        let (mut lost, mut overflowed) = (0, 0);
        for job in 0..JOBS {
            let (limiter, limit) = self.open(job);
            for key in 0..KEYS {
                let counted = self.admitted[job * KEYS + key].swap(0, SeqCst);
                let total = counted + (0..=limit).take_while(|_| limiter.allow(key)).count() as u64;
                assert!(total <= limit, "{limiter:?} admitted {total} for key {key}");
                lost += if Self::overflows(job) { 0 } else { limit - total };
            }
            overflowed += limiter.stats().unwrap().overflowed;
        }
        assert!(lost <= kills, "{kills} kills lost {lost} permits");
        overflowed
    }
}

/// Has the kernel stop this process, wherever it is by then.
fn stop_after(nanos: u64) {
    // SAFETY: the structs are valid as zeros, and each call gets pointers to live ones.
    unsafe {
        let (mut event, mut when): (libc::sigevent, libc::itimerspec) = std::mem::zeroed();
        (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_SIGNAL, libc::SIGSTOP);
        when.it_value.tv_nsec = nanos as _;
        let mut timer = ptr::null_mut();
        assert_eq!(libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer), 0);
        assert_eq!(libc::timer_settime(timer, 0, &when, ptr::null_mut()), 0);
    }
}

/// Whether a stopped process had just asked for room or backed pages.
fn was_growing(child: &Child) -> bool {
    let call = fs::read_to_string(format!("/proc/{}/syscall", child.id())).unwrap();
    let number = call.split(' ').next().unwrap().parse();
    [Ok(libc::SYS_fallocate), Ok(libc::SYS_fstatfs)].contains(&number)
}

#[test]
fn survivors_of_stops_and_kills_never_hang_or_over_admit() {
    isolated(|| {
        let (admitted, opening) = (counters("admitted", JOBS * KEYS), counters("opening", VICTIMS));
        let (mut random, mut strikes, mut overflowed) = (Random(SEED), Strikes::default(), 0);
        for number in 0.. {
            let Strikes { creating, growing, deciding, kills } = strikes;
            if kills >= 500 && creating.min(deciding) >= 200 && growing >= 25 {
                break;
            }
            assert!(number < 5_000, "some phase is hardly ever struck: {strikes:?}");

            let round = Round { number, admitted };
            let victims: Vec<_> = (0..VICTIMS)
                .map(|victim| {
                    // Spread over every scale, to suit both fast and slow builds.
                    let scale = 500_000 << random.below(5);
                    let delay = 1 + random.below(scale);
                    let child = fork(|| {
                        stop_after(delay);
                        round.work(&opening[victim]);
                    });
                    (child, &opening[victim], random.below(3) > 0)
                })
                .collect();
            let stopped: Vec<_> = victims
                .into_iter()
                .filter_map(|(child, opening, dies)| Some((child.stopped()?, opening, dies)))
                .collect();

            // A newcomer does every job while the others are frozen in the middle of theirs.
            fork(|| round.work(&AtomicU64::new(0))).join();
            for (child, opening, dies) in stopped {
                *match opening.load(SeqCst) {
                    1 => &mut strikes.creating,
                    _ if was_growing(&child) => &mut strikes.growing,
                    _ => &mut strikes.deciding,
                } += 1;
                if dies {
                    child.kill();
                    strikes.kills += 1;
                } else {
                    child.resume();
                    child.join();
                }
            }
            overflowed += round.audit(strikes.kills - kills);
            fs::remove_dir_all(directory(&base())).unwrap();
        }
        assert!(overflowed > 0);
        println!("{strikes:?}");
    });
}
