//! A real tonic client and server on loopback, exchanging one byte.

use std::time::Duration;

use bytes::{Buf, BufMut};
use http::uri::PathAndQuery;
use tidegate::{KeyedLimiter, Limiter, ManualClock, RateLimitLayer};
use tokio::task::JoinSet;
use tonic::{
    Code, Request, Response, Status,
    body::Body,
    client::{self, GrpcService},
    codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder},
    server,
    transport::{Channel, Server, server::TcpIncoming},
};
use tower::{Layer, service_fn};

struct Byte;

impl Codec for Byte {
    type Encode = u8;
    type Decode = u8;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Byte {
    type Item = u8;
    type Error = Status;

    fn encode(&mut self, byte: u8, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put_u8(byte);
        Ok(())
    }
}

impl Decoder for Byte {
    type Item = u8;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<u8>, Status> {
        Ok(Some(buffer.get_u8()))
    }
}

async fn serve(layer: RateLimitLayer) -> Channel {
    let echo = service_fn(async |request: http::Request<Body>| {
        let method = service_fn(async |call: Request<u8>| Ok(Response::new(call.into_inner())));
        Ok::<_, Status>(server::Grpc::new(Byte).unary(method, request).await)
    });
    let incoming = TcpIncoming::bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let uri = format!("http://{}", incoming.local_addr().unwrap());
    let incoming = incoming.with_nodelay(Some(true));
    tokio::spawn(Server::builder().layer(layer).serve_with_incoming(echo, incoming));
    Channel::from_shared(uri).unwrap().connect().await.unwrap()
}

async fn echo<T>(channel: T) -> Result<Response<u8>, Status>
where
    T: GrpcService<Body, Error: std::fmt::Debug>,
    T::ResponseBody: Send + 'static,
    <T::ResponseBody as http_body::Body>::Error: std::error::Error + Send + Sync,
{
    let mut client = client::Grpc::new(channel);
    client.ready().await.unwrap();
    client.unary(Request::new(7), PathAndQuery::from_static("/test.Echo/Byte"), Byte).await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn admits_exactly_the_limit_for_the_peer() {
    let limiter = KeyedLimiter::builder("100/hour").clock(ManualClock::new()).build().unwrap();
    let channel = serve(RateLimitLayer::new(limiter.clone())).await;
    let replies = JoinSet::from_iter((0..150).map(|_| echo(channel.clone()))).join_all().await;
    let (admitted, refused): (Vec<_>, Vec<_>) = replies.into_iter().partition(Result::is_ok);
    assert_eq!((admitted.len(), refused.len()), (100, 50));
    assert_eq!(limiter.peek("127.0.0.1").remaining(), 0);
    for reply in admitted.into_iter().flatten() {
        assert_eq!(reply.metadata().get("x-ratelimit-limit").unwrap(), "100");
        assert_eq!(reply.into_inner(), 7);
    }
    for status in refused.into_iter().map(Result::unwrap_err) {
        assert_eq!(status.code(), Code::ResourceExhausted, "{status:?}");
        assert_eq!(status.message(), "Rate limit exceeded. Retry in 3600 seconds.");
        assert_eq!(status.metadata().get("grpc-retry-pushback-ms").unwrap(), "3600000");
    }
}

#[tokio::test]
async fn a_call_that_can_never_pass_is_told_not_to_retry() {
    let channel = serve(RateLimitLayer::global(Limiter::new("0/second").unwrap())).await;
    let status = echo(channel).await.unwrap_err();
    assert_eq!(status.metadata().get("grpc-retry-pushback-ms").unwrap(), "-1");
}

#[tokio::test]
async fn a_client_that_delays_is_never_refused() {
    let clock = ManualClock::new();
    let limiter = |rate| Limiter::builder(rate).clock(clock.clone()).build().unwrap();
    let channel = serve(RateLimitLayer::global(limiter("3/minute"))).await;
    let channel = RateLimitLayer::outgoing(limiter("2/minute")).layer(channel);
    for _ in 0..7 {
        let reply = echo(channel.clone()).await.unwrap();
        assert_eq!(reply.metadata().get("x-ratelimit-limit").unwrap(), "3");
    }
    assert_eq!(clock.now(), Duration::from_secs(180));
}

#[tokio::test]
async fn a_client_past_its_timeout_fails_without_calling() {
    let server = Limiter::new("10/hour").unwrap();
    let layer = RateLimitLayer::outgoing(Limiter::new("1/hour").unwrap());
    let channel = serve(RateLimitLayer::global(server.clone())).await;
    let channel = layer.timeout(Duration::from_secs(60)).layer(channel);
    assert!(echo(channel.clone()).await.is_ok());
    assert_eq!(echo(channel).await.unwrap_err().code(), Code::ResourceExhausted);
    assert_eq!(server.peek().remaining(), 9);
}
