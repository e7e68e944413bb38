"""Describe the decisions about a survey's footage that a user should check."""

from collections.abc import Iterator, Sequence

from ...formatting import format_names
from ..store import File
from .completeness import is_gap_missing_footage
from .deployment import Deployment
from .recordings import get_chapter_position
from .sheet_draft import group_rigs


def generate_deployment_notes(deployments: Sequence[Deployment], has_sheet: bool) -> Iterator[str]:
    unlisted = [deployment for deployment in deployments if deployment.values is None]
    if has_sheet and unlisted:
        yield f"No row of the sheet claims {format_names([item.name for item in unlisted])}."
    rigs = [" and ".join(item.name for item in rig) for rig in group_rigs(unlisted) if len(rig) > 1]
    if rigs:
        yield (
            f"These appear to be cameras side by side, but each is a deployment: "
            f"{format_names(rigs)}. The sheet from --write-sheet joins them."
        )
    if names := [item.files[0].name for item in deployments if item.other_cameras]:
        yield f"Of each rig with several cameras, one is analysed: {format_names(names)}."
    names = [
        item.files[0].name
        for item in deployments
        if item.start and item.is_first_file_named and get_chapter_position(item.files[0])
    ]
    if names:
        yield f"The start is counted from {format_names(names)}, which is not a first chapter."
    names = [
        gap.file.name
        for item in deployments
        for gap in item.layout.gaps
        if item.start < gap.end < item.stop and not is_gap_missing_footage(item, gap)
    ]
    if names:
        yield f"The camera was paused before {format_names(names)}."
    copies = [pair for deployment in deployments for pair in deployment.copies.items()]
    if names := [f"{original.name} and {copy.name}" for copy, original in copies]:
        yield f"These have the same content, so only the first is counted: {format_names(names)}."
    if names := [
        f"{first.name} and {second.name}" for first, second in _find_counted_duplicates(deployments)
    ]:
        yield f"These have the same content, and both are counted: {format_names(names)}."


def _find_counted_duplicates(deployments: Sequence[Deployment]) -> Iterator[tuple[File, File]]:
    """Yield the identical files that the sheet lists separately, or that are renamed photos."""
    first_files: dict[str | None, tuple[File, Deployment]] = {}
    for deployment in deployments:
        for file in (file for file in deployment.files if file.fingerprint and file.size):
            first, owner = first_files.setdefault(file.fingerprint, (file, deployment))
            is_suspect = file.is_video or first.input_id != file.input_id
            if first is not file and owner is not deployment and is_suspect:
                yield first, file
