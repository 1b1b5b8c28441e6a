//! Noticing that a Starlette router has gained, lost or replaced a route.

use pyo3::{
    PyTraverseError, PyVisit, ffi, intern, prelude::*,
    sync::critical_section::with_critical_section, types::PyList,
};

/// Routers, each with the routes that it had.
#[pyclass(frozen, module = "tidegate._native", name = "_RouteLists")]
pub(super) struct RouteLists(Vec<(Py<PyAny>, Vec<Py<PyAny>>)>);

#[pymethods]
impl RouteLists {
    #[new]
    fn new(routers: Vec<(Py<PyAny>, Vec<Py<PyAny>>)>) -> Self {
        Self(routers)
    }

    /// Routes are compared by identity, since a new one may equal the one that it replaces.
    fn have_changed(&self, py: Python<'_>) -> PyResult<bool> {
        for (router, before) in &self.0 {
            let routes = router.bind(py).getattr(intern!(py, "routes"))?;
            if !has_items(&super::as_list(routes)?, before) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        for (router, routes) in &self.0 {
            visit.call(router)?;
            routes.iter().try_for_each(|route| visit.call(route))?;
        }
        Ok(())
    }
}

/// It reads only the list's own memory. Taking a reference to each item would load every route.
fn has_items(list: &Bound<'_, PyList>, items: &[Py<PyAny>]) -> bool {
    with_critical_section(list, || {
        // SAFETY: the lengths are equal, and no other thread can change the list in this section.
        let item = |at: usize| unsafe { ffi::PyList_GET_ITEM(list.as_ptr(), at.cast_signed()) };
        list.len() == items.len()
            && items.iter().enumerate().all(|(at, it)| item(at) == it.as_ptr())
    })
}
