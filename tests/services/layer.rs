//! The layer's options, with no server around it.

use std::{convert::Infallible, fmt::Debug, net::SocketAddr, time::Duration};

use http::{
    Request, Response,
    header::{AUTHORIZATION, CONTENT_TYPE},
    request::Builder,
};
use tidegate::{KeyedLimiter, Limiter, ManualClock, RateLimitLayer};
use tower::{Layer, Service, ServiceExt, limit::ConcurrencyLimit, service_fn};

use crate::{soon, start};

pub fn handler()
-> impl Service<Request<()>, Response = Response<()>, Error = Infallible, Future: Send> + Clone {
    service_fn(async |_| Ok(Response::new(())))
}

pub async fn call<S, B>(service: &S, request: Builder) -> Response<B>
where
    S: Service<Request<()>, Response = Response<B>, Error: Debug> + Clone,
{
    soon(service.clone().oneshot(request.body(()).unwrap())).await.unwrap()
}

fn keyed(rate: &str) -> RateLimitLayer {
    RateLimitLayer::new(KeyedLimiter::new(rate).unwrap())
}

fn by_path(limiter: KeyedLimiter) -> RateLimitLayer {
    RateLimitLayer::new(limiter).key(|request| request.uri.path().to_owned())
}

#[tokio::test]
async fn a_peer_can_be_given_as_an_extension() {
    let service = keyed("1/hour").layer(handler());
    for (peer, status) in [("192.0.2.1:1", 200), ("192.0.2.2:1", 200), ("192.0.2.1:2", 429)] {
        let request = Request::get("/").extension(peer.parse::<SocketAddr>().unwrap());
        assert_eq!(call(&service, request).await.status(), status);
    }
}

#[tokio::test]
async fn missing_and_empty_header_keys_share_a_budget() {
    let service = keyed("1/hour").key_header(AUTHORIZATION).layer(handler());
    for (key, status) in [("a", 200), ("b", 200), ("a", 429), ("", 200)] {
        let request = Request::get("/").header(AUTHORIZATION, key);
        assert_eq!(call(&service, request).await.status(), status);
    }
    assert_eq!(call(&service, Request::get("/")).await.status(), 429);
}

#[tokio::test]
async fn costs_and_exemptions_follow_the_request() {
    let service = keyed("10/hour")
        .cost(|request| request.uri.path().len() as u64)
        .exempt_when(|request| request.uri == "/health")
        .layer(handler());
    for (path, status) in [("/search", 200), ("/search", 429), ("/health", 200), ("/ab", 200)] {
        let response = call(&service, Request::get(path)).await;
        assert_eq!(response.status(), status, "{path}");
        assert_eq!(response.headers().contains_key("ratelimit"), path != "/health");
    }
}

#[tokio::test]
async fn without_headers_a_refusal_still_says_when_to_retry() {
    let service = keyed("1/hour").headers_enabled(false).layer(handler());
    assert!(call(&service, Request::get("/")).await.headers().is_empty());
    let refusal = call(&service, Request::get("/")).await;
    assert_eq!(Vec::from_iter(refusal.headers().keys()), ["content-type", "retry-after"]);
}

#[tokio::test]
async fn only_a_post_is_refused_as_grpc() {
    let service = keyed("0/hour").layer(handler());
    let kind = "application/grpc-web+proto";
    assert_eq!(call(&service, Request::get("/").header(CONTENT_TYPE, kind)).await.status(), 429);
    let refusal = call(&service, Request::post("/").header(CONTENT_TYPE, kind)).await;
    assert_eq!(refusal.headers()["grpc-status"], "8");
    assert_eq!(refusal.headers()[CONTENT_TYPE], kind);
}

#[tokio::test]
async fn nested_layers_share_headers_and_are_all_or_nothing() {
    let everyone = Limiter::new("10/hour").unwrap();
    let service = RateLimitLayer::global(everyone.clone()).layer(keyed("1/day").layer(handler()));
    for status in [200, 429, 429] {
        let response = call(&service, Request::get("/")).await;
        let header = |name| Vec::from_iter(response.headers().get_all(name));
        assert_eq!(response.status(), status);
        assert_eq!(header("ratelimit-policy"), [r#""10/hour";q=10;w=3600, "1/day";q=1;w=86400"#]);
        assert_eq!(header("x-ratelimit-limit"), ["1"]);
    }
    assert_eq!(everyone.peek().remaining(), 9);
}

#[tokio::test]
async fn an_outgoing_refusal_is_not_taken_for_the_servers_own() {
    let server = Limiter::new("10/hour").unwrap();
    let upstream = RateLimitLayer::outgoing(Limiter::new("0/hour").unwrap()).layer(handler());
    let service = RateLimitLayer::global(server.clone()).layer(upstream);
    assert_eq!(call(&service, Request::get("/")).await.status(), 429);
    assert_eq!(server.peek().remaining(), 9);
}

#[tokio::test]
async fn a_timeout_delays_what_it_can_and_refuses_the_rest() {
    let clock = ManualClock::new();
    let limiter = Limiter::builder("1/second; 2/hour").clock(clock.clone()).build().unwrap();
    let service = RateLimitLayer::global(limiter).timeout(Duration::from_secs(5)).layer(handler());
    for status in [200, 200, 429] {
        assert_eq!(call(&service, Request::get("/")).await.status(), status);
    }
    assert_eq!(clock.now(), Duration::from_secs(1));
}

#[tokio::test]
async fn a_delayed_request_holds_up_no_other_key() {
    let limiter = KeyedLimiter::new("1/hour").unwrap();
    assert!(limiter.allow("/spent"));
    let layer = by_path(limiter).timeout(Duration::from_secs(7_200));
    let mut service = layer.layer(ConcurrencyLimit::new(handler(), 1));
    let request = Request::get("/spent").body(()).unwrap();
    let mut delayed = Box::pin(service.ready().await.unwrap().call(request));
    start(&mut delayed);
    assert_eq!(call(&service, Request::get("/other")).await.status(), 200);
}

#[tokio::test]
async fn a_request_dropped_before_it_reaches_the_service_spends_nothing() {
    let limiter = KeyedLimiter::new("1/hour").unwrap();
    let mut inner = ConcurrencyLimit::new(handler(), 1);
    let mut service = by_path(limiter.clone()).timeout(Duration::from_secs(1)).layer(inner.clone());
    let mut held = Box::pin(service.ready().await.unwrap().call(Request::new(())));
    inner.ready().await.unwrap();
    start(&mut held);
    assert_eq!(limiter.peek("/").remaining(), 0);
    drop(held);
    assert_eq!(limiter.peek("/").remaining(), 1);
}
