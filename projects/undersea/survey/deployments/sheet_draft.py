"""Propose the rows of a sheet for footage that no row lists."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations, pairwise
from pathlib import Path, PurePosixPath

from ...errors import InputError
from ...fileio.csv_tables import write_spreadsheet
from ...fileio.directories import iterate_copy_names
from ...fileio.paths import VIDEO_SUFFIXES, make_absolute
from ...geometry import find_connected_components
from ..inputs import Locations
from .clocks import get_interval
from .deployment import Deployment
from .file_names import have_different_views, is_view_name, make_view_sort_key, parse_name
from .recordings import strip_card_directories

_MAX_START_DIFFERENCE = 60  # seconds between the cameras of a rig, among other rigs' footage
_MAX_CAMERA_COUNT = 4  # of a rig


def group_rigs(deployments: Sequence[Deployment]) -> list[list[Deployment]]:
    """Group the recordings that appear to be the cameras of one rig, with the left one first."""
    by_directory = defaultdict(list)
    for deployment in deployments:
        key = _get_rig_directory(deployment) if deployment.videos else deployment
        by_directory[deployment.files[0].directory_id, key].append(deployment)
    rigs = []
    for members in by_directory.values():
        for component in find_connected_components(len(members), _find_camera_pairs(members)):
            cameras = [members[index] for index in component]
            if len(cameras) > _MAX_CAMERA_COUNT:
                rigs += [[camera] for camera in cameras]
            else:
                rigs.append(sorted(cameras, key=lambda it: make_view_sort_key(it.files[0].name)))
    return rigs


def write_sheet_draft(path: Path, deployments: Sequence[Deployment], locations: Locations) -> None:
    """Write a row for each recording or directory of photos. Later chapters need no row."""
    if path.suffix.lower() != ".csv":
        raise InputError(f"the sheet to write, {path}, must have the suffix .csv")
    if path.exists():
        raise InputError(f"{path} exists already: choose another name for the new sheet")
    rigs, rows = group_rigs(deployments), []
    directory_counts = Counter(_get_rig_directory(rig[0]).name for rig in rigs)
    names: set[str] = set()
    for rig in rigs:
        name = _get_rig_directory(rig[0]).name
        if not name or directory_counts[name] > 1:
            name = str(PurePosixPath(rig[0].name).with_suffix("")) if rig[0].videos else rig[0].name
        name = next(item for item in iterate_copy_names(name) if item.casefold() not in names)
        names.add(name.casefold())
        for index, camera in enumerate(rig, 1):
            for source in _list_sources(camera, locations):
                relative_path = _make_relative(source, make_absolute(path).parent)
                rows.append([name, relative_path, index if len(rig) > 1 else "", "", ""])
    write_spreadsheet(path, ["deployment", "path", "camera", "start", "end"], rows)


def _get_rig_directory(deployment: Deployment) -> PurePosixPath:
    """Return a deployment's directory without the components that name a camera or its card."""
    directory = strip_card_directories(deployment.files[0].directory_key[1])
    return PurePosixPath(*(part for part in directory.parts if not is_view_name(part)))


def _find_camera_pairs(members: Sequence[Deployment]) -> Iterator[tuple[int, int]]:
    if len(members) <= _MAX_CAMERA_COUNT:
        names = [parse_name(member.files[0].name) for member in members]
        if all(have_different_views(*pair) for pair in combinations(names, 2)):
            yield from pairwise(range(len(members)))
    intervals = sorted(
        (interval, index)
        for index, member in enumerate(members)
        if member.videos and (interval := get_interval(member.videos))
    )
    for (interval, first), (other, second) in pairwise(intervals):
        starts_together = other.start - interval.start <= _MAX_START_DIFFERENCE
        if interval.is_simultaneous(other) and (starts_together or len(members) == 2):
            yield first, second


def _list_sources(deployment: Deployment, locations: Locations) -> list[Path]:
    """Return the paths that select a deployment: its directory, if that has nothing else."""
    paths = [locations.get_path(file) for file in deployment.files]
    if deployment.videos:
        return paths[:1]
    entries = list(paths[0].parent.iterdir())
    has_other_footage = any(
        entry.is_dir() or entry.suffix.lower() in VIDEO_SUFFIXES for entry in entries
    )
    return paths if has_other_footage or not deployment.files[0].path else [paths[0].parent]


def _make_relative(path: Path, directory: Path) -> str:
    is_same_drive = path.anchor == directory.anchor
    return (Path(os.path.relpath(path, directory)) if is_same_drive else path).as_posix()
