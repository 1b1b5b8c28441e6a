//! The virtual clock that buckets run on, as in the generic cell rate algorithm (GCRA).
//!
//! *Credit* is a fixed-point count of tokens that rises at the rate: `offset + time * slope`. A
//! bucket's state is a credit, so no rate is rounded to whole nanoseconds, and `set_rate` only
//! changes the slope from now on, which leaves every key's state valid. Offset and slope share one atomic word.

use super::{
    Declared, Moment, Tuning,
    bucket_state::{Encoding, Keeps},
};
use crate::{
    Rate,
    sys::divide::divide,
    types::{outcome::NEVER, rate::SECOND},
};

/// The slope's fractional bits.
pub(crate) const FRACTION: u32 = 58;
/// About how many nanoseconds one unit of credit takes at the declared rate. At 1,000 times that
/// rate, 64 bits still last eleven years.
const GRAIN: u128 = 20;
/// The most tokens a second, for the same reason.
const FASTEST: u128 = 50_000_000_000;
/// How many times faster or slower than declared a rate may be set.
pub(crate) const RANGE: u128 = 1_000;
/// The largest burst, cost or warm-up, in credit. It leaves room to add a few without overflow.
pub(super) const LARGEST: u64 = 1 << 60;

/// How one limit turns tokens into credit.
pub(crate) struct Scale {
    rate: Declared,
    /// Credit a token.
    pub(crate) token: u64,
    /// The largest cost that can be represented.
    pub(crate) most: u64,
    pub(super) slope: u64,
    pub(super) encoding: Encoding,
}

impl Scale {
    pub(super) fn new(rate: Rate, keeps: Keeps) -> Result<Self, String> {
        let (tokens, nanos) = ratio(rate);
        let token = nanos.checked_div(tokens * GRAIN).unwrap_or(1).max(1) as u64;
        let (most, slope) = (LARGEST / token, slope(rate, token)?);
        let depth = if let Keeps::Share { burst } = keeps { burst } else { rate.whole() }.min(most);
        let refill = nanos.saturating_mul(depth.into()) / tokens.max(1);
        let refill = refill.try_into().unwrap_or(u64::MAX);
        let encoding = Encoding::new(slope, depth * token, refill, keeps);
        Ok(Self { rate: Declared::new(rate), token, most, slope, encoding })
    }

    #[inline(always)]
    pub(super) fn declared(&self) -> Tuning {
        self.slope.into()
    }

    pub(super) fn retune(&self, rate: Rate, at: Moment) -> Result<Tuning, String> {
        let per_nano = |rate| ratio(rate).0 as f64 / ratio(rate).1 as f64;
        let (new, declared) = (per_nano(rate), per_nano(self.rate.rate()));
        let range = RANGE as f64 * (1.0 + 1e-9);
        if new != 0.0 && (new > declared * range || declared > new * range) {
            return Err(format!(
                "it must be 0 or within {RANGE} times the declared {}",
                self.rate.rate()
            ));
        }
        let line = Line { offset: 0, slope: slope(rate, self.token)? };
        let offset = Line::new(at.tuning).credit(at.now).wrapping_sub(line.credit(at.now));
        Ok(Line { offset, ..line }.tuning())
    }

    pub(super) fn count(&self, tuning: Tuning) -> f64 {
        self.rate.rate().count() * (Line::new(tuning).slope as f64 / self.slope.max(1) as f64)
    }

    /// The credit of `tokens`, saturating.
    #[inline(always)]
    pub(crate) fn credit(&self, tokens: u64) -> u64 {
        // `most` is never zero. Saying so lets a cost of one compile to nothing.
        tokens.min(self.most.max(1)) * self.token
    }

    /// The credit that `nanos` earn at the declared rate, if it is not too much.
    pub(super) fn earned(&self, nanos: u64) -> Option<u64> {
        let credit = (u128::from(nanos) * u128::from(self.slope)) >> FRACTION;
        u64::try_from(credit).ok().filter(|credit| *credit <= LARGEST)
    }
}

