//! One wait for permits, as a future that threads, tokio and asyncio all run.
//!
//! A waiter books nothing ahead. It takes its permits at the moment it is released, so the limit
//! holds for release times, and giving up costs nothing.

mod forecast;
mod timer;
mod turns;

use std::{
    sync::{
        Arc,
        atomic::{Ordering::SeqCst, fence},
    },
    time::Duration,
};

pub(crate) use self::timer::{DriverTimer, Signal, Timer};
use self::turns::TurnClaim;
pub(super) use self::turns::Turns;
use super::{
    Charge, Core,
    refund_guard::RefundGuard,
    wait_queue::{Behind, Entry, WaitQueues},
};
use crate::{
    Decision, Result,
    sys::{clock::Clock, fork, task},
    types::{
        outcome::{KeyId, Mode, NEVER, Outcome, PerLimit},
        stats::Event,
    },
};

/// The longest sleep of a queue's head. Other processes cannot wake it when they refund, reset or
/// change the rate, and timers may stop during suspend.
const LONGEST_SLEEP: Duration = Duration::from_millis(250);

/// Dropping it leaves the queue.
pub(crate) struct Waiter {
    core: Arc<Core>,
    charge: Charge,
    /// Whether its end goes through [`Core::conclude`].
    is_counted: bool,
    started: u64,
    deadline: u64,
    ticket: Option<u64>,
    process: u32,
    /// The costs that were ahead of it, until it has judged whether waiting for them is any use.
    ahead: Option<PerLimit<u64>>,
    /// When the store said to come back, if this waiter has had to wait.
    due: Option<u64>,
    turn: TurnClaim,
    early: Early,
}

/// What came of asking a remote store before reaching the head of the queue.
enum Early {
    NotAsked,
    Refused,
    /// It counts once all those ahead have gone. If one of them has to wait, it is given back.
    Admitted(RefundGuard),
}

#[allow(clippy::large_enum_variant, reason = "a box would allocate for every admission")]
enum Step {
    /// Admitted or refused. The wait is over.
    Done(Outcome),
    /// Look at the queue again when woken or, at the latest, after this long.
    Sleep(Option<Duration>),
    Again,
}

impl Core {
    /// The admission, as [`Self::check_quickly`] gives it, if this wait has nothing to wait for and
    /// nothing to catch up on.
    #[cfg(feature = "python")]
    #[inline(always)]
    pub(crate) fn admit_quickly(
        &self,
        key: KeyId,
        cost: &impl crate::Cost,
    ) -> Option<super::Answer> {
        if self.is_remote() || self.is_waited_for(key) || self.catch_up(key) > 0 {
            return None;
        }
        self.take_quickly(key, cost)
    }

    /// Whether a waiter of this process, or one that holds the host's turn, is waiting on a key.
    #[inline(always)]
    fn is_waited_for(&self, key: KeyId) -> bool {
        self.queues().get().is_some_and(|queues| queues.has_waiters(key))
            || self.turns.is_some_and(|turns| turns.is_held(self, key))
    }

    #[inline(always)]
    fn catch_up(&self, key: KeyId) -> u64 {
        self.queues().get().map_or(0, |queues| queues.catch_up(key, || self.clock.now()))
    }

    /// Whether a charge has to keep its place among other waiters.
    fn must_queue(&self, charge: &Charge) -> bool {
        charge.costs.iter().any(|cost| *cost > 0) && !self.is_dry_run()
    }

    /// Whether a charge has to queue behind other waiters.
    #[inline]
    pub(super) fn has_waiters(&self, charge: &Charge) -> bool {
        self.is_waited_for(charge.key.id) && self.must_queue(charge)
    }

    /// Takes the permits if no waiter is ahead, which is all that most waits need. `None` means
    /// that one is. The caller counts the outcome.
    #[inline]
    pub(crate) fn take_in_turn(&self, charge: &Charge) -> Result<Option<Outcome>> {
        if self.has_waiters(charge) {
            return Ok(None);
        }
        self.ask(charge, Mode::Take { lateness: self.catch_up(charge.key.id) }).map(Some)
    }
}

impl Waiter {
    pub(crate) fn new(core: &Arc<Core>, charge: Charge, timeout: Option<Duration>) -> Self {
        let started = core.clock.now();
        Self {
            core: core.clone(),
            charge,
            is_counted: true,
            started,
            deadline: started.saturating_add(core.max_wait(timeout)),
            ticket: None,
            process: fork::process(),
            ahead: None,
            due: None,
            turn: TurnClaim::default(),
            early: Early::NotAsked,
        }
    }

    /// Leaves counting and hooks to the caller, for whom this wait is only a step.
    pub(super) fn uncounted(mut self) -> Self {
        self.is_counted = false;
        self
    }

    /// Waits on this thread.
    pub(crate) fn block(mut self) -> Result<Decision> {
        match self.try_at_once().transpose() {
            Some(outcome) => super::run(false, self.finish(outcome)),
            None => task::block_on(async {
                let outcome = self.wait(&DriverTimer::THREAD).await;
                self.finish(outcome).await
            }),
        }
    }

