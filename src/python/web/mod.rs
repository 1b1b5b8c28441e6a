//! The native half of `tidegate.flask` and `tidegate.fastapi`. A request that meets only plain
//! limits makes one call to be decided, and one for its headers.

mod client;
mod headers;
mod ledger;
mod tab;

use pyo3::prelude::*;

use crate::{Error, store::admin};

/// Raises if a `shm://` URI is malformed, or there is no place for its store. It adds nothing to it.
#[pyfunction]
fn _check_shared_memory(uri: &str) -> PyResult<()> {
    admin::stores()?;
    match admin::list(uri) {
        Err(error @ Error::Invalid(_)) => Err(error.into()),
        // The store is made with its first limit.
        _ => Ok(()),
    }
}

pub(super) fn add_classes(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(_check_shared_memory, module)?)?;
    module.add_class::<client::Clients>()?;
    module.add_class::<tab::Budgets>()?;
    module.add_class::<tab::FixedCharges>()?;
    module.add_class::<tab::Tab>()
}
