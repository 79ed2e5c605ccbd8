"""The file itself: a header, the message, the arrays and a checksum, written all or nothing."""

import hashlib
import os
import secrets
import stat
import struct
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from fluidnb.program import Error, FileError, Program
from fluidnb.storage.messages import decode, encode

MAGIC = b"\x89fluidnb"
VERSION = 1
HEADER = struct.Struct("<8sIQ")  # the magic bytes, the version and the message's length
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def save(program: Program, path: str | os.PathLike[str]) -> None:
    """Write a program, with its parameters and optimizer state, to one file.

    If saving fails or is interrupted, a file that was there before stays as it was.
    """
    if not isinstance(program, Program):
        raise FileError(
            f"save takes a Program first, but got {type(program).__name__}.",
            "Write `fl.save(program, path)`.",
        )
    path = as_path(path)
    message, arrays = encode(program)
    try:
        _replace(path, [HEADER.pack(MAGIC, VERSION, len(message)), message, *arrays])
    except (OSError, ValueError) as cause:
        raise FileError(
            f"Cannot save to {path}: {_reason(cause)}.",
            "Choose a file in a folder that exists, has room and can be written to.",
        ) from cause


def load(path: str | os.PathLike[str]) -> Program:
    """Read a program that `save` wrote. It is checked in full, and no code from the file runs.

    Custom ops are saved by name, so define them first.
    """
    path = as_path(path)
    try:
        with path.open("rb", buffering=0) as file:
            content = file.read(len(MAGIC))
            if content == MAGIC:  # any other file is refused unread
                file.seek(0)
                content = file.readall()
    except (OSError, ValueError) as cause:
        raise FileError(f"Cannot read {path}: {_reason(cause)}.", "Check the path.") from cause
    try:
        return decode(*_unpack(memoryview(content)))
    except Error as error:
        remedy = error.remedy if isinstance(error, FileError) else ""
        raise FileError(
            f"Cannot load {path}. {error.problem}",
            remedy or "It was not written by fl.save; save the program again.",
        ) from error.__cause__


def _unpack(content: memoryview) -> tuple[bytes, memoryview]:
    if content[: len(MAGIC)] != MAGIC:
        raise FileError("It is not a fluidnb program.", "Load a file that fl.save wrote.")
    content, checksum = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:]
    if len(content) < HEADER.size or hashlib.sha256(content).digest() != checksum:
        raise FileError(
            "It is damaged or cut short: its checksum does not match.",
            "Copy it again from its source, as binary, or use an earlier save.",
        )
    _, version, length = HEADER.unpack_from(content)
    if version > VERSION:
        raise FileError(
            f"It has format version {version}, but this release reads up to version {VERSION}.",
            "A newer fluidnb wrote it. Upgrade to load it.",
        )
    end = HEADER.size + length
    if not version or end > len(content):
        raise FileError("Its header is invalid.")
    return bytes(content[HEADER.size : end]), content[end:]


def _replace(path: Path, parts: Iterable[bytes | memoryview]) -> None:
    target = Path(os.path.realpath(path))  # a symbolic link goes on pointing at the program
    mode = None
    with suppress(FileNotFoundError):
        mode = target.stat().st_mode
    if mode is not None and not stat.S_ISREG(mode):
        raise OSError("it is a folder or a device, not a file")
    if mode is not None and not os.access(target, os.W_OK):
        raise OSError("the file is read-only")
    temporary = target.with_name(f".fluidnb-{secrets.token_hex(8)}.tmp")
    checksum = hashlib.sha256()
    try:
        with temporary.open("xb") as file:
            if mode is not None:
                temporary.chmod(stat.S_IMODE(mode))
            for part in parts:
                checksum.update(part)
                file.write(part)
            file.write(checksum.digest())
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)
    with suppress(OSError):  # makes the new name durable, on the systems that can
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def as_path(path: str | os.PathLike[str]) -> Path:
    try:
        return Path(os.path.expanduser(path))
    except TypeError:
        raise FileError(f"A path is a string or a Path, but got {type(path).__name__}.") from None


def _reason(cause: Exception) -> str:
    return str(getattr(cause, "strerror", None) or cause)
