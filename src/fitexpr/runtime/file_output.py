"""Write a file as `open(path, "wb")` does, but keep its previous content if the write fails."""

from __future__ import annotations

import errno
import os
import secrets
import shutil
from pathlib import Path

# A writable file cannot be replaced if its directory is read-only (EACCES, EROFS), if its owner or
# mode cannot be copied (EPERM, EINVAL, ENOTSUP), or if it is a mount point (EBUSY).
_NOT_REPLACEABLE_ERRNOS = frozenset(
    {errno.EACCES, errno.EROFS, errno.EPERM, errno.EINVAL, errno.ENOTSUP, errno.EBUSY}
)


def write_file_with_rollback(path: Path, content: bytes) -> None:
    """Write `content` to `path`, following symbolic links.

    An existing file must be writable, and keeps its owner, mode and hard links. It is replaced
    atomically where a rename can preserve those, and is otherwise overwritten in place. A FIFO or
    a device is written directly.

    Raises:
        OSError: The write failed. A regular file at `path` still has its previous content.
    """
    path = path.expanduser()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no directory {path.parent}")
    try:
        if not path.exists():
            _write_file_atomically(path, content, None)
        elif path.is_file():
            _replace_or_overwrite_file(path, content)
        else:
            path.write_bytes(content)
    except OSError as error:  # Name `path`, not the temporary file.
        raise OSError(error.errno, error.strerror, str(path)) from error


def _replace_or_overwrite_file(path: Path, content: bytes) -> None:
    """Replace an existing regular file atomically if possible, and otherwise overwrite it."""
    os.close(os.open(path, os.O_WRONLY))  # A rename would ignore the permissions of the file.
    status = path.stat()
    if status.st_nlink == 1:
        try:
            return _write_file_atomically(path, content, status)
        except OSError as error:
            if error.errno not in _NOT_REPLACEABLE_ERRNOS:
                raise
    previous_content = path.read_bytes()
    try:
        _overwrite_file_in_place(path, content)
    except BaseException:
        _overwrite_file_in_place(path, previous_content)
        raise


def _write_file_atomically(path: Path, content: bytes, status: os.stat_result | None) -> None:
    """Rename a complete temporary file to `path`. `status` describes the existing file, if any."""
    target = Path(os.path.realpath(path))
    if target.is_symlink():
        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
    temporary = target.with_name(f".{secrets.token_hex(8)}.tmp")
    file = temporary.open("xb")
    try:
        with file:
            if status is not None:
                created = temporary.stat()
                if (created.st_uid, created.st_gid) != (status.st_uid, status.st_gid):
                    os.chown(temporary, status.st_uid, status.st_gid)
                shutil.copystat(target, temporary)  # The write below updates the copied mtime.
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def _overwrite_file_in_place(path: Path, content: bytes) -> None:
    """Write in place. Truncating last keeps the previous blocks allocated for a rollback."""
    with path.open("r+b") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
        file.truncate()
