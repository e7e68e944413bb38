"""Rescore each detection in a video using the neighbouring frames.

- A detection with a higher score at its position in both adjacent frames takes the lower of those.
- With a fixed camera, a detection that differs from the background gains score if an adjacent frame
  has one of similar size nearby. Otherwise it may be drifting debris, and loses score.
- One that does not differ is a static object or a resting fish. A resting fish is detected in other
  frames too, so the score is capped by the highest one at its position in those frames.

A frame's background is the median of its neighbours. A detection's *contrast* is the mean
difference from the background within its mask, divided by the median difference around the mask. It
is about 1 for a rock or a resting fish, and much higher for a swimming fish.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Protocol, TypeVar

import cv2
import numpy as np

from ..geometry import LocalMask, Window, compute_box_ious
from ..inference import ModelInfo
from ..media.transforms import downscale_image
from .options import Settings
from .video_detections import VideoDetections

_SCORE_RADIUS = 4  # frames on each side whose scores are used
_MIN_IOU = 0.3  # of two boxes at the same position
_MAX_STATIC_CONTRAST, _MIN_MOVING_CONTRAST = 1.5, 2.5
_LOGIT_BONUS, _LOGIT_PENALTY = 1.0, 1.0
_MAX_DISTANCE = 3  # of one animal between adjacent frames, in body lengths
_MAX_LENGTH_RATIO = 2  # of one animal between adjacent frames

_THUMBNAIL_SIDE, _TEXTURE_SIDE = 480, 120  # pixels at which masks, and full frames, are compared
_BACKGROUND_NEIGHBOURS = 6  # on each side of a frame, about half a second apart
_MIN_BACKGROUND_NEIGHBOURS = 4
_MIN_CORRELATION = 0.7  # of a frame's texture with its background's, for the camera to be fixed
_MAX_TEXTURE = 6  # grey levels. Clipping keeps a few bright fish from dominating the correlation.
_NOISE_LEVEL = 1.5  # grey levels


class HasThumbnail(Protocol):
    @property
    def thumbnail(self) -> np.ndarray | None: ...


T = TypeVar("T")
Item = TypeVar("Item", bound=HasThumbnail)


def is_enabled(model: ModelInfo, settings: Settings) -> bool:
    return model.object_classes > 0 and not settings.single_frames


def rescore_video(video: VideoDetections) -> np.ndarray:
    """Return the new score of each detection."""
    window_scores = _collect_window_scores(video)
    adjacent_scores = window_scores[:, [_SCORE_RADIUS - 1, _SCORE_RADIUS + 1]]
    scores = np.maximum(video.model_scores, adjacent_scores.min(1))
    is_static = video.contrasts < _MAX_STATIC_CONTRAST
    scores[is_static] = np.minimum(scores, window_scores.max(1))[is_static]
    is_moving = video.contrasts > _MIN_MOVING_CONTRAST
    odds = scores * np.exp(np.where(_has_adjacent_match(video), _LOGIT_BONUS, -_LOGIT_PENALTY))
    scores[is_moving] = (odds / (odds + 1 - scores))[is_moving]
    return scores.round(4)


def make_thumbnail(image: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(downscale_image(image, _THUMBNAIL_SIDE), cv2.COLOR_BGR2GRAY)


def get_background_radius(fps: float) -> int:
    """Return the number of samples on each side of a frame that its background depends on."""
    return _BACKGROUND_NEIGHBOURS * min(max(round(fps / 2), 1), 15)


def subtract_backgrounds(
    items: Iterable[Item], fps: float
) -> Iterator[tuple[Item, np.ndarray | None]]:
    """Yield each consecutive sample with its difference from the background, if it has one."""
    radius = get_background_radius(fps)
    for item, window in _iterate_windows(items, radius):
        neighbours = islice(window, 0, None, radius // _BACKGROUND_NEIGHBOURS)
        thumbnails = [
            neighbour.thumbnail
            for neighbour in neighbours
            if neighbour is not None and neighbour is not item
        ]
        yield item, _subtract_background(item.thumbnail, thumbnails)


def compute_contrast(mask: LocalMask, difference: np.ndarray, image_width: int) -> float:
    """Return the contrast of ``mask``. ``difference`` is at the resolution of a thumbnail."""
    scale, bounds = difference.shape[1] / image_width, Window.from_origin(0, 0, difference.shape)
    box = np.array(mask.window.box) * scale
    window = Window.from_box(box).intersect(bounds)
    margin = max(box[2:] - box[:2]) / 2 + 3
    surroundings = Window.from_box(box + margin * np.array([-1, -1, 1, 1])).intersect(bounds)
    if window is None or surroundings is None:
        return 1.0
    pixels = mask.pixels.astype(np.float32)
    weights = cv2.resize(pixels, window.shape[::-1], interpolation=cv2.INTER_AREA)
    inside = (difference[window.to_slices()] * weights).sum() / max(weights.sum(), 1e-6)
    # Unlike the mean, the median is not raised by the other fish of a school.
    return round(
        float(inside / (np.median(difference[surroundings.to_slices()]) + _NOISE_LEVEL)), 2
    )


def _iterate_windows(items: Iterable[T], radius: int) -> Iterator[tuple[T, deque[T | None]]]:
    """Yield each item with the window that is centred on it, padded with ``None`` at the ends."""
    window: deque[T | None] = deque([None] * (2 * radius), 2 * radius + 1)
    for newest in chain(items, [None] * radius):
        window.append(newest)
        if (item := window[radius]) is not None:
            yield item, window


def _has_adjacent_match(video: VideoDetections) -> np.ndarray:
    """Return, for each detection, whether one in an adjacent frame could be the same animal."""
    centres, lengths = video.compute_centres(), video.compute_sizes().max(1)
    has_match = np.zeros(len(lengths), bool)
    for frame in video.frames:
        rows, following = frame.rows, video.get_following_rows(frame, 1)
        length, next_length = lengths[rows, None], lengths[following]
        is_similar = video.parent_labels[rows, None] == video.parent_labels[following]
        is_similar &= length <= _MAX_LENGTH_RATIO * next_length
        is_similar &= next_length <= _MAX_LENGTH_RATIO * length
        distances = abs(centres[rows, None] - centres[following])
        has_match[rows] |= (is_similar & (distances <= _MAX_DISTANCE * length)).any(1)
        has_match[following] |= (is_similar & (distances <= _MAX_DISTANCE * next_length)).any(0)
    return has_match


def _collect_window_scores(video: VideoDetections) -> np.ndarray:
    """Return the highest score at each detection's position (row) in each other frame (column)."""
    scores = np.zeros((len(video.boxes), 2 * _SCORE_RADIUS + 1))
    for frame in video.frames:
        rows, following = frame.rows, video.get_following_rows(frame, _SCORE_RADIUS)
        is_match = compute_box_ious(video.boxes[rows], video.boxes[following]) >= _MIN_IOU
        is_match &= video.parent_labels[rows, None] == video.parent_labels[following]
        row_offsets, following_offsets = is_match.nonzero()
        earlier, later = rows.start + row_offsets, following.start + following_offsets
        steps = video.frame_indices[later] - frame.frame_index
        np.maximum.at(scores, (earlier, _SCORE_RADIUS + steps), video.model_scores[later])
        np.maximum.at(scores, (later, _SCORE_RADIUS - steps), video.model_scores[earlier])
    return scores


