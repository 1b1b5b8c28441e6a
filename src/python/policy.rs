//! The policy classes. Each checks its arguments where it is declared.

use pyo3::{PyClass, exceptions::PyValueError, prelude::*};

use super::arguments::{self, Argument};
use crate::{IntoPolicies, Rate, algorithm::AnyAlgorithm};

/// A rate, and the algorithm that enforces it.
#[pyclass(frozen, subclass, eq, hash, module = "tidegate")]
#[derive(PartialEq, Hash)]
pub(super) struct Policy(pub(super) crate::Policy);

#[pymethods]
impl Policy {
    /// The declared rate.
    #[getter]
    fn rate(&self) -> String {
        self.0.rate().to_string()
    }

    fn __repr__(&self) -> String {
        self.0.to_string()
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<(Bound<'py, PyAny>, ([u64; 6],))> {
        Ok((py.get_type::<Self>().getattr("_restore")?, (self.0.to_words(),)))
    }

    #[staticmethod]
    fn _restore(py: Python<'_>, words: [u64; 6]) -> PyResult<Bound<'_, PyAny>> {
        wrap(
            py,
            crate::Policy::from_words(words)
                .ok_or_else(|| PyValueError::new_err("not a policy"))?,
        )
    }
}

fn rate(rate: &Bound<'_, PyAny>) -> PyResult<Rate> {
    Ok(arguments::text("rate", "text such as '100/minute'", rate)?.parse()?)
}

fn declare<T: PyClass<BaseType = Policy>>(
    class: T,
    policy: impl Into<crate::Policy>,
) -> PyResult<PyClassInitializer<T>> {
    let policy = policy.into();
    AnyAlgorithm::new(policy, 0)?;
    Ok(PyClassInitializer::from(Policy(policy)).add_subclass(class))
}

/// At most N in each window. Windows align to the Unix epoch.
#[pyclass(frozen, extends = Policy, module = "tidegate")]
struct FixedWindow;

#[pymethods]
impl FixedWindow {
    #[new]
    fn new(#[pyo3(from_py_with = rate)] rate: Rate) -> PyResult<PyClassInitializer<Self>> {
        declare(Self, crate::FixedWindow::new(rate))
    }
}

/// At most N in any span of the period. This is what a bare rate means.
#[pyclass(frozen, extends = Policy, module = "tidegate")]
struct SlidingWindow;

#[pymethods]
impl SlidingWindow {
    #[new]
    #[pyo3(signature = (rate, sub_windows=None), text_signature = "(rate, sub_windows=20)")]
    fn new(
        #[pyo3(from_py_with = rate)] rate: Rate,
        sub_windows: Argument<'_, '_>,
    ) -> PyResult<PyClassInitializer<Self>> {
        let policy = crate::SlidingWindow::new(rate);
        let sub_windows = sub_windows.map(|it| arguments::size("sub_windows", it)).transpose()?;
        declare(Self, sub_windows.map_or(policy, |it| policy.sub_windows(it)))
    }
}

/// At most N in any span of the period, exactly.
#[pyclass(frozen, extends = Policy, module = "tidegate")]
struct SlidingLog;

#[pymethods]
impl SlidingLog {
    #[new]
    fn new(#[pyo3(from_py_with = rate)] rate: Rate) -> PyResult<PyClassInitializer<Self>> {
        declare(Self, crate::SlidingLog::new(rate))
    }
}

/// A bucket of `burst` tokens, N by default, that starts full and refills at the rate.
#[pyclass(frozen, extends = Policy, module = "tidegate")]
struct TokenBucket;

#[pymethods]
impl TokenBucket {
    #[new]
    #[pyo3(signature = (rate, burst=None))]
    fn new(
        #[pyo3(from_py_with = rate)] rate: Rate,
        burst: Argument<'_, '_>,
    ) -> PyResult<PyClassInitializer<Self>> {
        let policy = crate::TokenBucket::new(rate);
        let burst = burst.map(|it| arguments::size("burst", it)).transpose()?;
        declare(Self, burst.map_or(policy, |it| policy.burst(it)))
    }
}

/// Even pacing: one call at a time, with at most `capacity` queued.
#[pyclass(frozen, extends = Policy, module = "tidegate")]
struct LeakyBucket;

#[pymethods]
impl LeakyBucket {
    #[new]
    #[pyo3(signature = (rate, capacity=None))]
    fn new(
        #[pyo3(from_py_with = rate)] rate: Rate,
        capacity: Argument<'_, '_>,
    ) -> PyResult<PyClassInitializer<Self>> {
        let policy = crate::LeakyBucket::new(rate);
        let capacity = capacity.map(|it| arguments::size("capacity", it)).transpose()?;
        declare(Self, capacity.map_or(policy, |it| policy.capacity(it)))
    }
}

/// Even pacing that starts `cold_factor` times slower and reaches the rate after `period` of demand.
#[pyclass(frozen, extends = Policy, module = "tidegate")]
struct WarmUp;

#[pymethods]
impl WarmUp {
    #[new]
    #[pyo3(signature = (rate, period, cold_factor=3.0))]
    fn new(
        #[pyo3(from_py_with = rate)] rate: Rate,
        period: &Bound<'_, PyAny>,
        cold_factor: f64,
    ) -> PyResult<PyClassInitializer<Self>> {
        declare(
            Self,
            crate::WarmUp::new(rate, arguments::duration("period", period)?)
                .cold_factor(cold_factor),
        )
    }
}

macro_rules! classes {
    ($($name:ident)*) => {
        pub(super) fn add_classes(module: &Bound<'_, PyModule>) -> PyResult<()> {
            $(module.add_class::<$name>()?;)*
            module.add_class::<Policy>()
        }

        /// A policy as an object of its own class.
        pub(super) fn wrap(py: Python<'_>, policy: crate::Policy) -> PyResult<Bound<'_, PyAny>> {
            match policy {
                $(crate::Policy::$name(_) => Ok(Bound::new(py, declare($name, policy)?)?.into_any()),)*
            }
        }
    };
}
classes!(FixedWindow SlidingWindow SlidingLog TokenBucket LeakyBucket WarmUp);

/// Rate text, a policy, or a list of them.
pub(super) fn stack(value: &Bound<'_, PyAny>) -> PyResult<Vec<crate::Policy>> {
    let mut policies = Vec::new();
    for item in arguments::stack(value)? {
        match item.cast::<Policy>() {
            Ok(policy) => policies.push(policy.get().0),
            Err(_) => {
                let text = arguments::text(
                    "policy",
                    "a rate such as '100/minute', a policy, or a list of them",
                    &item,
                )?;
                policies.extend(text.as_str().into_policies()?);
            }
        }
    }
    Ok(policies)
}
