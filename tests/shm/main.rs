//! Shared memory, with real processes, signals and file systems.

#![cfg(target_os = "linux")]

mod automatic;
mod sharing;
#[allow(dead_code)]
mod support;
