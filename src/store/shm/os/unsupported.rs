//! Any other Unix. With no way to tell boots apart, shared memory is refused.

use std::io;

pub(crate) fn boot() -> io::Result<u64> {
    Err(io::ErrorKind::Unsupported.into())
}

pub(crate) fn started(_pid: u32) -> Option<u64> {
    None
}

pub(crate) fn is_bare_fork() -> bool {
    false
}
