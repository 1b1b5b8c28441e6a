//! The native half of `tidegate.flask` and `tidegate.fastapi`. A request that meets only plain
//! limits makes one call to be decided, and one for its headers.

mod client;
mod headers;
mod ledger;
mod tab;

use pyo3::prelude::*;

use crate::store::{Settings, shm};

/// Makes the store of a `shm://` URI if it is new, or raises why it cannot be used.
#[pyfunction]
fn _create_shared_memory(uri: String, max_memory: u64) -> PyResult<()> {
    Ok(shm::create(Settings { uri, ..Settings::default() }.split_uri().1, max_memory)?)
}

pub(super) fn add_classes(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(_create_shared_memory, module)?)?;
    module.add_class::<client::Clients>()?;
    module.add_class::<tab::Budgets>()?;
    module.add_class::<tab::FixedCharges>()?;
    module.add_class::<tab::Tab>()
}
