//! Decisions stay away from the allocator, which has locks.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    hint::black_box,
};

use tidegate::*;

use crate::support::*;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's contract is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn allocations(work: impl FnOnce()) -> usize {
    let before = ALLOCATIONS.get();
    work();
    ALLOCATIONS.get() - before
}

#[test]
fn decisions_allocate_nothing_even_as_the_table_grows_and_overflows() {
    assert_eq!(allocations(|| drop(black_box(Box::new(1)))), 1);
    let stacks = every_policy("2/hour").into_iter().map(|policy| vec![policy]);
    for stack in stacks.chain([bursting("2/hour").into()]) {
        let limiter = KeyedLimiter::builder(stack).max_memory(LEAST_MEMORY).build().unwrap();
        let count = allocations(|| {
            for key in (0..5_000).map(Some).chain([None]) {
                black_box((limiter.allow(key), limiter.peek(key).allowed()));
                _ = black_box(limiter.check((key, "route")));
                let decision = limiter.check(key);
                if decision.allowed() {
                    decision.settle(0).unwrap();
                }
            }
        });
        assert!(limiter.stats().unwrap().overflowed > 0);
        assert_eq!(count, 0, "{limiter:?}");
    }
}

#[test]
fn acquiring_a_permit_that_is_there_allocates_nothing() {
    let limiter = KeyedLimiter::new("10/s").unwrap();
    assert_eq!(allocations(|| drop(limiter.acquire("key", None).unwrap())), 0);
}
