//! Spends from a budget that any Rust or Python process on this host can share.
//!
//! ```sh
//! cargo run --example shared_budget -- alice bob alice
//! ```
//!
//! Python opens the same one as `Limiter("5/hour", storage_uri="shm://example", name="api")`.

use tidegate::KeyedLimiter;

fn main() -> tidegate::Result<()> {
    let limiter =
        KeyedLimiter::builder("5/hour").storage_uri("shm://example").name("api").build()?;
    for key in std::env::args().skip(1) {
        println!("{key}: {}", if limiter.allow(&key) { "admitted" } else { "refused" });
    }
    Ok(())
}
