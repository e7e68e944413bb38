"""Specify and render a survey's output images: overlays, MaxN images and raw frames."""

import hashlib
import re
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from ..fileio.paths import make_portable_path
from ..geometry import Window, get_box_length
from ..media.visualization import MAX_SIDE, ClassMap, OverlayShape, draw_overlay, write_jpeg
from .inputs import get_image_name
from .results import Results
from .statistics import MaxN
from .store import File, Frame

_MAX_DETAILED_SIDE = 8192  # for a photo whose objects would be too small at MAX_SIDE
_MIN_OBJECT_LENGTH = 16  # pixels of the overlay
_MAX_CAPTIONS = 40  # more captions would hide a school


@dataclass
class ImageSpec:
    """The specification of one output image.

    Attributes:
        name: its path, relative to the survey directory.
        cover_captions: by label, for the classes to tint from the frame's class map.
        window: the annotation area, outside which the image is darkened.
        max_side: ``None`` for the raw frame, without an overlay.
    """

    name: str
    file: File
    frame: Frame
    shapes: list[OverlayShape]
    cover_captions: dict[int, str]
    max_side: int | None = MAX_SIDE
    from_preview: bool = False
    window: Window | None = None

    @cached_property
    def signature(self) -> str:
        """A hash of the image's content. It is stored, so the hashed text must not change."""
        shapes = ", ".join(
            f"Shape(label={shape.label!r}, box={shape.box!r}, "
            f"outlines=Outlines(text={shape.polygons.text!r}), "
            f"caption={shape.caption!r}, filled={shape.filled!r})"
            for shape in self.shapes
        )
        content = f"[{shapes}], {self.cover_captions!r}, {self.max_side!r}, {self.from_preview!r}"
        content += f", {self.window.box}" if self.window else ""
        text = f"({self.file.id}, {self.frame.index}, ({content}))"
        return hashlib.sha256(text.encode()).hexdigest()

    def render(self, image: np.ndarray, class_map_png: bytes | None) -> np.ndarray:
        if self.max_side is None:
            return image
        class_map = None
        if class_map_png and self.cover_captions:
            labels = cv2.imdecode(np.frombuffer(class_map_png, np.uint8), cv2.IMREAD_GRAYSCALE)
            class_map = ClassMap(np.asarray(labels), self.cover_captions)
        overlay = draw_overlay(image, self.shapes, class_map, self.max_side, self.frame.width)
        if self.window is None:
            return overlay
        box = np.multiply(self.window.box, overlay.shape[1] / self.frame.width)
        darkened, slices = overlay // 3, Window.from_box(box).to_slices()
        darkened[slices] = overlay[slices]
        return darkened

    def write(self, results: Results, image: np.ndarray, class_map_png: bytes | None) -> None:
        quality = 95 if self.max_side is None else 85
        write_jpeg(self.render(image, class_map_png), results.directory / self.name, quality)


def make_overlay_spec(
    results: Results, file: File, frame: Frame, from_preview: bool = False
) -> ImageSpec:
    """Specify the overlay of a frame's reported detections and its cover classes."""
    model, class_names, shapes = results.model, results.classes, []
    for detection in sorted(
        frame.detections, key=lambda item: (not results.is_counted(item.label), -item.score)
    ):
        label, name = detection.label, class_names[detection.label]
        if not model.object_classes:  # the first class of such a model is often its background
            caption, is_filled = name, label > 0 or label in model.cover_classes
        elif model.has_class_map and not results.is_counted(label):
            caption, is_filled = "", False  # the class map provides the caption and the tint
        else:
            is_crowded = len(frame.detections) > _MAX_CAPTIONS
            is_reviewed = results.is_confirmed(file, frame.index) or detection.id < 0
            score_text = "" if is_reviewed else f" {detection.score:.0%}"
            caption, is_filled = "" if is_crowded else name + score_text, True
        shapes.append(OverlayShape(label, detection.box, detection.polygons, caption, is_filled))
    cover_captions = {
        label: f"{class_names[label]} {frame.cover.get(label, 0):.0f}% cover"
        for label in model.cover_classes
        if label in class_names and model.has_class_map
    }
    name = f"overlays/{get_image_name(file, frame.index)}"
    max_side = _compute_max_side(results, file, frame)
    window = results.geometry.find_partial_window(file, frame)
    return ImageSpec(name, file, frame, shapes, cover_captions, max_side, from_preview, window)


def make_maxn_spec(results: Results, maxn: MaxN, frame: Frame) -> ImageSpec:
    """Specify the image of one class's individuals, numbered from left to right."""
    individuals = [detection for detection in frame.detections if detection.label == maxn.label]
    individuals.sort(key=lambda detection: detection.box)
    shapes = [
        OverlayShape(detection.label, detection.box, detection.polygons, str(ordinal))
        for ordinal, detection in enumerate(individuals, 1)
    ]
    return ImageSpec(get_maxn_image_name(results, maxn), maxn.file, frame, shapes, {})


def get_maxn_image_name(results: Results, maxn: MaxN) -> str:
    class_name = re.sub(r"\W+", "_", results.classes[maxn.label])[:50]
    deployment, directory = maxn.timeline.deployment, maxn.file.name
    if deployment.values is not None:  # several of a sheet's deployments may share a file
        checksum = hashlib.sha256(deployment.name.encode()).hexdigest()[:4]
        directory += "/" + re.sub(r"\W+", "_", deployment.name)[:50] + f"_{checksum}"
    return make_portable_path(f"maxn/{directory}/{maxn.label + 1}_{class_name}.jpg")


def make_raw_frame_spec(file: File, frame: Frame) -> ImageSpec:
    return ImageSpec(
        f"frames/{get_image_name(file, frame.index)}", file, frame, [], {}, max_side=None
    )


def _compute_max_side(results: Results, file: File, frame: Frame) -> int:
    """Return an overlay's long side at which the smallest counted object is still visible."""
    if results.settings.tile:
        return _MAX_DETAILED_SIDE
    lengths = [
        get_box_length(item.box) for item in frame.detections if results.is_counted(item.label)
    ]
    if file.is_video or not lengths:
        return MAX_SIDE
    required_side = max(frame.height, frame.width) * _MIN_OBJECT_LENGTH / max(min(lengths), 1)
    return round(min(max(required_side, MAX_SIDE), _MAX_DETAILED_SIDE))
