"""Reject a row of the sheet whose directory has recordings that may not be of its deployment."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from ..store import File
from .cameras import ListedRecording
from .clocks import Layout

_FILE_ADVICE = "As the path, give the first video to analyse instead of its directory"

VideoOwners = dict[str | None, dict[str, File]]  # by fingerprint, each deployment's name and file


def index_video_owners(deployments: Iterable[tuple[str, Iterable[File]]]) -> VideoOwners:
    """Index the videos of ``deployments``, which are pairs of a name and files."""
    owners: VideoOwners = defaultdict(dict)
    for name, files in deployments:
        for file in files:
            if file.is_video and file.fingerprint and file.size:
                owners[file.fingerprint].setdefault(name, file)
    return owners


def reject_leftover_recordings(
    deployment_name: str, recordings: Sequence[ListedRecording], owners: VideoOwners
) -> None:
    """Raise if a directory has another deployment's footage too, as a card that was not erased."""
    for item in (item for item in recordings if not item.is_named):
        for name, copy in owners.get((file := item.files[0]).fingerprint, {}).items():
            has_other_footage = any(
                name not in owners.get(other.files[0].fingerprint, ())
                for other in recordings
                if other.files[0].size
            )
            if name != deployment_name and copy is not file and has_other_footage:
                raise ValueError(
                    f"{file.name} is a copy of {copy.name}, which belongs to {name}. {_FILE_ADVICE}"
                )


def reject_ambiguous_pause(layout: Layout, start: float, end: float | None) -> None:
    """Raise if the span may be the time into a later recording.

    That is so after a test clip, and if the span ends before a recording that could also hold it.
    """
    pauses = [gap for gap in layout.gaps if not gap.lacks_file]
    recording_ends = [*(gap.start for gap in pauses[1:]), layout.duration]
    for gap, recording_end in zip(pauses, recording_ends, strict=False):
        fits_both = end is not None and end <= min(gap.start, recording_end - gap.end)
        if gap.start <= start or fits_both:
            raise ValueError(
                f"the camera was stopped before {gap.file.name}, so the start may be the time into "
                f"that video or into an earlier one. {_FILE_ADVICE}"
            )
