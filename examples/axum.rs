//! Serves `/` at "100/hour" for each client.
//!
//! ```sh
//! cargo run --example axum --features tower -- 127.0.0.1:3000
//! ```

use std::{env, error::Error, net::SocketAddr};

use axum::{Router, routing::get};
use tidegate::{KeyedLimiter, RateLimitLayer};
use tokio::net::TcpListener;

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let address = env::args().nth(1).unwrap_or_else(|| "127.0.0.1:3000".into());
    let app = Router::new()
        .route("/", get(async || "Hello\n"))
        .layer(RateLimitLayer::new(KeyedLimiter::new("100/hour")?));

    let listener = TcpListener::bind(address).await?;
    println!("listening on http://{}", listener.local_addr()?);
    // This is how axum tells the layer who the peer is.
    axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?;
    Ok(())
}
