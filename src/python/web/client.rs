//! Reading the client from a WSGI environ or an ASGI scope.

use pyo3::{
    intern,
    prelude::*,
    types::{PyBytes, PyDict, PyInt, PyString, PyTuple},
};
use smallvec::SmallVec;

use crate::{
    Key,
    http::{Client, Peer, Proxies, parse_address},
    python::arguments,
};

/// Finds each request's client, behind the proxies that are trusted.
#[pyclass(frozen, module = "tidegate._native", name = "_Clients")]
pub(super) struct Clients {
    proxies: Proxies,
    /// The proxies' header, as a WSGI environ names it.
    environ_key: Py<PyString>,
    asgi: bool,
}

#[pymethods]
impl Clients {
    #[new]
    #[pyo3(signature = (trusted, asgi, client_header=None))]
    fn new(trusted: &Bound<'_, PyAny>, asgi: bool, client_header: Option<&str>) -> PyResult<Self> {
        let proxies = if trusted.is_instance_of::<PyInt>() {
            let hops = arguments::size("trusted_proxies", trusted)?;
            Proxies::hops(hops.try_into().unwrap_or(usize::MAX))?
        } else {
            Proxies::networks(trusted.extract::<Vec<String>>()?)?
        };
        let proxies = client_header.map(|name| proxies.with_header(name)).unwrap_or(Ok(proxies))?;
        let environ_key = PyString::intern(trusted.py(), &environ_key(proxies.header())).unbind();
        Ok(Self { proxies, environ_key, asgi })
    }

    /// The key of the client of an environ or scope.
    fn key<'py>(&self, request: &Bound<'py, PyDict>) -> PyResult<Bound<'py, PyString>> {
        let text = |bytes: Option<&[u8]>| PyString::from_bytes(request.py(), bytes.unwrap_or(b""));
        self.client(request)?.with_bytes(text)
    }

    /// Whether the client may stand for many, and so must not be banned automatically.
    pub(super) fn looks_like_proxy(&self, request: &Bound<'_, PyDict>) -> PyResult<bool> {
        let client = self.client(request)?;
        if !self.asgi {
            return Ok(
                client.looks_like_proxy(|it| request.contains(environ_key(it)).unwrap_or(false))
            );
        }
        let has_header = |name: &str| header_lines(request, name).is_ok_and(|it| !it.is_empty());
        Ok(client.looks_like_proxy(has_header))
    }

    /// The key of the client at this address, or `None` if the text is no address.
    #[staticmethod]
    fn key_of_address(text: &str) -> Option<String> {
        parse_address(text.as_bytes()).map(|address| Client::from(address).to_string())
    }
}

impl Clients {
    #[inline]
    pub(super) fn client(&self, request: &Bound<'_, PyDict>) -> PyResult<Client> {
        let py = request.py();
        let peer = read_peer(if self.asgi {
            let peer = request.get_item(intern!(py, "client"))?.filter(|peer| !peer.is_none());
            peer.map(|peer| part(&peer, 0)).transpose()?
        } else {
            request.get_item(intern!(py, "REMOTE_ADDR"))?
        });
        match peer {
            Peer::Address(address) if !self.proxies.reads_header_of(peer) => Ok(address.into()),
            _ if self.asgi => self.of_scope(peer, request),
            _ => self.of_environ(peer, request),
        }
    }

    #[inline(never)]
    fn of_environ(&self, peer: Peer, environ: &Bound<'_, PyDict>) -> PyResult<Client> {
        let line = environ.get_item(&self.environ_key)?;
        let line = line.as_ref().and_then(|line| line.cast::<PyString>().ok());
        let line = line.map(|line| line.to_string_lossy());
        Ok(self.proxies.client(peer, line.iter().map(|line| line.as_bytes())))
    }

    #[inline(never)]
    fn of_scope(&self, peer: Peer, scope: &Bound<'_, PyDict>) -> PyResult<Client> {
        let lines = header_lines(scope, self.proxies.header())?;
        Ok(self.proxies.client(peer, lines.iter().map(|line| line.as_bytes())))
    }
}

/// Servers report no peer on a Unix socket.
fn read_peer(peer: Option<Bound<'_, PyAny>>) -> Peer {
    let Some(peer) = peer.filter(|peer| !peer.is_none()) else { return Peer::UnixSocket };
    match peer.cast::<PyString>().map(|text| text.to_str()) {
        Ok(Ok(text)) => Peer::parse(text),
        _ => Peer::Unknown,
    }
}

fn environ_key(header: &str) -> String {
    format!("HTTP_{}", header.to_ascii_uppercase().replace('-', "_"))
}

fn header_lines<'py>(
    scope: &Bound<'py, PyDict>,
    wanted: &str,
) -> PyResult<SmallVec<[Bound<'py, PyBytes>; 2]>> {
    let mut lines = SmallVec::new();
    for header in scope.as_any().get_item(intern!(scope.py(), "headers"))?.try_iter()? {
        let header = header?;
        let name = part(&header, 0)?.cast_into::<PyBytes>()?;
        if name.as_bytes().eq_ignore_ascii_case(wanted.as_bytes()) {
            lines.push(part(&header, 1)?.cast_into()?);
        }
    }
    Ok(lines)
}

/// One half of a pair, which ASGI allows to be a list.
#[inline(always)]
pub(super) fn part<'py>(pair: &Bound<'py, PyAny>, at: usize) -> PyResult<Bound<'py, PyAny>> {
    match pair.cast_exact::<PyTuple>() {
        Ok(pair) => pair.get_item(at),
        Err(_) => pair.get_item(at),
    }
}
