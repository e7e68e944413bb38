"""Build a survey's deployments from its stored sheet, or else by recording and directory."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any, NamedTuple, Self

from ...fileio.directories import iterate_copy_names
from ..inputs.copies import CopyDetector
from ..options import Settings
from ..store import File, Store
from .clocks import Layout, compute_layout
from .recordings import group_recordings


class Span(NamedTuple):
    """The half-open range of frame indices from ``first`` to ``end``, which may be infinite."""

    first: int = 0
    end: float = math.inf

    @classmethod
    def from_seconds(cls, start: float, stop: float, fps: float) -> Self:
        """Return the span of the samples from ``start`` to ``stop`` seconds."""
        first, end = (round(max(seconds, 0) * fps, 6) for seconds in (start, stop))
        return cls(math.ceil(first), math.ceil(end) if math.isfinite(end) else end)

    def contains(self, frame_index: int) -> bool:
        return self.first <= frame_index < self.end


class Segment(NamedTuple):
    """The frames of one file that belong to a deployment."""

    file: File
    span: Span
    offset: float  # the file's start on the deployment's timeline, in seconds


@dataclass(eq=False)
class Deployment:
    """A group of files that has one row for each class in the result tables.

    Attributes:
        files: its photos, and the videos of one camera, in order. They include those outside
            ``start`` and ``stop``.
        values: the sheet's other columns, or ``None`` if it has no row.
        file_values: by file id, the columns that differ between its photos.
        other_cameras: the videos of each further camera of its rig, which are not analysed.
        copies: by each file that is not counted, the file of this deployment with its content.
        uses_clocks: whether a pause between two videos takes time on its timeline.
        is_first_file_named: whether the user named its first file, and not only a directory.
    """

    name: str
    files: list[File]
    start: float
    stop: float
    values: dict[str, str] | None = None
    segments: list[Segment] = field(default_factory=list)
    file_values: dict[int, dict[str, str]] = field(default_factory=dict)
    other_cameras: list[list[File]] = field(default_factory=list)
    copies: dict[File, File] = field(default_factory=dict)
    uses_clocks: bool = True
    is_first_file_named: bool = False

    @cached_property
    def videos(self) -> list[File]:
        return [file for file in self.files if file.is_video]

    @cached_property
    def layout(self) -> Layout:
        return compute_layout(self.videos, self.uses_clocks)

    def get_values(self, file: File) -> dict[str, str]:
        """Return the sheet's other columns for one of the deployment's files."""
        return (self.values or {}) | self.file_values.get(file.id, {})

    def iterate_unused_files(self) -> Iterator[tuple[File, str]]:
        """Yield each file that is deliberately not analysed, with the reason."""
        for camera in self.other_cameras:
            for file in camera:
                yield file, f"is from another camera of {self.name} than {self.files[0].name}"
        for copy, original in self.copies.items():
            yield copy, f"is a copy of {original.name}"


def build_deployments(store: Store, files: Sequence[File], settings: Settings) -> list[Deployment]:
    """Return the sheet's deployments, then one for each other recording or directory of photos."""
    by_id, copy_detector = {file.id: file for file in files}, CopyDetector()
    entries = (store.get_property("sheet") or {}).get("entries", ())
    deployments = [_load_entry(entry, by_id, settings) for entry in entries]
    deployments = [deployment for deployment in deployments if deployment.files]
    owners = {file: item for item in deployments for file in _iterate_members(item)}
    copy_detector.add_files(owners)

    unlisted = [file for file in files if file not in owners]
    videos = [file for file in unlisted if file.is_video]
    recordings = group_recordings(videos) if settings.joins_chapters else [[it] for it in videos]
    photo_groups = defaultdict(list)
    for (file,) in copy_detector.remove_copies([[it] for it in unlisted if not it.is_video]):
        photo_groups[file.directory_id, file.sequence_name].append(file)
    groups = [*copy_detector.remove_copies(recordings), *photo_groups.values()]

    indices = {file: index for index, file in enumerate(files)}
    input_names, names = store.get_input_names(), {item.name for item in deployments}
    for group in sorted(groups, key=lambda group: indices[group[0]]):
        name = group[0].sequence_name
        if name == ".":  # the survey's only directory, or photos that were passed individually
            is_directory = PurePosixPath(group[0].path).parts
            name = input_names[group[0].input_id] if is_directory else "photos"
        names.add(name := next(item for item in iterate_copy_names(name) if item not in names))
        deployments.append(Deployment(name, group, settings.start, settings.stop))
        deployments[-1].is_first_file_named = not group[0].path
        owners |= dict.fromkeys(group, deployments[-1])

    for copy, original in copy_detector.originals.items():
        owners[original].copies[copy] = original
    for deployment in deployments:
        deployment.segments = list(_iterate_segments(deployment, settings.fps))
    return deployments


def _load_entry(entry: dict[str, Any], by_id: Mapping[int, File], settings: Settings) -> Deployment:
    """Convert what ``apply_sheet`` stored. Release 0.2.0 stored no cameras, and used no clocks."""

    def get_files(file_ids: list[int]) -> list[File]:
        return [by_id[file_id] for file_id in file_ids if file_id in by_id]

    files, copy_detector = get_files(entry["files"]), CopyDetector()
    copy_detector.remove_copies([[file] for file in files if not file.is_video])
    return Deployment(
        entry["name"],
        [file for file in files if file not in copy_detector.originals],
        start=settings.start if entry["start"] is None else entry["start"],
        stop=settings.stop if entry["end"] is None else entry["end"],
        values=entry["values"],
        file_values={int(key): item for key, item in entry.get("file_values", {}).items()},
        other_cameras=list(filter(None, map(get_files, entry.get("other_cameras", ())))),
        copies=copy_detector.originals,
        uses_clocks=entry.get("uses_clocks", False),
        is_first_file_named=entry.get("is_first_file_named", True),
    )


def _iterate_members(deployment: Deployment) -> Iterator[File]:
    yield from deployment.files
    yield from (file for file, _ in deployment.iterate_unused_files())


def _iterate_segments(deployment: Deployment, fps: float) -> Iterator[Segment]:
    """Yield the spans of a deployment's videos between its start and stop, and all its photos."""
    offsets = iter(deployment.layout.offsets)
    for file in deployment.files:
        if not file.is_video:
            yield Segment(file, Span(), 0.0)
            continue
        offset = next(offsets)
        span = Span.from_seconds(deployment.start - offset, deployment.stop - offset, fps)
        if span.first < min(span.end, Span.from_seconds(0, file.duration or math.inf, fps).end):
            yield Segment(file, span, offset)
