//! Ownership and permissions on any Unix.

use std::{
    fs::{DirBuilder, File, Metadata},
    io::{self, Error},
    os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt},
    path::Path,
};

const SYMLINK: &str = "it is a symbolic link, which is never followed";

fn user() -> u32 {
    // SAFETY: it takes nothing and cannot fail.
    unsafe { libc::geteuid() }
}

pub(crate) fn directory_name() -> String {
    format!("tidegate-{}", user())
}

/// Makes the directory, unless something has that name.
pub(crate) fn create_private_directory(path: &Path) -> io::Result<()> {
    match DirBuilder::new().mode(0o700).create(path) {
        Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        result => result,
    }
}

pub(crate) fn check_private_directory(path: &Path) -> io::Result<()> {
    match path.symlink_metadata()? {
        found if found.is_symlink() => Err(Error::other(SYMLINK)),
        found if !found.is_dir() => Err(Error::other("it is not a directory")),
        found => check_private(&found, user()),
    }
}

/// Opens a file that is this user's alone. The checks are on the descriptor, so they cannot be
/// raced, and a pipe in its place does not block.
pub(crate) fn open_private(path: &Path) -> io::Result<File> {
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    match File::options().read(true).write(true).custom_flags(flags).open(path) {
        Ok(file) => check_file(&file.metadata()?).map(|()| file),
        // What is there explains a refusal better than the error's number does.
        Err(cause) => {
            Err(path.symlink_metadata().ok().and_then(|it| check_file(&it).err()).unwrap_or(cause))
        }
    }
}

fn check_file(found: &Metadata) -> io::Result<()> {
    match found {
        _ if found.is_symlink() => Err(Error::other(SYMLINK)),
        _ if !found.is_file() => Err(Error::other("it is not a regular file")),
        _ => check_private(found, user()),
    }
}

fn check_private(found: &Metadata, user: u32) -> io::Result<()> {
    match (found.uid(), found.mode() & 0o777) {
        (uid, _) if uid != user => {
            Err(Error::other(format!("it belongs to another user (uid {uid})")))
        }
        (_, mode) if mode & 0o077 != 0 => {
            Err(Error::other(format!("other users have access to it (mode {mode:o})")))
        }
        _ => Ok(()),
    }
}

pub(crate) fn is_unlinked(file: &File) -> bool {
    file.metadata().is_ok_and(|it| it.nlink() == 0)
}

/// Whether there is such a process, and it is out of this user's reach.
pub(crate) fn is_another_user_s(pid: u32) -> bool {
    let Ok(pid @ 1..) = libc::pid_t::try_from(pid) else { return false };
    // SAFETY: signal 0 is never sent. It only asks whether one could be.
    let refused = unsafe { libc::kill(pid, 0) != 0 };
    refused && Error::last_os_error().raw_os_error() == Some(libc::EPERM)
}

/// The parent, if this process is a fork of it that has neither run another program nor left its
/// session, as a server's workers are and a daemon is not.
pub(crate) fn forked_from() -> Option<u32> {
    let parent = std::os::unix::process::parent_id();
    // SAFETY: it takes a number, and fails if there is no such process.
    let session = |pid: u32| unsafe { libc::getsid(pid as libc::pid_t) };
    (parent != 0 && super::is_bare_fork() && session(parent) == session(0)).then_some(parent)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_private_to_its_owner_alone() {
        let found = tempfile::NamedTempFile::new().unwrap().as_file().metadata().unwrap();
        assert!(check_private(&found, user()).is_ok());
        assert!(
            check_private(&found, user() + 1).unwrap_err().to_string().contains("another user")
        );
    }
}
