"""Recognise the copies of a file, such as those on a memory card and in its backup."""

import re
from collections.abc import Hashable, Iterable, Sequence
from pathlib import PurePosixPath

from ..store import File, FileState

# What file managers add to a name: "Copy of a", "a - Copy", "a - Kopie (2)", "a copy 2", "a (1)".
_COPY_AFFIX = re.compile(r"^copy of |( - \w+| copy( \d+)?)?( ?\(\d+\))?$")


class CopyDetector:
    """Finds the files that have the content of one that it has seen.

    Attributes:
        originals: by each copy that was found, the file that is counted instead.
    """

    def __init__(self) -> None:
        self.originals: dict[File, File] = {}
        self._files: dict[Hashable, File] = {}

    def add_files(self, files: Iterable[File]) -> None:
        for file in files:
            self._files.setdefault(_make_content_key(file), file)

    def remove_copies(self, groups: Sequence[list[File]]) -> list[list[File]]:
        """Return the recordings or single photos of ``groups`` that have new content, in order."""
        for group in sorted(groups, key=_make_preference_key):
            if all(_make_content_key(file) in self._files for file in group):
                self.originals |= {file: self._files[_make_content_key(file)] for file in group}
            else:
                self.add_files(group)
        return [group for group in groups if group[0] not in self.originals]


def make_candidate_key(file: File, name: str) -> Hashable:
    """Return a key that a file shares with its copies, and that needs no fingerprint.

    Videos are often renamed after their deployment. A photo's copy must have its name, since all
    uncompressed photos have the same size, and would otherwise have to be read for every plan.
    """
    if file.is_video:
        return file.size, file.duration
    return file.size, _COPY_AFFIX.sub("", PurePosixPath(name).stem.casefold())


def _make_content_key(file: File) -> Hashable:
    if not (file.fingerprint and file.size):
        return file
    return file.fingerprint, make_candidate_key(file, file.name)


def _make_preference_key(group: list[File]) -> tuple[int, bool, int, str]:
    """Prefer a complete recording, then one that has been processed, then the shortest name."""
    return -len(group), group[0].state != FileState.DONE, len(group[0].name), group[0].name
