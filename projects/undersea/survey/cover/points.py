"""Collect a survey's labelled points, with the model's classes at them."""

from collections.abc import Iterator
from contextlib import closing
from enum import StrEnum
from functools import cache
from typing import NamedTuple

from ...geometry import Window
from ...media.duplicates import compute_signature, decode_hashes, has_matching_hash
from ..annotations import Change, Point
from ..frame_cache import FrameCache
from ..results import Results
from ..store import File

_TRAINING_FRAMES_PROPERTY = "point_training_frames"

Pixel = tuple[int, int]  # row and column


class PointStatus(StrEnum):
    USED = "used"
    TRAINED_ON = "the model was trained on it"
    OUTSIDE = "outside the annotation area"
    SMALLER_AREA = "drawn from a smaller annotation area"
    NO_DATA = "on a pixel without data"


class CheckedPoint(NamedTuple):
    point: Point
    change: Change
    model_labels: list[int]
    status: PointStatus


class PointIndex:
    """Compares points with the model, and caches its classes at them."""

    def __init__(self, results: Results) -> None:
        self._results, self._training_frames = results, _load_training_frames(results)
        self._get_window = cache(self._load_window)
        self._predictions: dict[tuple[File, int], dict[Pixel, tuple[list[int], PointStatus]]] = {}

    def get_points(self, file: File, frame_index: int) -> list[CheckedPoint]:
        labels = get_frame_points(self._results, file, frame_index)
        predictions = self._predictions.setdefault((file, frame_index), {})
        if pixels := [pixel for pixel in labels if pixel not in predictions]:
            predictions |= zip(pixels, self.predict_pixels(file, frame_index, pixels), strict=True)
        is_trained, points = self.is_training_frame(file, frame_index), []
        for pixel, (change, point) in labels.items():
            model_labels, status = predictions[pixel]
            if is_trained and point.model_digest != self._results.model.digest:
                status = PointStatus.TRAINED_ON
            elif point.drawn_from and status == PointStatus.USED:
                window = self._get_window(file, frame_index)
                if window.intersect(Window.from_box(point.drawn_from)) != window:
                    status = PointStatus.SMALLER_AREA  # it is not a random point of this area
            points.append(CheckedPoint(point, change, model_labels, status))
        return points

    def is_training_frame(self, file: File, frame_index: int) -> bool:
        """Return whether the model has learned from the earlier points of a frame."""
        if not self._results.model.point_image_hashes:
            return False
        return self._training_frames.get(_get_frame_id(self._results, file, frame_index), True)

    def predict_pixels(
        self, file: File, frame_index: int, pixels: list[Pixel]
    ) -> Iterator[tuple[list[int], PointStatus]]:
        """Yield the model's labels at each pixel, and whether a point there can be used."""
        frame = self._results.get_stored_frame(file, frame_index)
        window = self._results.geometry.get_window(file, frame)
        classes = self._results.load_frame_classes(file, frame)
        for (row, column), labels in zip(pixels, classes.classify_pixels(pixels), strict=True):
            if not window.contains_point(column, row):
                yield labels, PointStatus.OUTSIDE
            else:
                has_data = labels or not classes.is_exhaustive
                yield labels, PointStatus.USED if has_data else PointStatus.NO_DATA

    def _load_window(self, file: File, frame_index: int) -> Window:
        frame = self._results.get_stored_frame(file, frame_index)
        return self._results.geometry.get_window(file, frame)


def get_frame_points(
    results: Results, file: File, frame_index: float
) -> dict[Pixel, tuple[Change, Point]]:
    """Return the latest label of each point of a frame."""
    return {
        (item.row, item.column): (change, item)
        for change, item in results.annotations.get_entries(file, frame_index)
        if isinstance(item, Point) and change.is_active
    }


def iterate_point_frames(results: Results) -> Iterator[tuple[File, int]]:
    """Yield each analysed frame that has points, in the order of the files."""
    for file in results.files:
        for index in sorted(results.annotations.states[file]):
            is_analysed = index % 1 == 0 and results.is_in_deployment(file, index)
            if is_analysed and get_frame_points(results, file, index):
                yield file, int(index)


def list_point_names(results: Results) -> list[str]:
    """Return the labels that points have been given, in the order of their first use."""
    items = (item for change in results.annotations.active_changes for item in change.annotations)
    return list(dict.fromkeys(item.name for item in items if isinstance(item, Point)))


def identify_training_frames(results: Results) -> None:
    """Compare the frames that have points with the model's training images, once for each."""
    if not results.model.point_image_hashes:
        return
    known, hashes = _load_training_frames(results), decode_hashes(results.model.point_image_hashes)
    with closing(FrameCache(results.locations, results.settings.fps)) as frame_cache:
        for file, index in iterate_point_frames(results):
            if (frame_id := _get_frame_id(results, file, index)) in known:
                continue
            if (image := frame_cache.find_image(file, index)) is not None:
                known[frame_id] = has_matching_hash(compute_signature(image), hashes)
    results.store.set_property(
        _TRAINING_FRAMES_PROPERTY, {"model": results.model.digest, "frames": known}
    )


def _load_training_frames(results: Results) -> dict[str, bool]:
    stored = results.store.get_property(_TRAINING_FRAMES_PROPERTY)
    return stored["frames"] if stored and stored["model"] == results.model.digest else {}


def _get_frame_id(results: Results, file: File, frame_index: int) -> str:
    return "{}/{}".format(*results.annotations.get_key(file, frame_index))
