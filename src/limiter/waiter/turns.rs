//! Turn-taking between the waiting processes of a host.
//!
//! Each process has its own queue, and the heads of those queues compete. Left alone, a head that
//! waits for 50 permits would never find them while another takes each one as it comes. So a head
//! that has to wait for more than a moment claims the key's *turn*, and other processes' waiters
//! leave the permits alone until it has gone.
//!
//! The claim is a variable in shared memory that holds when its owner reached the head of its queue.
//! An older head may take it from a younger one, so every head gets it in the end, and keeps it. The
//! owner renews it at each wake, and it expires soon after the owner is killed or stalls. A claim
//! never admits anybody: a race here can only change the order.

use std::time::Duration;

use crate::{
    Policy,
    limiter::Core,
    store::{Backend, Settings, local::Local},
    sys::clock::{Clock, nanos},
    types::{outcome::KeyId, policy::budget_names, rate::MILLISECOND},
};

/// A head claims the turn only if its wait will be longer than this, in nanoseconds. Handing over
/// takes a millisecond, which would slow down a fast limit.
const LONG_WAIT: u64 = 20 * MILLISECOND;
/// How long a claim outlasts its owner's next wake.
const GRACE: Duration = Duration::from_millis(500);
/// Variables hold times as milliseconds modulo this, plus one, since zero means absent.
const CYCLE: u64 = (1 << 24) - 1;
/// The furthest that such a time may be from now, in nanoseconds. It is about 70 minutes.
const REACH: u64 = CYCLE / 4 * MILLISECOND;

/// Where a limiter's claims are kept. Limiters of one name with different budgets have their own.
#[derive(Clone, Copy)]
pub(in crate::limiter) struct Turns {
    /// This field holds the claim, and the next one the time at which its owner can go.
    field: u32,
}

impl Turns {
    /// `None` if no other process can be waiting.
    pub(in crate::limiter) fn new(
        settings: &Settings,
        policies: &[Policy],
        clock: &Clock,
    ) -> Option<Self> {
        (settings.is_shared() && matches!(clock, Clock::System)).then(|| {
            let hash = rapidhash::v3::rapidhash_v3(budget_names(policies).join(" ").as_bytes());
            // The high bit keeps clear of the small numbers that other variables have.
            Self { field: (hash as u32 | 1 << 31) & !1 }
        })
    }

    #[inline]
    pub(super) fn is_held(self, core: &Core, key: KeyId) -> bool {
        host_store(core, key).is_some_and(|(store, key)| store.variable(key, self.field) != 0)
    }
}

#[inline]
fn host_store(core: &Core, key: KeyId) -> Option<(&Local, KeyId)> {
    match &core.backend {
        Backend::Local(local) => Some((local, key)),
        Backend::Remote(remote) => remote.host_store(key),
    }
}

/// One head's part in taking turns.
#[derive(Default)]
pub(super) struct TurnClaim {
    /// When it was first the head.
    since: Option<u64>,
    /// The claim that it wrote last.
    claim: u32,
}

impl TurnClaim {
    /// If an older head in another process holds the turn, the time at which that one can go.
    pub(super) fn held_until(&mut self, core: &Core, key: KeyId, now: u64) -> Option<u64> {
        let (Turns { field }, (store, key)) = (core.turns?, host_store(core, key)?);
        let (since, claim) = (self.since(now), store.variable(key, field));
        if claim == 0 || claim == self.claim || is_older(since, claim, now) {
            return None;
        }
        self.claim = 0;
        Some(match store.variable(key, field + 1) {
            0 => now,
            due => decode(due, now),
        })
    }

    /// Takes or renews the turn, for a head that can go at `due` and will be back within `sleep`.
    pub(super) fn claim(&mut self, core: &Core, key: KeyId, now: u64, due: u64, sleep: Duration) {
        let Some((Turns { field }, (store, key))) = core.turns.zip(host_store(core, key)) else {
            return;
        };
        let (since, old) = (self.since(now), store.variable(key, field));
        let may_take = old == 0 || old == self.claim || is_older(since, old, now);
        if !may_take || due.saturating_sub(since) <= LONG_WAIT {
            return;
        }
        // If the store is full there is no claim, and the heads merely compete.
        let ttl = nanos(sleep + GRACE);
        if store.swap_variable(key, field, old, encode(since), ttl).unwrap_or(false) {
            self.claim = encode(since);
            let (old, due) = (store.variable(key, field + 1), encode(due.min(now + REACH)));
            _ = store.swap_variable(key, field + 1, old, due, ttl);
        }
    }

    pub(super) fn release(&mut self, core: &Core, key: KeyId) {
        if let claim @ 1.. = std::mem::take(&mut self.claim)
            && let Some((Turns { field }, (store, key))) = core.turns.zip(host_store(core, key))
        {
            _ = store.swap_variable(key, field, claim, 0, 0);
        }
    }

    /// Heads that are older than [`REACH`] count as equally old, so the owner among them stays.
    fn since(&mut self, now: u64) -> u64 {
        (*self.since.get_or_insert(now)).max(now.saturating_sub(REACH))
    }
}

/// When to look again at a turn whose owner can go at `due`. The longer it is overdue, the less often.
pub(super) fn recheck_after(due: u64, now: u64) -> Duration {
    let time = due.checked_sub(now).unwrap_or_else(|| (now - due) / 2);
    Duration::from_nanos(time + MILLISECOND)
}

fn is_older(since: u64, claim: u32, now: u64) -> bool {
    since / MILLISECOND < decode(claim, now) / MILLISECOND
}

fn encode(time: u64) -> u32 {
    (time / MILLISECOND % CYCLE) as u32 + 1
}

/// The time nearest to `now` that encodes to `value`.
fn decode(value: u32, now: u64) -> u64 {
    let ahead = (u64::from(value) + CYCLE - u64::from(encode(now))) % CYCLE;
    let whole = now / MILLISECOND + ahead;
    (if ahead > CYCLE / 2 { whole.saturating_sub(CYCLE) } else { whole }) * MILLISECOND
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_within_reach_survive_the_wrap_of_24_bits() {
        for now in [CYCLE - 1, CYCLE, CYCLE + 1, 7 * CYCLE + 12_345].map(|it| it * MILLISECOND) {
            for time in [now - REACH, now - MILLISECOND, now, now + MILLISECOND, now + REACH] {
                assert!((1..1 << 24).contains(&encode(time)));
                assert_eq!(decode(encode(time), now + 999), time);
            }
        }
    }
}