    /// Waits. The decision is a refusal if there is no turn within the timeout. Dropping the future
    /// spends nothing.
    #[allow(dead_code, reason = "each cargo feature uses its own part")]
    pub(crate) async fn run(mut self, timer: impl Timer) -> Result<Decision> {
        let outcome = match self.try_at_once().transpose() {
            Some(outcome) => outcome,
            // Boxed, so that the many futures which never wait are small.
            None => Box::pin(self.wait(&timer)).await,
        };
        self.finish(outcome).await
    }

    /// The answer of a local store, if that settles the wait without joining a queue.
    fn try_at_once(&self) -> Result<Option<Outcome>> {
        if self.core.is_remote() {
            return Ok(None);
        }
        Ok(self.core.take_in_turn(&self.charge)?.filter(|outcome| self.is_final(outcome)))
    }

    async fn finish(mut self, mut outcome: Result<Outcome>) -> Result<Decision> {
        self.leave();
        let Self { core, charge, .. } = &self;
        if self.is_counted {
            outcome = core.conclude_async(charge, outcome).await;
            if self.due.is_some() && outcome.as_ref().is_ok_and(|outcome| outcome.wait() == 0) {
                let nanos = core.clock.now().saturating_sub(self.started);
                core.store().count_event(Event::Waited { nanos });
            }
        }
        Ok(core.decision(charge, outcome?, Mode::TAKE))
    }

    async fn wait(&mut self, timer: &impl Timer) -> Result<Outcome> {
        if self.core.is_remote() && !self.core.must_queue(&self.charge) {
            let outcome = self.ask().await?;
            if self.is_final(&outcome) {
                return Ok(outcome);
            }
        }
        let signal = Arc::new(Signal::default());
        loop {
            let entry = Entry {
                costs: self.charge.costs.clone(),
                waker: signal.clone().into(),
                event_loop: timer.event_loop(),
                deadline: self.deadline,
                ahead: None,
            };
            let queues = self.core.queues().get_or_init(WaitQueues::default);
            let step = match queues.join(self.charge.key.id, &mut self.ticket, entry) {
                None => self.at_head().await?,
                Some(behind) => self.behind_others(behind).await?,
            };
            match step {
                Step::Done(outcome) => return Ok(outcome),
                Step::Sleep(duration) => signal.wait(timer, duration).await,
                Step::Again => {}
            }
        }
    }

    async fn at_head(&mut self) -> Result<Step> {
        if let Early::Admitted(admission) = std::mem::replace(&mut self.early, Early::NotAsked) {
            return Ok(self.admitted(admission.keep().outcome().into_owned()));
        }
        // With the fence in `WaitQueues::wake`, so that no refund or new rate goes unnoticed.
        fence(SeqCst);
        let (key, now) = (self.charge.key.id, self.core.clock.now());
        if let Some(due) = self.turn.held_until(&self.core, key, now) {
            return self.behind_another_process(due, now).await;
        }
        if self.due.is_some_and(|due| due < now) {
            self.queues().allow_catch_up(key, now);
        }
        let outcome = self.ask().await?;
        if outcome.wait() == 0 {
            return Ok(self.admitted(outcome));
        }
        if self.is_hopeless(&outcome) || self.due.is_none() && self.is_crowded(&outcome, &[]) {
            return Ok(Step::Done(outcome));
        }
        let due = *self.due.insert(now.saturating_add(outcome.wait()));
        let sleep = Duration::from_nanos(outcome.wait()).min(LONGEST_SLEEP);
        self.turn.claim(&self.core, key, now, due, sleep);
        self.queues().block_until(key, due, sleep);
        if let Clock::Manual(clock) = &self.core.clock {
            clock.advance_to(Duration::from_nanos(due));
            return Ok(Step::Again);
        }
        Ok(Step::Sleep(Some(sleep)))
    }

    /// Ends the head's wait. On a remote store, those behind it may then ask all at once.
    fn admitted(&self, admission: Outcome) -> Step {
        let is_paced = || self.core.policies.iter().any(forecast::is_paced);
        if let Some(ticket) = self.ticket.filter(|_| self.core.is_remote() && !is_paced()) {
            let remaining = admission.readings.iter().map(|reading| reading.remaining).collect();
            self.queues().let_ask(self.charge.key.id, ticket, remaining);
        }
        Step::Done(admission)
    }

    /// The head's step while a waiter in another process, which can go at `due`, holds the turn.
    async fn behind_another_process(&mut self, due: u64, now: u64) -> Result<Step> {
        if self.due.is_none() {
            self.ahead = Some(PerLimit::new());
        }
        if let Some(refusal) = self.give_up(Some(due)).await? {
            return Ok(Step::Done(refusal));
        }
        self.due = Some(NEVER);
        let left = Duration::from_nanos(self.deadline.saturating_sub(now));
        let sleep = turns::recheck_after(due, now).min(LONGEST_SLEEP).min(left);
        self.queues().block_until(self.charge.key.id, due.max(1), sleep);
        Ok(Step::Sleep(Some(sleep)))
    }

