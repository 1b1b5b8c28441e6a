//! The shortest ways to a decision, for a limiter with one limit and no pause.
//!
//! Each algorithm gets a function of its own, so that none pays for another's registers and no
//! caller inlines them all.

use super::{
    Local,
    cell::Tag,
    limit::{Limit, NO_KEY},
    request::Action,
    tag,
};
use crate::{
    algorithm::{Algorithm, with_algorithm},
    store::{KeyId, Reading},
    sync::Ordering::Relaxed,
};

impl Local {
    /// Decides and counts, with none of the detail of [`Store::decide`](crate::store::Store).
    #[inline(always)]
    pub(crate) fn allow(&self, key: KeyId, cost: u64) -> bool {
        match tag(key) {
            NO_KEY => self.allow_unkeyed(cost),
            key => self.allow_keyed(key, cost),
        }
    }

    #[inline(never)]
    fn allow_unkeyed(&self, cost: u64) -> bool {
        let Some(limit) = self.only_limit() else { return self.allow_stacked(NO_KEY, cost) };
        with_algorithm!(&limit.algorithm, it => self.allow_with::<_, false>(limit, it, NO_KEY, cost))
    }

    #[inline(never)]
    fn allow_keyed(&self, key: Tag, cost: u64) -> bool {
        let Some(limit) = self.only_limit() else { return self.allow_stacked(key, cost) };
        with_algorithm!(&limit.algorithm, it => self.allow_with::<_, true>(limit, it, key, cost))
    }

    #[inline(never)]
    fn allow_with<A: Algorithm, const KEYED: bool>(
        &self,
        limit: &Limit,
        algorithm: &A,
        key: Tag,
        cost: u64,
    ) -> bool {
        let key = if KEYED { key } else { NO_KEY };
        let allowed = self.ask_with(limit, algorithm, key, cost, Action::Take, |now| now);
        self.control.counters.decided(allowed, self.shared);
        allowed
    }

    /// Decides, if the limiter is that simple, and leaves the counting to the caller. Returns the
    /// reading and its generation.
    #[inline(always)]
    pub(crate) fn take(&self, key: KeyId, cost: u64) -> Option<(Reading, u64)> {
        let (limit, key) = (self.only_limit()?, tag(key));
        let generation = self.control.generation.load(Relaxed);
        Some((self.read(limit, key, cost), generation))
    }

    #[inline(never)]
    fn read(&self, limit: &Limit, key: Tag, cost: u64) -> Reading {
        with_algorithm!(&limit.algorithm, it => self.ask_with(limit, it, key, cost, Action::Take, |now| now))
    }

    #[inline(always)]
    fn only_limit(&self) -> Option<&Limit> {
        match &*self.limits {
            [limit] if !self.control.may_be_paused() => Some(limit),
            _ => None,
        }
    }
}
