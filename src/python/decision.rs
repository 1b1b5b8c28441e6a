use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pyo3::{exceptions::PyValueError, prelude::*};

use super::{
    arguments::{Cost, seconds},
    blocking,
};
use crate::store::{Outcome, Reading};

/// The answer to one call. It is truthy if the call is admitted.
#[pyclass(frozen, module = "tidegate")]
pub(super) struct Decision {
    pub(super) inner: crate::Decision,
    /// `Relaxed`: it guards no data, and a swap picks one winner under any ordering.
    settled: AtomicBool,
}

impl From<crate::Decision> for Decision {
    #[inline]
    fn from(inner: crate::Decision) -> Self {
        Self { inner, settled: AtomicBool::new(false) }
    }
}

/// What a pickled decision keeps: wait, limit, remaining, reset, delay, and whether degraded.
type Fields = (u64, u64, u64, u64, u64, bool);

#[pymethods]
impl Decision {
    #[getter]
    fn allowed(&self) -> bool {
        self.inner.allowed()
    }

    #[getter]
    fn limit(&self) -> u64 {
        self.inner.limit()
    }

    #[getter]
    fn remaining(&self) -> u64 {
        self.inner.remaining()
    }

    #[getter]
    fn retry_after(&self) -> f64 {
        seconds(self.inner.retry_after())
    }

    #[getter]
    fn reset_after(&self) -> f64 {
        seconds(self.inner.reset_after())
    }

    #[getter]
    fn delay(&self) -> f64 {
        seconds(self.inner.delay())
    }

    #[getter]
    fn degraded(&self) -> bool {
        self.inner.degraded()
    }

    /// States the true cost of an admitted call, once. Zero is a refund.
    pub(super) fn settle(&self, py: Python<'_>, cost: Cost) -> PyResult<()> {
        let (core, key) = self.inner.payer()?;
        let (admission, costs) = (self.inner.outcome.clone(), core.costs(cost)?);
        if self.settled.swap(true, Relaxed) {
            return Err(PyValueError::new_err("this decision is already settled"));
        }
        blocking::send(py, core, move |core| core.settle(key, &admission, &costs))
    }

    fn __bool__(&self) -> bool {
        self.inner.allowed()
    }

    fn __repr__(&self) -> String {
        let python = |flag| if flag { "True" } else { "False" };
        format!(
            "Decision(allowed={}, limit={}, remaining={}, retry_after={:?}, reset_after={:?}, delay={:?}, degraded={})",
            python(self.allowed()),
            self.limit(),
            self.remaining(),
            self.retry_after(),
            self.reset_after(),
            self.delay(),
            python(self.degraded()),
        )
    }

    /// A copy keeps the figures, so that `RateLimited` can cross processes, but cannot be settled.
    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<(Bound<'py, PyAny>, (Fields,))> {
        let Reading { wait, limit, remaining, reset_after, .. } = self.inner.reading();
        let fields =
            (wait, limit, remaining, reset_after, self.inner.outcome.delay, self.degraded());
        Ok((py.get_type::<Self>().getattr("_restore")?, (fields,)))
    }

    #[staticmethod]
    fn _restore(fields: Fields) -> Self {
        let (wait, limit, remaining, reset_after, delay, degraded) = fields;
        let readings =
            [Reading { wait, limit, remaining, reset_after, ..Reading::default() }][..].into();
        crate::Decision::new(Outcome { readings, delay, degraded, ..Outcome::default() }, None)
            .into()
    }
}
