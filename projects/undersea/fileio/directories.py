"""Select, validate and clean up output directories."""

import itertools
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from ..errors import InputError
from .paths import is_hidden_or_system_file

# The files that identify an output directory.
STORE_FILE = "survey.sqlite"  # of a survey
OLD_STORE_FILE = ".progress.sqlite"  # of a survey by release 0.1
SETTINGS_FILE = "undersea.json"  # of `undersea train`


def select_output_directory(
    requested: str | Path | None, default: str, replaceable: Collection[str] = ()
) -> Path:
    """Return the ``requested`` output directory, or else ``default`` with an unused number.

    The directory must be absent, or contain only files with ``replaceable`` names.
    """
    unused_paths = (path for path in iterate_numbered_paths(Path(default)) if not path.exists())
    directory = next(unused_paths) if requested is None else Path(requested).expanduser()
    require_empty_directory(directory, replaceable)
    return directory


def require_empty_directory(directory: Path, replaceable: Collection[str] = ()) -> None:
    names = (path.name for path in directory.iterdir()) if directory.exists() else ()
    if not all(is_hidden_or_system_file(name) or name in replaceable for name in names):
        raise InputError(f"{directory} is not empty: choose another --output")


def iterate_numbered_paths(path: Path) -> Iterator[Path]:
    """Yield ``path``, and then ``path`` with 2, 3 and so on appended."""
    yield path
    yield from (path.with_name(f"{path.name}{index}") for index in itertools.count(2))


def iterate_copy_names(stem: str, suffix: str = "") -> Iterator[str]:
    """Yield a file name, and then the names that a file manager gives to its copies."""
    yield stem + suffix
    yield from (f"{stem} ({index}){suffix}" for index in itertools.count(2))


def remove_with_empty_parents(root: Path, name: str) -> None:
    """Remove the file ``root / name`` if it exists, and the directories that become empty."""
    if (path := Path(name)).anchor or ".." in path.parts:  # `name` comes from an untrusted file
        return
    (root / path).unlink(missing_ok=True)
    with suppress(OSError):
        for directory in path.parents[:-1]:
            (root / directory).rmdir()
