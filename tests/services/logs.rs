use std::{net::SocketAddr, sync::Mutex, thread};

use http::Request;
use log::{LevelFilter, Log, Metadata, Record};
use tidegate::{KeyedLimiter, RateLimitLayer, tower::TrustedProxies};
use tower::Layer;

use crate::layer::{call, handler};

/// Keeps what one thread logs, since other tests run beside it.
struct Recorder(thread::ThreadId, Mutex<Vec<String>>);

impl Log for Recorder {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target() == "tidegate" && thread::current().id() == self.0
    }

    fn log(&self, record: &Record<'_>) {
        if self.enabled(record.metadata()) {
            self.1.lock().unwrap().push(record.args().to_string());
        }
    }

    fn flush(&self) {}
}

#[tokio::test]
async fn an_undeclared_proxy_is_logged_once_and_without_addresses() {
    let recorder = &*Box::leak(Box::new(Recorder(thread::current().id(), Mutex::default())));
    log::set_logger(recorder).unwrap();
    log::set_max_level(LevelFilter::Warn);
    let service = RateLimitLayer::new(KeyedLimiter::new("1/hour").unwrap())
        .trusted_proxies(TrustedProxies::networks(["172.16.0.0/12"]).unwrap())
        .layer(handler());
    for _ in 0..3 {
        let request = Request::get("/").header("x-forwarded-for", "192.0.2.1");
        call(&service, request.extension(SocketAddr::from(([10, 9, 8, 7], 1)))).await;
    }
    let [message] = &recorder.1.lock().unwrap()[..] else { panic!("not exactly one message") };
    assert!(message.contains("trusted_proxies"));
    assert!(!message.contains("192.0.2.1") && !message.contains("10.9.8.7"));
}
