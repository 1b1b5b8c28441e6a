//! Copies standard input to standard output at an even rate, in bytes.
//!
//! ```sh
//! head -c 3000000 /dev/zero | cargo run --example throttle -- 1,000,000/s | wc -c
//! ```

use std::{
    env,
    error::Error,
    io::{self, Read, Write},
};

use tidegate::{LeakyBucket, Limiter, Rate};

fn main() -> Result<(), Box<dyn Error>> {
    let rate: Rate = env::args().nth(1).ok_or("give a rate in bytes, such as 1,000/s")?.parse()?;
    let limiter = Limiter::new(LeakyBucket::new(rate))?;

    // At low rates, a tenth of a second's worth keeps the output even.
    let tenth = rate.count() / rate.period().as_secs_f64() / 10.0;
    let mut chunk = vec![0; (tenth as usize).clamp(1, 8 << 10)];
    let (mut input, mut output) = (io::stdin().lock(), io::stdout().lock());
    loop {
        let length = input.read(&mut chunk)?;
        if length == 0 {
            return Ok(());
        }
        limiter.acquire_n(length as u64, None)?;
        output.write_all(&chunk[..length])?;
        output.flush()?;
    }
}
