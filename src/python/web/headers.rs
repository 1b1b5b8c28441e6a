//! Adding a request's headers to a response's, in WSGI's text or ASGI's bytes.

use std::sync::Mutex;

use once_cell::race::OnceBox;
use pyo3::{
    prelude::*,
    types::{PyBytes, PyDict, PyList, PyString},
};
use smallvec::SmallVec;

use super::{as_list, charge_log::ChargeLog, client::part};
use crate::{http::Header, sys::task::lock};

/// A new list of the app's headers and the request's. Where the app has set one itself, the app's
/// stands.
#[inline]
pub(super) fn extended<'py>(
    own: Bound<'py, PyAny>,
    log: &Mutex<ChargeLog>,
    asgi: bool,
) -> PyResult<Bound<'py, PyList>> {
    let (py, mut values) = (own.py(), values(own.py(), log, asgi));
    // Gathered first, so that the list is made once at its full size.
    let mut headers = SmallVec::<[_; 16]>::new();
    for header in as_list(own)? {
        let name = part(&header, 0)?;
        let name = match name.cast::<PyBytes>() {
            Ok(name) => name.as_bytes(),
            Err(_) => name.cast::<PyString>()?.to_str()?.as_bytes(),
        };
        if let Some(ours) = Header::named(name) {
            values[ours as usize] = None;
        }
        headers.push(header);
    }
    let names = names(py, if asgi { Spelling::LowerBytes } else { Spelling::Text });
    for (name, value) in names.iter().zip(&mut values) {
        if let Some(value) = value.take() {
            headers.push((name, value).into_pyobject(py)?.into_any());
        }
    }
    PyList::new(py, headers)
}

pub(super) fn add_by_lower_name(
    headers: &Bound<'_, PyDict>,
    log: &Mutex<ChargeLog>,
) -> PyResult<()> {
    let py = headers.py();
    let (names, keys) = (names(py, Spelling::Text), names(py, Spelling::LowerText));
    for ((key, name), value) in keys.iter().zip(names).zip(values(py, log, false)) {
        if let Some(value) = value {
            headers.set_default(key, (name, value))?;
        }
    }
    Ok(())
}

/// The value of each of [`Header::ALL`] that the response has.
///
/// Making a string never runs the garbage collector, so no Python code runs under the lock.
#[inline(always)]
fn values<'py>(
    py: Python<'py>,
    log: &Mutex<ChargeLog>,
    asgi: bool,
) -> [Option<Bound<'py, PyAny>>; Header::ALL.len()] {
    let mut values = [const { None }; _];
    lock(log).headers(
        #[inline(never)]
        |header, value| values[header as usize] = Some(text(py, value, asgi)),
    );
    values
}

fn text<'py>(py: Python<'py>, text: &str, as_bytes: bool) -> Bound<'py, PyAny> {
    match as_bytes {
        true => PyBytes::new(py, text.as_bytes()).into_any(),
        false => PyString::new(py, text).into_any(),
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Spelling {
    Text,
    LowerText,
    LowerBytes,
}

type Names = [Py<PyAny>; Header::ALL.len()];

fn names(py: Python<'_>, spelling: Spelling) -> &'static Names {
    static NAMES: [OnceBox<Names>; 3] = [const { OnceBox::new() }; 3];
    NAMES[spelling as usize].get_or_init(|| {
        Box::new(Header::ALL.map(|header| {
            let lower = header.name().to_lowercase();
            let name = if spelling == Spelling::Text { header.name() } else { &lower };
            text(py, name, spelling == Spelling::LowerBytes).unbind()
        }))
    })
}
