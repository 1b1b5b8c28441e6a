//! Holds reported admissions to each policy's promise, by arithmetic of its own.
//!
//! An admission happened at some time between two readings of the clock. So those that lie wholly
//! within a span did happen in it, however threads were delayed, and too many of them is proof of
//! a fault. Reports that a kill loses only make the sums smaller.

use std::collections::HashMap;

use bytemuck::{Pod, Zeroable};

use crate::plan::{HOT_KEYS, Kind, SECOND, Subject, subjects};

/// How far two clocks may disagree about a span.
const SLACK: u64 = SECOND / 1_000;
/// How late a fixed window may turn, and the timer lateness that paced waiting may make up.
const LATENESS: u64 = SECOND / 100;
/// Every span up to this long is checked, and for hot keys the whole run as well.
const HORIZON: u64 = 5 * SECOND;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Admission {
    pub subject: u64,
    pub key: u64,
    /// As it was settled.
    pub cost: u64,
    pub before: u64,
    pub after: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Budget {
    subject: usize,
    /// The worker whose private memory it is in.
    worker: Option<u64>,
    key: u64,
}

/// Some admissions of one budget, taken together.
#[derive(Clone, Copy, Debug)]
struct Span {
    start: u64,
    end: u64,
    cost: u64,
    largest: u64,
}

impl Span {
    fn at(start: u64) -> Self {
        Self { start, end: start, cost: 0, largest: 0 }
    }

    fn add(&mut self, admission: &Admission) {
        self.start = self.start.min(admission.before);
        self.end = self.end.max(admission.after);
        self.cost += admission.cost;
        self.largest = self.largest.max(admission.cost);
    }

    /// The most that a policy of `limit` a second may admit in this span.
    fn promise(&self, kind: Kind, limit: u64) -> u64 {
        let length = self.end.saturating_sub(self.start) + SLACK;
        let bucket = limit + limit * length / SECOND;
        match kind {
            Kind::Fixed => {
                limit * ((self.end + SLACK) / SECOND - (self.start - LATENESS) / SECOND + 1)
            }
            Kind::Sliding | Kind::Log => limit * (length / SECOND + 1),
            Kind::Token => bucket,
            Kind::Leaky | Kind::WarmUp => self.largest + limit * (length + LATENESS) / SECOND,
            Kind::Stack => bucket.min(2 * limit * (length / (3 * SECOND) + 1)),
        }
    }
}

pub struct Checker {
    limit: u64,
    subjects: Vec<Subject>,
    /// Each budget's recent admissions, and whether any is unchecked.
    recent: HashMap<Budget, (Vec<Admission>, bool)>,
    whole_run: HashMap<Budget, Span>,
    pub admissions: u64,
}

impl Checker {
    pub fn new(limit: u64) -> Self {
        let (recent, whole_run) = Default::default();
        Self { limit, subjects: subjects(), recent, whole_run, admissions: 0 }
    }

    pub fn add(&mut self, worker: u64, admission: Admission) {
        let Admission { key, before, .. } = admission;
        let subject = admission.subject as usize;
        let worker = (!self.subjects[subject].shared).then_some(worker);
        let budget = Budget { subject, worker, key };
        let (admissions, unchecked) = self.recent.entry(budget).or_default();
        admissions.push(admission);
        *unchecked = true;
        if key < HOT_KEYS && worker.is_none_or(|it| it == crate::SURVIVOR) {
            self.whole_run.entry(budget).or_insert(Span::at(before)).add(&admission);
        }
        self.admissions += 1;
    }

    /// Checks every span that has a new admission, then forgets the old ones.
    pub fn check(&mut self, now: u64) -> Result<(), String> {
        for (budget, (admissions, unchecked)) in &mut self.recent {
            if std::mem::take(unchecked) {
                admissions.sort_by_key(|it| it.after);
                for first in admissions.iter() {
                    let mut span = Span::at(first.before);
                    for admission in admissions.iter().filter(|it| it.before >= first.before) {
                        span.add(admission);
                        within(self.subjects[budget.subject], budget.key, span, self.limit)?;
                    }
                }
            }
        }
        self.recent.retain(|_, (admissions, _)| {
            admissions.retain(|it| it.after + HORIZON > now);
            !admissions.is_empty()
        });
        Ok(())
    }

    /// Checks the hot keys over the whole run, and returns the least part of a promise that one
    /// was given. Refusing everything would keep every promise too.
    pub fn finish(&self, start: u64, end: u64) -> Result<f64, String> {
        let mut least = f64::MAX;
        for (index, subject) in self.subjects.iter().enumerate() {
            for key in 0..HOT_KEYS {
                let worker = (!subject.shared).then_some(crate::SURVIVOR);
                let span = self.whole_run.get(&Budget { subject: index, worker, key });
                let span = span.copied().unwrap_or(Span::at(start));
                within(*subject, key, span, self.limit)?;
                let promise = Span { start, end, ..span }.promise(subject.kind, self.limit);
                // In overflow a key may be refused early.
                if !subject.cramped {
                    least = least.min(span.cost as f64 / promise as f64);
                }
            }
        }
        Ok(least)
    }
}

fn within(subject: Subject, key: u64, span: Span, limit: u64) -> Result<(), String> {
    match span.promise(subject.kind, limit) {
        promise if span.cost <= promise => Ok(()),
        promise => Err(format!(
            "over-admission: {subject:?} gave key {key} {} permits in {:.6} s, and promises {promise}",
            span.cost,
            (span.end - span.start) as f64 / SECOND as f64,
        )),
    }
}
