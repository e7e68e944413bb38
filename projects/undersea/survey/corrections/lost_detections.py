"""Recognize the detections that a file lost by truncation or a score filter, not by an edit.

Both remove every detection from one end of some order, which a person's deletions rarely do.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

MAX_UNCHECKED_DELETIONS = 2  # so few detections or whole tracks are always plausible edits
_MAX_P_VALUE = 0.01


class ExportedDetection(NamedTuple):
    """A detection that an edited file had when it was exported."""

    track: object  # hashable, and unique to a detection that has no track
    score: float
    is_missing: bool


def find_loss_cause(detections: Sequence[ExportedDetection]) -> str | None:
    """Return why detections appear to be lost, or ``None``. ``detections`` are in frame order."""
    tracks: dict[object, list[ExportedDetection]] = defaultdict(list)
    for detection in detections:
        tracks[detection.track].append(detection)
    missing_count = sum(detection.is_missing for detection in detections)
    for cause, ordered in _generate_orders(detections, list(tracks.values())):
        run = list(takewhile(lambda detection: detection.is_missing, ordered))
        run_tracks = Counter(detection.track for detection in run)
        is_whole = all(count == len(tracks[track]) for track, count in run_tracks.items())
        if len(run_tracks if is_whole else run) <= MAX_UNCHECKED_DELETIONS:
            continue
        # The probability of this run if the deletions were at random indices.
        p_value = math.prod((missing_count - i) / (len(detections) - i) for i in range(len(run)))
        if len(run) == missing_count or p_value < _MAX_P_VALUE:
            return cause.format(count=len(run), score=max(detection.score for detection in run))
    return None


def _generate_orders(
    detections: Sequence[ExportedDetection], tracks: Sequence[list[ExportedDetection]]
) -> Iterator[tuple[str, Sequence[ExportedDetection]]]:
    """Yield each cause with the order in which it removes detections. Ties put kept ones first."""
    truncated = "It lacks the last {count} detections, so it may be incomplete"
    yield truncated, detections[::-1]
    yield truncated, [item for track in tracks for item in track][::-1]  # DIVE's order
    yield (
        "It lacks every detection with a score up to {score:g}, so it may be filtered by score",
        sorted(detections, key=lambda item: (item.score, item.is_missing)),
    )
    # DIVE filters whole tracks, by the score of their last detection.
    by_score = sorted(tracks, key=lambda track: (track[-1].score, track[-1].is_missing))
    yield (
        "It lacks the tracks with the lowest scores, so it may be filtered by score",
        [item for track in by_score for item in track],
    )
