//! What each policy promises, worked out the slow way from everything that a key was admitted.
//!
//! There are two answers: whether a limit *may* admit a cost, and whether it *must*. They differ
//! only by what the policy leaves open: a sub-window, a step of the clock, or part of a refund.

use std::time::Duration;

use tidegate::*;

/// The longest step in which a bucket sees time, in nanoseconds, at the rates used here.
const STEP: u64 = 40;

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Fixed,
    Window { sub_windows: u64 },
    Log,
    Token { burst: u64 },
    Leaky,
    Warm { periods: u32, cold_factor: u64 },
}

/// A policy as plain numbers.
#[derive(Clone, Copy, Debug)]
pub struct Spec {
    pub kind: Kind,
    pub count: u64,
    /// In nanoseconds.
    pub period: u64,
}

impl Spec {
    pub fn rate(&self, count: u64) -> Rate {
        Rate::new(count, Duration::from_nanos(self.period)).unwrap()
    }

    pub fn policy(&self) -> Policy {
        let rate = self.rate(self.count);
        match self.kind {
            Kind::Fixed => FixedWindow::new(rate).into(),
            Kind::Window { sub_windows } => {
                SlidingWindow::new(rate).sub_windows(sub_windows).into()
            }
            Kind::Log => SlidingLog::new(rate).into(),
            Kind::Token { burst } => TokenBucket::new(rate).burst(burst).into(),
            Kind::Leaky => LeakyBucket::new(rate).into(),
            Kind::Warm { periods, cold_factor } => {
                WarmUp::new(rate, rate.period() * periods).cold_factor(cold_factor as f64).into()
            }
        }
    }
}

/// One limit's view of time, which all its keys share.
#[derive(Clone, Copy, Debug)]
pub struct Limit {
    pub spec: Spec,
    /// The count in force.
    pub count: u64,
    now: u64,
    /// The tokens earned since time zero, times the period.
    earned: u128,
    retunes: u64,
}

impl Limit {
    pub fn new(spec: Spec) -> Self {
        Self { spec, count: spec.count, now: 0, earned: 0, retunes: 0 }
    }

    pub fn advance(&mut self, nanos: u64) {
        self.now += nanos;
        self.earned += u128::from(nanos) * u128::from(self.count);
    }

    pub fn set_count(&mut self, count: u64) {
        (self.count, self.retunes) = (count, self.retunes + 1);
    }

    pub fn can_ever_fit(&self, cost: u64) -> bool {
        match self.spec.kind {
            _ if cost == 0 => true,
            Kind::Fixed | Kind::Window { .. } | Kind::Log => cost <= self.count,
            Kind::Token { burst } => self.count > 0 && cost <= burst,
            Kind::Leaky | Kind::Warm { .. } => self.count > 0,
        }
    }

    fn price(&self, tokens: u64) -> u128 {
        u128::from(tokens) * u128::from(self.spec.period)
    }

    /// What a bucket earns in one step, for the start and for each change of rate.
    fn slack(&self) -> u128 {
        u128::from(STEP * self.spec.count * (1 + self.retunes))
    }
}

#[derive(Clone, Copy, Debug)]
struct Admission {
    time: u64,
    earned: u128,
    /// The true cost.
    cost: u64,
    /// The cost, plus any surplus that the limit has the right to keep.
    held: u64,
}

/// One key's history under one limit.
#[derive(Clone, Debug, Default)]
pub struct Budget {
    admissions: Vec<Admission>,
    /// For a token bucket: what must have been earned for it to be full again, at the latest.
    full: u128,
    settled: bool,
}

impl Budget {
    /// Records an admission, and returns its number.
    pub fn admit(&mut self, limit: &Limit, cost: u64) -> usize {
        let Limit { now, earned, .. } = *limit;
        self.full = self.full.max(earned) + limit.price(cost);
        self.admissions.push(Admission { time: now, earned, cost, held: cost });
        self.admissions.len() - 1
    }

    /// `owed` is whether the limit has to honour a refund at all.
    pub fn settle(&mut self, limit: &Limit, number: usize, cost: u64, owed: bool) {
        self.settled = true;
        let is_last = number + 1 == self.admissions.len();
        let admission = &mut self.admissions[number];
        let Some(surplus) = admission.cost.checked_sub(cost) else {
            let excess = cost - admission.cost;
            self.admit(limit, excess);
            return;
        };
        admission.cost = cost;
        match limit.spec.kind {
            _ if !owed => {}
            Kind::Token { .. } => {
                let refilled = limit.earned - admission.earned + limit.slack();
                self.full = self.full.saturating_sub(limit.price(surplus).saturating_sub(refilled));
            }
            Kind::Leaky if is_last => admission.held = cost,
            Kind::Leaky | Kind::Warm { .. } => {}
            _ if limit.now / 1_000 * 1_000 < admission.time / 1_000 * 1_000 + limit.spec.period => {
                admission.held = cost;
            }
            _ => {}
        }
    }

