//! Rates as people type them.

use std::time::Duration;

use proptest::prelude::*;
use tidegate::*;

use crate::support::*;

const DAY: u64 = 86_400;

#[test]
fn every_usual_spelling_is_read() {
    for (text, count, period) in [
        ("10/second", 10, secs(1)),
        ("10/s", 10, secs(1)),
        ("10 per min", 10, secs(60)),
        ("10PerHour", 10, secs(3_600)),
        ("500/7days", 500, secs(7 * DAY)),
        ("100 per 15 minutes", 100, secs(900)),
        ("5/250ms", 5, ms(250)),
        ("0.5/s", 1, secs(2)),
        (".25/s", 1, secs(4)),
        ("2.0/s", 2, secs(1)),
        ("3/1.5s", 3, ms(1_500)),
        ("1,000/day", 1_000, secs(DAY)),
        ("1_000/day", 1_000, secs(DAY)),
        ("1 000 000/day", 1_000_000, secs(DAY)),
        ("0/second", 0, secs(1)),
        (" \t10  /  2  SECONDS\n", 10, secs(2)),
        ("10\u{a0}per\u{a0}day;", 10, secs(DAY)),
    ] {
        assert_eq!(rate(text), Rate::new(count, period).unwrap(), "{text:?}");
    }
}

#[test]
fn units_may_be_singular_plural_or_short_in_any_case() {
    for (units, period) in [
        ("ms millisecond milliseconds", ms(1)),
        ("s sec secs second seconds", secs(1)),
        ("m min mins minute minutes", secs(60)),
        ("h hr hrs hour hours", secs(3_600)),
        ("d day days", secs(DAY)),
        ("w wk week weeks", secs(7 * DAY)),
        ("mo month months", secs(30 * DAY)),
        ("y yr year years", YEAR),
    ] {
        for unit in units.split(' ').flat_map(|unit| [unit.to_owned(), unit.to_uppercase()]) {
            assert_eq!(rate(&format!("1/{unit}")).period(), period, "{unit}");
        }
    }
}

#[test]
fn several_rates_are_joined_by_any_separator() {
    for separator in [";", ",", "|", " ; ", ", ", " | "] {
        let text = ["5/second", "100/hour", "1,000/day"].join(separator);
        let expected = [rate("5/s"), rate("100/h"), rate("1000/d")];
        assert_eq!(Rate::parse_all(&text).unwrap(), expected, "{text}");
    }
}

#[test]
fn a_mistake_is_an_error_that_quotes_the_text_and_names_the_cause() {
    for (text, cause) in [
        ("1/minuet", "unknown unit \"minuet\""),
        ("", "expected a count"),
        (" ; ", "expected a count"),
        ("-5/s", "expected a count"),
        ("inf/s", "expected a count"),
        ("5/s;;6/m", "expected a count"),
        ("10", "expected \"/\""),
        ("1e3/s", "expected \"/\""),
        ("10/", "unknown unit"),
        ("10/-1s", "unknown unit"),
        ("10/0s", "period is zero"),
        ("1/101 years", "longer than 100 years"),
        ("1,5/s", "decimals take a point"),
        ("1.000/day", "ambiguous"),
        ("1./s", "digits after it"),
        ("5/s 10/m", "join rates"),
        ("99999999999999999999/s", "too large"),
    ] {
        let Err(Error::Invalid(message)) = Limiter::new(text) else { panic!("{text:?} was read") };
        assert!(message.contains(&format!("{text:?}")) && message.contains(cause), "{message}");
    }
}

#[test]
fn one_rate_is_not_read_from_several() {
    assert!("5/s; 10/m".parse::<Rate>().unwrap_err().to_string().contains("not several"));
}

#[test]
fn the_largest_counts_with_three_decimals_read_back() {
    let rate: Rate = "10000000008446744.001/s".parse().unwrap();
    assert_eq!(rate.to_string().parse::<Rate>().unwrap(), rate);
}

#[test]
fn a_huge_text_gets_a_short_refusal() {
    let message = Rate::parse_all(&"é1/s;".repeat(100_000)).unwrap_err().to_string();
    assert!(message.contains("longer than") && message.len() < 200, "{message}");
}

proptest! {
    #![proptest_config(seeded(1_000))]

    #[test]
    fn a_displayed_rate_reads_back_the_same(
        text in "[0-9]{1,9}(\\.[0-9]{1,9})?/([1-9][0-9]{0,2}(\\.[0-9]{4,6})?)?(ms|s|m|h|d|w|mo)",
        count: u64,
        nanos in 1..1u64 << 61,
    ) {
        let exact = Rate::new(count, Duration::from_nanos(nanos)).unwrap();
        for original in text.parse::<Rate>().into_iter().chain([exact]) {
            prop_assert_eq!(rate(&original.to_string()), original);
        }
    }

    #[test]
    fn any_text_is_a_limit_or_an_error_that_says_why(
        text in "([0-9]{0,20}[.,_ ]?[0-9]{0,10}(/|per|İ)?[0-9.]{0,12}(ms|s|y|é)?[;,|]?){1,2}",
    ) {
        match Limiter::new(&text) {
            Ok(limiter) => prop_assert!(!limiter.allow_n(u64::MAX)),
            Err(error) => prop_assert!(error.to_string().starts_with("invalid "), "{}", error),
        }
    }
}
