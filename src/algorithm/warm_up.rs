//! Warm-up: a leaky bucket whose turns are longer while it is cold. The curve is Guava's.
//!
//! *Warmth* runs from zero to the period P, in credit, and idling drains it one for one. With c the
//! cold factor, each token adds 2(1+c)/(5+c) of its own credit to it. A token's price falls in a
//! straight line from c tokens at no warmth to one token at a warmth of 4P/(5+c).
//!
//! A second state holds the first plus the warmth, and is raised after the first. Any value that it
//! ever held, taken with the present first state, gives at most the true warmth. So a write that is
//! late or lost leaves the bucket colder.

use std::cmp::Ordering;

use super::{
    Algorithm, Balance, Cell, Moment,
    bucket_state::Keeps,
    credit::{LARGEST, Line, Scale, on_credit},
    pace::Turn,
    state::State,
};
use crate::{
    sys::divide::divide,
    types::{
        outcome::{NEVER, Receipt},
        policy,
    },
};

/// A cold factor of one.
const ONE: u64 = 1_000;

pub(crate) struct WarmUp {
    pub(crate) scale: Scale,
    pub(crate) cold_factor: u64,
    /// The period, which is the greatest warmth.
    pub(crate) hot: u64,
    /// The warmth from which tokens cost no extra.
    pub(crate) warm: u64,
    /// The extra that all the tokens from cold to warm cost together.
    pub(crate) surcharge: u64,
    /// A shorter gap than one cold token does not cool, or a caller who polls would never warm up.
    pub(crate) shortest_gap: u64,
}

#[derive(Clone, Copy)]
pub(crate) struct Observation {
    turn: Turn,
    warmth: u64,
}

/// `value * numerator / denominator`, rounded up and held to [`LARGEST`].
#[inline]
fn scaled(value: u64, numerator: u64, denominator: u64) -> u64 {
    let (product, denominator) = (u128::from(value) * u128::from(numerator), denominator.max(1));
    let rounded_up = product + u128::from(denominator - 1);
    divide(rounded_up, denominator).map_or(LARGEST, |quotient| quotient.min(LARGEST))
}

impl WarmUp {
    pub(super) fn new(policy: policy::WarmUp) -> Result<Self, String> {
        let (rate, cold_factor) = (policy.rate, policy.cold_factor);
        // It is cold again after the period, or after one cold token if that takes longer.
        let cold_token = scaled(rate.period / rate.whole().max(1), cold_factor, ONE);
        let scale =
            Scale::new(rate, Keeps::TurnAndWarmth { nanos: policy.period.max(cold_token) })?;
        if !(ONE..=1_000 * ONE).contains(&cold_factor) {
            return Err("cold_factor must be from 1 to 1000".into());
        }
        if policy.period == 0 {
            return Err("period must be above zero; LeakyBucket paces with no warm-up".into());
        }
        let hot = scale.earned(policy.period).ok_or("period is too long for this rate")?;
        Ok(Self {
            cold_factor,
            hot,
            warm: scaled(hot, 4 * ONE, 5 * ONE + cold_factor),
            surcharge: scaled(hot, cold_factor - ONE, cold_factor + ONE),
            shortest_gap: scaled(scale.token, cold_factor, ONE),
            scale,
        })
    }

    /// The warmth that `cost` tokens add.
    #[inline(always)]
    pub(crate) fn gain(&self, cost: u64) -> u64 {
        scaled(self.scale.credit(cost), 2 * (ONE + self.cold_factor), 5 * ONE + self.cold_factor)
    }

    /// When the next call may go, once `cost` is spent.
    #[inline(always)]
    fn free_after(&self, observed: &Observation, cost: u64) -> u64 {
        observed.turn.start.saturating_add(self.price(observed.warmth, cost))
    }

