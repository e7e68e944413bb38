"""Match the rows of a sheet with a survey's files, and store the result."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ...errors import InputError
from ...fileio.csv_tables import is_missing_value
from ...fileio.paths import make_absolute, normalize_path, remove_private_directories
from ..inputs import Locations, get_named_files
from ..inputs.copies import CopyDetector
from ..options import Settings
from ..store import File, FileType, Store
from .cameras import AmbiguousCamerasError, ListedRecording, split_cameras
from .clocks import compute_layout
from .directory_checks import (
    VideoOwners,
    index_video_owners,
    reject_ambiguous_pause,
    reject_leftover_recordings,
)
from .recordings import Recording, group_recordings
from .sheet import Sheet, SheetEntry, SheetRow
from .sheet_times import check_against_footage

_MAX_LISTED_ERRORS = 20
_CAMERA_ADVICE = (
    "Give each of these videos its own row. If they are side by side, give the rows different "
    "names in a column `camera`, with the camera to analyse first. If they follow each other, "
    "number the rows in a column `chapter`"
)

_Rows = dict[File, SheetRow]  # a deployment's files in order, each with the row that lists it


def apply_sheet(store: Store, locations: Locations, sheet: Sheet, settings: Settings) -> None:
    """Store the sheet's deployments, each with the ids of its files in order.

    Raises:
        InputError: if the cameras or the times of a deployment are ambiguous.
    """
    files = [file for file in get_named_files(store) if file.kind != FileType.OTHER]
    previous_matches = (store.get_property("sheet") or {}).get("matches", {})
    matcher = _PathMatcher(files, locations, make_absolute(sheet.path).parent, previous_matches)
    assignments = list(map(matcher.match_entry, sheet.entries))
    videos = [file for file in files if file.is_video]
    owners = index_video_owners(zip((it.name for it in sheet.entries), assignments, strict=True))
    entries, errors, advice = [], [], ""
    for entry, rows, recordings in zip(
        sheet.entries, assignments, _add_chapters(assignments, videos), strict=True
    ):
        try:
            entries.append(_resolve_entry(entry, rows, recordings, owners, settings))
        except ValueError as error:
            errors.append(f"\n  {entry.name} (row {entry.rows[0].number}): {error}")
            advice = f"\n{_CAMERA_ADVICE}" if isinstance(error, AmbiguousCamerasError) else advice
    if errors:
        omitted_count = len(errors) - _MAX_LISTED_ERRORS
        errors[_MAX_LISTED_ERRORS:] = [f"\n  and {omitted_count} more"] * (omitted_count > 0)
        raise InputError(f"{sheet.path} is ambiguous:{''.join(errors)}{advice}")
    stored = {"name": sheet.path.stem, "columns": sheet.columns, "entries": entries}
    store.set_property(
        "sheet", stored | {"matches": matcher.matches, "unmatched": matcher.unmatched}
    )
    locations.sheet_path = make_absolute(sheet.path)


def describe_unmatched_paths(store: Store) -> Iterator[tuple[str, str]]:
    """Yield each path of the stored sheet that matches no file, with a description."""
    for entry in (store.get_property("sheet") or {}).get("unmatched", ()):
        template = "matches no footage, though row {row} of the sheet gives it to {deployment}"
        yield entry["path"], template.format(**entry)


def remove_private_sheet_paths(store: Store) -> None:
    """Remove the paths such as ~/cards or C:/Users/al, which release 0.2.0 stored in full."""
    if (sheet := store.get_property("sheet")) is None:
        return
    for entry in sheet["unmatched"]:
        entry["path"] = remove_private_directories(entry["path"])
    matches = {}
    for key, file_ids in sheet["matches"].items():
        names = (entry["name"] for entry in sheet["entries"] if key.startswith(f"{entry['name']}/"))
        name = max(names, key=len)
        matches[f"{name}/{remove_private_directories(key.removeprefix(f'{name}/'))}"] = file_ids
    store.connection.execute("PRAGMA secure_delete = ON")  # overwrites the previous text
    store.set_property("sheet", sheet | {"matches": matches})


class _PathMatcher:
    """Finds the files that each row names. A path that matched before keeps files that moved."""

    def __init__(
        self,
        files: Sequence[File],
        locations: Locations,
        directory: Path,
        previous_matches: dict[str, list[int]],
    ) -> None:
        self.matches: dict[str, list[int]] = {}
        self.unmatched: list[dict[str, object]] = []
        self._directory, self._previous_matches = directory, previous_matches
        self._by_id = {file.id: file for file in files}
        self._by_ancestor: dict[str, list[File]] = defaultdict(list)
        for file in files:
            path = locations.get_path(file)
            resolved = path.resolve()
            ancestors = path, *path.parents, resolved, *resolved.parents
            for ancestor in set(map(normalize_path, ancestors)):
                self._by_ancestor[ancestor].append(file)

    def match_entry(self, entry: SheetEntry) -> _Rows:
        rows: _Rows = {}
        for row in entry.rows:
            path = make_absolute(self._directory / Path(row.path.replace("\\", "/")).expanduser())
            shareable_path = remove_private_directories(row.path)
            key = f"{entry.name}/{shareable_path}"
            previous_ids = self._previous_matches.get(key, ())
            files = (
                self._by_ancestor.get(normalize_path(path))
                or self._by_ancestor.get(normalize_path(path.resolve()))
                or [self._by_id[file_id] for file_id in previous_ids if file_id in self._by_id]
            )
            self.matches.setdefault(key, []).extend(file.id for file in files)
            if not files:
                self.unmatched.append(
                    {"path": shareable_path, "row": row.number, "deployment": entry.name}
                )
            # A video camera's stills have no position on the deployment's timeline.
            for file in [file for file in files if file.is_video] or files:
                rows.setdefault(file, row)
        return rows


def _add_chapters(assignments: Sequence[_Rows], videos: Iterable[File]) -> list[list[Recording]]:
    """Return each deployment's recordings. An unlisted chapter joins those of the previous one."""
    owners = defaultdict(set)  # by file, indices into `assignments`
    for index, rows in enumerate(assignments):
        for file in rows:
            owners[file].add(index)
    recordings: list[list[Recording]] = [[] for _ in assignments]
    for recording in group_recordings(videos):
        parts = defaultdict(list)
        latest_owners = next((owners[file] for file in recording if owners[file]), set())
        for file in recording:
            for index in (latest_owners := owners[file] or latest_owners):
                parts[index].append(file)
        for index, part in parts.items():
            recordings[index] += _split_where_sheet_disagrees(part, assignments[index])
    return recordings


