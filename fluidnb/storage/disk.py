"""Opening files to read and to write, with errors that name them."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import BinaryIO

import numpy as np

from fluidnb import atomic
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
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
            raise OSError("it is a folder or a device, not a file")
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
def created(path: Path) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` only once it is whole."""
    try:
        with atomic.replacing(path) as file:
            yield file
    except (OSError, ValueError) as cause:
        raise FileError(
            f"Cannot save to {path}: {_reason(cause)}.",
            "Choose a file in a folder that exists, has room and can be written to.",
        ) from cause


def _reason(cause: Exception) -> str:
    return str(getattr(cause, "strerror", None) or cause)
