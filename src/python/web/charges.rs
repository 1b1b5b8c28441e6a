//! [`RequestCharges`], through which Python charges a request and reads its [`ChargeLog`].

use std::{
    mem,
    sync::{Arc, Mutex},
};

use pyo3::{
    IntoPyObjectExt, PyTraverseError, PyVisit,
    exceptions::{PyTypeError, PyValueError},
    intern,
    prelude::*,
    types::{PyDict, PyList},
};
use smallvec::SmallVec;

use super::{
    budgets::{Budgets, Described, FixedCharges, Visibility},
    charge_log::{ChargeLog, Entry, Unrecorded, share_stats},
    headers,
};
use crate::{
    Cost as _, Result,
    http::PROBLEM_JSON,
    limiter::{
        self, Charge, Core,
        transaction::protocol::{self, Verdict},
    },
    python::{
        arguments::{self, Cost},
        awaitable::awaitable,
        blocking,
        decision::Decision,
    },
    sys::{
        clock::nanos,
        task::{self, lock},
    },
    types::outcome::{Mode, Outcome, duration},
};

/// What `charge_fixed` returns when it has charged nothing, and leaves the group to Python: some
/// client is banned, or a key is awaitable, or there is a mistake to report.
const UNDECIDED: isize = -1;

/// One part of a transaction.
struct Member {
    limit: Arc<Described>,
    charge: Charge,
    /// Its index in the caller's list.
    place: usize,
    /// Whether the request is already in its stats, through another limit of the same name.
    is_counted: bool,
}

impl Member {
    fn core(&self) -> &Arc<Core> {
        &self.limit.quotas.core
    }
}

type Members = SmallVec<[Member; 2]>;

/// One request's charges, and the base class of Python's `RequestContext`.
#[pyclass(frozen, subclass, module = "tidegate._native", name = "_RequestCharges")]
pub(super) struct RequestCharges {
    log: Mutex<ChargeLog>,
    /// The server's `start_response` or `send`.
    #[pyo3(get)]
    respond: Py<PyAny>,
}

impl RequestCharges {
    /// Adds a charge, unless another of the request's limits has led to the same budget.
    fn add(
        &self,
        members: &mut Members,
        budgets: &Budgets,
        charge: Charge,
        at: usize,
        again: bool,
    ) {
        let key = charge.key.id;
        let is_same = |it: &Member| {
            it.charge.key.id == key && std::ptr::eq(it.core().declared(), budgets.core().declared())
        };
        let log = lock(&self.log);
        if !members.iter().any(is_same) && (again || !log.has_paid(budgets, key)) {
            let (limit, core) = (budgets.described.clone(), budgets.core());
            let is_counted = (!again && log.has_counted(core))
                || members.iter().any(|it| share_stats(it.core(), core));
            members.push(Member { limit, charge, place: at, is_counted });
        }
    }

    /// The rest of `charge_fixed`, once no client is banned. Gives the index of a limit that refuses.
    #[inline]
    fn charge_unbanned(
        &self,
        fixed: &FixedCharges,
        request: &Bound<'_, PyDict>,
        keys: Option<&Bound<'_, PyList>>,
    ) -> PyResult<Option<usize>> {
        if fixed.limits.is_empty() {
            return Ok(None);
        }
        // The request's first limit can repeat no other.
        if let [only] = &*fixed.limits
            && !fixed.bans_automatically
            && lock(&self.log).is_empty()
            && let Some(answer) = only.check_quickly(request, key_at(keys, 0)?.as_ref())?
        {
            let (limit, is_admitted) = (&only.budgets.get().described, answer.reading.wait == 0);
            let outcome = Outcome::single(answer.reading, answer.reset_stamp);
            lock(&self.log).push(Entry::new(limit, answer.key, false, outcome, is_admitted));
            return Ok((!is_admitted).then_some(0));
        }
        self.charge_together(fixed, request, keys)
    }

