"""Opens a cache's files only if no other user can have written them: they hold code to run, or KV blocks.

Root is trusted, and so is a private group: one that has this user as its only member.
"""

import errno
import grp
import os
import pwd
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

_MAX_SYMLINKS = 40  # Linux gives up after as many.
_ACL_ATTRIBUTE = "system.posix_acl_access"


class UntrustedPathError(Exception):
    """Another user can write to a file or folder. The message names it and says who."""


def read_trusted(path: Path) -> bytes:
    """Read a file after checking it, its folder and every folder above that."""
    with open_trusted_folder(path.parent) as folder:
        descriptor = open_trusted_file(folder, path)
    with os.fdopen(descriptor, "rb") as file:
        return file.read()


def open_trusted_file(folder: int, path: Path) -> int:
    """Open a file for reading, and check it. `folder` is its own, from `open_trusted_folder`."""
    # O_NONBLOCK keeps a named pipe from blocking the caller before it can be checked.
    descriptor = os.open(path.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    try:
        _check_owner(descriptor, path)
        _check_writers(descriptor, path)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def make_folder(folder: Path, mode: int) -> None:
    """Create the folder and its parents, none of them writable by others, whatever the umask."""
    if not folder.parent.exists():
        make_folder(folder.parent, 0o755)
    folder.mkdir(mode, exist_ok=True)


@contextmanager
def open_trusted_folder(path: Path) -> Iterator[int]:
    """Give a descriptor of the folder, after checking every folder and symlink on the way to it.

    Each name is opened relative to the folder that was just checked, so none can be swapped in between.
    """
    with ExitStack() as stack:
        names = list(path.absolute().parts)
        folder, location, num_symlinks = None, Path(), 0
        while names:
            name = names.pop(0)
            child = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
            stack.callback(os.close, child)
            _check_owner(child, location / name)
            if stat.S_ISLNK(os.fstat(child).st_mode):
                if (num_symlinks := num_symlinks + 1) > _MAX_SYMLINKS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), str(path))
                names[:0] = Path(os.readlink("", dir_fd=child)).parts
                continue
            folder, location = child, location / name
            if not _is_open_by_design(os.fstat(folder)):
                _check_writers(folder, location)
        assert folder is not None
        _check_writers(folder, location)
        yield folder


def is_private_group(gid: int) -> bool:
    """Whether this process is in the group, and no other account is."""
    if gid not in (os.getegid(), *os.getgroups()):
        return False
    accounts = pwd.getpwall()
    if any(each.pw_gid == gid and each.pw_uid not in (0, os.geteuid()) for each in accounts):
        return False
    try:
        group = grp.getgrgid(gid)
    except KeyError:
        return True  # It was given to this process alone, as a pod's fsGroup is.
    # A directory service may list neither accounts nor members, so the group must also bear the user's name.
    try:
        user = pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return False
    return group.gr_name == user and set(group.gr_mem) <= {user}


def _is_open_by_design(folder: os.stat_result) -> bool:
    """Whether the system itself leaves this folder writable by all, so that the cache may lie below it.

    These are sticky folders such as /tmp, and the root of a Kubernetes emptyDir under an fsGroup.
    Whatever another user puts in one belongs to that user, and so is refused at the next step.
    """
    if folder.st_mode & stat.S_ISVTX:
        return True
    return folder.st_uid == 0 and bool(folder.st_mode & stat.S_ISGID) and is_private_group(folder.st_gid)


def _check_owner(descriptor: int, path: Path) -> None:
    if (owner := os.fstat(descriptor).st_uid) not in (0, os.geteuid()):
        raise UntrustedPathError(f"{path} belongs to another user, with id {owner}")


def _check_writers(descriptor: int, path: Path) -> None:
    status = os.fstat(descriptor)
    if status.st_mode & stat.S_IWOTH:
        raise UntrustedPathError(f"every user can write to {path}")
    if not status.st_mode & stat.S_IWGRP:
        return
    # With an access control list, the group's bits are the most that any user or group in the list may do.
    if _has_acl(descriptor):
        raise UntrustedPathError(f"an access control list may let other users write to {path}")
    if not is_private_group(status.st_gid):
        raise UntrustedPathError(f"group {status.st_gid} can write to {path}, and is not this user's alone")


def _has_acl(descriptor: int) -> bool:
    try:
        # An O_PATH descriptor gives its attributes only through /proc.
        return bool(os.getxattr(f"/proc/self/fd/{descriptor}", _ACL_ATTRIBUTE))
    except OSError as error:
        if error.errno in (errno.ENODATA, errno.ENOTSUP):
            return False
        raise
