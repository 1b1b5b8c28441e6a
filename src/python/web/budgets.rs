//! A limiter as the web layer uses it, and the charges of a route that are known in advance.

use std::sync::Arc;

use pyo3::{prelude::*, types::PyDict};

use super::client::Clients;
use crate::{
    http::Quotas,
    limiter::{Answer, Charge, Core},
    python::{
        arguments::{self, Argument, Cost, Part},
        limiter::Limiter,
    },
    store::Backend,
    types::outcome::Mode,
};

/// How much a response says about a limit, beyond the `Retry-After` of its refusal.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Visibility {
    Hidden,
    /// A refusal's body names it.
    Body,
    Headers,
}

/// A limiter, with how responses describe it.
pub(super) struct Described {
    pub(super) quotas: Arc<Quotas>,
    pub(super) visibility: Visibility,
}

/// Python's handle on a [`Described`].
#[pyclass(frozen, module = "tidegate._native", name = "_Budgets")]
pub(super) struct Budgets {
    #[pyo3(get)]
    limiter: Py<Limiter>,
    pub(super) described: Arc<Described>,
}

#[pymethods]
impl Budgets {
    #[new]
    #[pyo3(signature = (limiter, title, described=true, headers=true))]
    fn new(limiter: Py<Limiter>, title: Option<&str>, described: bool, headers: bool) -> Self {
        let visibility = match (described, headers) {
            (false, _) => Visibility::Hidden,
            (true, false) => Visibility::Body,
            (true, true) => Visibility::Headers,
        };
        let quotas = Quotas::new(&limiter.get().core, title);
        Self { limiter, described: Arc::new(Described { quotas, visibility }) }
    }

    #[getter]
    fn described(&self) -> bool {
        self.described.visibility != Visibility::Hidden
    }

    /// Whether one of its stacked limits has this unit.
    fn counts(&self, unit: &str) -> bool {
        self.core().policies.iter().any(|policy| policy.rate().counts(unit))
    }
}

impl Budgets {
    pub(super) fn core(&self) -> &Arc<Core> {
        &self.described.quotas.core
    }
}

/// One limit of a [`FixedCharges`], which Python gives as a tuple of these fields.
pub(super) struct FixedLimit {
    clients: Py<Clients>,
    pub(super) budgets: Py<Budgets>,
    cost: Cost,
}

impl<'py> FromPyObject<'_, 'py> for FixedLimit {
    type Error = PyErr;

    fn extract(fields: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let (clients, budgets, cost) = fields.extract()?;
        Ok(Self { clients, budgets, cost })
    }
}

impl FixedLimit {
    /// What a request asks of it. With no key, the key is the client of the environ or scope.
    pub(super) fn charge(
        &self,
        request: &Bound<'_, PyDict>,
        key: Argument<'_, '_>,
    ) -> PyResult<Charge> {
        let (core, cost) = (self.budgets.get().core(), self.cost.clone());
        match key {
            Some(_) => arguments::charge(core, key, cost),
            None => Ok(core.charge(self.clients.get().client(request)?, cost)?),
        }
    }

    /// Decides that charge, if the limiter's fast path can.
    #[inline]
    pub(super) fn check_quickly(
        &self,
        request: &Bound<'_, PyDict>,
        key: Argument<'_, '_>,
    ) -> PyResult<Option<Answer>> {
        let core = self.budgets.get().core();
        Ok(match key {
            Some(key) => core.check_quickly(&Part::new(key)?, &self.cost),
            None => core.check_quickly(&self.clients.get().client(request)?, &self.cost),
        })
    }
}

/// A group of limits on a local store whose costs are the same for every request.
#[pyclass(frozen, module = "tidegate._native", name = "_FixedCharges")]
pub(super) struct FixedCharges {
    pub(super) limits: Box<[FixedLimit]>,
    /// For each limiter's bans, the key that is paused while there are any.
    markers: Box<[(Arc<Core>, Charge)]>,
    /// Whether refusals lead to bans. Those need to know whether a key had a budget of its own,
    /// which the limiter's fast path does not say.
    pub(super) bans_automatically: bool,
    /// Whether to charge a budget that the request has already paid.
    pub(super) repeats: bool,
}

#[pymethods]
impl FixedCharges {
    #[new]
    fn new(
        limits: Vec<FixedLimit>,
        bans: Vec<Py<Limiter>>,
        marker: &Bound<'_, PyAny>,
        bans_automatically: bool,
        repeats: bool,
    ) -> PyResult<Self> {
        let markers = bans.iter().map(|limiter| {
            let core = &limiter.get().core;
            Ok((core.clone(), arguments::charge(core, Some(marker), Cost::Same(0))?))
        });
        let markers = markers.collect::<PyResult<_>>()?;
        Ok(Self { limits: limits.into(), markers, bans_automatically, repeats })
    }
}

impl FixedCharges {
    /// Whether any client is banned. Only a pause can make a marker refuse.
    #[inline]
    pub(super) fn bans_exist(&self) -> PyResult<bool> {
        for (core, marker) in &self.markers {
            let has_no_pause = matches!(&core.backend, Backend::Local(it) if !it.may_be_paused());
            if !has_no_pause && core.ask(marker, Mode::Peek)?.wait() > 0 {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