    /// Kept out of line, so that a request with one limit does not pay for its large stack frame.
    #[inline(never)]
    fn charge_together(
        &self,
        fixed: &FixedCharges,
        request: &Bound<'_, PyDict>,
        keys: Option<&Bound<'_, PyList>>,
    ) -> PyResult<Option<usize>> {
        let mut members = Members::new();
        for (at, limit) in fixed.limits.iter().enumerate() {
            let charge = limit.charge(request, key_at(keys, at)?.as_ref())?;
            self.add(&mut members, limit.budgets.get(), charge, at, fixed.repeats);
        }
        Ok(match &members[..] {
            [] => None,
            [Member { limit, charge, place, is_counted: false }] => {
                let outcome = limit.quotas.core.decide(charge, Mode::TAKE)?;
                let is_admitted = outcome.wait() == 0;
                lock(&self.log).push(Entry::of(limit, charge, outcome, is_admitted));
                (!is_admitted).then_some(*place)
            }
            _ => record(&self.log, limiter::run(false, decide(&members, false))?),
        })
    }
}

/// What a limit's key function returned, unless that was `None`.
fn key_at<'py>(
    keys: Option<&Bound<'py, PyList>>,
    at: usize,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    Ok(keys.map(|keys| keys.get_item(at)).transpose()?.filter(|key| !key.is_none()))
}

/// Makes every charge or none. A peek that finds room leaves no trace, but its refusal is final.
async fn decide(members: &[Member], is_peek: bool) -> Result<(Unrecorded, Option<usize>)> {
    let parts: SmallVec<[_; 2]> = members.iter().map(|it| (&**it.core(), &it.charge)).collect();
    let mode = if is_peek { Mode::Peek } else { Mode::TAKE };
    let Verdict { mut outcomes, refused_by } = match protocol::ask(&parts, mode).await {
        Ok(verdict) if is_peek && verdict.refused_by.is_none() => {
            return Ok((Unrecorded(SmallVec::new()), None));
        }
        Ok(verdict) => verdict,
        failure => protocol::conclude(&parts, failure).await?,
    };

    // Each name counts the request once. A limit that refuses is always concluded, for its hooks.
    let refuses = |at: usize| outcomes[at].wait() > 0;
    let is_wanted = |at: &usize| {
        let mut namesakes = (0..parts.len()).filter(|it| share_stats(parts[*it].0, parts[*at].0));
        refuses(*at) || !(members[*at].is_counted || namesakes.any(refuses))
    };
    let wanted: SmallVec<[usize; 4]> = (0..members.len()).filter(is_wanted).collect();
    let verdict = Verdict {
        outcomes: wanted.iter().map(|at| mem::take(&mut outcomes[*at])).collect(),
        refused_by: refused_by.and_then(|at| wanted.iter().position(|it| *it == at)),
    };
    let wanted_parts: SmallVec<[_; 2]> = wanted.iter().map(|at| parts[*at]).collect();
    let verdict = protocol::conclude(&wanted_parts, Ok(verdict)).await?;
    let refused = verdict.refused_by.map(|at| members[wanted[at]].place);
    wanted.iter().zip(verdict.outcomes).for_each(|(at, outcome)| outcomes[*at] = outcome);

    let mut entries = Unrecorded(SmallVec::new());
    for (it, outcome) in members.iter().zip(outcomes) {
        entries.0.push(Entry::of(&it.limit, &it.charge, outcome, refused.is_none()));
    }
    Ok((entries, refused))
}

fn record(log: &Mutex<ChargeLog>, (mut entries, at): (Unrecorded, Option<usize>)) -> Option<usize> {
    let mut log = lock(log);
    mem::take(&mut entries.0).into_iter().for_each(|entry| log.push(entry));
    at
}

/// Runs a future that may wait for a remote store. On an event loop that gives an awaitable.
fn finish<'py, T>(
    py: Python<'py>,
    (is_remote, on_loop): (bool, bool),
    future: impl Future<Output = Result<T>> + Send + 'static,
) -> PyResult<Bound<'py, PyAny>>
where
    T: for<'a> IntoPyObject<'a> + Send + 'static,
{
    match (is_remote, on_loop) {
        (false, _) => limiter::run(false, future)?.into_bound_py_any(py),
        (true, false) => blocking::wait(py, future)?.into_bound_py_any(py),
        (true, true) => awaitable(py, future),
    }
}

