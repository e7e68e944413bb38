"""Assign the model's tracks to the animals of a video frame that lies between two samples."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ...geometry import Box, compute_box_ious, match_greedily
from ..store import Frame
from .replay import MIN_MATCH_IOU, Animal


def link_tracks(animals: Sequence[Animal], samples: Sequence[Frame], frame_index: float) -> None:
    """Give each animal without a track the best matching track of the adjacent ``samples``.

    Annotations store none of the model's track ids. Without this link, naming or deleting a track
    would skip this frame, which would then still confirm the previous name.
    """
    boxes_by_track: dict[int, list[Box]] = defaultdict(list)
    for detection in (item for frame in samples for item in frame.detections):
        if detection.track is not None:
            boxes_by_track[detection.track].append(detection.box)
    unlinked = [animal for animal in animals if animal.detection.track is None]
    if not (unlinked and boxes_by_track):
        return
    first, last = (np.array([boxes[i] for boxes in boxes_by_track.values()]) for i in (0, -1))
    boxes, tracks = [animal.detection.box for animal in unlinked], list(boxes_by_track)
    # The page interpolates a track only if both samples count it, and else copies its one box.
    candidates = first, first + frame_index % 1 * (last - first), last
    ious = np.max([compute_box_ious(boxes, candidate) for candidate in candidates], axis=0)
    for row, column in match_greedily(ious, MIN_MATCH_IOU):
        unlinked[row].detection = unlinked[row].detection._replace(track=tracks[column])
