//! One wait for a place, as a future that threads, tokio and asyncio all drive.

use std::{sync::Arc, task::Waker, time::Duration};

use super::{ConcurrencyGuard, ConcurrencyLimiter, queue::STALL};
use crate::{
    Result,
    limiter::waiter::{Signal, Timer},
    store::concurrency::{Attempt, Entry, TurnRule},
    types::outcome::KeyId,
};

/// How long the first in a queue waits before it claims the turn from other processes.
const CLAIM_AFTER: Duration = Duration::from_millis(20);
/// The longest sleep between tries, while other processes hold places.
const LONGEST_POLL: Duration = Duration::from_millis(20);
/// The same while this process holds them all, and so wakes its own waiters.
const IDLE_POLL: Duration = Duration::from_millis(250);

enum Step {
    Entered(ConcurrencyGuard),
    /// Step again when woken or, at the latest, after this long.
    Sleep(Option<Duration>),
}

/// Dropping it leaves the queue.
pub(super) struct Waiter {
    limiter: ConcurrencyLimiter,
    key: KeyId,
    timeout: Option<Duration>,
    ticket: Option<u64>,
    first_since: Option<Duration>,
}

impl Waiter {
    pub(super) fn new(limiter: &ConcurrencyLimiter, key: KeyId, timeout: Option<Duration>) -> Self {
        // With no places at all, no wait could end.
        let timeout = if limiter.size() == 0 { Some(Duration::ZERO) } else { timeout };
        Self { limiter: limiter.clone(), key, timeout, ticket: None, first_since: None }
    }

    /// Makes what progress it can. It never sleeps, and only on Redis is it ever pending.
    async fn step(
        &mut self,
        waker: Waker,
        event_loop: Option<usize>,
        now: Duration,
    ) -> Result<Step> {
        let key = self.key;
        if self.timeout.is_some_and(|timeout| now >= timeout) {
            let last = Attempt { key, turn: TurnRule::Ignore, hint: None };
            return match self.limiter.attempt(last).await? {
                Entry::Entered(guard) => Ok(Step::Entered(guard)),
                _ => Err(self.limiter.refusal()),
            };
        }
        let position = self.limiter.queue(key).stand(&mut self.ticket, waker, event_loop);
        // One who has just become first waits for a moment, since a scan would most likely fail.
        let is_due = position.is_first && (position.is_eager || self.first_since.is_some());
        let waited = position.is_first.then(|| now - *self.first_since.get_or_insert(now));
        let mut entry = Entry::Full;
        // Several places may come free at once. A single one is always the first waiter's.
        if is_due || position.hint.is_some() && (position.is_first || self.limiter.size() > 1) {
            let turn = if waited > Some(CLAIM_AFTER) { TurnRule::Claim } else { TurnRule::Respect };
            entry = self.limiter.attempt(Attempt { key, turn, hint: position.hint }).await?;
        }
        let sleep = match (entry, waited) {
            (Entry::Entered(guard), _) => {
                self.leave(position.hint != Some(guard.place));
                return Ok(Step::Entered(guard));
            }
            (Entry::FullHere, Some(_)) => Some(IDLE_POLL),
            (_, Some(waited)) => {
                Some((waited / 16).clamp(self.limiter.shortest_poll(), LONGEST_POLL))
            }
            (_, None) => position.watches.then_some(STALL),
        };
        let left = self.timeout.map(|timeout| timeout - now);
        Ok(Step::Sleep(sleep.into_iter().chain(left).min()))
    }

    /// Waits for a place. `elapsed` is the time since the call began, by the timer's clock.
    pub(super) async fn run(
        mut self,
        timer: impl Timer,
        elapsed: impl Fn() -> Duration,
    ) -> Result<ConcurrencyGuard> {
        let signal = Arc::new(Signal::default());
        loop {
            match self.step(signal.clone().into(), timer.event_loop(), elapsed()).await? {
                Step::Entered(guard) => return Ok(guard),
                Step::Sleep(most) => signal.wait(&timer, most).await,
            }
        }
    }

    fn leave(&mut self, eager: bool) {
        if let Some(ticket) = self.ticket.take() {
            self.limiter.queue(self.key).leave(ticket, eager);
        }
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        self.leave(true);
    }
}
