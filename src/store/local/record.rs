//! A limiter's record: what all of its limits and keys have in common, and all limiters of its name.
//!
//! A private limiter has none until it first writes to it. In a shared store it is a pinned block, which the
//! table finds by the hash of the name. A record with no holder is freed, and budgets do not depend
//! on it: they are found by the name too.

use std::{
    alloc::{Layout, handle_alloc_error},
    ptr,
    sync::atomic::{self as process, AtomicBool},
};

use super::{
    Shared,
    counters::Counters,
    pool,
    slot::SlotRef,
    table::{Access, Done},
};
use crate::{
    algorithm::{Cell, block::Link, state::State},
    sys::{
        fork,
        sync::{AtomicU64, MODEL, Mappable, Ordering::*},
    },
    types::rate::SECOND,
};

/// The `renamed` of a record that a limiter of another name may take over.
pub(super) const FROM_FORMAT_1: u64 = 1;

/// Its layout is part of the shared-memory format.
///
/// Pauses are `Relaxed`. Each is one word that guards no data, and binds the calls that start after
/// it returned, which coherence ensures. The same goes for the salt.
#[derive(Default)]
#[repr(C)]
pub(super) struct Record {
    /// Whether a rate has ever been set. Until then, decisions do not look for one.
    retuned: AtomicU64,
    /// Until when the whole limiter is paused.
    pub(super) paused_until: AtomicU64,
    /// Until when any single key may be.
    pub(super) any_key_paused: AtomicU64,
    /// Mixed into the hash of every budget and pause. Changing it resets them all.
    reset_salt: AtomicU64,
    /// The stamp of the latest reset of any kind.
    pub(super) reset_stamp: AtomicU64,
    /// The stamp of the latest reset of every key.
    pub(super) all_reset: AtomicU64,
    /// The latest turn that was booked for a key that had no room to note it.
    pub(super) any_booked: AtomicU64,
    /// Until which second the present count runs, and how many slots of the headroom it has taken.
    headroom_taken: process::AtomicU64,
    /// The hash of the name that it was made under.
    identity: process::AtomicU64,
    /// [`FROM_FORMAT_1`], or the hash of the name that has taken it over.
    pub(super) renamed: process::AtomicU64,
    /// The addresses of pinned blocks that are made on first use.
    pub(super) set_rates: AtomicU64,
    pub(super) words: AtomicU64,
    pub(super) stripes: AtomicU64,
    /// The slope and depth of a private token bucket that has views. See `OWN_RATE`.
    pub(super) own_rate: [AtomicU64; 2],
    pub(super) counters: Counters,
}

// SAFETY: atomic integers.
unsafe impl Mappable for Record {}

impl Record {
    pub(super) fn attachments(&self) -> [&AtomicU64; 3] {
        [&self.set_rates, &self.words, &self.stripes]
    }

    /// `Acquire`, so that whoever sees the flag finds the rate that it was set for. A caller who
    /// misses the flag is concurrent with the change, and goes before it.
    #[inline(always)]
    pub(super) fn is_retuned(&self) -> bool {
        self.retuned.load(Acquire) != 0
    }

    /// `SeqCst`, so that the flag is out before the caller reads the clock to date its change.
    pub(super) fn start_retuning(&self) {
        self.retuned.swap(1, SeqCst);
    }

    #[inline(always)]
    pub(super) fn may_be_paused(&self) -> bool {
        self.paused_until.load(Relaxed) | self.any_key_paused.load(Relaxed) != 0
    }

    /// Whether there is neither a new rate nor a pause, in one branch.
    #[inline(always)]
    pub(super) fn is_untouched(&self) -> bool {
        self.retuned.load(Relaxed)
            | self.paused_until.load(Relaxed)
            | self.any_key_paused.load(Relaxed)
            == 0
    }

    /// Until when the whole limiter, and any single key, is paused. A pause that is over is
    /// cleared, so that it costs later decisions nothing.
    pub(super) fn pauses(&self, now: u64) -> (u64, u64) {
        let read = |word: &AtomicU64| {
            let until = word.load(Relaxed);
            if (1..=now).contains(&until) {
                let _ = word.compare_exchange(until, 0, Relaxed, Relaxed);
            }
            until
        };
        (read(&self.paused_until), read(&self.any_key_paused))
    }

