"""Import the points of CoralNet, CoralNet-Toolbox and CPCe into a survey."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np

from ...errors import InputError
from ...fileio.paths import make_absolute, walk_files
from ...formatting import format_count, format_names
from ...geometry import AnnotationArea
from ...labels.file_index import make_key, split_path
from ...labels.formats import coralnet, cpce
from ...labels.formats.point_lists import (
    PointFile,
    PointList,
    describe_skipped_points,
    locate_points,
)
from ...labels.unknown_formats import reject_eventmeasure_exports
from ...media.images import read_orientation
from ..annotations import Point, sanitize_class_name
from ..inputs import get_image_name
from ..results import Results
from ..store import File, Frame
from .points import get_frame_points

_TABLE_SUFFIXES = ".csv", ".tsv", ".txt", ".xlsx"
_MAX_AREA_DIFFERENCE = 5  # percent of a side, between the annotation area and the points' span

_Image = tuple[File, Frame]


def import_points(sources: Sequence[Path], results: Results, reviewer: str) -> list[str]:
    """Commit the new and changed points of ``sources`` as one change, and return notes."""
    files = {path: file for source in sources for path, file in _read_files(source).items()}
    lists_by_image, unknown_names = _match_images(files, results)
    source_names = format_names([source.name for source in sources])
    if not lists_by_image:
        example = f", such as {unknown_names[0]}," if unknown_names else ""
        raise InputError(
            f"none of the images{example} that {source_names} labels is in this survey. "
            "A point names a photo by its file name"
        )
    notes, points, positions, unchanged_count = describe_skipped_points(files), [], [], 0
    for file, frame, lists in lists_by_image:
        key = results.annotations.get_key(file, frame.index)
        current = get_frame_points(results, file, frame.index)
        for (row, column), name in _locate_points(results, file, frame, lists).items():
            positions.append(((column + 0.5) / frame.width, (row + 0.5) / frame.height))
            if (row, column) in current and current[row, column][1].name == name:
                unchanged_count += 1
            else:
                points.append(Point(key, row, column, name))
    if unknown_names:
        notes.append(f"These images are not in the survey: {format_names(unknown_names)}")
    summary = f"imported {format_count(len(points), 'point')} from {source_names}"
    if points:
        span = AnnotationArea.from_points(np.array(positions))
        notes += _reconcile_area(results, span, [image[:2] for image in lists_by_image])
        results.annotations.add_change(reviewer, summary, points)
    suffix = f". The survey already had {unchanged_count:,}" if unchanged_count else ""
    return [f"{note}." for note in [f"I{summary[1:]}{suffix}", *notes]]


def _read_files(source: Path) -> dict[Path, PointFile]:
    """Read a file, or the CPCe files under a directory, or else its tables of points."""
    if not (source := make_absolute(source)).exists():
        raise FileNotFoundError(f"{source} does not exist")
    paths = list(walk_files(source, lambda *_: ())) if source.is_dir() else [source]
    files = {path: cpce.read_file(path) for path in paths if path.suffix.lower() == cpce.SUFFIX}
    if not files:
        tables = (path for path in paths if path.suffix.lower() in _TABLE_SUFFIXES)
        files = {path: file for path in tables if (file := coralnet.read_file(path))}
    if not files:
        reject_eventmeasure_exports(paths)
        raise InputError(
            f"{source} has no points. Expected CPCe's .cpc files, or a CSV or .xlsx table with "
            "the columns Name, Row, Column and Label"
        )
    if not any(file.lists for file in files.values()):
        raise InputError(f"{source} has no point that a person has labelled")
    return files


def _match_images(
    files: dict[Path, PointFile], results: Results
) -> tuple[list[tuple[File, Frame, list[PointList]]], list[str]]:
    """Return each image with its lists of points, and the names that match no image."""
    by_stem: dict[str, list[tuple[list[str], _Image]]] = defaultdict(list)
    for file in results.files:
        directory = results.locations.get_path(file).parent
        for frame in results.iterate_frame_metadata(file):
            # A frame of a video has the name under which --save-frames exports it.
            name = get_image_name(file, frame.index) if file.is_multi_frame else file.name
            parts = PurePosixPath(name).parts[-2 if file.is_multi_frame else -1 :]
            keys = _to_keys([*directory.parts, *parts])
            by_stem[_get_stem(keys[0])].append((keys, (file, frame)))

    matches: dict[tuple[File, int], tuple[File, Frame, list[PointList]]] = {}
    unknown_names = []
    for item in (item for file in files.values() for item in file.lists):
        named = _to_keys(split_path(item.image_name) or [""])
        directory_keys, ranked = _to_keys(item.label_file.parent.parts), []
        for keys, image in by_stem.get(_get_stem(named[0]), ()):
            # A photo beside its .cpc file takes precedence over the path from another computer.
            is_beside = keys[1:] == directory_keys
            is_sibling = is_beside and item.extent is not None
            ranked.append(((is_sibling, _count_common(keys, named), is_beside), image))
        best_rank = max((rank for rank, _ in ranked), default=None)
        best = [image for rank, image in ranked if rank == best_rank]
        if len(best) > 1:
            raise InputError(
                f"{item.image_name} in {item.label_file} matches both {best[0][0].name} and "
                f"{best[1][0].name}: add its directory to the name"
            )
        if not best:
            unknown_names.append(item.image_name)
        for file, frame in best:
            matches.setdefault((file, frame.index), (file, frame, []))[2].append(item)
    return list(matches.values()), unknown_names


def _to_keys(parts: Sequence[str]) -> list[str]:
    """Return the lookup keys of a path's components, from its file name upwards."""
    return [make_key(part) for part in reversed(parts)]


def _get_stem(name: str) -> str:
    stem, _, suffix = name.rpartition(".")
    return stem if stem and suffix.isalpha() else name


def _count_common(first: list[str], second: list[str]) -> tuple[int, bool]:
    """Return how many parent directories two paths share, and whether their suffixes are equal."""
    differences = (a != b for a, b in zip(first[1:], second[1:], strict=False))
    count = next((index for index, differs in enumerate(differences) if differs), len(second) - 1)
    return count, first[0] == second[0]


def _locate_points(
    results: Results, file: File, frame: Frame, lists: list[PointList]
) -> dict[tuple[int, int], str]:
    try:
        orientation = 1
        if not file.is_multi_frame:
            if (path := results.locations.find_path(file)) is None:
                raise InputError(
                    "is not at its recorded path, and its EXIF orientation is needed to position "
                    "its points. Run `undersea predict` on it to find it again"
                )
            orientation = read_orientation(path)
        points, problems = locate_points(lists, (frame.height, frame.width), orientation)
        if problems:
            raise InputError(problems[0])
    except InputError as error:
        raise InputError(f"{file.name} {error}. No point was imported") from error
    return {pixel: sanitize_class_name(name) for pixel, name in points.items()}


def _reconcile_area(results: Results, span: AnnotationArea, images: list[_Image]) -> list[str]:
    """Make ``span`` the annotation area if there is none: points say nothing of the rest."""
    if span.is_whole_image:
        return []
    areas = [results.geometry.get_area(*image) for image in images]
    if not any(areas):
        settings = replace(results.settings, annotation_area=list(span))
        results.store.save_metadata(settings, results.model)
        return [f"The points span {span} percent of the images, which is now the annotation area"]
    margins = np.subtract(span, [area or AnnotationArea() for area in areas]) * (1, 1, -1, -1)
    if margins.max() > _MAX_AREA_DIFFERENCE:
        return [
            f"The points span less than the annotation area, so they cannot correct all of it. "
            f"Set --annotation-area {span}"
        ]
    return []
