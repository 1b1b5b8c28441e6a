//! Linux, where a file grows under its mapping and `/proc` describes processes.

use std::{
    fs::{self, File},
    io,
    os::{
        fd::AsRawFd,
        unix::fs::{MetadataExt, symlink},
    },
    path::{Path, PathBuf},
};

use super::unix;
use crate::store::shm::header::digest;

const SHM: &str = "/dev/shm";

pub(crate) fn usual_directory() -> Option<PathBuf> {
    Some(PathBuf::from(SHM)).filter(|it| it.is_dir())
}

/// A new file stays one page long until pages are backed.
pub(crate) fn prepare(_: &File, _capacity: u64) -> io::Result<()> {
    Ok(())
}

/// Makes sure that touching these bytes cannot raise SIGBUS. It changes none that are there.
pub(crate) fn back(file: &File, offset: u64, bytes: u64) -> io::Result<()> {
    // A signal undoes the call that it interrupts, so each must be shorter than a profiler's tick.
    const STEP: u64 = 256 << 10;
    let end = offset + bytes;
    for start in (offset..end).step_by(STEP as usize) {
        let (start, length) = (start as i64, STEP.min(end - start) as i64);
        // SAFETY: it takes an open descriptor and numbers. `posix_fallocate` would not do: where
        // it has to write zeros, it races with those who use the pages.
        while unsafe { libc::fallocate64(file.as_raw_fd(), 0, start, length) } != 0 {
            let cause = io::Error::last_os_error();
            match cause.kind() {
                io::ErrorKind::Interrupted => {}
                io::ErrorKind::Unsupported => return append_zeros(file, end),
                _ => return Err(cause),
            }
        }
    }
    Ok(())
}

/// Grows a file on a file system that has no `fallocate`. An append can neither overwrite nor cut
/// off what a racer has just added: at worst the file grows twice.
fn append_zeros(file: &File, end: u64) -> io::Result<()> {
    let zeros = vec![0_u8; 64 << 10];
    while let missing @ 1.. = end.saturating_sub(file.metadata()?.len()) {
        let zeros = [io::IoSlice::new(&zeros[..missing.min(zeros.len() as u64) as usize])];
        // SAFETY: `IoSlice` has the layout of `iovec`, and the call only reads it. The C library
        // that wheels are built against has no wrapper for it.
        let written = unsafe {
            let [count, offset, flags] = [1, 0, libc::RWF_APPEND].map(libc::c_long::from);
            libc::syscall(
                libc::SYS_pwritev2,
                libc::c_long::from(file.as_raw_fd()),
                zeros.as_ptr(),
                count,
                offset,
                offset,
                flags,
            )
        };
        if written <= 0 {
            return Err(io::Error::last_os_error());
        }
    }
    Ok(())
}

/// A tmpfs with no limit has no blocks, and gives `None`.
fn space(file: &File) -> Option<libc::statvfs64> {
    // SAFETY: the struct is plain integers, and the call only writes to it.
    let (failed, space) = unsafe {
        let mut space = std::mem::zeroed();
        (libc::fstatvfs64(file.as_raw_fd(), &mut space) != 0, space)
    };
    Some(space).filter(|space| !failed && space.f_blocks > 0)
}

/// The bytes that could be backed, where the file already has `unused` ones at its end.
pub(crate) fn room(file: &File, _: &Path, unused: u64) -> u64 {
    space(file)
        .map_or(u64::MAX, |it| it.f_bavail.saturating_mul(it.f_frsize as _).saturating_add(unused))
}

/// The size of the file system that holds the file, or zero if it has no limit.
pub(crate) fn volume_size(file: &File, _: &Path) -> u64 {
    space(file).map_or(0, |it| it.f_blocks.saturating_mul(it.f_frsize as _))
}

/// Another process that still has open a file that was removed from this path. Every user of a
/// store holds a lock, which narrows the search to a few.
pub(crate) fn user_of_unlinked(path: &Path) -> Option<u32> {
    let mut removed = path.canonicalize().ok()?.into_os_string();
    removed.push(" (deleted)");
    let locks = fs::read_to_string("/proc/locks").ok()?;
    let holders =
        locks.lines().filter_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
            [_, "FLOCK", _, "READ", pid, ..] => pid.parse().ok(),
            _ => None,
        });
    let holders: std::collections::BTreeSet<u32> = holders.collect();
    holders.into_iter().filter(|pid| *pid != std::process::id()).find(|pid| {
        let mut open = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        open.any(|descriptor| fs::read_link(descriptor.path()).is_ok_and(|it| it == removed))
    })
}

