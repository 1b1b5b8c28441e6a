//! Windows, where the temporary directory is the user's own and its files inherit that.

use std::{
    fs::{self, File},
    io::{self, Error},
    os::windows::{
        fs::OpenOptionsExt,
        io::{AsRawHandle, HandleOrNull, OwnedHandle},
    },
    path::Path,
    ptr,
};

use windows_sys::{
    Win32::{
        Foundation::{FILETIME, STILL_ACTIVE},
        Storage::FileSystem::{
            BY_HANDLE_FILE_INFORMATION, FILE_FLAG_OPEN_REPARSE_POINT, GetFileInformationByHandle,
        },
        System::{
            Registry::{HKEY_LOCAL_MACHINE, RRF_RT_REG_DWORD, RegGetValueW},
            Threading::{
                GetExitCodeProcess, GetProcessTimes, OpenProcess, PROCESS_QUERY_LIMITED_INFORMATION,
            },
        },
    },
    w,
};

pub(crate) fn directory_name() -> String {
    "tidegate".into()
}

/// Makes the directory, unless something has that name.
pub(crate) fn create_private_directory(path: &Path) -> io::Result<()> {
    fs::create_dir(path).or_else(|cause| path.symlink_metadata().map(drop).map_err(|_| cause))
}

pub(crate) fn check_private_directory(path: &Path) -> io::Result<()> {
    let plain = path.symlink_metadata()?.is_dir();
    plain.then_some(()).ok_or_else(|| Error::other("it is a link, or not a directory"))
}

pub(crate) fn open_private(path: &Path) -> io::Result<File> {
    let flags = FILE_FLAG_OPEN_REPARSE_POINT;
    let file = File::options().read(true).write(true).custom_flags(flags).open(path)?;
    let plain = file.metadata()?.is_file();
    plain.then_some(file).ok_or_else(|| Error::other("it is a link, or not a regular file"))
}

pub(crate) fn is_unlinked(file: &File) -> bool {
    let mut info = BY_HANDLE_FILE_INFORMATION::default();
    // SAFETY: the handle is open, and the call only writes to `info`.
    let known = unsafe { GetFileInformationByHandle(file.as_raw_handle(), &mut info) != 0 };
    known && info.nNumberOfLinks == 0
}

/// The kernel's count of boots.
pub(crate) fn boot() -> io::Result<u64> {
    let key = w!(
        "SYSTEM\\CurrentControlSet\\Control\\Session Manager\\Memory Management\\PrefetchParameters"
    );
    let (mut count, mut size) = (0_u32, 4);
    // SAFETY: both names end in zero, and the call writes at most `size` bytes to `count`.
    let result = unsafe {
        let (kind, place) = (ptr::null_mut(), (&raw mut count).cast());
        RegGetValueW(
            HKEY_LOCAL_MACHINE,
            key,
            w!("BootId"),
            RRF_RT_REG_DWORD,
            kind,
            place,
            &mut size,
        )
    };
    if result == 0 { Ok(count.into()) } else { Err(Error::from_raw_os_error(result as i32)) }
}

/// When a process started, if it is running.
pub(crate) fn started(pid: u32) -> Option<u64> {
    let [mut created, mut exited, mut kernel, mut user] = [FILETIME::default(); 4];
    let mut code = 0;
    // SAFETY: the handle is null or ours to close, and the calls only write to these variables.
    let known = unsafe {
        let handle = OpenProcess(PROCESS_QUERY_LIMITED_INFORMATION, 0, pid);
        let process = OwnedHandle::try_from(HandleOrNull::from_raw_handle(handle)).ok()?;
        GetExitCodeProcess(process.as_raw_handle(), &mut code) != 0
            && GetProcessTimes(handle, &mut created, &mut exited, &mut kernel, &mut user) != 0
    };
    (known && code == STILL_ACTIVE as u32)
        .then(|| u64::from(created.dwHighDateTime) << 32 | u64::from(created.dwLowDateTime))
}

/// Workers there run as their supervisor's user.
pub(crate) fn is_another_user_s(_pid: u32) -> bool {
    false
}

/// Windows has no fork.
pub(crate) fn forked_from() -> Option<u32> {
    None
}