    async fn behind_others(&mut self, behind: Behind) -> Result<Step> {
        let Behind { ahead, due, may_ask, check_after } = behind;
        self.ahead = ahead.or(self.ahead.take());
        match self.early {
            _ if !may_ask || !self.core.is_remote() => self.early = Early::NotAsked,
            Early::Admitted(_) => return Ok(Step::Sleep(check_after)),
            Early::Refused => {}
            Early::NotAsked => {
                self.early = Early::Refused;
                if !self.core.turns.is_some_and(|it| it.is_held(&self.core, self.charge.key.id)) {
                    let answer = self.ask_remote().await?;
                    if answer.allowed() {
                        self.early = Early::Admitted(answer);
                    } else if self.is_hopeless(&answer.outcome()) {
                        return Ok(Step::Done(answer.outcome().into_owned()));
                    }
                    return Ok(Step::Again);
                }
            }
        }
        if let Some(refusal) = self.give_up(due).await? {
            return Ok(Step::Done(refusal));
        }
        // No timeout runs out behind a mere call to the store, or `timeout=0` would refuse a caller
        // for whom there are permits.
        self.due = self.due.or(due.map(|_| NEVER));
        let left = Duration::from_nanos(self.deadline.saturating_sub(self.core.clock.now()));
        let timeout = (due.is_some() && self.deadline != NEVER).then_some(left);
        Ok(Step::Sleep(timeout.into_iter().chain(check_after).min()))
    }

    /// The refusal, if waiting behind a head that can go at `due` is no use.
    async fn give_up(&mut self, due: Option<u64>) -> Result<Option<Outcome>> {
        let is_out_of_time =
            due.is_some_and(|due| due > self.deadline || self.core.clock.now() >= self.deadline);
        let ahead = self.ahead.take();
        // Most waiters have no timeout and a cost that always fits, and need not ask.
        let could_fail = || {
            self.deadline != NEVER
                || self.charge.costs.iter().any(|cost| *cost > 1)
                || self.core.policies.iter().any(|policy| policy.capacity().is_some())
        };
        if !(is_out_of_time || ahead.is_some() && could_fail()) {
            return Ok(None);
        }
        let ahead = ahead.unwrap_or_default();
        let mut outcome = forecast::forecast(&self.core, &self.charge, &ahead).await?;
        if !(is_out_of_time || self.is_hopeless(&outcome) || self.is_crowded(&outcome, &ahead)) {
            return Ok(None);
        }
        // The permits may be there, but they are for those ahead.
        let head_waits = due.unwrap_or(0).saturating_sub(self.core.clock.now());
        outcome.readings[0].wait = outcome.readings[0].wait.max(head_waits).max(1);
        Ok(Some(outcome))
    }

    fn mode(&self) -> Mode {
        Mode::Take { lateness: self.core.catch_up(self.charge.key.id) }
    }

    async fn ask(&self) -> Result<Outcome> {
        match self.core.is_remote() {
            true => Ok(self.ask_remote().await?.keep().outcome().into_owned()),
            false => self.core.ask(&self.charge, self.mode()),
        }
    }

    /// If this future is dropped while the request is on its way, an admission is given back.
    async fn ask_remote(&self) -> Result<RefundGuard> {
        let (core, charge, mode) = (self.core.clone(), self.charge.clone(), self.mode());
        let ask = async move {
            let outcome = core.ask_async(&charge, mode).await?;
            Ok(RefundGuard::new(core.decision(&charge, outcome, mode)))
        };
        task::detach_on_drop(ask).await
    }

    /// Whether the first answer of the store ends the wait.
    fn is_final(&self, outcome: &Outcome) -> bool {
        outcome.wait() == 0 || self.is_hopeless(outcome) || self.is_crowded(outcome, &[])
    }

    fn is_hopeless(&self, outcome: &Outcome) -> bool {
        let wait = outcome.wait();
        let ends = || self.core.clock.now().checked_add(wait);
        wait == NEVER || wait > 0 && ends().is_none_or(|end| end > self.deadline)
    }

    /// Whether joining would pass a leaky bucket's capacity.
    fn is_crowded(&self, outcome: &Outcome, ahead: &[u64]) -> bool {
        let limits = self.core.policies.iter().zip(&outcome.readings).zip(&self.charge.costs);
        limits.enumerate().any(|(at, ((policy, reading), cost))| {
            let queued = cost.saturating_add(ahead.get(at).copied().unwrap_or(0));
            policy.capacity().is_some() && *cost > 0 && queued > reading.remaining
        })
    }

    fn queues(&self) -> &WaitQueues {
        self.core.queues().get_or_init(WaitQueues::default)
    }

    fn leave(&mut self) {
        // In a forked child, the place and the turn are still the parent's.
        if let Some(ticket) = self.ticket.take().filter(|_| self.process == fork::process()) {
            self.early = Early::NotAsked;
            self.turn.release(&self.core, self.charge.key.id);
            self.queues().leave(self.charge.key.id, ticket);
        }
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        self.leave();
    }
}
