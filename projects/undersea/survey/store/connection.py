"""Create, lock and open a survey's store."""

import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import filelock

from ...errors import InputError
from ...fileio.directories import STORE_FILE
from .database import Store
from .migrations import FORMAT_VERSION, get_format_version, upgrade_format

_SCHEMA_PATH = Path(__file__).with_name("schema.sql")
_DISK_FULL = "the disk may be full or disconnected. Free some space, and rerun the command"
_CORRUPT = "it is corrupt. Restore it from a backup, or survey the footage again"
_ERROR_MESSAGES = {
    sqlite3.SQLITE_FULL: _DISK_FULL,
    sqlite3.SQLITE_IOERR: _DISK_FULL,
    sqlite3.SQLITE_BUSY: "another program has locked it. Close that program, and try again",
    sqlite3.SQLITE_READONLY: "it is read-only. Copy the survey to a writable directory",
    sqlite3.SQLITE_CORRUPT: _CORRUPT,
    sqlite3.SQLITE_NOTADB: _CORRUPT,
}


@contextmanager
def lock_survey(directory: Path) -> Iterator[None]:
    """Acquire the write lock of a survey. The OS releases it if the process is killed."""
    lock = filelock.FileLock(directory / ".lock", blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(
            f"another undersea command is working on {directory}: wait for it to finish, or stop it"
        ) from None
    except OSError as error:
        raise InputError(
            f"cannot write to {directory} ({error.strerror}): copy the survey to a writable "
            "directory"
        ) from error
    try:
        yield
    finally:
        lock.release()


def create_tables(connection: sqlite3.Connection) -> None:
    """Create the tables of the current format in an empty database."""
    connection.executescript(f"BEGIN; {_SCHEMA_PATH.read_text()}; COMMIT")
    upgrade_format(connection)


def create_store(directory: Path, initialize: Callable[[Store], None]) -> None:
    """Create a store atomically, with the content that ``initialize`` writes."""
    partial = directory / f".{STORE_FILE}.partial"
    for leftover in (partial, partial.with_name(f"{partial.name}-journal")):
        leftover.unlink(missing_ok=True)
    with translate_sqlite_errors(directory), closing(sqlite3.connect(partial)) as connection:
        create_tables(connection)
        initialize(store := Store(directory, connection))
        store.commit()
    partial.replace(directory / STORE_FILE)


def create_memory_store() -> Store:
    """Create an empty store that belongs to no directory."""
    create_tables(connection := sqlite3.connect(":memory:", check_same_thread=False))
    return Store(Path(os.devnull), connection)


@contextmanager
def open_store(directory: Path) -> Iterator[Store]:
    """Open a store in the current format, and commit if the block exits without an exception."""
    with _connect(directory) as connection:
        if get_format_version(connection) < FORMAT_VERSION:
            upgrade_format(connection)
        yield (store := Store(directory, connection))
        store.commit()


@contextmanager
def open_store_read_only(directory: Path) -> Iterator[Store]:
    """Open a store without modifying it. One of an older format is upgraded in a temporary copy."""
    with _connect(directory) as connection, closing(sqlite3.connect("")) as copy:
        if is_outdated := get_format_version(connection) < FORMAT_VERSION:
            connection.backup(copy)
            upgrade_format(copy)
        yield Store(directory, copy if is_outdated else connection)


@contextmanager
def _connect(directory: Path) -> Iterator[sqlite3.Connection]:
    path = directory / STORE_FILE
    if not os.path.isfile(path):  # noqa: PTH113 (never raises OSError)
        raise InputError(f"{directory} contains no survey: it has no {STORE_FILE}")
    # The default journal, unlike a write-ahead log, also works on network drives.
    with (
        translate_sqlite_errors(directory),
        closing(sqlite3.connect(path, timeout=10, check_same_thread=False)) as connection,
    ):
        if (version := get_format_version(connection)) > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {version}, but this release reads up to "
                f"{FORMAT_VERSION}: upgrade undersea"
            )
        if version < 1:
            raise InputError(f"cannot use {path}: {_CORRUPT}")
        yield connection


@contextmanager
def translate_sqlite_errors(directory: Path) -> Iterator[None]:
    """Convert an SQLite error to an ``InputError`` with the file, the cause and the fix."""
    try:
        yield
    except sqlite3.Error as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        cause = _ERROR_MESSAGES.get(code, f"it may be corrupt ({error})")
        raise InputError(f"cannot use {directory / STORE_FILE}: {cause}") from error