    #[inline(always)]
    pub(super) fn reset_salt(&self) -> u64 {
        self.reset_salt.load(Relaxed)
    }

    /// Leaves every entry behind, to expire unseen. `Release`, so that a refund that finds a state
    /// under the new salt also sees the stamp that voids it.
    pub(super) fn change_salt(&self) {
        self.reset_salt.fetch_add(0x9E37_79B9_7F4A_7C15 << 2, AcqRel);
    }
}

/// A temporary limiter's hold on its record.
pub(super) struct Lease {
    link: Link,
    /// How often the process had forked. A fork copies the hold, so neither copy may end it.
    forks: u32,
    /// Whether a copy may be on its way to another process. `Relaxed`: it is read only on drop.
    kept: AtomicBool,
    /// The hashes of its first few entries, which are all that most such limiters have.
    inserted: [process::AtomicU64; 16],
    insertions: process::AtomicUsize,
}

/// What a private limiter reads until it has a record of its own. Nothing writes to it.
static BLANK: [process::AtomicU64; size_of::<Record>() / 8] =
    [const { process::AtomicU64::new(0) }; _];

pub(super) fn blank() -> *mut Record {
    // loom's atomics cannot be statics.
    if MODEL { new_private() } else { BLANK.as_ptr().cast_mut().cast() }
}

fn new_private() -> *mut Record {
    let address = pool::allocate(size_of::<Record>() as u64)
        .unwrap_or_else(|| handle_alloc_error(Layout::new::<Record>()));
    let record = ptr::with_exposed_provenance_mut::<Record>(address as usize);
    // SAFETY: large enough, aligned, and ours alone.
    unsafe { record.write(Record::default()) };
    record
}

/// # Safety
///
/// It must come from [`new_private`], and nobody may use it afterwards.
unsafe fn release_private(record: *mut Record) {
    // SAFETY: the caller's contract.
    unsafe { pool::release(record.expose_provenance() as u64, size_of::<Record>() as u64) };
}

impl Drop for Shared {
    fn drop(&mut self) {
        if self.space.memory().is_some() {
            self.end_lease();
        } else if self.has_record() {
            // SAFETY: a private limiter's record that is not blank is its own.
            unsafe { release_private(*self.record.get_mut()) };
        }
    }
}

impl Shared {
    /// For reading. `Acquire` pairs with the swap that publishes a new record.
    #[inline(always)]
    pub(super) fn record(&self) -> &Record {
        // SAFETY: the blank record, this limiter's own, or a pinned block that it holds in memory
        // that `space` keeps alive. Any bytes are a valid record.
        unsafe { &*self.record.load(Acquire) }
    }

    pub(super) fn has_record(&self) -> bool {
        !ptr::addr_eq(self.record(), &BLANK)
    }

    pub(super) fn record_to_write(&self) -> &Record {
        if !self.has_record() {
            let new = new_private();
            if self.record.compare_exchange(blank(), new, AcqRel, Acquire).is_err() {
                // SAFETY: never published.
                unsafe { release_private(new) };
            }
        }
        self.record()
    }

    /// Finds or makes the record of this limiter's name. `former` is the hash of the name that it
    /// had in format 1. `None` means that there is no room.
    pub(super) fn join_record(&mut self, former: Option<u64>, temporary: bool) -> Option<()> {
        let (space, name) = (&self.space, self.identity());
        let record = |link: Link| space.contents::<Record>(link.address)?.first();
        let hold = |state: State| {
            state.link().filter(|it| record(*it).is_some() && space.add_holders(*it, 1).is_some())
        };
        let take_over = || {
            let link = hold(self.find(former?)?.load()?)?;
            let taken =
                record(link)?.renamed.compare_exchange(FROM_FORMAT_1, name, Relaxed, Relaxed);
            (taken.is_ok() || taken == Err(name)).then_some(link)
        };
        let make = || {
            let link = space.pin(size_of::<Record>())?;
            // `Relaxed`: the swap of the slot publishes it.
            record(link)?.identity.store(name, Relaxed);
            Some(link)
        };
        let attempt = |cell: &SlotRef| {
            let state = cell.load()?;
            if let Some(link) = hold(state) {
                return Some(Done { result: Some(link), wrote: false });
            }
            let Some(link) = take_over().or_else(make) else {
                return Some(Done { result: None, wrote: false });
            };
            let wrote = cell.replace(state, State::from_link(link));
            if !wrote {
                space.add_holders(link, -1);
            }
            wrote.then_some(Done { result: Some(link), wrote })
        };
        let link = self.run(name, Access::WriteRecord, None, false, &attempt).ok()?.result?;
        let record = record(link)?;
        let (identity, record) = (record.identity.load(Relaxed), ptr::from_ref(record).cast_mut());
        self.record = record.into();
        let lease = || Lease {
            link,
            forks: fork::count(),
            kept: false.into(),
            inserted: Default::default(),
            insertions: 0.into(),
        };
        let origin = self.origin.as_mut()?;
        (origin.identity, origin.lease) = (identity, temporary.then(lease));
        Some(())
    }

