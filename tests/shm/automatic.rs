//! The store that a server's workers find by themselves.

use std::{
    env, fs, os::unix::fs::PermissionsExt, sync::atomic::Ordering::SeqCst, thread, time::Duration,
};

use crate::support::*;

const URI: &str = "auto://app:0";

fn spend(uri: &str) -> usize {
    admitted(&open(uri, "limit", "5/hour"), "key", 3)
}

/// The `shm://` URI of the only store there is.
fn only_uri(base: &std::path::Path) -> String {
    let [file] = files(base).try_into().unwrap();
    format!("shm://{}", &file.file_stem().unwrap().to_str().unwrap()[17..])
}

fn spoil(base: &std::path::Path) {
    fs::create_dir(directory(base)).unwrap();
    fs::set_permissions(directory(base), fs::Permissions::from_mode(0o777)).unwrap();
}

#[test]
fn workers_share_one_budget_through_recycling() {
    isolated(|| {
        for left in [3, 2, 0] {
            fork(|| assert_eq!(spend(URI), left)).join();
        }
    });
}

#[test]
fn workers_that_drop_privileges_share_though_their_supervisor_is_hidden() {
    isolated_as_root(&["unshare", "--mount"], || {
        let mut hide = std::process::Command::new("mount");
        hide.args(["-t", "proc", "-o", "hidepid=2", "proc", "/proc"]);
        assert!(hide.status().unwrap().success());
        fs::set_permissions(base(), fs::Permissions::from_mode(0o1777)).unwrap();
        let (preloaded, supervisor) = (open(URI, "preloaded", "5/hour"), std::process::id());
        for left in [3, 2] {
            fork(|| {
                // SAFETY: they take numbers, and no groups.
                unsafe {
                    assert_eq!(libc::setgroups(0, std::ptr::null()), 0);
                    assert_eq!((libc::setgid(12_345), libc::setuid(12_345)), (0, 0));
                }
                assert!(fs::read(format!("/proc/{supervisor}/stat")).is_err());
                assert_eq!((spend(URI), admitted(&preloaded, "key", 3)), (left, left));
            })
            .join();
        }
    });
}

#[test]
fn spawned_workers_share_the_store_of_the_owner_that_they_name() {
    isolated(|| match role() {
        Some(left) => {
            let uri = format!("auto://{}@app:0", std::os::unix::process::parent_id());
            assert_eq!(spend(&uri).to_string(), left);
        }
        None => ["3", "2", "0"].into_iter().for_each(|left| succeed(&mut spawned(&[], left))),
    });
}

#[test]
fn each_run_of_a_program_starts_fresh_and_leaves_nothing() {
    isolated(|| {
        if role().is_some() {
            let never_dropped = Box::leak(Box::new(open(URI, "limit", "5/hour")));
            return assert_eq!(admitted(never_dropped, "key", 9), 5);
        }
        for _ in 0..2 {
            succeed(&mut spawned(&[], "program"));
            assert!(files(&base()).is_empty());
        }
    });
}

#[test]
fn a_daemon_does_not_share_with_the_process_that_started_it() {
    isolated(|| {
        let ours = open(URI, "limit", "5/hour");
        assert!(ours.allow_n("key", 5));
        fork(|| {
            // SAFETY: it takes nothing.
            assert!(unsafe { libc::setsid() } > 0);
            assert_eq!(spend(URI), 3);
        })
        .join();
    });
}

#[test]
fn any_text_is_a_scope_of_its_own() {
    isolated(|| {
        let long = "x".repeat(5_000);
        let scopes = ["", "app:0", "App:0", "../../x", "a@b", "é\0\n.", &long, &long[1..]];
        let limiters = scopes.map(|scope| open(&format!("auto://@{scope}"), "limit", "1/hour"));
        assert!(limiters.iter().all(|limiter| limiter.allow("key")));
        assert_eq!(files(&base()).len(), scopes.len());
    });
}

#[test]
fn it_is_reached_by_name_until_its_owner_is_done_with_it() {
    isolated(|| {
        let ours = open(URI, "limit", "5/hour");
        assert!(ours.allow_n("key", 4));
        let uri = only_uri(&base());
        fork(|| assert_eq!(spend(&uri), 1)).join();
        assert!(!ours.allow("key"));

        drop(ours);
        let error = builder(&uri, "limit", "5/hour").build().unwrap_err();
        assert!(error.to_string().contains("no store"), "{error}");
        assert!(files(&base()).is_empty());
    });
}

#[test]
fn a_killed_owner_s_store_is_swept_once_nobody_uses_it() {
    isolated(|| {
        let ready = &counters("ready", 1)[0];
        let owner = fork(|| {
            let _limiter = open(&format!("auto://{}@app:0", std::process::id()), "limit", "5/hour");
            ready.store(1, SeqCst);
            thread::sleep(Duration::from_secs(600));
        });
        until("the owner", || ready.load(SeqCst) == 1);
        let (file, orphan) = (only_file(), open(&only_uri(&base()), "limit", "5/hour"));
        owner.kill();

        spend("auto://another");
        assert!(file.exists());
        drop(orphan);
        spend("auto://another");
        assert!(!file.exists());
    });
}

#[test]
fn without_shared_memory_workers_share_in_the_temporary_directory() {
    isolated(|| {
        spoil(&base());
        fork(|| assert_eq!((spend(URI), warnings("")), (3, 0))).join();
        assert!(files(&base()).is_empty());

        // A later worker follows the first, though it could now do better.
        fs::remove_dir(directory(&base())).unwrap();
        fork(|| assert_eq!(spend(URI), 2)).join();
        fork(|| assert_eq!(spend(&only_uri(&env::temp_dir())), 0)).join();
    });
}

#[test]
fn with_no_directory_it_limits_in_each_process_and_warns_once() {
    isolated(|| {
        spoil(&base());
        spoil(&env::temp_dir());
        let _keep = open(URI, "another", "5/hour");
        assert_eq!([spend(URI), spend(URI), spend("auto://other")], [3, 2, 3]);
        assert_eq!((warnings(""), warnings("in each process separately")), (1, 1));
        assert!(files(&base()).is_empty() && files(&env::temp_dir()).is_empty());
        assert!(builder("shm://app", "limit", "5/hour").build().is_err());
    });
}

#[test]
fn new_limits_are_enforced_however_full_the_store_is() {
    isolated(|| {
        let open =
            |name: usize| builder(URI, &name.to_string(), "2/hour").max_memory(64 << 10).build();
        let limiters: Vec<_> = (0..40).map(|name| open(name).unwrap()).collect();
        assert!(limiters.iter().all(|limiter| admitted(limiter, "key", 5) == 2));
        assert_eq!(warnings("in each process separately"), 1);
    });
}

#[test]
fn a_limit_that_spilled_stays_shared_when_room_returns() {
    isolated_with_mounts(|| {
        mount(&base(), 1 << 20);
        let _first = open(URI, "first", "5/hour");
        let filler = fill(&base());
        fork(|| assert_eq!(spend(URI), 3)).join();
        fs::remove_file(filler).unwrap();
        fork(|| assert_eq!(spend(URI), 2)).join();
    });
}

#[test]
fn a_bad_policy_is_an_error_and_no_reason_to_fall_back() {
    isolated(|| {
        let log = tidegate::SlidingLog::new("1,000,000/hour".parse().unwrap());
        assert!(matches!(builder(URI, "limit", log).build(), Err(tidegate::Error::Invalid(_))));
        assert_eq!(warnings(""), 0);
    });
}
