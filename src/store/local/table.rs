//! The table that all of a store's limits share: finding a key's slot, giving a new key one, and
//! sharing overflow slots when there is none to give. A key is never live in two slots, and keeps
//! its slot until its state has expired.
//!
//! Inserting and overflowing each write, fence, and then look for the other's write. The `SeqCst`
//! fences mean that of any two such callers, at least one sees the other.

use super::{
    Shared,
    levels::{Bucket, WIDTH},
    slot::{Entry, Fingerprint, Pending, Slot, SlotRef},
    space::Root,
};
use crate::{
    algorithm::{
        Cell,
        bucket_state::{Grace, grace_class},
        state::{Kind, State},
    },
    sys::sync::{
        AtomicU64, MODEL,
        Ordering::{Relaxed, SeqCst},
        fence, fence_after_swap,
    },
    types::rate::SECOND,
};

/// The slots of a bucket that any key may take. The rest are *headroom*, which is kept for when
/// the table cannot grow, and of which each limiter gets a small part. So a limiter that is flooded
/// with keys leaves room for the others.
const OPEN: usize = if MODEL { WIDTH } else { WIDTH - 1 };
/// How long an expired slot counts as [`Vacancy::Recent`], in nanoseconds.
const RECENT: u64 = if MODEL { 0 } else { SECOND };

/// How often a caller tries to insert a key. Races come nowhere near it, but in a corrupt file a
/// block can overlap the table, and then each attempt erases its own claim.
const MOST_INSERTIONS: u32 = 10_000;

/// What a caller may do to a key that has no slot.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Access {
    Read,
    Write,
    /// Write, from the headroom if need be, whatever the limiter has had of it.
    WriteRecord,
}

/// The table has no slot for a key.
pub(super) struct Full;

/// What an operation on a slot came to.
pub(super) struct Done<R> {
    pub(super) result: R,
    pub(super) wrote: bool,
}

/// The result of [`Shared::run`].
pub(super) struct Ran<R> {
    pub(super) result: R,
    /// Whether it came from an overflow slot, and so from other keys' use too.
    pub(super) overflowed: bool,
}

/// A slot, and what it held at the time.
///
/// If that is a *claim*, a key is being inserted. A claim has no owner: whoever finds one for their
/// key finishes it, so a caller who stops halfway holds nobody up.
#[derive(Clone, Copy)]
struct Seen<'a> {
    slot: &'a Slot,
    entry: Entry,
}

impl Seen<'_> {
    fn ticket(self) -> Option<u64> {
        self.entry.state.is_claim().then_some(self.entry.state.word)
    }

    fn vacate(self) -> bool {
        self.slot.replace(self.entry, Entry::VACANT)
    }
}

