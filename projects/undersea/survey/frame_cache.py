"""Read the frames of a survey's inputs again, for overlays, review and training."""

from collections import OrderedDict
from contextlib import suppress
from functools import lru_cache
from threading import Lock
from typing import Any

import av
import cv2
import numpy as np

from ..geometry import Box, Polygons, Window
from ..media.images import read_page
from ..media.transforms import compute_resized_shape, downscale_image, resize_image
from ..media.video import VideoReader
from ..media.visualization import to_jpeg
from .frame_source import READ_ERRORS
from .inputs import Locations
from .store import File

_MAX_JPEG_SIDE, _PREVIEW_SIDE, _THUMBNAIL_SIDE = 4096, 960, 160
_OUTLINE_COLOUR = 31, 210, 255  # BGR
_MAX_CACHED_THUMBNAILS = 4096
_MAX_OPEN_VIDEOS, _MAX_CACHED_IMAGES, _MAX_CACHED_JPEGS = 3, 6, 256


class FrameCache:
    """Decodes and caches frames. It opens only files that are registered in the survey."""

    def __init__(self, locations: Locations, fps: float) -> None:
        self.locations, self.fps = locations, fps
        self._readers: OrderedDict[tuple[File, bool], VideoReader] = OrderedDict()
        self._lock = Lock()
        self.get_image = lru_cache(_MAX_CACHED_IMAGES)(self.read_image)
        self.get_jpeg = lru_cache(_MAX_CACHED_JPEGS)(self._encode_jpeg)
        self.get_thumbnail = lru_cache(_MAX_CACHED_THUMBNAILS)(self._draw_thumbnail)

    def close(self) -> None:
        with self._lock:
            while self._readers:
                self._readers.popitem()[1].close()

    def find_image(self, file: File, frame_index: float) -> np.ndarray | None:
        """Return a frame's image, or ``None`` if it is unreadable."""
        try:
            return self.get_image(file, frame_index)
        except FileNotFoundError:
            return None

    def read_frame_rate(self, file: File) -> float | None:
        """Return a video's native rate, or ``None`` if it is unreadable."""
        with suppress(av.FFmpegError), av.open(str(self.locations.get_path(file))) as container:
            stream: Any = container.streams.best("video")
            return float(stream.guessed_rate) if stream and stream.guessed_rate else None
        return None

    def encode_crop(self, file: File, frame_index: float, box: Box) -> bytes:
        image = self.get_image(file, frame_index)
        bounds = Window.from_origin(0, 0, image.shape)
        crop = image[(Window.from_box(box).intersect(bounds) or bounds).to_slices()]
        return to_jpeg(downscale_image(crop, _PREVIEW_SIDE), quality=95)

    def _draw_thumbnail(
        self, file: File, frame_index: float, box: Box, polygons: Polygons
    ) -> bytes:
        """Return a JPEG of the square around ``box``, with ``polygons`` or else the box drawn."""
        image, (x1, y1, x2, y2) = self.get_image(file, frame_index), box
        x, y, radius = (x1 + x2) / 2, (y1 + y2) / 2, 0.65 * max(x2 - x1, y2 - y1) + 4
        square = Window.from_box((x - radius, y - radius, x + radius, y + radius))
        image_window = Window.from_origin(0, 0, image.shape)
        window = square.intersect(image_window) or image_window
        shape = compute_resized_shape(window.shape, _THUMBNAIL_SIDE, _THUMBNAIL_SIDE)
        thumbnail = resize_image(image[window.to_slices()], shape, antialias=True).copy()
        scale = np.divide(shape, window.shape)[::-1]
        rings = polygons.to_arrays() or [np.array([(x1, y1), (x2, y1), (x2, y2), (x1, y2)])]
        points = [((ring - window.box[:2]) * scale).round().astype(np.int32) for ring in rings]
        cv2.polylines(thumbnail, points, True, _OUTLINE_COLOUR, 1, cv2.LINE_AA)
        return to_jpeg(thumbnail)

    def read_image(self, file: File, frame_index: float) -> np.ndarray:
        """Decode a frame without caching it. Raise ``FileNotFoundError`` if it is unreadable."""
        unreadable_error = FileNotFoundError(
            f"{file.name} cannot be read at its recorded path. If it has moved, run "
            "`undersea predict` on it with this survey as --output"
        )
        if (path := self.locations.find_path(file)) is None:
            raise unreadable_error
        try:
            if not file.is_video:
                return read_page(path, int(frame_index)).image
            with self._lock:
                # A reader skips the frames that its samples do not need, so a frame between
                # samples is read at its millisecond, by another reader.
                key = file, (is_sampled := frame_index % 1 == 0)
                if key not in self._readers:
                    self._readers[key] = VideoReader(path, self.fps if is_sampled else 1000)
                self._readers.move_to_end(key)
                if len(self._readers) > _MAX_OPEN_VIDEOS:
                    self._readers.popitem(last=False)[1].close()
                index = frame_index if is_sampled else 1000 * frame_index / self.fps
                sample = self._readers[key].read(round(index))
        except (EOFError, *READ_ERRORS) as error:
            raise unreadable_error from error
        if sample is None:
            raise unreadable_error
        return sample.image

    def _encode_jpeg(self, file: File, frame_index: float, is_preview: bool = False) -> bytes:
        side = _PREVIEW_SIDE if is_preview else _MAX_JPEG_SIDE
        return to_jpeg(downscale_image(self.get_image(file, frame_index), side), quality=90)