    /// Whether admitting `cost` now keeps the promise.
    pub fn may(&self, limit: &Limit, cost: u64) -> bool {
        let (period, true_cost) = (limit.spec.period, |it: &Admission| it.cost);
        let earned = limit.earned + limit.slack();
        match limit.spec.kind {
            _ if cost == 0 || !limit.can_ever_fit(cost) => cost == 0,
            Kind::Fixed => self.in_window(limit, true_cost) + cost <= limit.count,
            Kind::Window { .. } | Kind::Log => {
                self.in_last(limit, period, true_cost) + cost <= limit.count
            }
            Kind::Token { burst } => {
                self.paid_off(limit, true_cost) <= earned + limit.price(burst - cost)
            }
            Kind::Leaky => self.paid_off(limit, true_cost) <= earned,
            Kind::Warm { periods, cold_factor } => self
                .is_warm_turn(limit, periods, cold_factor, 1.0)
                .unwrap_or_else(|| self.paid_off(limit, true_cost) <= earned),
        }
    }

    /// Whether refusing `cost` now would be wrong.
    pub fn must(&self, limit: &Limit, cost: u64) -> bool {
        let (period, held) = (limit.spec.period, |it: &Admission| it.held);
        let is_paid = |debt: u128| debt == 0 || debt + limit.slack() <= limit.earned;
        let has_room = |span| self.in_last(limit, span, held) + cost <= limit.count;
        match limit.spec.kind {
            _ if cost == 0 || !limit.can_ever_fit(cost) => cost == 0,
            Kind::Fixed => self.in_window(limit, held) + cost <= limit.count,
            Kind::Window { sub_windows } => has_room(period + period / sub_windows),
            // Settling can fill a log's ring, and permits then expire with later ones.
            Kind::Log => has_room(if self.settled { 2 * period } else { period }),
            Kind::Token { burst } => is_paid(self.full.saturating_sub(limit.price(burst - cost))),
            Kind::Leaky => is_paid(self.paid_off(limit, held)),
            Kind::Warm { periods, cold_factor } => self
                .is_warm_turn(limit, periods, cold_factor, -1.0)
                .unwrap_or_else(|| is_paid(self.paid_off(limit, |it| it.held * cold_factor))),
        }
    }

    fn in_window(&self, limit: &Limit, cost: impl Fn(&Admission) -> u64) -> u64 {
        let window = |time| time / limit.spec.period;
        self.admissions.iter().filter(|it| window(it.time) == window(limit.now)).map(cost).sum()
    }

    /// The cost in the last `span` nanoseconds, in whole microseconds.
    fn in_last(&self, limit: &Limit, span: u64, cost: impl Fn(&Admission) -> u64) -> u64 {
        let age = |it: &Admission| (limit.now / 1_000 - it.time / 1_000) * 1_000;
        self.admissions.iter().filter(|it| age(it) < span).map(cost).sum()
    }

    /// What must have been earned for every admission to be paid for, if idling saves nothing up.
    fn paid_off(&self, limit: &Limit, cost: impl Fn(&Admission) -> u64) -> u128 {
        let charged = self.admissions.iter().filter(|it| cost(it) > 0);
        charged.fold(0, |debt, it| debt.max(it.earned) + limit.price(cost(it)))
    }

    /// Whether the next turn has come on Guava's curve, with time counted in tokens. Doubt from
    /// rounding goes to the caller if `benefit` is 1, and against it if -1. `None` means that the
    /// warmth is not known, which leaves only the full rate and the cold one as bounds.
    fn is_warm_turn(
        &self,
        limit: &Limit,
        periods: u32,
        cold_factor: u64,
        benefit: f64,
    ) -> Option<bool> {
        let tokens = |earned: u128| earned as f64 / limit.spec.period as f64;
        let (period, cold) = (f64::from(periods) * limit.spec.count as f64, cold_factor as f64);
        let threshold = period / 2.0;
        let most = threshold + 2.0 * period / (1.0 + cold);
        let extra = |stored: f64| {
            (stored - threshold).max(0.0).powi(2) / 2.0 * (cold - 1.0) / (most - threshold)
        };
        let doubt = benefit * tokens(limit.slack()) * cold * (4 + self.admissions.len()) as f64;
        let (mut stored, mut free) = (most, f64::MIN);
        for admission in self.admissions.iter().filter(|it| it.cost > 0) {
            let (now, cost) = (tokens(admission.earned), admission.cost as f64);
            // A gap of just one cold token may or may not cool.
            if (now - free - cold).abs() <= doubt.abs() {
                return None;
            } else if now - free > cold {
                stored = most.min(stored + (now - free) / period * most);
            }
            free = now + cost + extra(stored) - extra(stored - cost);
            stored = (stored - cost).max(0.0);
        }
        (!self.settled).then_some(free <= tokens(limit.earned) + doubt)
    }
}
