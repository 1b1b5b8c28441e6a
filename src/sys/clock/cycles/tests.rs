//! The cycle counter beside clocks that misbehave.

use super::*;
use crate::types::rate::SECOND;

impl Anchor {
    fn now(&self, source: &impl Source) -> u64 {
        self.extrapolate(source).unwrap_or_else(|elapsed| self.renew(source, elapsed))
    }
}

/// How far a reading may trail the OS clock, in nanoseconds.
const LAG: u64 = 1_000;

/// A machine whose clocks move only when told to.
struct Fake {
    nanos: Cell<u64>,
    /// In millionths of a cycle.
    cycles: Cell<u128>,
    /// Millionths of a cycle in a nanosecond.
    speed: Cell<u64>,
    /// How long the thread is descheduled just after it next reads the OS clock.
    preemption: Cell<u64>,
    os_reads: Cell<u64>,
    trustworthy: bool,
    known_scale: AtomicU64,
}

impl Fake {
    /// At 3 GHz, with a counter that started long before the OS clock.
    fn new() -> Self {
        Self {
            nanos: Cell::new(1_000 * SECOND),
            cycles: Cell::new(u128::from(u64::MAX / 3) * 1_000_000),
            speed: Cell::new(3_000_000),
            preemption: Cell::new(0),
            os_reads: Cell::new(0),
            trustworthy: true,
            known_scale: AtomicU64::new(0),
        }
    }

    fn pass(&self, nanos: u64) {
        self.nanos.update(|now| now + nanos);
        self.cycles.update(|now| now + u128::from(nanos) * u128::from(self.speed.get()));
    }

    fn step_counter(&self, cycles: i64) {
        self.cycles.update(|now| now.wrapping_add_signed(i128::from(cycles) * 1_000_000));
    }

    /// Reads the time every 7 µs for this long. Returns the most that it was ahead and behind.
    fn watch(&self, anchor: &Anchor, nanos: u64) -> (u64, u64) {
        let (mut ahead, mut behind, mut last) = (0, 0, anchor.latest.get());
        for _ in 0..nanos / 7_000 {
            self.pass(7_000);
            let (truth, time) = (self.nanos.get(), anchor.now(self));
            assert!(time >= last, "the time ran backwards");
            ahead = time.saturating_sub(truth).max(ahead);
            behind = truth.saturating_sub(time).max(behind);
            last = time;
        }
        (ahead, behind)
    }

    /// Checks that the time is right, and comes from the counter nearly always.
    #[track_caller]
    fn assert_tracked_cheaply(&self, anchor: &Anchor) {
        self.os_reads.set(0);
        let (ahead, behind) = self.watch(anchor, 70 * MILLISECOND);
        assert!(ahead == 0 && behind < LAG, "{ahead} ns ahead, {behind} ns behind");
        assert!(self.os_reads.get() < 1_000, "{} of 10,000 asked the OS", self.os_reads.get());
    }

    /// A thread's anchor, once it has come to trust the counter.
    fn calibrated(&self) -> Anchor {
        let anchor = Anchor::new();
        assert_eq!(self.watch(&anchor, 3 * CALIBRATION).0, 0);
        anchor
    }
}

impl Source for Fake {
    fn known_scale(&self) -> &AtomicU64 {
        &self.known_scale
    }

    fn trustworthy(&self) -> bool {
        self.trustworthy
    }

    fn cycles(&self) -> u64 {
        (self.cycles.get() / 1_000_000) as u64
    }

    fn nanos(&self) -> u64 {
        self.os_reads.update(|reads| reads + 1);
        let nanos = self.nanos.get();
        self.pass(self.preemption.take());
        nanos
    }
}

#[test]
fn a_steady_counter_of_any_speed_trails_the_os_clock_slightly() {
    for speed in [24_000, 1_000_000, 5_700_001] {
        let machine = Fake { speed: Cell::new(speed), ..Fake::new() };
        machine.assert_tracked_cheaply(&machine.calibrated());
    }
}