    fn lease(&self) -> Option<&Lease> {
        self.origin.as_ref()?.lease.as_ref()
    }

    pub(super) fn keep_budgets(&self) {
        self.lease().into_iter().for_each(|lease| lease.kept.store(true, Relaxed));
    }

    /// `Relaxed`: the hashes are read only on drop.
    #[inline]
    pub(super) fn note_insertion(&self, hash: u64) {
        if let Some(lease) = self.lease()
            && let Some(place) = lease.inserted.get(lease.insertions.fetch_add(1, Relaxed))
        {
            place.store(hash, Relaxed);
        }
    }

    /// Gives up a temporary limiter's record, and its entries if nobody else can ask for them.
    fn end_lease(&self) {
        let Some(lease) = self.lease().filter(|lease| lease.forks == fork::count()) else { return };
        let (record, kept) = (self.record(), lease.kept.load(Relaxed));
        // A later copy could not rebuild a rate, a pause or a reset.
        if kept && !(record.is_untouched() && record.reset_salt() == 0) {
            return;
        }
        // Read first, since the record may be in other hands once it is free. Another holder that
        // attaches a block meanwhile, and leaves before us, leaks it.
        let attached = record.attachments().map(|it| it.load(Acquire));
        if self.space.add_holders(lease.link, -1) != Some(0) {
            return;
        }
        attached.into_iter().for_each(|address| self.space.unpin(address));
        let hashes =
            lease.inserted.iter().take(if kept { 0 } else { lease.insertions.load(Relaxed) });
        for cell in hashes.filter_map(|hash| self.find(hash.load(Relaxed))) {
            cell.update(|state| {
                if let Some(link) = state.link() {
                    self.space.free_expired(link, u64::MAX);
                }
                Some(State::EMPTY)
            });
        }
    }

    /// The pinned block whose address is in this word of the record, if there is one.
    pub(super) fn attached<T: Mappable>(&self, word: &AtomicU64) -> Option<&[T]> {
        self.space.contents(Some(word.load(Acquire)).filter(|address| *address != 0)?)
    }

    /// The same, made with room for `bytes` if there is none. `AcqRel` and `Acquire` publish the
    /// zeroed block with its address.
    pub(super) fn attachment<T: Mappable>(&self, word: &AtomicU64, bytes: usize) -> Option<&[T]> {
        if word.load(Acquire) == 0 {
            let new = self.space.pin(bytes)?.address;
            if word.compare_exchange(0, new, AcqRel, Acquire).is_err() {
                self.space.unpin(new);
            }
        }
        self.attached(word)
    }

    /// Counts `slots` of the table's headroom against this limiter, unless it has had `most` in
    /// the time that its states take to expire. `Relaxed`: the count guards no data.
    pub(super) fn take_headroom(&self, slots: u64, most: u64, now: u64) -> bool {
        let second = |nanos: u64| nanos.div_ceil(SECOND).min(u32::MAX.into());
        let take = |word: u64| match (word >> 32, word & u64::from(u32::MAX)) {
            (until, _) if now / SECOND >= until => Some(
                second(now.saturating_add(u64::from(self.refill_seconds.max(1)) * SECOND)) << 32
                    | slots,
            ),
            (_, taken) => (taken < most).then_some(word.saturating_add(slots)),
        };
        self.record_to_write().headroom_taken.fetch_update(Relaxed, Relaxed, take).is_ok()
    }
}
