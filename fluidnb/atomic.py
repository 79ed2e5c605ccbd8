"""Writing a file so that a kill or a full disk leaves the earlier one as it was."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """An open file that takes the place of `path` once it is whole and on the disk."""
    target = Path(os.path.realpath(path))  # a symbolic link goes on pointing at the file
    if target.exists() and not target.is_file():
        raise OSError(None, "it is a folder or a device, not a file", str(path))
    if target.exists() and not os.access(target, os.W_OK):
        raise OSError(None, "the file is read-only", str(path))
    temporary = target.with_name(f".fluidnb-{secrets.token_hex(8)}.tmp")
    try:
        with temporary.open("xb") as file:
            if target.exists():
                shutil.copymode(target, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    except OSError as cause:
        raise OSError(cause.errno, cause.strerror or str(cause), str(path)) from cause
    finally:
        temporary.unlink(missing_ok=True)


def write(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)
