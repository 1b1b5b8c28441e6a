//! Boots and processes on macOS.

use std::{io, ptr};

use crate::store::shm::header::digest;

pub(crate) fn boot() -> io::Result<u64> {
    let mut id = [0_u8; 64];
    let (name, mut length) = (c"kern.bootsessionuuid", id.len());
    // SAFETY: it writes at most `length` bytes to `id`.
    let result = unsafe {
        libc::sysctlbyname(name.as_ptr(), id.as_mut_ptr().cast(), &mut length, ptr::null_mut(), 0)
    };
    if result == 0 { Ok(digest(&id)) } else { Err(io::Error::last_os_error()) }
}

fn status(pid: u32) -> Option<libc::proc_bsdinfo> {
    let size = size_of::<libc::proc_bsdinfo>() as libc::c_int;
    // SAFETY: the struct is plain integers, and the call writes at most `size` bytes to it.
    unsafe {
        let mut info: libc::proc_bsdinfo = std::mem::zeroed();
        let place = (&raw mut info).cast();
        let written = libc::proc_pidinfo(pid as _, libc::PROC_PIDTBSDINFO, 0, place, size);
        (written == size && info.pbi_status != libc::SZOMB).then_some(info)
    }
}

/// When a process started, if it is running.
pub(crate) fn started(pid: u32) -> Option<u64> {
    status(pid).map(|it| it.pbi_start_tvsec * 1_000_000 + it.pbi_start_tvusec)
}

/// Whether this process was forked and has run no program since.
pub(crate) fn is_bare_fork() -> bool {
    const PROC_FLAG_EXEC: u32 = 0x4000;
    status(std::process::id()).is_some_and(|it| it.pbi_flags & PROC_FLAG_EXEC == 0)
}
