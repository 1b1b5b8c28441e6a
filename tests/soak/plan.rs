//! The limiters under test, and the time that workers and checker share.

use std::{
    thread,
    time::{Duration, SystemTime},
};

use tidegate::{
    FixedWindow, KeyedLimiter, LeakyBucket, Policy, Rate, SlidingLog, SlidingWindow, TokenBucket,
    WarmUp,
};

/// Every limiter admits this many a second. The stack also admits only twice that in 3 seconds.
pub const LIMIT: u64 = 10;
pub const SECOND: u64 = 1_000_000_000;
/// All threads wake at each multiple of this and make the same calls, so that they collide.
pub const TICK: u64 = SECOND / 50;
/// Keys below this are in use for the whole run. Key 0 stands for no key.
pub const HOT_KEYS: u64 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Fixed,
    Sliding,
    Log,
    Token,
    Leaky,
    WarmUp,
    Stack,
}

/// One limiter that every worker opens.
#[derive(Clone, Copy, Debug)]
pub struct Subject {
    pub kind: Kind,
    pub shared: bool,
    /// Whether it has too little memory for its keys, so that some overflow.
    pub cramped: bool,
}

pub fn subjects() -> Vec<Subject> {
    use Kind::*;
    let places = [(true, false), (true, true), (false, false), (false, true)];
    let kinds = [Fixed, Sliding, Log, Token, Leaky, WarmUp, Stack].into_iter();
    kinds
        .flat_map(|kind| places.map(|(shared, cramped)| Subject { kind, shared, cramped }))
        .collect()
}

impl Subject {
    pub fn open(self) -> tidegate::Result<KeyedLimiter> {
        let second = Duration::from_secs(1);
        let rate = Rate::new(LIMIT, second)?;
        let policies: Vec<Policy> = match self.kind {
            Kind::Fixed => vec![FixedWindow::new(rate).into()],
            Kind::Sliding => vec![SlidingWindow::new(rate).into()],
            Kind::Log => vec![SlidingLog::new(rate).into()],
            Kind::Token => vec![TokenBucket::new(rate).into()],
            Kind::Leaky => vec![LeakyBucket::new(rate).into()],
            Kind::WarmUp => vec![WarmUp::new(rate, second).into()],
            Kind::Stack => {
                vec![TokenBucket::new(rate).into(), Rate::new(2 * LIMIT, 3 * second)?.into()]
            }
        };
        let name = format!("{:?}", self.kind);
        let uri = match (self.shared, self.cramped) {
            (false, _) => "memory://".into(),
            (true, false) => "shm://roomy".into(),
            (true, true) => format!("shm://cramped-{name}"),
        };
        let builder = KeyedLimiter::builder(policies).storage_uri(uri).name(name);
        if self.cramped { builder.max_memory(64 << 10) } else { builder }.build()
    }
}

/// Nanoseconds of Unix time, which is not the limiter's clock. A step of it spoils the run.
pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().expect("it is after 1970").as_nanos() as u64
}

/// Sleeps until `offset` after the next tick, and returns that tick's number.
pub fn await_tick(offset: u64) -> u64 {
    let now = now();
    thread::sleep(Duration::from_nanos(TICK - now % TICK + offset));
    now / TICK + 1
}
