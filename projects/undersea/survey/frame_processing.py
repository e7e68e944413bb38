"""Turn requests for frames into the records that the store keeps, without accessing the store.

The calling thread decodes video. Worker threads decode photos, run the model, trace polygons and
draw overlays. A local run and each worker of a cluster use this module in the same way.
"""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, repeat
from typing import NamedTuple

import numpy as np

from ..concurrency import map_with_prefetch
from ..inference import Detector, ImageInference
from ..inference.detection import EMPTY_MASK
from ..media.exif import read_capture
from ..media.images import read_georeference, read_page
from ..media.transforms import downscale_image
from ..media.visualization import to_jpeg
from . import temporal_rescoring
from .frame_records import build_frame_record, encode_class_map
from .frame_source import READ_ERRORS, EndOfFile, FrameRequest, FrameTask, iterate_tasks
from .image_geometry import is_mosaic
from .overlays import make_overlay_spec
from .results import Results
from .store import File, Frame
from .tracking import estimate_camera_shift

_MAX_PREVIEW_SIDE = 1280


class Overlay(NamedTuple):
    name: str
    signature: str
    jpeg: bytes


@dataclass
class FrameResult:
    """The output for one frame. ``frame`` is ``None`` if it is corrupt, or only context."""

    file: File
    frame_index: int
    frame: Frame | None = None
    class_map: bytes | None = None
    preview: bytes | None = None
    overlay: Overlay | None = None
    thumbnail: np.ndarray | None = None  # only until its neighbours have been processed
    is_context: bool = False


class FrameProcessor:
    """Runs a detector on frames. ``results`` provides the settings, and the style of overlays."""

    def __init__(self, detector: Detector, results: Results) -> None:
        self._results, self._model, settings = results, results.model, results.settings
        self._fps, self._thread_count = settings.fps, detector.workers + 1
        create_inference = partial(
            ImageInference, detector, settings.tile, settings.min_stored_score
        )
        self._photo_inference = create_inference()
        self._video_inference = create_inference(detector.info.maxn_thresholds)
        self._uses_rescoring = temporal_rescoring.is_enabled(self._model, settings)

    def process_requests(
        self, requests: Iterable[FrameRequest]
    ) -> Generator[FrameResult | EndOfFile, None, None]:
        """Yield the results of each request in order, followed by one end marker."""
        radius = temporal_rescoring.get_background_radius(self._fps) if self._uses_rescoring else 1
        tasks = (task for item in requests for task in iterate_tasks(item, self._fps, radius))
        with closing(map_with_prefetch(self._run_task, tasks, self._thread_count)) as items:
            for file, file_items in groupby(items, lambda item: item.file):
                end_markers: list[EndOfFile] = []
                frames = _separate_end_markers(file_items, end_markers)
                yield from self._compare_with_neighbours(frames) if file.is_video else frames
                yield end_markers[0]

    def _run_task(self, task: FrameTask | EndOfFile) -> FrameResult | EndOfFile:
        if isinstance(task, EndOfFile):
            return task
        return self._process_video_frame(task) if task.file.is_video else self._process_photo(task)

    def _process_photo(self, task: FrameTask) -> FrameResult | EndOfFile:
        try:
            image, opaque = read_page(task.path, task.frame_index)
        except READ_ERRORS as error:
            return EndOfFile.from_error(error, task.file)
        frame = Frame(task.frame_index, image.shape[0], image.shape[1])
        frame.capture = read_capture(task.path)
        frame.opaque_pixel_count = None if opaque is None else int(np.count_nonzero(opaque))
        frame.georeference = read_georeference(task.path, task.frame_index)
        result = self._photo_inference(image, opaque, is_mosaic(task.file, frame, self._model))
        frame = build_frame_record(frame, image, result, self._model)
        class_map = encode_class_map(result, self._model)
        # Drawing the overlay now avoids decoding the photo again.
        reported_frame = self._results.to_reported_frame(task.file, frame, class_map=class_map)
        spec = make_overlay_spec(self._results, task.file, reported_frame)
        overlay = Overlay(spec.name, spec.signature, to_jpeg(spec.render(image, class_map)))
        return FrameResult(task.file, task.frame_index, frame, class_map, overlay=overlay)

    def _process_video_frame(self, task: FrameTask) -> FrameResult:
        item = FrameResult(task.file, task.frame_index, is_context=task.is_context)
        if task.sample is None:
            return item
        image, model = task.sample.image, self._model
        item.thumbnail = temporal_rescoring.make_thumbnail(image)
        if task.is_context:
            return item
        result = self._video_inference(image)
        frame = Frame(task.frame_index, image.shape[0], image.shape[1], task.sample.frame_index)
        item.frame = build_frame_record(frame, image, result, model, is_video=True)
        item.class_map = encode_class_map(result, model)
        if task.needs_preview:
            item.preview = to_jpeg(downscale_image(image, _MAX_PREVIEW_SIDE))
        return item

    def _compare_with_neighbours(self, items: Iterable[FrameResult]) -> Iterator[FrameResult]:
        """Add each frame's camera shift and contrasts, and drop those that are only context."""
        for _, numbered in groupby(enumerate(items), lambda pair: pair[1].frame_index - pair[0]):
            consecutive = (item for _, item in numbered)
            pairs: Iterable[tuple[FrameResult, np.ndarray | None]] = zip(consecutive, repeat(None))
            if self._uses_rescoring:
                pairs = temporal_rescoring.subtract_backgrounds(consecutive, self._fps)
            previous = None
            for item, difference in pairs:
                if (frame := item.frame) is not None:
                    if item.thumbnail is not None and previous is not None:
                        frame.shift = estimate_camera_shift(previous, item.thumbnail, frame.width)
                    self._replace_masks_by_contrast(frame, difference)
                previous = item.thumbnail
                if not item.is_context:
                    yield replace(item, thumbnail=None)

    def _replace_masks_by_contrast(self, frame: Frame, difference: np.ndarray | None) -> None:
        for index, detection in enumerate(frame.detections):
            contrast, mask = None, detection.mask
            if difference is not None and self._model.is_counted(detection.label):
                contrast = temporal_rescoring.compute_contrast(mask, difference, frame.width)
            frame.detections[index] = detection._replace(mask=EMPTY_MASK, contrast=contrast)


def _separate_end_markers(
    items: Iterable[FrameResult | EndOfFile], end_markers: list[EndOfFile]
) -> Iterator[FrameResult]:
    """Yield the frames up to any retryable error, and append the markers to ``end_markers``."""
    for item in items:
        if isinstance(item, FrameResult):
            yield item
        else:
            end_markers.append(item)
            if item.is_retryable:
                return
