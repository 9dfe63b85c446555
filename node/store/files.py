"""Writes files so that a crash or a power cut leaves the old one or the new one, never part of either.

fsync(2) on a file does not cover its name, so the folder is synced too.
"""

import errno
import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

FREE_SPACE = "free some space on its disk, and run the command again"
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# From a file system that lacks one kind of sync, as some network shares do.
_UNSUPPORTED = (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY)


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a private draft file to write, then move it to `path`. With `durable`, that is on the disk."""
    draft = path.with_name(path.name + ".part")
    try:
        with naming_errors(path):
            # A crash may have left one.
            draft.unlink(missing_ok=True)
            draft.touch(mode=0o600)
            yield draft
            (move_durably if durable else os.replace)(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def move_durably(source: Path, target: Path) -> None:
    """Rename a file or folder. Its contents reach the disk before its new name, and both before returning."""
    with naming_errors(target):
        sync(source)
        source.replace(target)
        sync(target.parent)


def copy_durably(source: Path, target: Path) -> None:
    with replacing(target) as draft:
        shutil.copyfile(source, draft)


def make_folder(path: Path, mode: int = 0o700) -> None:
    """Create a folder and its parents, if they are missing, and put their names on the disk."""
    missing = [each for each in (path, *path.parents) if not each.exists()]
    path.mkdir(mode, parents=True, exist_ok=True)
    for each in missing:
        sync(each.parent)


def sync(path: Path) -> None:
    """Put a file's contents, or the names in a folder, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        # On macOS, fsync(2) leaves the data in the drive's cache, which may lose or reorder it.
        if hasattr(fcntl, "F_FULLFSYNC"):
            with _unless_unsupported():
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
                return
        with _unless_unsupported():
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def naming_errors(path: Path) -> Iterator[None]:
    """Give a failed write the file's name, which the system leaves out, and a full disk its remedy."""
    try:
        yield
    except OSError as error:
        if error.errno in _NO_SPACE:
            raise OSError(error.errno, f"{os.strerror(error.errno)}; {FREE_SPACE}", str(path)) from None
        if error.errno and not error.filename:
            error.filename = str(path)
        raise


@contextmanager
def _unless_unsupported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
