//! A real axum server on loopback, asked in plain HTTP/1.1.

use std::net::SocketAddr;

use axum::{Router, routing::get};
use tidegate::{KeyedLimiter, ManualClock, RateLimitLayer, tower::TrustedProxies};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    task::JoinSet,
};

fn limiter(rate: &str) -> KeyedLimiter {
    KeyedLimiter::builder(rate).clock(ManualClock::new()).build().unwrap()
}

async fn serve(layer: RateLimitLayer, reports_peers: bool) -> SocketAddr {
    let app = Router::new().route("/", get(async || "hello")).layer(layer);
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    if reports_peers {
        let app = app.into_make_service_with_connect_info::<SocketAddr>();
        tokio::spawn(axum::serve(listener, app).into_future());
    } else {
        tokio::spawn(axum::serve(listener, app).into_future());
    }
    address
}

/// The whole response to a request with these `X-Forwarded-For` lines.
async fn fetch(server: SocketAddr, forwarded_for: &[&[u8]]) -> String {
    let mut request = b"GET / HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n".to_vec();
    for line in forwarded_for {
        request.extend([b"X-Forwarded-For: ", *line, b"\r\n"].concat());
    }
    request.extend(b"\r\n");
    let mut stream = TcpStream::connect(server).await.unwrap();
    stream.write_all(&request).await.unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).await.unwrap();
    response
}

async fn status(server: SocketAddr, forwarded_for: &[&[u8]]) -> u16 {
    fetch(server, forwarded_for).await[9..12].parse().unwrap()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn admits_exactly_the_limit_for_the_peer() {
    let limiter = KeyedLimiter::new("100/hour").unwrap();
    let server = serve(RateLimitLayer::new(limiter.clone()), true).await;
    let clients = JoinSet::from_iter((0..10).map(|_| async move {
        let mut statuses = Vec::new();
        for _ in 0..25 {
            statuses.push(status(server, &[]).await);
        }
        statuses
    }));
    let statuses = clients.join_all().await.concat();
    let count = |wanted| statuses.iter().filter(|status| **status == wanted).count();
    assert_eq!((count(200), count(429)), (100, 150));
    assert_eq!(limiter.peek("127.0.0.1").remaining(), 0);
}

#[tokio::test]
async fn responses_say_where_the_budget_stands() {
    let server = serve(RateLimitLayer::new(limiter("1/minute")).name("burst"), true).await;
    let (admitted, refused) = (fetch(server, &[]).await, fetch(server, &[]).await);
    for line in [
        "\nx-ratelimit-limit: 1\r",
        "\nx-ratelimit-remaining: 0\r",
        "\nx-ratelimit-reset: ",
        "\nratelimit-policy: \"burst\";q=1;w=60\r",
        "\nratelimit: \"burst\";r=0;t=60\r",
        "\ncontent-length: ",
    ] {
        assert!(admitted.contains(line) && refused.contains(line), "{line}\n{admitted}\n{refused}");
    }
    assert!(admitted.ends_with("\r\n\r\nhello") && !admitted.contains("retry-after"));

    let (head, body) = refused.split_once("\r\n\r\n").unwrap();
    assert!(head.starts_with("HTTP/1.1 429") && head.contains("\nretry-after: 60\r"));
    assert!(head.contains("\ncontent-type: application/problem+json\r"));
    let problem: serde_json::Value = serde_json::from_str(body).unwrap();
    assert_eq!(problem["status"], 429);
    assert_eq!(problem["violated-policies"][0], "burst");
    assert!(!refused.contains("127.0.0.1"));
}

#[tokio::test]
async fn a_missing_peer_is_one_budget() {
    let server = serve(RateLimitLayer::new(limiter("1/minute")), false).await;
    assert_eq!([status(server, &[]).await, status(server, &[]).await], [200, 429]);
}

#[tokio::test]
async fn a_forged_header_earns_no_new_budget() {
    let server = serve(RateLimitLayer::new(limiter("1/minute")), true).await;
    assert_eq!(status(server, &[b"192.0.2.1"]).await, 200);
    assert_eq!(status(server, &[b"192.0.2.2"]).await, 429);
}

#[tokio::test]
async fn clients_behind_a_trusted_proxy_each_have_a_budget() {
    for proxies in [TrustedProxies::networks(["127.0.0.0/8"]), TrustedProxies::hops(1)] {
        let layer = RateLimitLayer::new(limiter("1/minute")).trusted_proxies(proxies.unwrap());
        let server = serve(layer, true).await;
        assert_eq!(status(server, &[b"192.0.2.1"]).await, 200);
        assert_eq!(status(server, &[b"192.0.2.2"]).await, 200);
        assert_eq!(status(server, &[b"192.0.2.3, 192.0.2.1"]).await, 429);
        assert_eq!(status(server, &[b"192.0.2.4", b"::ffff:192.0.2.1"]).await, 429);
        assert_eq!(status(server, &[b"2001:db8::1"]).await, 200);
        assert_eq!(status(server, &[b"[2001:db8::2]:443"]).await, 429);
    }
}

#[tokio::test]
async fn malformed_headers_spend_the_proxys_budget() {
    let commas = vec![b','; 30_000];
    let values: [&[u8]; 7] = [b"", b"unknown", b"\xff\xfe", b"[", b"1.2.3.4:x", b"\"%", &commas];
    let layer = RateLimitLayer::new(limiter("7/minute"));
    let server = serve(layer.trusted_proxies(TrustedProxies::hops(1).unwrap()), true).await;
    for value in values {
        assert_eq!(status(server, &[value]).await, 200);
    }
    assert_eq!(status(server, &[]).await, 429);
}
