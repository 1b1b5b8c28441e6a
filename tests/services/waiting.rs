use std::{
    rc::Rc,
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use tidegate::{Error, Key, KeyedLimiter, LeakyBucket, Limiter, ManualClock};
use tokio::task::{self, JoinSet};

use crate::{soon, start};

#[tokio::test]
async fn waiting_advances_a_manual_clock_to_the_turn() {
    let clock = ManualClock::new();
    let limiter = Limiter::builder("2/minute").clock(clock.clone()).build().unwrap();
    for _ in 0..5 {
        assert!(limiter.acquire_async(None).await.unwrap().allowed());
    }
    assert_eq!(clock.now(), Duration::from_secs(120));
}

#[tokio::test]
async fn checks_spend_only_what_is_there() {
    let limiter = KeyedLimiter::new("3/hour; 100/hour").unwrap();
    let first = limiter.check_n_async("alice", [2, 90]).await;
    assert!(!limiter.check_n_async("alice", [1, 20]).await.allowed());
    first.settle_async([2, 10]).await.unwrap();
    assert!(limiter.check_n_async("alice", [1, 20]).await.allowed());
    assert!(!limiter.check_async("alice").await.allowed());
    assert!(matches!(limiter.check_n_async("bob", [1]).await.error(), Some(Error::Invalid(_))));
}

#[tokio::test]
async fn futures_are_send_and_borrow_neither_limiter_nor_key() {
    struct Local(Rc<str>);
    impl Key for Local {
        fn with_bytes<R>(&self, read: impl FnOnce(Option<&[u8]>) -> R) -> R {
            self.0.with_bytes(read)
        }
    }
    let (limiter, key) = (KeyedLimiter::new("2/hour").unwrap(), Local("alice".into()));
    let acquire = task::spawn(limiter.acquire_async(&key, None));
    let check = task::spawn(limiter.check_async(&key));
    drop((limiter, key));
    assert_eq!(acquire.await.unwrap().unwrap().remaining() + check.await.unwrap().remaining(), 1);
}

#[tokio::test]
async fn waiters_are_served_in_order_whatever_they_cost() {
    let limiter = Limiter::new("4/20ms").unwrap();
    limiter.pause(Duration::from_secs(3_600)).unwrap();
    let (served, order) = mpsc::channel();
    let mut waiters = JoinSet::new();
    for (place, cost) in [1, 4, 1, 1, 3, 4, 1, 2].into_iter().enumerate() {
        let (mut turn, served) = (Box::pin(limiter.acquire_n_async(cost, None)), served.clone());
        start(&mut turn);
        waiters.spawn(async move { served.send((place, turn.await.is_ok())).unwrap() });
    }
    limiter.reset().unwrap();
    soon(waiters.join_all()).await;
    assert_eq!(Vec::from_iter(order.try_iter()), Vec::from_iter((0..8).map(|place| (place, true))));
}

#[tokio::test]
async fn a_dropped_waiter_spends_nothing_and_makes_way() {
    let limiter = Limiter::new("3/hour").unwrap();
    assert!(limiter.allow());
    drop(limiter.acquire_async(None));
    let mut large = Box::pin(limiter.acquire_n_async(3, None));
    let mut small = Box::pin(limiter.acquire_async(None));
    start(&mut large);
    start(&mut small);
    drop(large);
    assert_eq!(soon(small).await.unwrap().remaining(), 1);
}

#[tokio::test]
async fn a_waiter_that_is_no_longer_polled_is_passed() {
    let limiter = Limiter::new("2/hour").unwrap();
    assert!(limiter.allow());
    let mut forgotten = Box::pin(limiter.acquire_n_async(2, None));
    start(&mut forgotten);
    assert_eq!(soon(limiter.acquire_async(None)).await.unwrap().remaining(), 0);
}

#[tokio::test]
async fn a_hopeless_wait_fails_at_once() {
    let limiter = Limiter::new("1/month").unwrap();
    assert!(limiter.allow());
    for (cost, timeout) in [(1, Some(Duration::from_secs(3_600))), (2, None)] {
        let refusal = soon(limiter.acquire_n_async(cost, timeout)).await;
        assert!(matches!(refusal, Err(Error::RateLimited(_))));
    }
}

#[tokio::test]
async fn a_waiter_times_out_when_its_turn_moves_away() {
    let limiter = Limiter::new("1/hour").unwrap();
    let timeout = Duration::from_secs(10);
    limiter.pause(timeout / 2).unwrap();
    let mut waiter = Box::pin(limiter.acquire_async(Some(timeout)));
    start(&mut waiter);
    limiter.pause(Duration::from_secs(3_600)).unwrap();
    assert!(matches!(soon(waiter).await, Err(Error::RateLimited(_))));
}

#[tokio::test]
async fn a_refund_serves_a_waiter_and_other_keys_never_wait() {
    let limiter = KeyedLimiter::new("1/hour").unwrap();
    let spent = limiter.check("alice");
    let waiter = task::spawn(limiter.acquire_async("alice", None));
    task::yield_now().await;
    assert!(soon(limiter.acquire_async("bob", None)).await.is_ok());
    assert!(!waiter.is_finished());
    spent.settle(0).unwrap();
    assert!(soon(waiter).await.unwrap().is_ok());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn tasks_and_threads_together_keep_to_the_pace() {
    let limiter = Limiter::new(LeakyBucket::new("1000/s".parse().unwrap())).unwrap();
    let (blocking, began) = (limiter.clone(), Instant::now());
    let thread = thread::spawn(move || (0..100).all(|_| blocking.acquire(None).is_ok()));
    let tasks = JoinSet::from_iter((0..200).map(|_| limiter.acquire_async(None)));
    assert!(soon(tasks.join_all()).await.iter().all(Result::is_ok));
    assert!(thread.join().unwrap());
    // The first goes at once, and up to 10 ms of timer lateness may be made up.
    assert!(began.elapsed() >= Duration::from_millis(289));
}