/// A rate as whole tokens in whole nanoseconds.
fn ratio(rate: Rate) -> (u128, u128) {
    (rate.numerator.into(), u128::from(rate.period) * u128::from(rate.scale))
}

/// Credit a nanosecond. Rounding up, by 2^-58 at most, means that a token due at an exact time is
/// there at that time.
fn slope(rate: Rate, token: u64) -> Result<u64, String> {
    let (tokens, nanos) = ratio(rate);
    if tokens * u128::from(SECOND) > nanos.saturating_mul(FASTEST) {
        return Err(format!("no policy holds more than {FASTEST} a second; count larger units"));
    }
    // Long division, since the shifted dividend can pass 128 bits.
    let credit = tokens * u128::from(token);
    let (mut slope, mut rest) = (credit / nanos, credit % nanos);
    let mut bits = FRACTION;
    while bits > 0 {
        let step = bits.min(nanos.leading_zeros());
        (slope, rest) = ((slope << step) + (rest << step) / nanos, (rest << step) % nanos);
        bits -= step;
    }
    u64::try_from(slope + u128::from(rest > 0)).map_err(|_| "the rate is too high".into())
}

/// Credit as a function of time.
#[derive(Clone, Copy)]
pub(crate) struct Line {
    /// Wraps, since a steeper line starts below zero.
    pub(crate) offset: u64,
    pub(crate) slope: u64,
}

impl Line {
    #[inline(always)]
    pub(crate) fn new(tuning: Tuning) -> Self {
        Self { offset: (tuning >> 64) as u64, slope: tuning as u64 }
    }

    pub(crate) fn tuning(self) -> Tuning {
        u128::from(self.offset) << 64 | u128::from(self.slope)
    }

    /// Whether the rate is zero, which refuses everything.
    #[inline(always)]
    pub(super) fn is_flat(self) -> bool {
        self.slope == 0
    }

    #[inline(always)]
    pub(crate) fn credit(self, time: u64) -> u64 {
        self.offset.wrapping_add((self.exact(time) >> FRACTION) as u64)
    }

    /// Nanoseconds from `now` until the credit reaches `target`.
    #[inline(always)]
    pub(super) fn until(self, now: u64, target: u64) -> u64 {
        match target.saturating_sub(self.credit(now)) {
            0 => 0,
            _ if self.is_flat() => NEVER,
            missing => {
                let earned = self.exact(now) % (1 << FRACTION);
                // Rounded up with one division, which is the dearest step of a whole `check`.
                let scaled = (u128::from(missing) << FRACTION) - earned;
                divide(scaled - 1, self.slope).map_or(NEVER, |nanos| nanos.saturating_add(1))
            }
        }
    }

    /// Nanoseconds from `now` until the credit has no room left for the largest charge.
    pub(super) fn horizon(self, now: u64) -> u64 {
        self.until(now, u64::MAX - 2 * LARGEST)
    }

    #[inline(always)]
    fn exact(self, time: u64) -> u128 {
        u128::from(time) * u128::from(self.slope)
    }
}

/// The methods of `Algorithm` that are the same for everything with a `scale` field.
macro_rules! on_credit {
    () => {
        #[inline(always)]
        fn declared(&self) -> super::Tuning {
            self.scale.declared()
        }

        fn retune(&self, rate: crate::Rate, at: Moment) -> Result<super::Tuning, String> {
            self.scale.retune(rate, at)
        }

        fn count(&self, tuning: super::Tuning) -> f64 {
            self.scale.count(tuning)
        }

        #[inline(always)]
        fn depth(&self) -> u64 {
            self.scale.encoding.depth
        }

        #[inline(always)]
        fn is_usual(&self, state: super::State) -> bool {
            self.scale.is_usual(state)
        }

        fn grace(
            &self,
            old: super::Tuning,
            tuning: super::Tuning,
        ) -> Option<super::bucket_state::Grace> {
            self.scale.grace(old, tuning)
        }

        fn horizon(&self, at: Moment) -> u64 {
            Line::new(at.tuning).horizon(at.now)
        }
    };
}
pub(super) use on_credit;
