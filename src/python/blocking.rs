//! Calling a store that blocks on the network without stalling other threads or greenlets.

use std::sync::{Arc, Mutex, mpsc};

use pyo3::{exceptions::PyRuntimeError, prelude::*};

use super::helper;
use crate::{Result, limiter::Core};

type Work = Box<dyn FnOnce() -> Result<()> + Send>;

/// Work that Python runs once, on a thread of its choice, with the GIL released.
#[pyclass(frozen, module = "tidegate._native")]
pub(super) struct Job(Mutex<Option<Work>>);

#[pymethods]
impl Job {
    fn __call__(&self, py: Python<'_>) -> PyResult<()> {
        let work = self.0.lock().ok().and_then(|mut work| work.take());
        Ok(py.detach(|| work.map_or(Ok(()), |work| work()))?)
    }
}

impl Job {
    fn new(work: impl FnOnce() -> Result<()> + Send + 'static) -> Self {
        Self(Mutex::new(Some(Box::new(work))))
    }
}

/// Runs `work` and returns its result. On a local store that is a plain call.
#[inline(always)]
pub(super) fn call<T: Send + 'static>(
    py: Python<'_>,
    core: &Arc<Core>,
    work: impl FnOnce(&Arc<Core>) -> Result<T> + Send + 'static,
) -> PyResult<T> {
    if core.is_remote() {
        let core = core.clone();
        return call_detached(py, move || work(&core));
    }
    Ok(work(core)?)
}

#[inline(never)]
pub(super) fn call_detached<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> PyResult<T> {
    let pool = helper!(py, "tidegate._offload", "gevent_pool").call0()?;
    if pool.is_none() {
        return Ok(py.detach(work)?);
    }
    let (sender, receiver) = mpsc::channel();
    let job = Job::new(move || {
        // Nobody is listening if the greenlet was killed.
        let _ = sender.send(work());
        Ok(())
    });
    pool.call_method1("apply", (job,))?;
    Ok(receiver
        .try_recv()
        .map_err(|_| PyRuntimeError::new_err("gevent did not run the call"))??)
}

/// Runs `work`, which nobody needs an answer from, without blocking an event loop. This
/// limiter's later decisions come after it.
pub(super) fn send(
    py: Python<'_>,
    core: &Arc<Core>,
    work: impl FnOnce(&Arc<Core>) -> Result<()> + Send + 'static,
) -> PyResult<()> {
    if core.is_remote() && helper!(py, "tidegate._offload", "in_event_loop").call0()?.is_truthy()? {
        let (changed, core) = (core.clone(), core.clone());
        core.store().defer(Box::new(move || {
            if let Err(error) = work(&changed) {
                log::warn!(target: "tidegate", "a change did not reach the store: {error}");
            }
        }));
        let job = Job::new(move || {
            core.store().catch_up();
            Ok(())
        });
        helper!(py, "tidegate._offload", "in_background").call1((job,))?;
        return Ok(());
    }
    call(py, core, work)
}