    /// Changes the second state to `cold_at`, if that is `wanted` in place of what it holds.
    #[inline(always)]
    fn set_cold_at<'a>(&self, cell: &impl Cell<'a>, at: Moment, cold_at: u64, wanted: Ordering) {
        cell.update_second(|old| {
            (cold_at.cmp(&self.scale.read(old, at, cell).credit) == wanted)
                .then(|| self.scale.write(cold_at, old, at))
        });
    }

    /// Stores the second state again, with the same value, so that it lasts as long as the first.
    #[cold]
    #[inline(never)]
    fn keep_second<'a>(&self, cell: &impl Cell<'a>, at: Moment) {
        cell.update_second(|old| {
            let second = self.scale.read(old, at, cell);
            self.scale.expires_early(second, at).then(|| self.scale.write(second.credit, old, at))
        });
    }

    /// The area under the price line across the warmth that `cost` tokens add.
    #[inline(always)]
    fn price(&self, warmth: u64, cost: u64) -> u64 {
        let before = self.warm.saturating_sub(warmth);
        if before == 0 {
            return self.scale.credit(cost);
        }
        let after = before.saturating_sub(self.gain(cost));
        let share = scaled(before - after, before + after, self.warm);
        self.scale.credit(cost) + scaled(self.surcharge, share, self.warm)
    }
}

impl Algorithm for WarmUp {
    type Observation<'a> = Observation;

    on_credit!();

    #[inline(always)]
    fn observe<'a>(
        &self,
        cell: &impl Cell<'a>,
        clock: impl Fn() -> Option<Moment>,
    ) -> Option<Observation> {
        let (state, second, at) = (cell.load()?, cell.second(), clock()?);
        let stored = self.scale.read(state, at, cell);
        let free = stored.credit;
        let cold_at = self.scale.read(second, at, cell).credit;
        let turn = Turn::new(stored, free, at);
        let gap = turn.start - free;
        let cooled = if gap < self.shortest_gap { 0 } else { gap };
        // Another number's turn that has passed reads as none, while its warmth lasts.
        let (since, cooled) = if free == 0 { (turn.start, 0) } else { (free, cooled) };
        let warmth = cold_at.saturating_sub(since).min(self.hot);
        Some(Observation { turn, warmth: warmth.saturating_sub(cooled) })
    }

    #[inline(always)]
    fn fits(&self, observed: &Observation, cost: u64) -> bool {
        cost <= self.scale.most && observed.turn.has_come()
    }

    #[inline(always)]
    fn charge<'a>(&self, observed: &Observation, cost: u64, cell: &impl Cell<'a>) -> bool {
        let (Turn { stored, at, .. }, free) = (observed.turn, self.free_after(observed, cost));
        let new = self.scale.write(free, stored.state, at);
        let charged = cell.replace(stored.state, new);
        if charged {
            let warmth = (observed.warmth + self.gain(cost)).min(self.hot);
            self.set_cold_at(cell, at, free.saturating_add(warmth), Ordering::Greater);
        }
        charged
    }

    #[inline(always)]
    fn confirm<'a>(&self, observed: &Observation, cell: &impl Cell<'a>) -> bool {
        let Turn { stored, at, .. } = observed.turn;
        if self.scale.expires_early(stored, at) {
            self.keep_second(&{ *cell }, at);
        }
        self.scale.keep(stored, at, cell)
    }

    fn wait(&self, observed: &Observation, cost: u64) -> u64 {
        if cost > self.scale.most { NEVER } else { observed.turn.wait() }
    }

    fn balance(&self, observed: &Observation, spent: u64) -> Balance {
        observed.turn.balance(self.free_after(observed, spent))
    }

    fn receipt(&self, observed: &Observation, cost: u64) -> Receipt {
        [self.free_after(observed, cost), observed.warmth]
    }

    /// Shortens the turn, unless a later one has been taken.
    fn refund<'a>(
        &self,
        cell: &impl Cell<'a>,
        [end, warmth]: Receipt,
        cost: u64,
        surplus: u64,
        clock: impl Fn() -> Moment,
    ) {
        let returned = self.price(warmth, cost) - self.price(warmth, cost - surplus);
        let kept = (warmth + self.gain(cost - surplus)).min(self.hot);
        let free = end.saturating_sub(returned);
        self.scale.update(cell, clock, |stored, at| {
            (stored == end).then(|| {
                // Cool first: beside the old second state, an earlier turn would read as warmer.
                self.set_cold_at(cell, at, free.saturating_add(kept), Ordering::Less);
                free
            })
        });
    }

    fn reset<'a>(&self, cell: &impl Cell<'a>) {
        cell.update_second(|old| (old != State::EMPTY).then_some(State::EMPTY));
        cell.update(|_| Some(State::EMPTY));
    }
}