#[test]
fn a_counter_that_wraps_is_still_tracked() {
    let machine = Fake::new();
    machine.cycles.set(u128::from(u64::MAX - 300 * MILLISECOND) * 1_000_000);
    machine.assert_tracked_cheaply(&machine.calibrated());
}

#[test]
fn an_untrusted_or_stopped_counter_is_never_used() {
    for machine in
        [Fake { trustworthy: false, ..Fake::new() }, Fake { speed: Cell::new(0), ..Fake::new() }]
    {
        assert_eq!(machine.watch(&Anchor::new(), 10 * CALIBRATION), (0, 0));
    }
}

#[test]
fn a_step_of_the_counter_moves_the_time_by_one_span_at_most() {
    for cycles in [1_000, 200_000, 3 * SECOND as i64, i64::MAX / 4] {
        for cycles in [cycles, -cycles] {
            let machine = Fake::new();
            let anchor = machine.calibrated();
            machine.step_counter(cycles);
            let (ahead, behind) = machine.watch(&anchor, 4 * CALIBRATION);
            assert!(ahead.max(behind) <= SPAN, "{cycles}: {ahead} ahead, {behind} behind");
            machine.assert_tracked_cheaply(&anchor);
        }
    }
}

#[test]
fn drift_as_fast_as_ntp_slews_never_adds_up() {
    let machine = Fake::new();
    let anchor = machine.calibrated();
    for speed in [3_001_500, 3_000_000, 2_998_500, 3_000_000] {
        machine.speed.set(speed);
        machine.assert_tracked_cheaply(&anchor);
    }
}

#[test]
fn a_counter_that_changes_speed_is_timed_again() {
    for speed in [1_500_000, 6_000_000] {
        let machine = Fake::new();
        let anchor = machine.calibrated();
        machine.speed.set(speed);
        let (ahead, behind) = machine.watch(&anchor, 4 * CALIBRATION);
        assert!(ahead.max(behind) <= SPAN, "{ahead} ahead, {behind} behind");
        machine.assert_tracked_cheaply(&anchor);
    }
}

#[test]
fn time_spent_in_suspend_counts_within_a_span_of_waking() {
    let machine = Fake::new();
    let anchor = machine.calibrated();
    machine.nanos.update(|now| now + 3_600 * SECOND);
    machine.pass(SPAN + LAG);
    let (ahead, behind) = machine.watch(&anchor, 4 * CALIBRATION);
    assert!(ahead == 0 && behind < LAG, "{ahead} ahead, {behind} behind");
    machine.assert_tracked_cheaply(&anchor);
}

#[test]
fn threads_on_cores_whose_counters_disagree_read_the_same_time() {
    let cores = [Fake::new(), Fake { speed: Cell::new(2_000_000), ..Fake::new() }];
    cores[1].step_counter(-7 * SECOND as i64);
    let anchors = cores.each_ref().map(Fake::calibrated);
    for pause in (0..20_000).map(|call| call * 613 % 30_000) {
        cores.iter().for_each(|core| core.pass(pause));
        assert!(anchors[0].now(&cores[0]).abs_diff(anchors[1].now(&cores[1])) < LAG);
    }
}

#[test]
fn a_thread_that_is_descheduled_while_anchoring_does_not_stay_behind() {
    let machine = Fake::new();
    let anchor = machine.calibrated();
    machine.watch(&anchor, CALIBRATION / 4);
    machine.pass(2 * SPAN);
    machine.preemption.set(5 * MILLISECOND);
    anchor.now(&machine);
    machine.assert_tracked_cheaply(&anchor);
}

#[test]
fn the_real_clock_never_runs_backwards_or_strays_from_the_os() {
    enable_if_trustworthy();
    let (start, mut last) = (os::now(), 0);
    while last < start + 5 * CALIBRATION {
        let (before, time, after) = (os::now(), now(), os::now());
        assert!(time >= last && time + SPAN >= before && time <= after + SPAN);
        last = time;
    }
}

#[test]
fn a_new_thread_uses_the_counter_at_once() {
    let machine = Fake::new();
    machine.calibrated();
    machine.assert_tracked_cheaply(&Anchor::new());
}
