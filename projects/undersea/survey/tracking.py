"""Link the detections of each animal across a video's sampled frames.

A track lets a reviewer make one decision for many frames. A fragmented track costs one more
decision, whereas an identity switch propagates a wrong label, so ambiguous links are rejected.
Samples are about half a second apart, in which a fish moves further than its length. Trackers that
match boxes by IoU fail at that rate, so this one matches by distance, size and colour.
"""

from collections import defaultdict
from collections.abc import Collection

import cv2
import numpy as np

from ..geometry import LocalMask, match_greedily
from .video_detections import VideoDetections

# Each of these three differences alone has a cost of 1, which is the limit for a link.
_MAX_DISTANCE = 2.5  # in body lengths
_MAX_LOG_SIZE_CHANGE = 1.0  # of the width or height
_MAX_COLOUR_DISTANCE = 40.0  # in 8-bit Lab
_MIN_COST_MARGIN = 0.1  # between a link and the second-best candidate
_MAX_GAP = 1.1  # seconds without a detection, after which a track ends
_GAP_COST = 0.15  # per skipped frame
_CONFIDENT_SCORE = 0.35  # lower scores are matched second, so they cannot displace a confident one
_MIN_RESPONSE = 0.2  # of a phase correlation, for its shift to be used


def link_tracks(video: VideoDetections, fps: float) -> np.ndarray:
    """Return the track id of each detection, from 1."""
    track_ids, track_count = np.zeros(len(video.ids), int), 0
    link_costs, max_gap = _LinkCosts(video), max(_MAX_GAP * fps, 1)
    track_ends = np.zeros(0, int)  # the row of the last detection of each active track
    for frame in video.frames:
        track_ends = track_ends[frame.frame_index - video.frame_indices[track_ends] <= max_gap]
        link_costs.centres[track_ends] += complex(*frame.shift)
        rows = np.arange(frame.rows.start, frame.rows.stop)
        is_confident = video.scores[frame.rows] >= _CONFIDENT_SCORE
        groups = [group for group in (rows[is_confident], rows[~is_confident]) if len(group)]
        for group in groups:
            linked, previous = _select_links(link_costs.compute_matrix(group, track_ends))
            track_ids[group[linked]] = track_ids[track_ends[previous]]
            track_ends = np.delete(track_ends, previous)
            unlinked = group[track_ids[group] == 0]
            track_ids[unlinked] = track_count + 1 + np.arange(len(unlinked))
            track_count += len(unlinked)
        track_ends = np.concatenate([track_ends, *groups])
    return track_ids


def relabel_by_track_vote(
    video: VideoDetections, track_ids: np.ndarray, species: Collection[int]
) -> np.ndarray:
    """Return the labels, with those in ``species`` replaced by the majority of their track.

    Votes are weighted by score and size.
    """
    is_voter = np.isin(video.labels, list(species))
    weights = video.model_scores * video.areas**0.5
    votes: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    columns = (column[is_voter].tolist() for column in (track_ids, video.labels, weights))
    for track_id, label, weight in zip(*columns, strict=True):
        votes[track_id][label] += weight
    majorities = {track_id: max(tally, key=tally.__getitem__) for track_id, tally in votes.items()}
    labels = video.labels.copy()
    labels[is_voter] = [majorities[track_id] for track_id in track_ids[is_voter].tolist()]
    return labels


def estimate_camera_shift(
    previous: np.ndarray, current: np.ndarray, image_width: int
) -> tuple[float, float]:
    """Return the scene's translation between two thumbnails, in pixels of the full image."""
    if previous.shape != current.shape or min(current.shape) < 16:
        return 0.0, 0.0
    first, second = (cv2.pyrDown(image).astype(np.float32) for image in (previous, current))
    window = cv2.createHanningWindow(first.shape[::-1], cv2.CV_32F)
    (x, y), response = cv2.phaseCorrelate(first, second, window)
    scale = image_width / first.shape[1] * (response >= _MIN_RESPONSE)
    return round(x * scale, 1), round(y * scale, 1)


def compute_mean_colour(image: np.ndarray, mask: LocalMask) -> int:
    """Return the mean colour within ``mask`` in Lab, packed as one byte per channel."""
    mean = cv2.mean(image[mask.window.to_slices()], mask.pixels.astype(np.uint8))[:3]
    return int.from_bytes(cv2.cvtColor(np.array([[mean]], np.uint8), cv2.COLOR_BGR2Lab).tobytes())


class _LinkCosts:
    """The costs of links between a video's detections.

    Attributes:
        centres: as complex numbers. The caller adds the camera's motion since each was detected.
    """

    def __init__(self, video: VideoDetections) -> None:
        sizes = video.compute_sizes()
        self.centres, self._lengths, self._video = video.compute_centres(), sizes.max(1), video
        self._appearances = np.hstack(
            [np.log(sizes) / _MAX_LOG_SIZE_CHANGE, video.colours / _MAX_COLOUR_DISTANCE]
        )

    def compute_matrix(self, current: np.ndarray, previous: np.ndarray) -> np.ndarray:
        """Return the cost of each pair of rows. It is infinite if it cannot affect any link."""
        lengths = (self._lengths[current, None] + self._lengths[previous]) / 2
        distances = abs(self.centres[current, None] - self.centres[previous])
        distances /= lengths * _MAX_DISTANCE
        labels, frame_indices = self._video.parent_labels, self._video.frame_indices
        is_candidate = distances <= 1 + _MIN_COST_MARGIN
        is_candidate &= labels[current, None] == labels[previous]
        rows, columns = pairs = is_candidate.nonzero()
        later, earlier = current[rows], previous[columns]
        changes = self._appearances[later] - self._appearances[earlier]
        gap_costs = _GAP_COST * (frame_indices[later] - frame_indices[earlier] - 1)
        costs = np.full(distances.shape, np.inf)
        costs[pairs] = np.sqrt(distances[pairs] ** 2 + (changes**2).sum(1)) + gap_costs
        return costs


def _select_links(costs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and the columns of the unambiguous matches. It overwrites ``costs``."""
    rows, columns = np.array(match_greedily(-costs, min_similarity=-1), int).reshape(-1, 2).T
    min_rival_costs = costs[rows, columns] + _MIN_COST_MARGIN
    costs[rows, columns] = np.inf
    rival_costs = np.minimum(
        costs.min(1, initial=np.inf)[rows], costs.min(0, initial=np.inf)[columns]
    )
    is_link = min_rival_costs <= rival_costs
    # The row and the column of a cheaper link are no rivals, which may resolve an ambiguity.
    start = 0
    for index in np.flatnonzero(~is_link).tolist():
        cheaper = start + is_link[start:index].nonzero()[0]
        costs[rows[cheaper]], costs[:, columns[cheaper]], start = np.inf, np.inf, index
        rival_cost = min(costs[rows[index]].min(), costs[:, columns[index]].min())
        is_link[index] = min_rival_costs[index] <= rival_cost
    return rows[is_link], columns[is_link]
