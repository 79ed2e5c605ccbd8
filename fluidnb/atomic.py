"""Writing a file so that a kill or a full disk leaves the earlier one as it was."""

import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """An open file that takes the place of `path` once it is whole and on the disk."""
    target = Path(os.path.realpath(path))  # a symbolic link goes on pointing at the file
    temporary = target.parent / f".fluidnb-{secrets.token_hex(8)}.tmp"
    try:
        with _created_like(target, temporary) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    except BaseException as cause:
        with suppress(OSError):
            temporary.unlink()
        if isinstance(cause, OSError):  # name the user's file, and not ours
            raise OSError(cause.errno, cause.strerror or str(cause), str(path)) from cause
        raise
    with suppress(OSError):  # makes the new name durable, on the systems that can
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextmanager
def _created_like(target: Path, path: Path) -> Iterator[BinaryIO]:
    """A new file with the target's owner and permissions, and never with wider ones."""
    earlier = target.stat() if target.exists() else None
    if earlier and not stat.S_ISREG(earlier.st_mode):
        raise OSError("it is a folder or a device, not a file")
    if earlier and not os.access(target, os.W_OK):
        raise OSError("the file is read-only")
    with open(path, "xb", opener=partial(os.open, mode=0o600 if earlier else 0o666)) as file:
        if earlier:
            with suppress(OSError, AttributeError):  # as far as the user and the system allow
                os.fchown(file.fileno(), -1, earlier.st_gid)
                os.fchown(file.fileno(), earlier.st_uid, -1)
            path.chmod(stat.S_IMODE(earlier.st_mode))
        yield file


def write(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)
