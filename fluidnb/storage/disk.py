"""Opening a file to read it, and replacing one all or nothing."""

import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from io import BufferedReader
from pathlib import Path
from typing import BinaryIO

import numpy as np

from fluidnb.program import Array, DType, Error, FileError
from fluidnb.storage import limits


def as_path(path: str | os.PathLike[str]) -> Path:
    try:
        return Path(os.path.expanduser(path))
    except TypeError:
        raise FileError(f"A path is a string or a Path, but got {type(path).__name__}.") from None


@contextmanager
def opened(path: Path) -> Iterator[tuple[BufferedReader, int]]:
    """A regular file and its size. An error inside becomes a FileError that names the file."""
    try:
        _require_regular(path.stat())  # opening a pipe would wait for ever
        with path.open("rb") as file:
            limits.FILE_BYTES.check(size := os.fstat(file.fileno()).st_size)
            yield file, size
    except (OSError, ValueError) as cause:
        raise FileError(f"Cannot read {path}: {_reason(cause)}.", "Check the path.") from cause
    except MemoryError as cause:
        raise FileError(f"Cannot read {path}: it does not fit in the free memory.") from cause
    except Error as error:
        remedy = error.remedy if isinstance(error, FileError) else ""
        raise FileError(
            f"Cannot read {path}. {error.problem}", remedy or "Save it again from its source."
        ) from error.__cause__


def array_of(content: Array, dtype: DType) -> Array:
    """Little-endian bytes as numbers, in the same memory where that can be."""
    stored = np.dtype("u1") if dtype.kind == "b" else dtype.newbyteorder("<")
    return content.view(stored).astype(dtype, copy=False).view(dtype)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` only once it is whole and on the disk."""
    try:
        target = Path(os.path.realpath(path))  # a symbolic link goes on pointing at the file
        temporary = target.with_name(f".fluidnb-{secrets.token_hex(8)}.tmp")
        try:
            with _created_like(target, temporary) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary, target)
        finally:
            temporary.unlink(missing_ok=True)
    except (OSError, ValueError) as cause:
        raise FileError(
            f"Cannot save to {path}: {_reason(cause)}.",
            "Choose a file in a folder that exists, has room and can be written to.",
        ) from cause
    with suppress(OSError):  # makes the new name durable, on the systems that can
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextmanager
def _created_like(target: Path, path: Path) -> Iterator[BinaryIO]:
    """A new file with the target's owner and permissions, and never with wider ones."""
    try:
        earlier = target.stat()
    except FileNotFoundError:
        with path.open("xb") as file:
            yield file
        return
    _require_regular(earlier)
    if not os.access(target, os.W_OK):
        raise OSError("the file is read-only")
    with open(path, "xb", opener=partial(os.open, mode=0o600)) as file:
        with suppress(OSError, AttributeError):  # as far as the user and the system allow
            os.fchown(file.fileno(), -1, earlier.st_gid)
            os.fchown(file.fileno(), earlier.st_uid, -1)
        path.chmod(stat.S_IMODE(earlier.st_mode))
        yield file


def _require_regular(status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        raise OSError("it is a folder or a device, not a file")


def _reason(cause: Exception) -> str:
    return str(getattr(cause, "strerror", None) or cause)