/// A number that is new at each boot.
///
/// A service may not see the kernel's, as under systemd's `ProcSubset=pid`. So a user's first
/// process notes the kernel's number or else a random one in `/dev/shm`, which ends with the boot,
/// and all of them go by the note. It is a symbolic link, since that is made and filled in one step.
pub(crate) fn boot() -> io::Result<u64> {
    let kernel = fs::read("/proc/sys/kernel/random/boot_id").map(|id| digest(&id));
    let path = Path::new(SHM).join(format!("{}.boot", unix::directory_name()));
    let noted = || {
        File::open(SHM).ok().filter(is_tmpfs)?;
        let own = kernel.as_ref().ok().copied().or_else(|| getrandom::u64().ok())?;
        // It fails if there is a note already.
        let _ = symlink(format!("{own:016x}"), &path);
        path.symlink_metadata().ok().filter(|it| it.uid() == unix::user())?;
        u64::from_str_radix(fs::read_link(&path).ok()?.to_str()?, 16).ok()
    };
    noted().map_or(kernel, Ok)
}

fn is_tmpfs(directory: &File) -> bool {
    // SAFETY: the struct is plain integers, and the call only writes to it.
    unsafe {
        let mut found: libc::statfs64 = std::mem::zeroed();
        libc::fstatfs64(directory.as_raw_fd(), &mut found) == 0
            && found.f_type as u32 == libc::TMPFS_MAGIC as u32
    }
}

/// The nanoseconds by which this process's time namespace shifts the clock.
pub(crate) fn clock_offset() -> i64 {
    let offsets = fs::read_to_string("/proc/self/timens_offsets").unwrap_or_default();
    let numbers = offsets.lines().find_map(|line| line.strip_prefix("boottime"));
    let numbers = numbers.unwrap_or_default().split_whitespace().flat_map(str::parse::<i64>);
    numbers.zip([1_000_000_000, 1]).map(|(number, unit)| number.wrapping_mul(unit)).sum()
}

pub(crate) fn pid_namespace() -> u64 {
    fs::metadata("/proc/self/ns/pid").map_or(0, |it| it.ino())
}

/// Bytes that are equal in all forks of one `exec`, and differ in the next. They are the kernel's
/// seed for stack canaries, so only a cryptographic digest of them may leave the process.
#[cfg(feature = "python")]
pub(crate) fn exec_id() -> Option<Vec<u8>> {
    // SAFETY: it takes a number, and gives zero or the address of 16 bytes that are never freed.
    let random = unsafe { (libc::getauxval(libc::AT_RANDOM) as *const [u8; 16]).as_ref() };
    random.map(Vec::from)
}

/// The fields of proc_pid_stat(5), from the third on. The second, the command's name, may hold
/// anything.
fn status(pid: impl std::fmt::Display) -> Option<Vec<String>> {
    // The main thread's, because qemu-user makes up the flags and start time in a process's own.
    let stat = fs::read(format!("/proc/{pid}/task/{pid}/stat")).ok()?;
    let after_name = String::from_utf8_lossy(stat.rsplit(|byte| *byte == b')').next()?);
    Some(after_name.split_whitespace().map(Into::into).collect())
}

pub(crate) fn process_start(pid: u32) -> Option<u64> {
    let Some(fields) = status(pid) else { return unix::process_exists(pid).then_some(0) };
    let is_zombie = fields.first().is_some_and(|state| state == "Z");
    (!is_zombie).then(|| fields.get(19).and_then(|it| it.parse().ok()).unwrap_or(0))
}

/// Whether this process was forked and has run no program since.
#[cfg(feature = "python")]
pub(crate) fn is_bare_fork() -> bool {
    const PF_FORKNOEXEC: u64 = 0x40;
    let own = fs::read_link("/proc/self").ok().and_then(|pid| status(pid.display()));
    let flags = own.and_then(|fields| fields.get(6)?.parse::<u64>().ok());
    match flags {
        // gVisor reports no flags. Every `exec` has its own addresses in the auxiliary vector.
        None | Some(0) => {
            let parent = format!("/proc/{}/auxv", std::os::unix::process::parent_id());
            fs::read(parent).is_ok_and(|it| fs::read("/proc/self/auxv").is_ok_and(|own| own == it))
        }
        Some(flags) => flags & PF_FORKNOEXEC != 0,
    }
}
