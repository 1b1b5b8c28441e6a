//! The requests of some logs in time order, and what limits would have done with them.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    fmt, io,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, UNIX_EPOCH},
};

use super::sort::{Request, Sorted};
use crate::{Error, KeyedLimiter, ManualClock, Policy, http::Client, types::error::invalid};

/// How many requests pass between two reports of progress.
const PROGRESS_STEP: u64 = 1 << 16;
/// Far more than a log's clients need, so that none shares a budget. It is a cap, not a reservation.
const LIMITER_MEMORY: u64 = 16 << 30;
/// A limiter's state has room for a little more time than this, in nanoseconds.
const LONGEST_SPAN: u64 = 3653 * 86_400 * 1_000_000_000;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum ClientKey {
    Address(Client),
    Host(Box<str>),
}

impl fmt::Display for ClientKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(client) => client.fmt(f),
            Self::Host(name) => name.fmt(f),
        }
    }
}

pub(super) struct ClientTotals {
    pub(super) key: ClientKey,
    pub(super) requests: u64,
}

pub(crate) struct Traffic {
    pub(super) requests: Sorted,
    pub(super) clients: Vec<ClientTotals>,
    /// `None` if there are no requests.
    pub(crate) span: Option<TimeSpan>,
    /// Each client's peak, for the periods that have been asked about.
    pub(super) peaks: Mutex<BTreeMap<Duration, Arc<[u64]>>>,
}

/// When the requests came, in nanoseconds since the Unix epoch.
pub(crate) struct TimeSpan {
    pub(crate) first: u64,
    pub(crate) last: u64,
    /// Whether no time has a fraction, as in the Common Log Format.
    pub(super) whole_seconds: bool,
}

/// What one limit would have refused.
pub(crate) struct Refusals {
    pub(crate) requests: u64,
    pub(crate) clients: usize,
    /// The most refused clients, worst first.
    pub(crate) top: Vec<RefusedClient>,
}

pub(crate) struct RefusedClient {
    pub(crate) key: String,
    pub(crate) requests: u64,
    pub(crate) refused: u64,
}

impl Traffic {
    pub(crate) fn request_count(&self) -> u64 {
        self.clients.iter().map(|client| client.requests).sum()
    }

    pub(crate) fn client_count(&self) -> usize {
        self.clients.len()
    }

    /// Runs the requests through a limiter whose clock shows the request's time.
    ///
    /// `progress` is told how many requests are done, and can stop the replay with an error.
    pub(crate) fn replay<E: From<Error> + From<io::Error>>(
        &self,
        policies: Vec<Policy>,
        top: usize,
        mut progress: impl FnMut(u64) -> Result<(), E>,
    ) -> Result<Refusals, E> {
        let second = Duration::from_secs(1);
        if let Some(rate) = policies.iter().map(Policy::rate).find(|it| it.period() < second)
            && self.span.as_ref().is_some_and(|span| span.whole_seconds)
        {
            let problem = "the log's times are whole seconds, which is too coarse to replay";
            return Err(invalid!("{problem} {rate}; give a period of a second or more").into());
        }
        let (first, last) = self.span.as_ref().map_or((0, 0), |span| (span.first, span.last));
        if last - first > LONGEST_SPAN {
            let [first, last] = [first, last].map(|it| jiff::Timestamp::from_nanosecond(it.into()));
            let (first, last) = (first.unwrap_or_default(), last.unwrap_or_default());
            return Err(invalid!("the log runs from {first} to {last}, over ten years").into());
        }
        let may_be_refused = self.may_be_refused(&policies, &mut progress)?;
        let clock = ManualClock::starting_at(UNIX_EPOCH + Duration::from_nanos(first));
        let builder = KeyedLimiter::builder(policies).max_memory(LIMITER_MEMORY);
        let limiter = builder.clock(clock.clone()).build()?;
        let mut refused = vec![0_u64; self.clients.len()];
        self.for_each_request(progress, |Request { time, client }| {
            if may_be_refused[client as usize] {
                clock.advance_to(Duration::from_nanos(time - first));
                refused[client as usize] += u64::from(!limiter.allow(client));
            }
            Ok(())
        })?;
        if limiter.stats()?.overflowed > 0 {
            return Err(Error::store("out of memory for the log's clients").into());
        }

        let mut clients: Vec<_> = (0..refused.len()).filter(|it| refused[*it] > 0).collect();
        clients.sort_by_cached_key(|it| (Reverse(refused[*it]), self.clients[*it].key.to_string()));
        let top = clients.iter().take(top).map(|index| RefusedClient {
            key: self.clients[*index].key.to_string(),
            requests: self.clients[*index].requests,
            refused: refused[*index],
        });
        Ok(Refusals { requests: refused.iter().sum(), clients: clients.len(), top: top.collect() })
    }

