//! loom models of the places on one host. Run them with `make loom`.

use std::sync::Arc;

use loom::thread;

use super::{Attempt, Entry, LocalPlaces, PlaceId, TurnRule};
use crate::{
    ManualClock,
    store::Settings,
    sys::{
        clock::Clock,
        sync::{AtomicU64, Ordering::SeqCst, explore, explore_without_stale_loads},
    },
    types::outcome::KeyId,
};

const KEY: KeyId = KeyId::NONE;

fn open(size: u32) -> Arc<LocalPlaces> {
    let local = Settings::default().open_private(&[], &Clock::Manual(ManualClock::new()));
    Arc::new(LocalPlaces::open(local.unwrap(), size).unwrap())
}

fn enter(places: &LocalPlaces) -> Option<PlaceId> {
    match places.enter(Attempt { key: KEY, turn: TurnRule::Ignore, hint: None }).unwrap() {
        Entry::Entered(place) => Some(place),
        _ => None,
    }
}

fn spawn<T: 'static>(
    places: &Arc<LocalPlaces>,
    work: impl FnOnce(&LocalPlaces) -> T + 'static,
) -> thread::JoinHandle<T> {
    let places = places.clone();
    thread::spawn(move || work(&places))
}

#[test]
fn three_racers_take_exactly_the_places_that_there_are() {
    explore_without_stale_loads(2, || {
        let places = open(2);
        let racers = [spawn(&places, enter), spawn(&places, enter)];
        let own = enter(&places);
        let taken = racers.map(|racer| racer.join().unwrap()).into_iter().chain([own]).flatten();
        let mut taken: Vec<_> = taken.map(|place| place.0).collect();
        taken.sort_unstable();
        assert_eq!(taken, [0, 1]);
    });
}

#[test]
fn callers_who_come_and_go_never_pass_the_limit() {
    explore_without_stale_loads(2, || {
        let (places, inside) = (open(1), Arc::new(AtomicU64::new(0)));
        let visit = move |places: &LocalPlaces| {
            for _ in 0..2 {
                if let Some(place) = enter(places) {
                    assert_eq!(inside.fetch_add(1, SeqCst), 0);
                    inside.fetch_sub(1, SeqCst);
                    places.leave(KEY, place);
                }
            }
        };
        let other = spawn(&places, visit.clone());
        visit(&places);
        other.join().unwrap();
        assert!(enter(&places).is_some());
    });
}

#[test]
fn a_place_that_is_freed_during_a_scan_is_not_lost() {
    explore(2, || {
        let places = open(1);
        let held = enter(&places).unwrap();
        let leaver = spawn(&places, move |places| places.leave(KEY, held));
        let scanned = enter(&places);
        leaver.join().unwrap();
        // With no good guess, so that only the summary and a scan can find the place.
        let again = Attempt { key: KEY, turn: TurnRule::Ignore, hint: Some(PlaceId(9)) };
        assert!(scanned.is_some() != matches!(places.enter(again).unwrap(), Entry::Entered(_)));
    });
}

#[test]
fn a_scan_is_not_refused_by_one_holder_who_moves_ahead_of_it() {
    explore_without_stale_loads(2, || {
        let places = open(2);
        let held = enter(&places).unwrap();
        let at = |index| Attempt { key: KEY, turn: TurnRule::Ignore, hint: Some(PlaceId(index)) };
        let mover = spawn(&places, move |places| {
            places.leave(KEY, held);
            places.enter(at(1)).unwrap()
        });
        assert!(matches!(places.enter(at(0)).unwrap(), Entry::Entered(_)));
        assert!(matches!(mover.join().unwrap(), Entry::Entered(_)));
    });
}

#[test]
fn a_dead_holder_s_place_goes_to_one_of_two_callers() {
    explore_without_stale_loads(2, || {
        let places = open(1);
        places.leave_to_the_dead(KEY, 0);
        let other = spawn(&places, enter);
        assert!(enter(&places).is_some() != other.join().unwrap().is_some());
    });
}
