"""The process that resource_tracker.py starts, with `DIRECTORY PID LOCKED_DESCRIPTOR...`.

It imports only what is built in, so that it starts quickly and stays small.
"""

import fcntl
import os
import select
import signal
import sys
import time


def wait_for_exit(pid: int) -> None:
    try:
        select.select([os.pidfd_open(pid)], [], [])
    except (AttributeError, OSError):
        while is_running(pid):
            time.sleep(0.1)


def is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def remove_if_unused(path: str) -> None:
    """The same steps as `remove_if_unused` in src/store/shm/os/unix.rs."""
    try:
        with open(os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(file.fileno()).st_nlink:
                os.unlink(path)
    except OSError:
        pass


def is_automatic(file_name: str) -> bool:
    """`BOOT-auto-DIGEST.store`, or the lock file of its resource tracker."""
    parts = file_name.partition(".store")[0].split("-")
    return (
        [len(part) for part in parts] == [16, 4, 16]
        and parts[1] == "auto"
        and not parts[2].strip("0123456789abcdef")
    )


def main(directory: str, pid: str, *held: str) -> None:
    # A service manager signals all of a server's processes at once, and this one must be the last.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # The worker that started it must not be left with a child to wait for.
    if os.fork():
        os._exit(0)
    wait_for_exit(int(pid))
    for descriptor in held:
        os.close(int(descriptor))
    # The second pass is for workers that outlive their supervisor by a moment.
    for delay in (0, 0.5):
        time.sleep(delay)
        for name in filter(is_automatic, os.listdir(directory)):
            remove_if_unused(os.path.join(directory, name))
        if not any(map(is_automatic, os.listdir(directory))):
            break


if __name__ == "__main__":
    main(*sys.argv[1:])
