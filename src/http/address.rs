//! Reads addresses as servers and proxies write them, and turns them into clients' keys.

use std::{
    fmt,
    hash::{Hash, Hasher},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use crate::{Key, types::key::with_short_text};

/// Headers that proxies add and browsers do not.
const FORWARDING_HEADERS: [&str; 6] =
    ["x-forwarded-for", "x-real-ip", "forwarded", "x-forwarded-proto", "cf-connecting-ip", "via"];

/// Reads an address that may have a port, brackets or a zone. IPv4-mapped addresses become IPv4.
#[inline]
pub(crate) fn parse_address(text: &[u8]) -> Option<IpAddr> {
    parse_text(str::from_utf8(text).ok()?)
}

#[inline]
fn parse_text(text: &str) -> Option<IpAddr> {
    text.parse().ok().or_else(|| parse_with_extras(text)).as_ref().map(IpAddr::to_canonical)
}

#[cold]
fn parse_with_extras(text: &str) -> Option<IpAddr> {
    let text = text.trim_ascii();
    let address = match text.strip_prefix('[') {
        Some(rest) => without_zone(rest.split_once(']')?.0).parse(),
        None => without_zone(text).parse().or_else(|_| text.parse().map(|it: SocketAddr| it.ip())),
    };
    address.ok()
}

fn without_zone(text: &str) -> &str {
    text.split_once('%').map_or(text, |(address, _)| address)
}

/// The other end of a request's connection, as the server reports it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Peer {
    Address(IpAddr),
    UnixSocket,
    /// The server does not say, or says something that is no address.
    Unknown,
}

impl Peer {
    /// Reads WSGI's `REMOTE_ADDR`, or the host of ASGI's `client`.
    pub(crate) fn parse(text: &str) -> Self {
        match (parse_text(text), text.as_bytes()) {
            (Some(address), _) => Self::Address(address),
            // What gunicorn, Werkzeug, waitress and nginx report for a Unix socket, or its path.
            (_, b"" | b"<local>" | b"localhost" | b"unix:" | [b'/', ..]) => Self::UnixSocket,
            _ => Self::Unknown,
        }
    }

    pub(super) fn address(self) -> Option<IpAddr> {
        match self {
            Self::Address(address) => Some(address.to_canonical()),
            _ => None,
        }
    }
}

/// A peer that is known to have no address is on a Unix socket.
impl From<Option<IpAddr>> for Peer {
    fn from(address: Option<IpAddr>) -> Self {
        address.map_or(Self::UnixSocket, Self::Address)
    }
}

/// Whether a client's address may belong to a proxy, and so stand for many clients.
#[derive(Clone, Copy, Debug)]
pub(super) enum IsProxy {
    Yes,
    No,
    /// It is an untrusted private peer.
    IfItForwards,
}

/// Whose budget a request spends. As a key it is its text: `192.0.2.1`, `2001:db8::/64`, or the
/// empty key if there is no address.
///
/// An IPv6 client is its /64, since one subscriber holds the whole network and could otherwise take
/// a new budget for each request. An IPv4 client behind NAT64 is its IPv4 address.
///
/// ```
/// use std::net::IpAddr;
/// use tidegate::tower::Client;
///
/// let address: IpAddr = "2001:db8::7".parse()?;
/// assert_eq!(Client::from(address).to_string(), "2001:db8::/64");
/// # Ok::<(), std::net::AddrParseError>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Client {
    address: Option<IpAddr>,
    is_proxy: IsProxy,
}

impl Client {
    pub(crate) fn new(address: Option<IpAddr>) -> Self {
        let address = address.map(|address| match address.to_canonical() {
            IpAddr::V6(address) => match address.segments() {
                [0x64, 0xff9b, 0, 0, 0, 0, ..] => {
                    Ipv4Addr::from_bits(address.to_bits() as u32).into()
                }
                _ => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
            },
            address => address,
        });
        Self { address, is_proxy: IsProxy::No }
    }

    pub(super) fn with(self, is_proxy: IsProxy) -> Self {
        Self { is_proxy, ..self }
    }

    pub(crate) fn has_address(&self) -> bool {
        self.address.is_some()
    }

    /// Whether banning this client might shut out everybody behind a proxy. `has_header` says
    /// whether the request has a header of this lower-case name.
    ///
    /// A public peer's headers are not believed, or any client could avoid a ban by sending one.
    pub(crate) fn looks_like_proxy(&self, has_header: impl FnMut(&str) -> bool) -> bool {
        match self.is_proxy {
            IsProxy::Yes => true,
            IsProxy::No => false,
            IsProxy::IfItForwards => FORWARDING_HEADERS.into_iter().any(has_header),
        }
    }
}

impl From<IpAddr> for Client {
    fn from(address: IpAddr) -> Self {
        Self::new(Some(address))
    }
}

impl PartialEq for Client {
    fn eq(&self, other: &Self) -> bool {
        self.address == other.address
    }
}

impl Eq for Client {}

impl Hash for Client {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.address.hash(state);
    }
}

impl fmt::Display for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.address {
            None => Ok(()),
            Some(IpAddr::V4(address)) => address.fmt(f),
            Some(IpAddr::V6(network)) => write!(f, "{network}/64"),
        }
    }
}

impl Key for Client {
    fn with_bytes<R>(&self, read: impl FnOnce(Option<&[u8]>) -> R) -> R {
        match self.address {
            Some(IpAddr::V4(address)) => address.with_bytes(read),
            _ => with_short_text(self, read),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(peer: &str) -> String {
        let client = Client::new(parse_address(peer.as_bytes()));
        client.with_bytes(|bytes| String::from_utf8(bytes.unwrap().into()).unwrap())
    }

    #[test]
    fn every_spelling_of_an_ipv4_address_is_one_key() {
        for peer in ["192.0.2.1", " 192.0.2.1:80\t", "::ffff:192.0.2.1", "[::FFFF:c000:201]:443"] {
            assert_eq!(key(peer), "192.0.2.1", "{peer}");
        }
    }

    #[test]
    fn an_ipv4_key_is_the_address_as_it_is_written() {
        for octet in 0..=255 {
            let address = format!("{octet}.255.{}.{octet}", 255 - octet);
            assert_eq!(key(&address), address);
        }
    }

    #[test]
    fn ipv6_addresses_share_their_64() {
        for peer in ["fe80::1", "FE80:0:0:0:ffff::2", "[fe80::3]", "fe80::4%eth0", "[fe80::5%2]:80"]
        {
            assert_eq!(key(peer), "fe80::/64", "{peer}");
        }
        assert_eq!(key("ffff:ffff:ffff:ffff:1:2:3:4"), "ffff:ffff:ffff:ffff::/64");
    }

    #[test]
    fn a_client_behind_nat64_is_its_ipv4_address() {
        assert_eq!(key("64:ff9b::c000:201"), "192.0.2.1");
        assert_eq!(key("64:ff9b::192.0.2.2"), "192.0.2.2");
        assert_eq!(key("64:ff9b::1:c000:201"), "64:ff9b::/64");
    }

    #[test]
    fn what_is_no_address_is_the_empty_key() {
        for peer in ["", "unknown", "/run/app.sock", "1.2.3", "1.2.3.4.5", "[::1", "[]", "%", "é"]
        {
            assert_eq!(key(peer), "", "{peer}");
        }
    }
}
