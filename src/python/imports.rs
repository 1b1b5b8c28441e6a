//! Finding the Python functions and classes that native code calls, once for each interpreter.
//!
//! Under mod_wsgi each site runs in a sub-interpreter with its own copy of every Python module, so
//! one site's `RateLimited` is not another's.

use once_cell::race::OnceBox;
use pyo3::{ffi, prelude::*};

/// One attribute of one module, as a list with an entry for each interpreter that has asked.
///
/// Callers race to fill it rather than wait, so a fork cannot leave it half filled.
pub(super) struct Helper(OnceBox<(i64, Py<PyAny>, Helper)>);

impl Helper {
    pub(super) const fn new() -> Self {
        Self(OnceBox::new())
    }

    pub(super) fn get<'py>(
        &self,
        py: Python<'py>,
        module: &str,
        name: &str,
    ) -> PyResult<&Bound<'py, PyAny>> {
        // SAFETY: the thread is attached, so it has an interpreter. Ids are never reused.
        let interpreter = unsafe { ffi::PyInterpreterState_GetID(ffi::PyInterpreterState_Get()) };
        let find = || {
            let value = py.import(module)?.getattr(name)?.unbind();
            PyResult::Ok(Box::new((interpreter, value, Self::new())))
        };
        let mut list = self;
        loop {
            match list.0.get_or_try_init(find)? {
                (owner, value, _) if *owner == interpreter => return Ok(value.bind(py)),
                (_, _, rest) => list = rest,
            }
        }
    }
}
