use std::sync::Arc;

use pyo3::prelude::*;

use super::{
    arguments::{self, Argument},
    blocking,
    limiter::Limiter,
};
use crate::KeyedLimiter;

/// Follows a provider's real capacity: halves the rate on overload, and climbs back on success.
#[pyclass(frozen, module = "tidegate")]
pub(super) struct Adaptive(Arc<crate::Adaptive>);

#[pymethods]
impl Adaptive {
    #[new]
    fn new(limiter: &Limiter, floor: &Bound<'_, PyAny>) -> PyResult<Self> {
        let floor = arguments::rates("floor", floor)?;
        Ok(Self(Arc::new(crate::Adaptive::new(KeyedLimiter(limiter.core.clone()), &floor)?)))
    }

    /// Pauses for `retry_after`, if given, and halves the rate once for each volley of failures.
    #[pyo3(signature = (retry_after=None))]
    fn overloaded(&self, py: Python<'_>, retry_after: Argument<'_, '_>) -> PyResult<()> {
        let pause = retry_after.map(|it| arguments::duration("retry_after", it)).transpose()?;
        let adaptive = self.0.clone();
        blocking::send(py, &self.0.limiter.0, move |_| adaptive.overloaded(pause))
    }

    /// Reports a call that went through.
    fn succeeded(&self, py: Python<'_>) -> PyResult<()> {
        let adaptive = self.0.clone();
        blocking::send(py, &self.0.limiter.0, move |_| adaptive.succeeded())
    }
}
