//! Any text is a rate that reads back from its own display and can be declared, or is an error.

#![no_main]

use std::time::Duration;

use tidegate::{
    FixedWindow, LeakyBucket, Limiter, ManualClock, Policy, Rate, SlidingLog, SlidingWindow,
    TokenBucket, WarmUp,
};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Ok(rates) = Rate::parse_all(text) else { return };
    for rate in &rates {
        assert_eq!(rate.to_string().parse::<Rate>().ok(), Some(*rate));
    }
    let (first, last) = (rates[0], rates[rates.len() - 1]);
    let policies: [Policy; 6] = [
        FixedWindow::new(first).into(),
        SlidingWindow::new(first).into(),
        SlidingLog::new(first).into(),
        TokenBucket::new(first).into(),
        LeakyBucket::new(first).into(),
        WarmUp::new(first, last.period()).into(),
    ];
    for policy in policies {
        let clock = ManualClock::new();
        let builder = Limiter::builder(policy).clock(clock.clone()).max_memory(1 << 20);
        let Ok(limiter) = builder.build() else { continue };
        assert_eq!(limiter.allow(), first.count() > 0.0, "{policy}");
        if limiter.set_rate(&[last]).is_ok() {
            limiter.rates().expect("a rate that was set can be read");
        }
        let refusal = limiter.check();
        if !refusal.allowed() && refusal.retry_after() < Duration::from_secs(86_400 * 365) {
            clock.advance(refusal.retry_after());
            assert!(limiter.allow(), "{policy} broke its word at {last}");
        }
    }
});
