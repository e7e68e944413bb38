"""Plan a survey from its files' metadata, without the model and without changing any survey."""

import math
import os
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..formatting import format_count, format_names, format_time
from ..media.video import VideoReader
from .deployments import Deployment, apply_sheet, build_deployments, read_sheet
from .deployments.assignment import describe_unmatched_paths
from .deployments.clocks import compute_layout
from .deployments.completeness import find_missing_footage
from .deployments.notes import generate_deployment_notes
from .deployments.sheet_draft import write_sheet_draft
from .frame_source import READ_ERRORS, EndOfFile, estimate_frame_count
from .inputs import Locations, discover_files, get_named_files, register_files
from .migration_0_1 import STORE_FILES
from .options import Options, Settings
from .store import File, FileType, create_memory_store
from .taxonomy import read_species_list

# The bundled model in float32, without tiles: see docs/performance.md.
_MODEL_CORE_SECONDS = 0.75
_TIMED_SAMPLE_COUNT = 4


@dataclass
class Plan:
    """What ``predict`` would analyse.

    Attributes:
        problems: pairs of a file's name and a reason why its deployment would be incomplete.
        core_seconds: a rough estimate of the CPU time with the bundled model.
    """

    deployments: list[Deployment]
    has_sheet: bool
    other_files: list[File]
    problems: list[tuple[str, str]]
    notes: list[str]
    image_count: int
    core_seconds: float

    def __str__(self) -> str:
        return "\n".join(self._iterate_lines())

    def _iterate_lines(self) -> Iterator[str]:
        unclaimed = [item for item in self.deployments if self.has_sheet and item.values is None]
        for deployment in self.deployments:
            if unclaimed and deployment is unclaimed[0]:
                yield "\nNo row claims the following, so each is a deployment of its own."
            yield from _describe_deployment(deployment)
        if self.other_files:
            yield f"\nNot photos or videos: {format_names([it.name for it in self.other_files])}"
        if self.problems:
            yield "\nThese cannot be read in full:"
            yield from (f"  {name} {problem}" for name, problem in self.problems)
        yield from ["", *self.notes]
        core_count = os.cpu_count() or 1
        yield (
            f"{format_count(len(self.deployments), 'deployment')}, "
            f"{format_count(self.image_count, 'image')}. With the bundled model on a CPU, expect "
            f"roughly {_format_estimate(self.core_seconds / core_count)} on this computer's "
            f"{format_count(core_count, 'core')}, and more for crowded or large images."
        )


def plan_survey(
    inputs: str | Path | Sequence[str | Path], write_sheet: str | Path | None = None, **options: Any
) -> Plan:
    """Return the plan of a new survey of ``inputs``.

    Args:
        write_sheet: a new CSV file, to write the footage that no row of a sheet lists to.
        options: see :class:`Options`.
    """
    requested = Options(**options)
    settings = Settings.from_options(requested)
    sheet = read_sheet(Path(requested.deployments).expanduser()) if requested.deployments else None
    if requested.species_list:
        read_species_list(Path(requested.species_list).expanduser())  # to report its errors now
    discovered = discover_files(inputs, STORE_FILES, requested.table_paths)
    store = create_memory_store()
    with closing(store.connection):
        locations = Locations(store)
        register_files(store, locations, discovered, ())
        if sheet is not None:
            apply_sheet(store, locations, sheet, settings)
        files = get_named_files(store)
        footage = [file for file in files if file.kind != FileType.OTHER]
        deployments = build_deployments(store, footage, settings)
        problems = list(describe_unmatched_paths(store))
    for deployment in deployments:
        problems += [(file.name, problem) for file, problem in find_missing_footage(deployment)]
    problems += _find_unreadable_videos(deployments, locations)
    notes = [*(sheet.notes if sheet else ()), *generate_deployment_notes(deployments, bool(sheet))]
    if write_sheet is not None:
        unlisted = [deployment for deployment in deployments if deployment.values is None]
        write_sheet_draft(path := Path(write_sheet).expanduser(), unlisted, locations)
        notes.append(f"Wrote {path}. Check it, fill in the times, and pass it as --deployments.")

    frame_counts: dict[File, int] = Counter()
    for deployment in deployments:
        for file, span, _ in deployment.segments:
            frame_counts[file] += estimate_frame_count(file, [span], settings.fps)
    image_count = sum(frame_counts.values())
    core_seconds = image_count * _MODEL_CORE_SECONDS
    if videos := {file: count for file, count in frame_counts.items() if file.is_video}:
        path = locations.get_path(max(videos, key=videos.__getitem__))
        core_seconds += sum(videos.values()) * _measure_decoding_seconds(path, settings.fps)
    other_files = [file for file in files if file.kind == FileType.OTHER]
    return Plan(deployments, bool(sheet), other_files, problems, notes, image_count, core_seconds)


def _find_unreadable_videos(
    deployments: Sequence[Deployment], locations: Locations
) -> Iterator[tuple[str, str]]:
    """Yield the problems that the headers of the videos show."""
    files = (segment.file for deployment in deployments for segment in deployment.segments)
    for file in dict.fromkeys(file for file in files if file.is_video):
        try:
            with VideoReader(locations.get_path(file), fps=1) as reader:
                reader.check_tracks()
        except READ_ERRORS as error:
            yield file.name, str(EndOfFile.from_error(error, file).problem)


def _measure_decoding_seconds(path: Path, fps: float) -> float:
    """Return the CPU seconds that decoding one sample of a video takes."""
    start, sample_count = time.process_time(), 0
    with suppress(EOFError, *READ_ERRORS), VideoReader(path, fps) as reader:
        reader.read(0)
        start = time.process_time()
        while sample_count < _TIMED_SAMPLE_COUNT:
            reader.read(sample_count + 1)
            sample_count += 1
    return (time.process_time() - start) / max(sample_count, 1)


def _describe_deployment(deployment: Deployment) -> Iterator[str]:
    videos, layout, parts = deployment.videos, deployment.layout, []
    if videos:
        stop = min(deployment.stop, layout.duration or math.inf)
        end = format_time(stop) if stop < math.inf else "the end"
        span = f"{format_time(deployment.start)} to {end}" if deployment.segments else "nothing"
        parts.append(f"{span} of {format_time(layout.duration)}")
    if photo_count := len(deployment.files) - len(videos):
        parts.append(format_count(photo_count, "photo"))
    yield f"{deployment.name}: {', '.join(parts)}"
    for index, camera in enumerate([videos, *deployment.other_cameras], 1):
        if deployment.other_cameras:
            yield f"  camera {index}, {'analysed' if index == 1 else 'not analysed'}"
        offsets, gaps, _ = compute_layout(camera, deployment.uses_clocks)
        gaps_by_file = {gap.file: gap for gap in gaps}
        for file, offset in zip(camera, offsets, strict=True):
            if gap := gaps_by_file.get(file):
                length = (
                    format_time(gap.end - gap.start) if gap.end > gap.start else "unknown length"
                )
                yield f"    {format_time(gap.start):>9}  (a gap of {length})"
            yield f"    {format_time(offset):>9}  {file.name}"


def _format_estimate(seconds: float) -> str:
    if seconds < 2 * 3600:
        return format_count(math.ceil(seconds / 60), "minute")
    return format_count(round(seconds / 3600), "hour")
