//! `make soak`: threads, processes, key churn and kills, against an independent checker.
//!
//! `SOAK_SECONDS` sets how long it runs. `SOAK_CHECKER_LIMIT=9` tells the checker a smaller limit
//! than the limiters have, which must make it fail.

mod checker;
mod plan;
mod worker;

use std::{
    env,
    error::Error,
    fs,
    io::{BufReader, Read},
    path::Path,
    process::{Child, Command, ExitCode, Stdio},
    sync::mpsc::{self, Sender},
    thread,
};

use bytemuck::Zeroable;

use crate::{
    checker::{Admission, Checker},
    plan::{LIMIT, SECOND, await_tick, now, subjects},
};

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

const WORKERS: u64 = 4;
/// The worker that is never killed, whose memory is watched.
const SURVIVOR: u64 = 0;
const TICKS_BETWEEN_KILLS: u64 = 10;
/// How much memory may grow after the first quarter of the run.
const MOST_GROWTH: u64 = 1 << 20;

fn main() -> ExitCode {
    let outcome = match env::args().nth(1).as_deref() {
        Some("worker") => worker::run(),
        Some("overflow") => report_overflow(),
        _ => soak(),
    };
    outcome
        .inspect_err(|error| eprintln!("FAILED: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// This program in another role, with its stores in `directory`.
fn role(name: &str, directory: &Path) -> Outcome<Command> {
    let mut command = Command::new(env::current_exe()?);
    command.arg(name).env("TIDEGATE_SHM_DIR", directory);
    Ok(command)
}

/// A running worker, which is killed when this is dropped.
struct Worker(Child);

impl Worker {
    fn start(number: u64, directory: &Path, reports: Sender<(u64, Admission)>) -> Outcome<Self> {
        let mut child = role("worker", directory)?.stdout(Stdio::piped()).spawn()?;
        let mut output = BufReader::new(child.stdout.take().expect("it is piped"));
        thread::spawn(move || {
            let mut admission = Admission::zeroed();
            while output.read_exact(bytemuck::bytes_of_mut(&mut admission)).is_ok()
                && reports.send((number, admission)).is_ok()
            {}
        });
        Ok(Self(child))
    }

    fn resident_bytes(&self) -> Outcome<u64> {
        let ps =
            Command::new("ps").args(["-o", "rss=", "-p", &self.0.id().to_string()]).output()?;
        Ok(str::from_utf8(&ps.stdout)?.trim().parse::<u64>()? << 10)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

fn setting(name: &str, default: u64) -> Outcome<u64> {
    let value = env::var(name).map_or(Ok(default), |text| text.trim().parse());
    Ok(value.map_err(|_| format!("{name} must be a whole number"))?)
}

fn bytes_under(path: &Path) -> Outcome<u64> {
    match path.is_dir() {
        true => fs::read_dir(path)?.map(|entry| bytes_under(&entry?.path())).sum(),
        false => Ok(path.metadata()?.len()),
    }
}

fn soak() -> Outcome {
    let seconds = setting("SOAK_SECONDS", 600)?;
    if seconds < 20 {
        return Err("SOAK_SECONDS must be at least 20, for memory to settle".into());
    }
    let mut checker = Checker::new(setting("SOAK_CHECKER_LIMIT", LIMIT)?);
    let base = Some("/dev/shm".into()).filter(|it: &std::path::PathBuf| it.is_dir());
    let directory = tempfile::tempdir_in(base.unwrap_or_else(env::temp_dir))?;
    let (sender, reports) = mpsc::channel();
    let start_worker = |number| Worker::start(number, directory.path(), sender.clone());
    let mut workers = (0..WORKERS).map(start_worker).collect::<Outcome<Vec<_>>>()?;

    let (start, mut kills, mut elapsed, mut settled) = (now(), 0, 0, None);
    while elapsed < seconds {
        (1..TICKS_BETWEEN_KILLS).for_each(|_| _ = await_tick(0));
        // Just after a tick, when the workers are in their calls.
        await_tick(kills % 20 * 50_000);
        for worker in &mut workers {
            if let Some(status) = worker.0.try_wait()? {
                return Err(format!("a worker ended by itself: {status}").into());
            }
        }
        drop(workers.remove(1));
        workers.push(start_worker(WORKERS + kills)?);
        kills += 1;

        reports.try_iter().for_each(|(worker, admission)| checker.add(worker, admission));
        let before = std::mem::replace(&mut elapsed, (now() - start) / SECOND);
        if before != elapsed {
            checker.check(now())?;
        }
        if before * 20 / seconds != elapsed * 20 / seconds {
            let memory = [workers[0].resident_bytes()?, bytes_under(directory.path())?];
            let [resident, shared] = memory.map(|bytes| bytes >> 10);
            println!(
                "{elapsed:5} s {:10} admissions {kills:6} kills   worker {resident} KiB, stores {shared} KiB",
                checker.admissions
            );
            if elapsed >= seconds / 4 {
                let settled = settled.get_or_insert(memory);
                if memory.iter().zip(settled).any(|(now, then)| *now > *then + MOST_GROWTH) {
                    return Err("memory is still growing".into());
                }
            }
        }
    }
    drop(workers);

    let least = checker.finish(start, now())?;
    println!("the hot key that fared worst had {:.0}% of its limit", least * 100.0);
    if least < 0.5 {
        return Err("a hot key was starved".into());
    }
    if !role("overflow", directory.path())?.status()?.success() {
        return Err("the run did not test overflow".into());
    }
    println!("passed: no over-admission, and flat memory");
    Ok(())
}

/// Shows from the stores' own counts that keys did overflow, and only where they were meant to.
fn report_overflow() -> Outcome {
    for subject in subjects().into_iter().filter(|it| it.shared) {
        let stats = subject.open()?.stats()?;
        if (stats.overflowed > 0) != subject.cramped {
            return Err(format!("{subject:?} has {stats:?}").into());
        }
    }
    Ok(())
}
