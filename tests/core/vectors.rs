//! Worked examples for every policy, computed with exact fractions.

use std::time::Duration;

use serde_json::Value;
use tidegate::*;

fn policy(declared: &Value) -> Policy {
    let rate = declared["rate"].as_str().unwrap().parse().unwrap();
    let number = |name: &str| declared[name].as_u64();
    match declared["type"].as_str().unwrap() {
        "FixedWindow" => FixedWindow::new(rate).into(),
        "SlidingWindow" => {
            SlidingWindow::new(rate).sub_windows(number("sub_windows").unwrap_or(20)).into()
        }
        "SlidingLog" => SlidingLog::new(rate).into(),
        "TokenBucket" => {
            TokenBucket::new(rate).burst(number("burst").unwrap_or(rate.count() as u64)).into()
        }
        "LeakyBucket" => LeakyBucket::new(rate).capacity(number("capacity").unwrap()).into(),
        "WarmUp" => WarmUp::new(rate, Duration::from_secs(number("period").unwrap()))
            .cold_factor(declared["cold_factor"].as_f64().unwrap())
            .into(),
        other => panic!("unknown policy {other}"),
    }
}

#[test]
fn every_worked_example_holds_with_and_without_a_key() {
    let vectors: Value = serde_json::from_str(include_str!("../data/vectors.json")).unwrap();
    let cases = vectors["cases"].as_array().unwrap();
    assert_eq!(cases.len(), 16);
    for (case, key) in cases.iter().flat_map(|case| [(case, None), (case, Some("key"))]) {
        let clock = ManualClock::new();
        let limiter =
            KeyedLimiter::builder(policy(&case["policy"])).clock(clock.clone()).build().unwrap();
        for step in case["steps"].as_array().unwrap() {
            let context = format!("{}, key {key:?}: {step}", case["name"]);
            clock.advance_to(Duration::from_secs_f64(step["at"].as_f64().unwrap()));
            if case["verb"] == "check" {
                let calls = 0..step["calls"].as_u64().unwrap();
                let admitted = calls
                    .filter(|_| limiter.check_n(key, step["cost"].as_u64().unwrap()).allowed());
                assert_eq!(step["admitted"], admitted.count(), "{context}");
                continue;
            }
            let delay = limiter.reserve(key, None).ok().map(|turn| turn.delay().as_secs_f64());
            match (delay, step["delay"].as_f64()) {
                (Some(delay), Some(expected)) => {
                    assert!(
                        (delay - expected).abs() <= case["tolerance"].as_f64().unwrap(),
                        "{context}: {delay}"
                    );
                }
                (delay, expected) => assert_eq!(delay, expected, "{context}"),
            }
        }
    }
}
