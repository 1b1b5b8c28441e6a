//! The rate that a stream of 8 KiB chunks reaches when limited to 100 MB/s. It fails if any way of
//! waiting is more than 2% off.
//!
//! A chunk's turn is 82 µs, far below a timer's resolution, so this measures how well lateness is
//! made up.

use std::{hint::black_box, process::ExitCode, time::Instant};

use tidegate::{LeakyBucket, Limiter, Policy, Rate, Result, TokenBucket};

const CHUNK: usize = 8 << 10;
const BYTES_A_SECOND: usize = 100_000_000;
const SECONDS: usize = 3;
const TOLERANCE: f64 = 0.02;

fn main() -> Result<ExitCode> {
    let rate: Rate = format!("{BYTES_A_SECOND}/s").parse()?;
    let policies: [(&str, Policy); 2] = [
        ("LeakyBucket", LeakyBucket::new(rate).into()),
        ("TokenBucket", TokenBucket::new(rate).into()),
    ];
    let runtime = tokio::runtime::Runtime::new().expect("a runtime");
    let mut on_target = true;
    for (name, policy) in policies {
        for (way, blocks) in [("blocking", true), ("tokio", false)] {
            let stream = stream(Limiter::new(policy)?, blocks);
            let reached = runtime.block_on(runtime.spawn(stream)).expect("no panic")?;
            let error = reached / BYTES_A_SECOND as f64 - 1.0;
            println!("{name:<14}{way:<9}{:7.2} MB/s {:+6.2}%", reached / 1e6, error * 100.0);
            on_target &= error.abs() <= TOLERANCE;
        }
    }
    Ok(if on_target { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// The bytes a second that it copied.
async fn stream(limiter: Limiter, blocks: bool) -> Result<f64> {
    let (source, mut sink) = (vec![1_u8; CHUNK], vec![0; CHUNK]);
    let mut copy = async |seconds: usize| -> Result<f64> {
        let (chunks, start) = (BYTES_A_SECOND / CHUNK * seconds, Instant::now());
        for _ in 0..chunks {
            match blocks {
                true => limiter.acquire_n(CHUNK as u64, None)?,
                false => limiter.acquire_n_async(CHUNK as u64, None).await?,
            };
            black_box(&mut sink).copy_from_slice(&source);
        }
        Ok((chunks * CHUNK) as f64 / start.elapsed().as_secs_f64())
    };
    // Untimed, to spend a token bucket's burst and what refills meanwhile.
    copy(2).await?;
    copy(SECONDS).await
}