def _subtract_background(
    thumbnail: np.ndarray | None, neighbours: Sequence[np.ndarray | None]
) -> np.ndarray | None:
    """Return the absolute difference from the median of ``neighbours``, if the camera is fixed."""
    if thumbnail is None:
        return None
    images = [image for image in neighbours if image is not None and image.shape == thumbnail.shape]
    if len(images) < _MIN_BACKGROUND_NEIGHBOURS:
        return None
    background = _compute_median(images)
    texture, background_texture = _extract_texture(thumbnail), _extract_texture(background)
    norms = np.sqrt((texture**2).sum() * (background_texture**2).sum())
    is_fixed = (texture * background_texture).sum() > _MIN_CORRELATION * norms
    return cv2.absdiff(thumbnail, background) if is_fixed else None


def _compute_median(images: list[np.ndarray]) -> np.ndarray:
    """Return the upper median of each pixel, twenty times faster than ``np.median``."""
    images = list(images)
    for _ in range((len(images) + 1) // 2):  # each pass removes the largest remaining value
        largest = images.pop()
        for index, image in enumerate(images):
            images[index], largest = np.minimum(image, largest), np.maximum(image, largest)
    return largest


def _extract_texture(thumbnail: np.ndarray) -> np.ndarray:
    resized = downscale_image(thumbnail, _TEXTURE_SIDE).astype(np.float32)
    return (resized - cv2.blur(resized, (7, 7))).clip(-_MAX_TEXTURE, _MAX_TEXTURE)
