//! Nothing that a client writes in `X-Forwarded-For` panics, or changes who the client is.

#![no_main]
#![allow(dead_code, reason = "the included modules have more than is used here")]

// These are private to the crate, so they are compiled in here, with the names that they use.
#[path = "../../src/http/address.rs"]
mod address;
#[path = "../../src/http/proxies.rs"]
mod proxies;

mod types {
    pub(crate) mod key {
        pub(crate) fn with_short_text<R>(
            value: impl ToString,
            read: impl FnOnce(Option<&[u8]>) -> R,
        ) -> R {
            read(Some(value.to_string().as_bytes()))
        }
    }

    pub(crate) mod error {
        macro_rules! invalid {
            ($($message:tt)*) => { tidegate::Error::Invalid(format!($($message)*)) };
        }
        pub(crate) use invalid;
    }
}

use tidegate::{Key, Result};

use crate::{
    address::{Client, Peer, parse_address},
    proxies::Proxies,
};

// Each line of the input is a line of the header, and the first also a setting and a peer.
libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let forged: Vec<&[u8]> = input.split(|byte| *byte == b'\n').collect();
    let proxy = Peer::parse("10.0.0.1");
    let client = |proxies: &Proxies, peer, lines: &[&[u8]]| {
        let client = proxies.client(peer, lines.iter().copied());
        client.with_bytes(|key| assert_eq!(key, Some(client.to_string().as_bytes())));
        client
    };

    let peer = str::from_utf8(forged[0]).map_or(Peer::Unknown, Peer::parse);
    assert_eq!(client(&Proxies::default(), peer, &forged), Client::new(parse_address(forged[0])));
    if let Ok(proxies) = Proxies::networks(str::from_utf8(forged[0])) {
        client(&proxies, peer, &forged);
    }
    for header in ["Forwarded", "X-Real-IP"] {
        let proxies = Proxies::hops(1).and_then(|proxies| proxies.with_header(header));
        client(&proxies.expect("the setting is valid"), proxy, &forged);
    }

    // Two proxies append to the client's last line, or add one of their own.
    let (last, earlier) = forged.split_last().expect("a split has a part");
    let appended = [last, &b", 192.0.2.1, 10.0.0.2"[..]].concat();
    let headers =
        [[earlier, &[&appended]].concat(), [&forged, &[&b"192.0.2.1,10.0.0.2"[..]][..]].concat()];
    for proxies in [Proxies::hops(2), Proxies::networks(["10.0.0.0/8"])] {
        let proxies = proxies.expect("the setting is valid");
        client(&proxies, proxy, &forged);
        for lines in &headers {
            assert_eq!(client(&proxies, proxy, lines).to_string(), "192.0.2.1");
        }
    }
});
