use pyo3::prelude::*;

use super::arguments;

/// A clock for tests. It starts at 0 and moves only when told to, or when a limiter waits on it.
#[pyclass(frozen, module = "tidegate")]
pub(super) struct ManualClock(pub(super) crate::ManualClock);

#[pymethods]
impl ManualClock {
    #[new]
    fn new() -> Self {
        Self(crate::ManualClock::new())
    }

    /// Moves the clock on.
    fn advance(&self, seconds: &Bound<'_, PyAny>) -> PyResult<()> {
        self.0.advance(arguments::duration("seconds", seconds)?);
        Ok(())
    }

    /// The seconds since it started.
    fn now(&self) -> f64 {
        self.0.now().as_secs_f64()
    }

    fn __repr__(&self) -> String {
        format!("<ManualClock at {} s>", self.now())
    }
}