    /// For each client, whether it comes near enough to a limit to be refused. A long sliding window
    /// would keep a history for each of the others, which takes more memory than all the rest.
    fn may_be_refused<E: From<io::Error>>(
        &self,
        policies: &[Policy],
        mut progress: impl FnMut(u64) -> Result<(), E>,
    ) -> Result<Vec<bool>, E> {
        let is_long = |it: &Policy| it.rate().period() > Duration::from_secs(60);
        let tells_apart = policies.iter().all(Policy::is_sliding) && policies.iter().any(is_long);
        let mut may_be_refused = vec![!tells_apart; self.clients.len()];
        for rate in policies.iter().map(Policy::rate).filter(|_| tells_apart) {
            // A window holds a permit for at most two periods, in which a client makes at most twice
            // its peak.
            let peaks = self.client_peaks(rate.period(), |_| progress(0))?;
            for (may_be_refused, peak) in may_be_refused.iter_mut().zip(peaks.iter()) {
                *may_be_refused |= 2 * peak > rate.whole();
            }
        }
        Ok(may_be_refused)
    }

    /// For each peak, how many clients had it.
    pub(crate) fn peaks<E: From<io::Error>>(
        &self,
        period: Duration,
        progress: impl FnMut(u64) -> Result<(), E>,
    ) -> Result<BTreeMap<u64, u64>, E> {
        let mut clients_by_peak = BTreeMap::new();
        for peak in self.client_peaks(period, progress)?.iter() {
            *clients_by_peak.entry(*peak).or_default() += 1;
        }
        Ok(clients_by_peak)
    }

    /// The most requests that each client made in any span of `period`.
    fn client_peaks<E: From<io::Error>>(
        &self,
        period: Duration,
        progress: impl FnMut(u64) -> Result<(), E>,
    ) -> Result<Arc<[u64]>, E> {
        let known = || self.peaks.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(peaks) = known().get(&period) {
            return Ok(peaks.clone());
        }
        #[derive(Clone, Copy, Default)]
        struct Window {
            count: u64,
            peak: u64,
        }
        let mut windows = vec![Window::default(); self.clients.len()];
        // A second pass follows one period behind, so the requests in between need no memory.
        let mut expiring = self.requests.merge()?;
        self.for_each_request(progress, |Request { time, client }| {
            while let Some(expired_by) = time.checked_sub(period.as_nanos() as u64)
                && let Some(expired) = expiring.next_until(expired_by)?
            {
                windows[expired.client as usize].count -= 1;
            }
            let window = &mut windows[client as usize];
            window.count += 1;
            window.peak = window.peak.max(window.count);
            Ok(())
        })?;
        let peaks: Arc<[u64]> = windows.iter().map(|window| window.peak).collect();
        known().insert(period, peaks.clone());
        Ok(peaks)
    }

    fn for_each_request<E: From<io::Error>>(
        &self,
        mut progress: impl FnMut(u64) -> Result<(), E>,
        mut visit: impl FnMut(Request) -> io::Result<()>,
    ) -> Result<(), E> {
        let (mut requests, mut done) = (self.requests.merge()?, 0);
        while let Some(request) = requests.next_until(u64::MAX)? {
            visit(request)?;
            done += 1;
            if done % PROGRESS_STEP == 0 {
                progress(done)?;
            }
        }
        Ok(())
    }
}
