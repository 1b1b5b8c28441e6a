//! Blocks: starting, moving and reusing a history, and holding a pinned block.

use super::{
    ring::{assert_accounts_for, expiry},
    *,
};

const OTHER: KeyId = key(2);

/// Admits one call at each of these milliseconds, and returns when their permits expire.
fn admit_at(model: &Model, key: KeyId, times: &[u64]) -> Vec<u64> {
    times.iter().map(|time| expiry(model.at(*time), key).unwrap()).collect()
}

#[test]
fn callers_who_both_start_a_history_both_count() {
    explore_each([log(3)], 2, |model, key| {
        let mut expiries = admit_at(model, key, &[0]);
        let raced = model.at(100).race(move |it| expiry(it, key), |it| expiry(it, key));
        expiries.extend([raced.0.unwrap(), raced.1.unwrap()]);
        assert_accounts_for(model, key, expiries);
    });
}

#[test]
fn a_call_that_races_a_move_to_a_larger_block_counts() {
    explore(2, || {
        let model = &Model::new(log(5));
        let mut expiries = admit_at(model, KEY, &[0, 100, 200]);
        // The first may still be in the last sub-window, while the second outgrows the block.
        let raced = model.race(|it| expiry(it, KEY), |it| expiry(it.at(300), KEY));
        expiries.extend([raced.0.unwrap(), raced.1.unwrap()]);
        assert_accounts_for(model, KEY, expiries);
    });
}

#[test]
fn calls_that_race_a_durable_move_or_its_end_count() {
    // The move is at 300, and the slot is pointed past the old block from 550.
    for (before, later) in [(&[0, 100, 200][..], 300), (&[0, 100, 200, 300, 500], 600)] {
        explore(2, move || {
            let model = &Model::durable(log(7));
            let mut expiries = admit_at(model, KEY, before);
            let raced = model.race(|it| expiry(it, KEY), |it| expiry(it.at(later), KEY));
            expiries.extend([raced.0.unwrap(), raced.1.unwrap()]);
            assert_accounts_for(model, KEY, expiries);
        });
    }
}

#[test]
fn a_durable_keys_first_calls_both_count() {
    explore(2, || {
        let model = &Model::durable(log(3));
        let raced = model.race(|it| expiry(it, KEY), |it| expiry(it.at(100), KEY));
        assert_accounts_for(model, KEY, vec![raced.0.unwrap(), raced.1.unwrap()]);
    });
}

#[test]
fn a_peek_that_races_a_move_never_sees_an_empty_window() {
    explore(2, || {
        let model = &Model::new(log(5));
        admit_at(model, KEY, &[0, 100, 200]);
        let (peek, _) = model.at(300).race(|it| it.peek(KEY), |it| it.admit(KEY, 1));
        assert!((1..=2).contains(&peek.remaining));
    });
}

#[test]
fn a_refund_that_races_a_move_frees_no_other_permit() {
    explore(2, || {
        let model = &Model::new(log(5));
        admit_at(model, KEY, &[0, 100]);
        let refunded = model.at(200).admit(KEY, 1);
        model.at(300).race(move |it| it.settle(KEY, &refunded, 0), |it| it.admit(KEY, 1));
        for (time, held) in [(999, 3), (1_099, 2), (1_299, 1)] {
            assert!((held..=held + 1).contains(&(5 - model.at(time).peek(KEY).remaining)));
        }
    });
}

#[test]
fn a_caller_who_stalls_while_its_block_passes_to_another_key_changes_nothing_there() {
    explore_without_stale_loads(2, || {
        let model = &Model::new(log(4));
        let mut own = admit_at(model, KEY, &[0, 100]);
        let (stalled, others) = model
            .at(200)
            .race(|it| expiry(it, KEY), |it| admit_at(it, OTHER, &[1_300, 1_400, 1_500]));
        own.push(stalled.unwrap());
        let held = own.iter().filter(|expiry| **expiry > 1_500).count() as u64;
        assert_eq!(model.peek(KEY).remaining, 4 - held);
        assert_accounts_for(model, OTHER, others);
    });
}

#[test]
fn a_history_is_not_dropped_while_a_caller_with_an_earlier_time_charges_it() {
    explore(2, || {
        let model = &Model::new(log(3));
        admit_at(model, KEY, &[0, 100]);
        let (early, _) =
            model.at(1_050).race(|it| expiry(it, KEY), |it| it.at(1_100).admit(OTHER, 1));
        assert_eq!(model.at(early.unwrap() - 1).peek(KEY).remaining, 2);
    });
}

#[test]
fn a_caller_who_stalls_past_its_claim_on_a_block_spoils_no_other_history() {
    explore_without_stale_loads(2, || {
        let model = &Model::new(log(3));
        // Leaves an expired block for both keys to find.
        admit_at(model, NO_KEY, &[0, 100]);
        admit_at(model, KEY, &[2_000]);
        let (_, others) =
            model.at(2_100).race(|it| expiry(it, KEY), |it| admit_at(it, OTHER, &[20_000, 20_100]));
        assert_accounts_for(model, OTHER, others);
    });
}

#[test]
fn a_ring_that_cannot_grow_frees_no_permit_early() {
    explore(2, || {
        let model = &Model::open(&[log(9)], 768);
        let mut expiries = admit_at(model, KEY, &[0, 100, 200, 700]);
        let raced = model.at(800).race(|it| expiry(it, KEY), |it| expiry(it.at(1_050), KEY));
        expiries.extend([raced.0.unwrap(), raced.1.unwrap()]);
        for time in [1_099, 1_199, 1_699, 1_799, 2_049] {
            let least = expiries.iter().filter(|expiry| **expiry > time).count() as u64;
            assert!((least..=6).contains(&(9 - model.at(time).peek(KEY).remaining)));
        }
    });
}

#[test]
fn a_pinned_block_has_one_use_at_a_time() {
    explore(3, || {
        let model = Model::new(bucket(1));
        let link = model.local.shared.space.pin(8).unwrap();
        let (joined, next) = model.race(
            move |it| it.local.shared.space.add_holders(link, 1).is_some(),
            |it| {
                it.local.shared.space.add_holders(link, -1);
                it.local.shared.space.pin(8).unwrap()
            },
        );
        assert_eq!(joined, next.address != link.address);
        assert_eq!(model.local.shared.space.add_holders(next, -1), Some(0));
    });
}

#[test]
fn two_numbers_that_race_on_one_budget_both_count() {
    explore_each([window(2), fixed(2)], 2, |model, key| {
        let larger =
            model.view(if matches!(model.local.limits[0].algorithm, AnyAlgorithm::Sliding(_)) {
                window(3)
            } else {
                fixed(3)
            });
        model.admit(key, 1);
        let taken = model.race(move |_| larger.take(key, 2), |it| it.take(key, 1));
        assert!(matches!(taken, (2, 0) | (0, 1)));
    });
}

#[test]
fn a_bucket_that_is_converted_to_another_refill_time_loses_no_racing_charge() {
    explore_each([bucket(2)], 3, |model, key| {
        let slower = model.view(TokenBucket::new(per_second(1)).burst(2).into());
        model.admit(key, 1);
        let (_, taken) = model.race(move |_| slower.peek(key), |it| it.take(key, 1));
        assert_eq!(model.peek(key).remaining, 1 - taken);
    });
}
