"""Find the parts of a deployment's requested span for which there is no footage."""

import math
from collections.abc import Iterator

from ...formatting import format_time
from ..store import File
from .clocks import Gap, compute_layout
from .deployment import Deployment
from .recordings import get_chapter_position

_END_TOLERANCE = 1  # seconds by which the footage may end before the requested end
_MIN_CAMERA_RATIO = 0.9  # of the analysed camera's duration to another's, without a requested end


def find_missing_footage(deployment: Deployment) -> Iterator[tuple[File, str]]:
    """Yield each problem with a deployment's timeline, with the video that it is reported for."""
    if not deployment.videos:
        return
    name, layout = deployment.name, deployment.layout
    first, last = deployment.videos[0], deployment.videos[-1]
    if not deployment.segments:
        cause = f"has no frame to sample from {format_time(deployment.start)} on"
        yield first, f"{cause}: {name} lasts {format_time(layout.duration)}"
        return
    if get_chapter_position(first) and not deployment.is_first_file_named:
        yield first, "follows a chapter that is missing, so its times are too early"
    for gap in layout.gaps:
        if is_gap_missing_footage(deployment, gap):
            yield gap.file, _describe_gap(gap)
    if not last.duration:  # the reader reports if such a video ends early
        return
    ending = f"is the last video of {name}, and ends at {format_time(layout.duration)}"
    if layout.duration + _END_TOLERANCE < deployment.stop < math.inf:
        yield last, f"{ending}, before the requested end at {format_time(deployment.stop)}"
    for camera in deployment.other_cameras if deployment.stop == math.inf else ():
        if layout.duration < _MIN_CAMERA_RATIO * (duration := compute_layout(camera).duration):
            cause = f"the camera of {camera[0].name} ends at {format_time(duration)}"
            yield last, f"{ending}, but {cause}: list that camera first, or give an end"


def is_gap_missing_footage(deployment: Deployment, gap: Gap) -> bool:
    """Return whether ``gap`` is a defect. A pause between recordings is one only within a span."""
    if gap.start >= deployment.stop:
        return False
    if gap.start == gap.end:  # all later times are wrong
        return True
    return gap.end > deployment.start and (gap.lacks_file or _has_span(deployment))


def _has_span(deployment: Deployment) -> bool:
    return deployment.start > 0 or deployment.stop < math.inf


def _describe_gap(gap: Gap) -> str:
    if gap.start == gap.end:
        return "follows a chapter that is missing, so its times are too early"
    cause = "a chapter that is missing" if gap.lacks_file else "a pause"
    return f"follows {cause}: no footage from {format_time(gap.start)} to {format_time(gap.end)}"
