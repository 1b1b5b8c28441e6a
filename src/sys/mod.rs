//! What the crate needs from the machine: clocks, atomics, division, and hooks for fork and exit.

pub(crate) mod clock;
pub(crate) mod divide;
pub(crate) mod exit;
pub(crate) mod fork;
pub(crate) mod sync;
pub(crate) mod task;
pub(crate) mod timer;