#[pymethods]
impl RequestCharges {
    #[new]
    fn new(respond: Py<PyAny>) -> Self {
        Self { log: Mutex::default(), respond }
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.respond)
    }

    /// Like `charge`, for a group that is known in advance. A key that is `None`, or has no list,
    /// is the client of the environ or scope.
    fn charge_fixed(
        &self,
        fixed: &FixedCharges,
        request: &Bound<'_, PyDict>,
        keys: Option<&Bound<'_, PyList>>,
    ) -> PyResult<Option<isize>> {
        if fixed.bans_exist()? {
            return Ok(Some(UNDECIDED));
        }
        let py = request.py();
        match self.charge_unbanned(fixed, request, keys) {
            Ok(refused) => Ok(refused.map(usize::cast_signed)),
            Err(it) if it.is_instance_of::<PyTypeError>(py) => Ok(Some(UNDECIDED)),
            Err(it) if it.is_instance_of::<PyValueError>(py) => Ok(Some(UNDECIDED)),
            Err(other) => Err(other),
        }
    }

    /// Makes every charge and gives `None`, or makes none and gives the index of the one with the
    /// longest wait. The last part of a charge says whether its refusal may count towards a ban.
    fn charge<'py>(
        this: &Bound<'py, Self>,
        charges: Vec<(Py<Budgets>, Bound<'py, PyAny>, Cost, bool)>,
        peek: bool,
        repeats: bool,
        on_loop: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, mut members) = (this.py(), Members::new());
        for (at, (budgets, key, cost, may_ban)) in charges.into_iter().enumerate() {
            let budgets = budgets.get();
            let mut charge = arguments::charge(budgets.core(), Some(&key), cost)?;
            charge.may_ban = may_ban;
            this.get().add(&mut members, budgets, charge, at, repeats);
        }
        if !members.iter().any(|it| it.core().is_remote()) {
            let answers = limiter::run(false, decide(&members, peek))?;
            return record(&this.get().log, answers).into_bound_py_any(py);
        }
        let this = this.clone().unbind();
        let answers = task::detach_on_drop(async move { decide(&members, peek).await });
        finish(py, (true, on_loop), async move { Ok(record(&this.get().log, answers.await?)) })
    }

    /// Notes the end of a wait.
    fn record(
        &self,
        budgets: &Budgets,
        key: &Bound<'_, PyAny>,
        cost: Cost,
        decision: &Decision,
    ) -> PyResult<()> {
        let charge = arguments::charge(budgets.core(), Some(key), cost)?;
        let (limit, outcome) = (&budgets.described, decision.outcome());
        let is_admitted = outcome.wait() == 0;
        lock(&self.log).push(Entry::of(limit, &charge, outcome, is_admitted));
        Ok(())
    }

    /// Notes a refusal that came from no limit of the request, for `Retry-After`.
    fn note_refusal(&self, retry_after: &Bound<'_, PyAny>) -> PyResult<()> {
        let wait = nanos(arguments::duration("retry_after", retry_after)?);
        lock(&self.log).other_wait = wait.max(1);
        Ok(())
    }

    /// States the true cost of the latest charge to a budget that has not been settled, if any.
    fn settle_charge(&self, budgets: &Budgets, key: &Bound<'_, PyAny>, cost: Cost) -> PyResult<()> {
        let id = arguments::key(budgets.core(), Some(key))?;
        let mut log = lock(&self.log);
        let Some(entry) = log.latest_open(budgets, id) else { return Ok(()) };
        let admission = entry.decision();
        if admission.is_ambiguous(cost.parts()) {
            return Err(PyTypeError::new_err(
                "this request gave each stacked limit its own cost, so settle needs one for each \
                 too, as in (1, 1200) or {'tokens': 1200}; only 0 stands for them all",
            ));
        }
        let Some(settlement) = admission.settlements(cost)?.pop() else { return Ok(()) };
        let settlement = entry.settle(settlement.costs);
        drop(log);
        blocking::send_future(key.py(), budgets.core(), settlement.apply_async())
    }

    /// The name, limit, remaining, seconds to reset and seconds to wait of each stacked limit, at
    /// the latest charge to a budget.
    #[allow(clippy::type_complexity)]
    fn readings(
        &self,
        budgets: &Budgets,
        key: &Bound<'_, PyAny>,
    ) -> PyResult<Vec<(String, u64, u64, f64, f64)>> {
        let key = arguments::key(budgets.core(), Some(key))?;
        let log = lock(&self.log);
        let Some(entry) = log.latest(budgets, key) else { return Ok(Vec::new()) };
        let seconds = |nanos| match nanos {
            u64::MAX => f64::INFINITY,
            _ => arguments::seconds(duration(nanos)),
        };
        let readings = entry.limit.quotas.names().zip(&entry.outcome.readings).map(|(name, it)| {
            (name.to_owned(), it.limit, it.remaining, seconds(it.reset_after), seconds(it.wait))
        });
        Ok(readings.collect())
    }

    /// Whether a budget refused the request by itself, rather than for a pause or a failed store.
    fn is_own_refusal(&self, budgets: &Budgets, key: &Bound<'_, PyAny>) -> PyResult<bool> {
        let key = arguments::key(budgets.core(), Some(key))?;
        let log = lock(&self.log);
        Ok(log.latest(budgets, key).is_some_and(|it| it.core().is_own_refusal(&it.outcome)))
    }

    /// Counts a refusal towards the ban of `bans`. Gives the ban's seconds if the key is now banned.
    fn strike<'py>(
        &self,
        bans: &Budgets,
        key: &Bound<'py, PyAny>,
        on_loop: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        let core = bans.core().clone();
        let named = arguments::charge(&core, Some(key), Cost::Same(0))?.key;
        finish(key.py(), (core.is_remote(), on_loop), async move {
            Ok(core.strike(&named).await.map(|left| arguments::seconds(duration(left))))
        })
    }

    /// A new list of these WSGI headers and the request's own.
    fn wsgi_headers<'py>(&self, headers: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyList>> {
        headers::extended(headers.clone(), &self.log, false)
    }

    /// Stands in for a WSGI server's function, and adds the headers.
    #[pyo3(signature = (status, headers, exc_info=None))]
    fn start_response<'py>(
        &self,
        status: &Bound<'py, PyAny>,
        headers: &Bound<'py, PyAny>,
        exc_info: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (respond, headers) = (self.respond.bind(status.py()), self.wsgi_headers(headers)?);
        match exc_info {
            None => respond.call1((status, headers)),
            Some(exc_info) => respond.call1((status, headers, exc_info)),
        }
    }

    /// An ASGI message that starts a response, with the request's headers added.
    fn asgi_message<'py>(&self, message: Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let py = message.py();
        {
            let mut log = lock(&self.log);
            log.headers_sent = true;
            if log.is_empty() {
                return Ok(message);
            }
        }
        // The app may send this very message again.
        let copy = match message.cast::<PyDict>() {
            Ok(message) => message.copy()?,
            Err(_) => py.get_type::<PyDict>().call1((message,))?.cast_into()?,
        };
        let name = intern!(py, "headers");
        let own = copy.get_item(name)?.unwrap_or_else(|| PyList::empty(py).into_any());
        copy.set_item(name, headers::extended(own, &self.log, true)?)?;
        Ok(copy.into_any())
    }

    /// Adds the request's headers to a dict of `(name, value)` by lower-case name, as Django keeps.
    fn add_by_lower_name(&self, headers: &Bound<'_, PyDict>) -> PyResult<()> {
        headers::add_by_lower_name(headers, &self.log)
    }

    /// Whether `asgi_message` has been called.
    #[getter]
    fn headers_sent(&self) -> bool {
        lock(&self.log).headers_sent
    }

    /// A refusal in a sentence.
    fn detail(&self) -> String {
        lock(&self.log).report(Visibility::Body, |report| report.detail())
    }

    /// The RFC 9457 body of a refusal, and its media type.
    fn problem(&self, detail: &str) -> (String, &'static str) {
        (lock(&self.log).report(Visibility::Body, |it| it.problem(Some(detail))), PROBLEM_JSON)
    }
}