/// What there is for a new key.
enum Vacancy<'a> {
    /// A slot that is empty, or whose state expired a while ago.
    Free(Seen<'a>),
    /// A slot whose state has only just expired. Growing comes first, or busy keys with short
    /// periods would keep evicting each other from a small table.
    Recent(Seen<'a>),
    /// Another caller has just put this key in.
    Taken,
    None,
}

/// The slot that a key tries first, and so is usually in.
#[inline(always)]
fn home(hash: u64) -> usize {
    if MODEL { 0 } else { (usize::from((hash >> 44) as u8) * OPEN) >> 8 }
}

impl Shared {
    /// The key's slot, if it is live. For speed it may miss one on a new level, or give a slot that
    /// is only claimed for the key, from which nothing can be loaded.
    #[inline(always)]
    pub(super) fn find_quickly(&self, hash: u64) -> Option<SlotRef<'_>> {
        let (root, fingerprint) = (self.space.root()?, Fingerprint::of(hash));
        let (levels, fullest) =
            (&root.levels[..root.level_count()], root.fullest_level.load(Relaxed) as usize);
        let Bucket(slots) = self.space.known_bucket(levels.get(fullest)?, fullest, hash)?;
        // A key that found its home taken has usually taken the next slot.
        for slot in [&slots[home(hash)], &slots[home(hash) + usize::from(!MODEL)]] {
            if !MODEL && slot.has(fingerprint) {
                return Some(SlotRef::new(self, slot, hash));
            }
        }
        Some(SlotRef::new(self, self.scan(levels, hash)?, hash))
    }

    #[inline(never)]
    fn scan<'a>(&'a self, levels: &[AtomicU64], hash: u64) -> Option<&'a Slot> {
        levels.iter().enumerate().rev().find_map(|(index, level)| {
            let Bucket(slots) = self.space.known_bucket(level, index, hash)?;
            slots.iter().find(|slot| slot.has(Fingerprint::of(hash)))
        })
    }

    /// The key's slot, if it is live.
    pub(super) fn find(&self, hash: u64) -> Option<SlotRef<'_>> {
        let live =
            self.look(self.space.root()?, hash, |seen| seen.ticket().is_none().then_some(seen))?;
        Some(SlotRef::new(self, live.slot, hash))
    }

    /// Starts to load the buckets that a key is most likely to be in.
    #[inline]
    pub(super) fn prefetch(&self, hash: u64) {
        let Some(root) = self.space.root() else { return };
        for bucket in self.space.candidates(root, root.level_count(), hash).take(4) {
            crate::sys::sync::prefetch(&bucket.0[0]);
            crate::sys::sync::prefetch(&bucket.0[WIDTH - 1]);
        }
    }

    /// Replaces a key's state by `change` of it, unless that is `None`. A key with no slot has the
    /// empty state. Returns whether it was replaced.
    pub(super) fn update(
        &self,
        hash: u64,
        access: Access,
        change: &dyn Fn(State) -> Option<State>,
    ) -> Result<bool, Full> {
        let attempt = |cell: &SlotRef| {
            let old = cell.load()?;
            let wrote = change(old).map(|new| cell.replace(old, new));
            (wrote != Some(false)).then(|| Done { result: wrote.is_some(), wrote: wrote.is_some() })
        };
        let access = if change(State::EMPTY).is_none() { Access::Read } else { access };
        self.run(hash, access, None, false, &attempt).map(|ran| ran.result)
    }

    /// Runs `attempt` on a key's slot, which it is given if it has none and `attempt` writes. An
    /// attempt that gives `None` has written nothing, and is made again.
    ///
    /// `limit` is the hash of the key's limit, if its keys may share overflow slots. `missed` says
    /// that the key was not there a moment ago, which saves looking.
    #[inline(never)]
    pub(super) fn run<R>(
        &self,
        hash: u64,
        access: Access,
        limit: Option<u64>,
        mut missed: bool,
        attempt: &impl Fn(&SlotRef) -> Option<Done<R>>,
    ) -> Result<Ran<R>, Full> {
        let mut insertions = 0;
        loop {
            let root =
                if access == Access::Read { self.space.root() } else { self.space.make_root() };
            let wanted = |seen: &Seen| access != Access::Read || seen.ticket().is_none();
            let found = root.filter(|_| !std::mem::take(&mut missed));
            let ran = match (
                found.and_then(|it| self.look(it, hash, |it| Some(it).filter(wanted))),
                root,
            ) {
                (Some(live), _) if live.ticket().is_none() => {
                    attempt(&SlotRef::new(self, live.slot, hash))
                        .map(|done| Ran { result: done.result, overflowed: false })
                }
                (Some(claim), Some(root)) => {
                    fence(SeqCst);
                    self.finish(root, hash, limit, claim, attempt)
                }
                _ if access == Access::Read => {
                    let state = root.map_or(State::EMPTY, |root| self.inherited(root, hash, limit));
                    let pending = Pending { seen: Entry::VACANT, state, is_overflow: true };
                    let nowhere = SlotRef {
                        shared: self,
                        slot: &Slot::default(),
                        hash,
                        pending: Some(&pending),
                    };
                    attempt(&nowhere)
                        .map(|it| Ran { result: it.result, overflowed: state != State::EMPTY })
                }
                (_, root) => {
                    insertions += 1;
                    let root = root.filter(|_| insertions <= MOST_INSERTIONS).ok_or(Full)?;
                    self.insert(root, hash, access, limit, attempt)?
                }
            };
            if let Some(ran) = ran {
                return Ok(ran);
            }
        }
    }

    /// `None` means start again.
    fn insert<R>(
        &self,
        root: &Root,
        hash: u64,
        access: Access,
        limit: Option<u64>,
        attempt: &impl Fn(&SlotRef) -> Option<Done<R>>,
    ) -> Result<Option<Ran<R>>, Full> {
        let (count, now) = (root.level_count(), self.now());
        // A limiter may take an eighth of the headroom for keys, and another for pauses.
        let part = || root.buckets(count) / if limit.is_some() { 8 } else { 4 };
        let open = (home(hash)..OPEN).chain(0..home(hash));
        let usual = self.vacancy(root, count, hash, open, now);
        let headroom = match usual {
            Vacancy::None => self.vacancy(root, count, hash, OPEN..WIDTH, now),
            _ => Vacancy::None,
        };
        // The first level's headroom is small, and is kept for pauses.
        let is_lent = |seen: Seen| {
            let first = self.space.bucket(root, 0, hash);
            !first.is_some_and(|it| std::ptr::eq(seen.slot, &it.0[WIDTH - 1]))
                && may_borrow(root, count)
        };
        let seen = match (usual, headroom) {
            (Vacancy::Taken, _) | (_, Vacancy::Taken) => return Ok(None),
            (Vacancy::Free(seen), _) => seen,
            // The first unlucky keys come long before the table is full.
            (_, Vacancy::Free(seen)) if is_lent(seen) => seen,
            _ if self.space.grow(root, count, now) => return Ok(None),
            (Vacancy::Recent(seen), _) => seen,
            (_, Vacancy::Free(seen) | Vacancy::Recent(seen))
                if access == Access::WriteRecord || self.take_headroom(1, part(), now) =>
            {
                seen
            }
            _ => return self.overflow(root, hash, limit.ok_or(Full)?, now, attempt),
        };
        if seen.entry.state.link().is_some_and(|link| !self.space.free_expired(link, now)) {
            return Ok(None);
        }
        // `Relaxed`: any order of claims will do, if all agree on it.
        let state = State::new(Kind::Claim, 0, root.tickets.fetch_add(1, Relaxed));
        root.note_insertions(count, state.word);
        let claim = Seen { entry: Entry { fingerprint: Fingerprint::of(hash), state }, ..seen };
        if !seen.slot.replace(seen.entry, claim.entry) {
            return Ok(None);
        }
        fence_after_swap();
        self.note_insertion(hash);
        // Ordinary slots count an eighth each, so a limiter that has filled the table gets none of the
        // headroom for keys. Counting one key in 64 is close enough.
        if !MODEL && limit.is_some() && (hash >> 52).is_multiple_of(64) {
            self.take_headroom(8, part(), now);
        }
        Ok(self.finish(root, hash, limit, claim, attempt))
    }

    /// Shows each slot that holds the key or a claim for it to `visit`, until that returns something.
    #[inline]
    fn look<'a, T>(
        &'a self,
        root: &'a Root,
        hash: u64,
        visit: impl Fn(Seen<'a>) -> Option<T>,
    ) -> Option<T> {
        let fingerprint = Fingerprint::of(hash);
        for level in (0..root.level_count()).rev() {
            let Some(Bucket(slots)) = self.space.bucket(root, level, hash) else { continue };
            for slot in slots {
                if (MODEL || slot.has(fingerprint))
                    && let entry = slot.load()
                    && entry.fingerprint == fingerprint
                    && let Some(result) = visit(Seen { slot, entry })
                {
                    return Some(result);
                }
            }
        }
        None
    }

    /// The first slot, at these positions in its buckets, that the key could take.
    #[inline]
    fn vacancy<'a>(
        &'a self,
        root: &'a Root,
        count: usize,
        hash: u64,
        positions: impl Iterator<Item = usize> + Clone,
        now: u64,
    ) -> Vacancy<'a> {
        let mut best = Vacancy::None;
        for Bucket(slots) in self.space.candidates(root, count, hash) {
            for slot in positions.clone().map(|position| &slots[position]) {
                let seen = Seen { slot, entry: slot.load() };
                if seen.entry.fingerprint == Fingerprint::of(hash) {
                    return Vacancy::Taken;
                }
                match self.expiry(root, seen.entry.state, now) {
                    expiry if expiry <= now.saturating_sub(RECENT) => return Vacancy::Free(seen),
                    expiry if expiry <= now && matches!(best, Vacancy::None) => {
                        best = Vacancy::Recent(seen)
                    }
                    _ => {}
                }
            }
        }
        best
    }

    /// When a state of any limit may be forgotten. It is exact only if that is by `now`.
    #[inline]
    fn expiry(&self, root: &Root, state: State, now: u64) -> u64 {
        let expiry =
            state.link().map_or_else(|| state.expiry(), |link| self.space.link_expiry(link));
        let Some(class) = grace_class(state).filter(|_| expiry <= now) else { return expiry };
        let (until, seconds) = split_grace(root.grace[class].load(Relaxed));
        if now / SECOND < until { expiry.saturating_add(seconds * SECOND) } else { expiry }
    }

    /// Keeps buckets' states longer, until all that were written before now have truly expired.
    ///
    /// `Relaxed`: a caller who misses it is concurrent with the change of rate, and goes before it.
    pub(super) fn grant(&self, Grace { classes, nanos }: Grace) {
        let (now, seconds) = (self.now() / SECOND, nanos.div_ceil(SECOND).min(u32::MAX.into()));
        for word in
            self.space.root().iter().flat_map(|root| classes.map(|class| &root.grace[class]))
        {
            _ = word.fetch_update(Relaxed, Relaxed, |old| {
                let (until, running) =
                    Some(split_grace(old)).filter(|it| now < it.0).unwrap_or_default();
                Some(until.max(now + seconds + 1).min(u32::MAX.into()) << 32 | running.max(seconds))
            });
        }
    }

    /// Makes a claim live with the attempt's write, or vacates it. `None` means start again. The
    /// caller has fenced since it made or saw the claim.
    #[inline]
    fn finish<R>(
        &self,
        root: &Root,
        hash: u64,
        limit: Option<u64>,
        claim: Seen<'_>,
        attempt: &impl Fn(&SlotRef) -> Option<Done<R>>,
    ) -> Option<Ran<R>> {
        // The oldest claim wins, so that two callers cannot keep cancelling each other.
        let loser = self.look(root, hash, |other| match other.ticket() {
            ticket if ticket == claim.ticket() => None,
            ticket if ticket > claim.ticket() => Some(other),
            _ => Some(claim),
        });
        if let Some(loser) = loser {
            loser.vacate();
            return None;
        }
        let state = self.inherited(root, hash, limit);
        let pending = Pending { seen: claim.entry, state, is_overflow: false };
        let done =
            attempt(&SlotRef { shared: self, slot: claim.slot, hash, pending: Some(&pending) })?;
        // If vacating fails, the key may have been live, with use of its own, all along.
        let overflowed = !done.wrote && state != State::EMPTY;
        (done.wrote || claim.vacate()).then_some(Ran { result: done.result, overflowed })
    }

    /// The overflow slot that a key shares. Each limit uses one slot of every overflow bucket,
    /// or all of them if it is alone.
    fn overflow_slot<'a>(&'a self, root: &'a Root, hash: u64, limit: u64) -> Option<Seen<'a>> {
        let choice = if self.space.has_one_limit && !MODEL { hash >> 44 } else { limit >> 61 };
        let slot = &self.space.overflow_bucket(root, hash)?.0[choice as usize % WIDTH];
        Some(Seen { slot, entry: slot.load() })
    }

    /// Empties a limit's overflow slots.
    pub(super) fn reset_overflow(&self, limit: u64) {
        for slot in self.space.root().into_iter().flat_map(|root| self.space.overflow_slots(root)) {
            SlotRef::new(self, slot, limit).update(|_| Some(State::EMPTY));
        }
    }

    /// What a key with no slot starts from: the state of its overflow slot, so that leaving
    /// overflow is no fresh burst.
    #[inline]
    fn inherited(&self, root: &Root, hash: u64, limit: Option<u64>) -> State {
        let cell = limit.and_then(|limit| {
            self.overflow_slot(root, hash, limit)
                .filter(|it| it.entry.fingerprint == Fingerprint::of(limit))
        });
        cell.map_or(State::EMPTY, |cell| plain(cell.entry.state))
    }

    /// Runs an attempt on the key's overflow slot, unless another limit is using that. `None` means
    /// start again: that slot has changed, or the key has a slot after all, which may not know of
    /// this write.
    fn overflow<R>(
        &self,
        root: &Root,
        hash: u64,
        limit: u64,
        now: u64,
        attempt: &impl Fn(&SlotRef) -> Option<Done<R>>,
    ) -> Result<Option<Ran<R>>, Full> {
        self.space.start_overflow(root);
        let Seen { slot, entry } = self.overflow_slot(root, hash, limit).ok_or(Full)?;
        let state = match plain(entry.state) {
            state if entry.fingerprint == Fingerprint::of(limit) => state,
            state if self.expiry(root, state, now) <= now => State::EMPTY,
            _ => return Err(Full),
        };
        let pending = Pending { seen: entry, state, is_overflow: true };
        let cell = SlotRef { shared: self, slot, hash: limit, pending: Some(&pending) };
        let Some(Done { result, wrote }) = attempt(&cell) else { return Ok(None) };
        let has_slot = wrote && {
            fence_after_swap();
            let stays = |seen: Seen| (seen.ticket().is_none() || !seen.vacate()).then_some(());
            self.look(root, hash, stays).is_some()
        };
        Ok((!has_slot).then_some(Ran { result, overflowed: true }))
    }
}

/// Whether a key may take a slot of the headroom in place of growing the table. In all, keys take a
/// thirty-second of it this way. `Relaxed`: the count guards no data.
fn may_borrow(root: &Root, levels: usize) -> bool {
    let next = |borrowed| (borrowed < root.buckets(levels) / 32).then_some(borrowed + 1);
    root.borrowed.fetch_update(Relaxed, Relaxed, next).is_ok()
}

/// The second at which a grace period ends, and its length in seconds.
fn split_grace(word: u64) -> (u64, u64) {
    (word >> 32, word & u64::from(u32::MAX))
}

/// Only corruption can put a link or a claim in an overflow slot.
fn plain(state: State) -> State {
    if matches!(state.kind(), Kind::Link | Kind::Claim) { State::EMPTY } else { state }
}
