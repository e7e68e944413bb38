"""Synchronize the store's list of files with the file system.

A file is identified by its content, so it can be touched, renamed or moved without being read
again. No result is ever deleted: those of a missing file stay in the tables, and those of an
overwritten file stay in the store, and are reported again if its content is restored.
"""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from ...media.video import read_timing
from ..store import File, FileState, FileType, Store
from .copies import make_candidate_key
from .discovery import DiscoveredFile
from .paths import Locations, escape_filename

_BLOCK_COUNT, _BLOCK_SIZE = 128, 2**17  # the bytes of a large file that its fingerprint covers
_UNCOMPRESSED_SUFFIXES = (".bmp", ".tif", ".tiff")  # their size is independent of their content


class _FileStat(NamedTuple):
    size: int
    mtime_ns: int


def compute_fingerprint(path: Path) -> str:
    """Hash all of a file of up to 16 MB, or else evenly spaced blocks from its start to its end."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        if size <= _BLOCK_COUNT * _BLOCK_SIZE:
            digest.update(file.read())
        else:
            for index in range(_BLOCK_COUNT):
                file.seek(index * (size - _BLOCK_SIZE) // (_BLOCK_COUNT - 1))
                digest.update(file.read(_BLOCK_SIZE))
    return digest.hexdigest()[:32]


def register_files(
    store: Store,
    locations: Locations,
    discovered: Sequence[DiscoveredFile],
    relocatable_ids: Collection[int],
) -> list[Path]:
    """Add the ``discovered`` files to the store, and return the paths whose content has changed.

    The caller must save ``locations`` and commit.

    Args:
        relocatable_ids: the files that a discovered copy replaces even if the original exists.
    """
    files = store.get_files()
    initial_snapshot = _make_snapshot(store)
    paths = {file: locations.get_path(file) for file in files}
    stats = {entry.path: _read_stat(entry.path) for entry in discovered}
    get_fingerprint = cache(_read_fingerprint)

    # A file keeps its path unless that path now has other content.
    by_path = {paths[file]: file for file in files if file.state != FileState.REPLACED}
    changed = []
    for path in stats.keys() & by_path.keys():
        if not _is_unchanged(by_path[path], stats[path], partial(get_fingerprint, path)):
            changed.append(by_path.pop(path))
            changed[-1].state = FileState.REPLACED
    missing = {
        file
        for file in files
        if file.state == FileState.REPLACED or not os.path.lexists(paths[file])
    }
    relocatable = {
        file for file in files if file.id in relocatable_ids and paths[file] not in stats
    }
    missing_index = _MissingFileIndex(missing | relocatable)

    for entry in discovered:
        stat = stats[entry.path]
        if (registered := by_path.get(entry.path)) is None:
            registered = missing_index.pop_match(entry, stat, partial(get_fingerprint, entry.path))
            registered = registered or File(0, 0, "", entry.kind)
            paths[registered] = entry.path
            missing.discard(registered)
        _update_file(store, registered, entry, stat)

    for file in _find_deleted_files(store, files, missing, locations):
        store.remove_file(file)
        del paths[file]
    _fingerprint_possible_copies(paths, get_fingerprint)
    _assign_inputs(store, locations, paths, {entry.path: entry.root for entry in discovered})
    for file in paths:
        store.save_file(file)
    if _make_snapshot(store) != initial_snapshot:
        store.mark_dirty()
    return sorted(
        paths[file] for file in changed if file in paths and file.state == FileState.REPLACED
    )


class _MissingFileIndex:
    """The stored files that are no longer at their paths, by size and fingerprint."""

    def __init__(self, files: Iterable[File]) -> None:
        self._files: dict[tuple[int, str | None], list[File]] = defaultdict(list)
        for file in sorted(files, key=lambda file: file.id):
            self._files[file.size, file.fingerprint].append(file)
        self._fingerprinted_sizes = {size for size, digest in self._files if digest}

    def pop_match(
        self, entry: DiscoveredFile, stat: _FileStat, get_fingerprint: Callable[[], str | None]
    ) -> File | None:
        """Remove and return the file that has moved to ``entry.path``, if there is one."""

        def has_same_name(file: File) -> bool:
            components = Path(file.path).parts
            return bool(components) and entry.path.parts[-len(components) :] == components

        def is_probable_match(file: File) -> bool:
            """Match without a fingerprint: a move keeps the mtime, and a copy keeps the name."""
            if entry.path.suffix.lower() in _UNCOMPRESSED_SUFFIXES:
                return has_same_name(file) and file.mtime_ns == stat.mtime_ns
            return has_same_name(file) or file.mtime_ns == stat.mtime_ns

        digest = get_fingerprint() if stat.size in self._fingerprinted_sizes else None
        identical = self._files[stat.size, digest] if digest else []
        candidates = identical or filter(is_probable_match, self._files[stat.size, None])
        matches = [file for file in candidates if file.kind == entry.kind]
        if (match := max(matches, key=has_same_name, default=None)) is not None:
            self._files[stat.size, match.fingerprint].remove(match)
        return match


def _update_file(store: Store, file: File, entry: DiscoveredFile, stat: _FileStat) -> None:
    if file.state == FileState.REPLACED:
        file.state = FileState.PENDING  # the pipeline then reads any frames that are not stored
    file.size, file.mtime_ns = stat
    if file.is_video and file.duration is None:
        file.duration, file.clock_start = read_timing(entry.path)
    if FileType.OTHER in (entry.kind, file.kind) and not store.count_frames(file):
        file.kind, file.problem = entry.kind, entry.skip_reason
        file.state = FileState.DONE if entry.kind == FileType.OTHER else FileState.PENDING


def _fingerprint_possible_copies(
    paths: dict[File, Path], get_fingerprint: Callable[[Path], str | None]
) -> None:
    """Fingerprint the files that may be copies of each other, so that only one is processed."""
    candidates = defaultdict(list)
    for file, path in paths.items():
        if file.kind != FileType.OTHER and file.state != FileState.REPLACED:
            candidates[make_candidate_key(file, path.name)].append(file)
    for files in candidates.values():
        for file in files if len(files) > 1 else ():
            file.fingerprint = file.fingerprint or get_fingerprint(paths[file])


def _find_deleted_files(
    store: Store, files: Sequence[File], missing: Collection[File], locations: Locations
) -> list[File]:
    """Return the ``missing`` files that have no results and are not just on an unmounted drive."""
    directory_ids = store.get_directory_ids()

    def get_source(file: File) -> tuple[int, int]:
        return (file.input_id, 0) if file.path else (0, directory_ids[file.input_id])

    def is_deleted(file: File) -> bool:
        source = get_source(file)
        if (
            file.state == FileState.REPLACED
            or file.kind == FileType.OTHER
            or source in present_sources
        ):
            return True
        root = locations.roots[file.input_id]
        is_reachable = os.path.lexists(root if file.path else root.parent)
        return source not in processed_sources and (is_reachable or not file.problem)

    present_sources = {get_source(file) for file in files if file not in missing}
    processed_sources = {get_source(file) for file in files if store.count_frames(file)}
    return [file for file in missing if not store.count_frames(file) and is_deleted(file)]


def _is_unchanged(file: File, stat: _FileStat, get_fingerprint: Callable[[], str | None]) -> bool:
    if (file.size, file.mtime_ns) == stat or file.kind == FileType.OTHER:
        return True
    # A file without a fingerprint can be compared only by its size.
    return file.size == stat.size and file.fingerprint in (None, get_fingerprint())


def _assign_inputs(
    store: Store, locations: Locations, paths: dict[File, Path], new_roots: dict[Path, Path]
) -> None:
    """Assign each file to the outermost input that contains it."""
    roots = {
        file: new_roots.get(path) or locations.roots[file.input_id] for file, path in paths.items()
    }
    for file, root in roots.items():
        old_root = locations.roots.get(file.input_id)
        has_moved = old_root and old_root != root and not os.path.lexists(old_root)
        if has_moved and paths[file] == root / file.path:
            # The files that were deleted from a moved directory belong to its new path too.
            for sibling in paths:
                if sibling.input_id == file.input_id and roots[sibling] == old_root:
                    roots[sibling], paths[sibling] = root, root / sibling.path
            locations.roots[file.input_id] = root
            store.rename_input(file.input_id, escape_filename(root.name))

    all_roots = {
        *roots.values(),
        *(locations.roots[file.input_id] for file in paths if file.input_id),
    }
    input_ids = {root: input_id for input_id, root in locations.roots.items()}
    directory_ids = store.get_directory_ids()
    by_parent = {root.parent: directory_ids[input_id] for input_id, root in locations.roots.items()}
    for file, path in paths.items():
        root = next(prefix for prefix in (*reversed(path.parents), path) if prefix in all_roots)
        if root not in input_ids:
            name = escape_filename(root.name) or "drive"
            input_ids[root] = store.add_input(name, by_parent.get(root.parent))
            by_parent.setdefault(root.parent, input_ids[root])
            locations.roots[input_ids[root]] = root
        file.input_id, file.path = input_ids[root], "/".join(path.relative_to(root).parts)


def _make_snapshot(store: Store) -> tuple[list[dict[str, object]], dict[int, str]]:
    """Return the stored files and inputs for comparison, without modification times."""
    return [vars(replace(file, mtime_ns=0)) for file in store.get_files()], store.get_input_names()


def _read_stat(path: Path) -> _FileStat:
    with suppress(OSError):  # the error is reported when the file is read
        return _FileStat((stat := path.stat()).st_size, stat.st_mtime_ns)
    return _FileStat(0, 0)


def _read_fingerprint(path: Path) -> str | None:
    with suppress(OSError):
        return compute_fingerprint(path)
    return None
