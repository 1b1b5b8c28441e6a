//! An awaitable that already has its result, which spares a call that need not wait a coroutine.
//!
//! It is written on the C API because PyO3 has no `am_send`, the slot that returns a result with no
//! `StopIteration`, and because `async with` makes four calls to it.

use std::{
    ffi::{c_int, c_uint, c_void},
    ptr,
};

use once_cell::race::OnceBox;
use pyo3::{ffi, prelude::*};

#[repr(C)]
struct Ready {
    base: ffi::PyObject,
    /// Owned. It is never a tuple or an exception, which `StopIteration` would take apart.
    result: *mut ffi::PyObject,
}

/// An awaitable that gives `result`, a decision or `None`.
#[inline]
pub(super) fn ready(result: Bound<'_, PyAny>) -> PyResult<Bound<'_, PyAny>> {
    static CLASS: OnceBox<Py<PyAny>> = OnceBox::new();
    let py = result.py();
    let class = CLASS.get_or_try_init(|| class(py).map(|class| Box::new(class.unbind())))?;
    // SAFETY: the class's objects are `Ready`, and nothing reads `result` before it is set.
    unsafe {
        let ready = Bound::from_owned_ptr_or_err(py, ffi::PyObject_New(class.as_ptr().cast()))?;
        (*ready.as_ptr().cast::<Ready>()).result = result.into_ptr();
        Ok(ready)
    }
}

/// An awaitable that gives `None`. Awaiting does not change it, so all callers share one.
#[inline]
pub(super) fn ready_none(py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
    static NONE: OnceBox<Py<PyAny>> = OnceBox::new();
    let make = || ready(py.None().into_bound(py)).map(|it| Box::new(it.unbind()));
    Ok(NONE.get_or_try_init(make)?.bind(py).clone())
}

#[cold]
fn class(py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
    let slot = |slot, pfunc: *mut c_void| ffi::PyType_Slot { slot, pfunc };
    let mut slots = [
        slot(ffi::Py_am_await, ffi::PyObject_SelfIter as _),
        slot(ffi::Py_tp_iter, ffi::PyObject_SelfIter as _),
        slot(ffi::Py_tp_iternext, next as _),
        slot(ffi::Py_am_send, send as _),
        slot(ffi::Py_tp_dealloc, free as _),
        slot(0, ptr::null_mut()),
    ];
    let mut spec = ffi::PyType_Spec {
        name: c"tidegate._native._Ready".as_ptr(),
        basicsize: size_of::<Ready>() as c_int,
        itemsize: 0,
        flags: (ffi::Py_TPFLAGS_IMMUTABLETYPE | ffi::Py_TPFLAGS_DISALLOW_INSTANTIATION) as c_uint,
        slots: slots.as_mut_ptr(),
    };
    // SAFETY: each slot has the signature that CPython expects, and the name is static.
    unsafe { Bound::from_owned_ptr_or_err(py, ffi::PyType_FromSpec(&mut spec)) }
}

unsafe extern "C" fn next(this: *mut ffi::PyObject) -> *mut ffi::PyObject {
    // SAFETY: CPython passes a live `Ready`. Ending with no exception set means `None`.
    unsafe {
        let result = (*this.cast::<Ready>()).result;
        if result != ffi::Py_None() {
            ffi::PyErr_SetObject(ffi::PyExc_StopIteration, result);
        }
    }
    ptr::null_mut()
}

unsafe extern "C" fn send(
    this: *mut ffi::PyObject,
    _: *mut ffi::PyObject,
    out: *mut *mut ffi::PyObject,
) -> ffi::PySendResult {
    // SAFETY: CPython passes a live `Ready`, and a place for a new reference.
    unsafe { *out = ffi::Py_NewRef((*this.cast::<Ready>()).result) };
    ffi::PySendResult::PYGEN_RETURN
}

unsafe extern "C" fn free(this: *mut ffi::PyObject) {
    // SAFETY: the last reference is gone. The object owns its result and a reference to its class.
    unsafe {
        let (class, result) = (ffi::Py_TYPE(this), (*this.cast::<Ready>()).result);
        ffi::PyObject_Free(this.cast());
        ffi::Py_DECREF(result);
        ffi::Py_DECREF(class.cast());
    }
}