def _split_where_sheet_disagrees(recording: Recording, rows: _Rows) -> list[Recording]:
    """Start a new recording wherever the rows give another camera or chapter."""
    parts: list[Recording] = [[]]
    previous_key = None
    for file in recording:
        if file in rows:
            key = rows[file].camera, rows[file].chapter
            parts += [[]] if previous_key not in (None, key) else []
            previous_key = key
        parts[-1].append(file)
    return parts


def _resolve_entry(
    entry: SheetEntry,
    rows: _Rows,
    recordings: Sequence[Recording],
    owners: VideoOwners,
    settings: Settings,
) -> dict[str, Any]:
    """Return the stored form of a deployment, or raise ``ValueError`` if it is ambiguous."""
    listed = [_describe_recording(item, rows) for item in CopyDetector().remove_copies(recordings)]
    reject_leftover_recordings(entry.name, listed, owners)
    has_span = bool(entry.times or settings.start or settings.end)
    videos, *other_cameras = split_cameras(listed, has_span) or [[]]
    uses_clocks = all(item.chapter is None for item in listed)
    if (layout := compute_layout(videos, uses_clocks)).duration:
        check_against_footage(entry.times.get("start"), entry.times.get("end"), layout.duration)
    is_first_file_named = any(item.is_named and item.files[0] is videos[0] for item in listed)
    if not is_first_file_named:
        start = settings.start if entry.start is None else entry.start
        reject_ambiguous_pause(layout, start, settings.end if entry.end is None else entry.end)

    photos = [file for file in rows if not file.is_video]
    unused_rows = {rows[file].number for camera in other_cameras for file in camera if file in rows}
    video_rows = {rows[file].number for file in videos if file in rows}
    used_rows = [row for row in entry.rows if row.number not in unused_rows - video_rows]
    values, varying_columns = _merge_values(used_rows, video_rows)
    return {
        "name": entry.name,
        "start": entry.start,
        "end": entry.end,
        "values": values,
        "files": [file.id for file in (*videos, *photos)],
        "other_cameras": [[file.id for file in camera] for camera in other_cameras],
        "uses_clocks": uses_clocks,
        "is_first_file_named": is_first_file_named,
        "file_values": {
            file.id: {key: row.values.get(key, "") for key in varying_columns}
            for file, row in rows.items()
            if varying_columns
        },
    }


def _describe_recording(recording: Recording, rows: _Rows) -> ListedRecording:
    file = next(file for file in recording if file in rows)
    row = rows[file]
    is_named = normalize_path(row.path).endswith(normalize_path(Path(file.name).name))
    return ListedRecording(recording, row.number, row.camera, row.chapter, is_named)


def _merge_values(
    rows: Sequence[SheetRow], video_rows: set[int]
) -> tuple[dict[str, str], list[str]]:
    """Return the values that ``rows`` agree on, and the columns that differ between photos.

    The rows of one camera must agree, since a difference suggests two deployments with one name.
    """
    values: dict[str, str] = {}
    video_values: dict[str, str] = {}
    varying_columns = set()
    for row in rows:
        for key, text in row.values.items():
            if is_missing_value(values.setdefault(key, text)):
                values[key] = text
            if is_missing_value(text):
                continue
            if row.number in video_rows and video_values.setdefault(key, text) != text:
                raise ValueError(
                    f"row {row.number} has the {key} {text}, but an earlier row of the same "
                    f"deployment has {video_values[key]}"
                )
            if values[key] != text:
                varying_columns.add(key)
    shared_values = {key: text for key, text in values.items() if key not in varying_columns}
    return shared_values, sorted(varying_columns)
