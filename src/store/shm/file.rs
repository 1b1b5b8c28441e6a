//! A store's open file.
//!
//! Every user of a file holds a shared lock on it, which only tells a sweep that it is in use.
//! Locks are tried and never waited for, and a user who cannot have one goes on without.

use std::{
    fmt,
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use super::{header::Header, name::Owner, os};
use crate::{Error, Result, store::local::memory::PAGE};

pub(super) struct StoreFile {
    pub(super) handle: File,
    pub(super) path: PathBuf,
    boot: u64,
    /// Whether its removal has been logged. `Relaxed`: it guards no data.
    reported: AtomicBool,
    /// Declared after `handle`, so that our own lock has gone when this is dropped.
    lease: Option<Lease>,
}

/// Removes an automatic store when its owner is done with it.
struct Lease {
    owner: Owner,
    path: PathBuf,
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.owner.is_this_process() {
            remove_if_unused(&self.path);
        }
    }
}

pub(super) fn error(path: &Path, why: impl fmt::Display) -> Error {
    Error::Store(format!("cannot use {} for shared memory: {why}", path.display()))
}

pub(super) fn remove_if_unused(path: &Path) {
    if let Ok(file) = os::open_private(path)
        && file.try_lock().is_ok()
    {
        let _ = fs::remove_file(path);
    }
}

impl StoreFile {
    /// Opens the file, if there is one. `owner` is that of an automatic store.
    pub(super) fn open(path: &Path, boot: u64, owner: Option<Owner>) -> Result<Option<Self>> {
        let handle = match os::open_private(path) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
            result => result.map_err(|cause| error(path, cause))?,
        };
        let _ = handle.try_lock_shared();
        let lease = owner.map(|owner| Lease { owner, path: path.into() });
        Ok(Some(Self { handle, path: path.into(), boot, reported: false.into(), lease }))
    }

    pub(super) fn error(&self, why: impl fmt::Display) -> Error {
        error(&self.path, why)
    }

    /// Reads the header. Call it once, on a file that was just opened.
    pub(super) fn header(&self) -> Result<Header> {
        let mut page = Vec::new();
        (&self.handle).take(PAGE).read_to_end(&mut page).map_err(|cause| self.error(cause))?;
        Header::read(&page, self.boot).map_err(|why| self.error(why))
    }

    /// Whether the file has lost its name, which is logged the first time.
    pub(super) fn is_removed(&self) -> bool {
        let removed = os::is_unlinked(&self.handle);
        if removed && !self.reported.swap(true, Relaxed) {
            report_removal(&self.path, std::process::id());
        }
        removed
    }

    /// Removes the file if this process, which is about to end, is its owner.
    pub(super) fn end_lease(&self) {
        if self.lease.as_ref().is_some_and(|lease| lease.owner.is_this_process()) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

pub(super) fn report_removal(path: &Path, user: u32) {
    log::warn!(
        target: "tidegate",
        "the store {} was removed while process {user} was using it, so limiters opened before and \
         after that have separate budgets until the older processes restart; if systemd removed it \
         at a logout, set RemoveIPC=no",
        path.display()
    );
}
