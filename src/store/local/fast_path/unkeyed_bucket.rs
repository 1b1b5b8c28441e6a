//! The shortest way of all: a call with no key to a private token bucket.

use super::super::{
    Local, digest_of,
    limit::{Limit, NO_KEY},
    request::{Action, Report, Retry, Verdict, attempt},
    slot::{CreditRef, Slot, SlotRef, UNKEYED},
};
use crate::{
    algorithm::{
        Algorithm, AnyAlgorithm, Moment, RateSource, bucket_state::OWN_RATE,
        token_bucket::TokenBucket,
    },
    sys::sync::back_off,
    types::outcome::KeyId,
};

impl Local {
    /// The algorithm and slot of a call with no key to a private token bucket.
    #[inline(always)]
    pub(super) fn unkeyed_bucket(&self, key: u64) -> Option<(&TokenBucket, &Slot)> {
        match (key, &*self.limits) {
            (NO_KEY, [Limit { algorithm: AnyAlgorithm::TokenBucket(bucket), number: 1.., .. }]) => {
                Some((bucket, self.shared.unkeyed_slot(0)?))
            }
            _ => None,
        }
    }

    /// Decides such a call. This is so short that a function call would show, so the caller gets it
    /// inline. `None` means that nothing was charged.
    #[inline(always)]
    pub(super) fn attempt_credit<R: Report>(&self, key: KeyId, cost: u64) -> Option<R> {
        let (bucket, slot) = self.unkeyed_bucket(digest_of(key)).filter(|_| cost > 0)?;
        let (shared, cell) = (&*self.shared, CreditRef::load(slot));
        // A private store's time is its clock's.
        let clock = || shared.clock.now_if_quick().and_then(|now| self.own_moment(bucket, now));
        let observed = bucket.observe(&cell, clock)?;
        let fits = bucket.fits(&observed, cost);
        if !if fits { bucket.charge(&observed, cost, &cell) } else { cell.is_current() } {
            back_off();
            return None;
        }
        Some(R::new(bucket, &observed, Verdict::taken(cost, fits)))
    }

    #[inline(always)]
    fn own_moment(&self, bucket: &TokenBucket, now: u64) -> Option<Moment> {
        let at =
            Moment { source: RateSource::Set(OWN_RATE), ..Moment::new(now, bucket.declared()) };
        self.is_untouched().then_some(at)
    }

    #[cold]
    #[inline(never)]
    pub(super) fn allow_credit(&self, cost: u64) -> bool {
        match self.take_credit(cost) {
            Some(allowed) => self.shared.count_decision(allowed),
            None => self.allow_generally(NO_KEY, cost),
        }
    }

    /// Like [`Self::attempt_credit`] for any state of the slot, which it leaves as plain credit.
    #[cold]
    #[inline(never)]
    pub(super) fn take_credit<R: Report>(&self, cost: u64) -> Option<R> {
        let (bucket, slot) = self.unkeyed_bucket(NO_KEY).filter(|_| self.is_untouched())?;
        let (cell, clock) = (SlotRef::new(&self.shared, slot, UNKEYED), || {
            self.own_moment(bucket, self.shared.now())
        });
        loop {
            match attempt(bucket, &cell, cost, Action::Take, clock) {
                Ok(done) => return Some(done.result),
                Err(Retry::LostRace) => back_off(),
                Err(Retry::Unobserved) => return None,
            }
        }
    }
}
