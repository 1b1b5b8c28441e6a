use pyo3::{exceptions::PyStopIteration, prelude::*};

/// An awaitable that already has its result, which spares a call that need not wait a coroutine.
#[pyclass(frozen, module = "tidegate._native", name = "_Ready")]
pub(super) struct Ready(pub(super) Option<Py<PyAny>>);

#[pymethods]
impl Ready {
    fn __await__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __next__(&self, py: Python<'_>) -> PyResult<Option<()>> {
        self.0
            .as_ref()
            .map_or(Ok(None), |result| Err(PyStopIteration::new_err((result.clone_ref(py),))))
    }
}
