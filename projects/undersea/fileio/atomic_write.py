"""Write files atomically, so that a crash never leaves a partial file."""

import errno
import io
import os
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO

_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_RETRY_DELAYS = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6)  # seconds


def replace_file(source: Path, target: Path) -> Path:
    """Move ``source`` to ``target``, and retry while either is locked.

    On Windows, a virus scanner or a sync client briefly locks each file that has just changed.
    """
    for delay in _RETRY_DELAYS:
        try:
            return source.replace(target)
        except PermissionError:
            time.sleep(delay)
    return source.replace(target)


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces ``path`` once it is complete and synced to disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{zlib.crc32(os.fsencode(path.name)):08x}.partial")
    try:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        replace_file(temporary_path, path)
    except OSError as error:
        if error.errno in _DISK_FULL_ERRNOS:  # an error from write() has no file name
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def write_text_atomically(path: Path, encoding: str = "utf-8") -> Iterator[TextIO]:
    with write_atomically(path) as file:
        stream = io.TextIOWrapper(file, encoding, "backslashreplace", newline="")
        yield stream
        stream.detach()  # flushes the stream without closing the file
