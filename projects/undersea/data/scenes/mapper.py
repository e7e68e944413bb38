"""The mapper from a record to a fixed-size crop or mosaic."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from detectron2.data import transforms as T

from ...geometry import LocalMask, Window, to_rle
from ...labels.records import Record, xywh_to_xyxy
from ..augmentations import OpenCVResize
from ..mappers import get_corners, read_record_image
from ..mixture import read_mixed_label_map
from .scene import Scene, SceneObject

_MIN_VISIBLE = 0.25  # of an object's box. An object that is cropped to less is ignored.
_MIN_SIDE = 3  # pixels


class SceneMapper:
    """Scales, crops and flips an image with all its labels, and then applies other effects.

    A record may come from a mixture, and may have ``ignored`` boxes. An object with a pseudo-mask
    (``is_guess``) keeps its labelled box.

    Args:
        dataset: where the other three images of a mosaic come from.
        size: the height and width of the result.
        short_sides: the range of an image's short side before it is cropped.
        mosaic_probability: of showing four images at half the scale, in which animals are small.
        object_probability: of a crop that contains a random object. Other crops seldom include
            an image's edges, where animals enter.
        effects: callables that modify a scene and its labels in place.
        colours: photometric augmentations, which are applied last.
    """

    def __init__(
        self,
        dataset: Sequence[Record],
        num_classes: int,
        size: Sequence[int],
        short_sides: Sequence[float],
        mosaic_probability: float = 0.0,
        object_probability: float = 0.0,
        effects: Sequence[Callable[[Scene], None]] = (),
        colours: Sequence[T.Augmentation] = (),
    ) -> None:
        self.dataset = dataset
        self.num_classes = num_classes
        self.height, self.width = size
        self.short_sides = np.array(short_sides)
        self.mosaic_probability = mosaic_probability
        self.object_probability = object_probability
        self.effects = list(effects)
        self.colours = T.AugmentationList(list(colours))

    def __call__(self, record: Record) -> Record:
        scene = Scene.create_empty(self.height, self.width, self.num_classes)
        if np.random.rand() < self.mosaic_probability:
            indices = np.random.randint(len(self.dataset), size=3)
            records = [record, *(self.dataset[index] for index in indices)]
            for source, window in zip(records, self._sample_quadrants(), strict=True):
                _fill_window(source, scene, window, self.short_sides * 0.55)
        else:
            window = Window(0, 0, self.height, self.width)
            _fill_window(record, scene, window, self.short_sides, self._sample_anchor(record))
        for effect in self.effects:
            effect(scene)
        self.colours(sample := T.AugInput(scene.image))
        scene.image = sample.image
        return {"file_name": record["file_name"], **scene.to_input()}

    def _sample_anchor(self, record: Record) -> np.ndarray | None:
        """Return the (row, column) that the crop must contain, or ``None`` for a uniform crop."""
        objects = record["annotations"] if self.object_probability else ()
        if not objects or np.random.rand() >= self.object_probability:
            return None
        corners = get_corners(objects[np.random.randint(len(objects))])
        return np.reshape(corners, (2, 2)).mean(0)[::-1]

    def _sample_quadrants(self) -> list[Window]:
        y, x = (int(side * np.random.uniform(0.4, 0.6)) for side in (self.height, self.width))
        quadrants = [
            Window(top, left, bottom, right)
            for top, bottom in ((0, y), (y, self.height))
            for left, right in ((0, x), (x, self.width))
        ]
        return [quadrants[index] for index in np.random.permutation(4)]


def _fill_window(
    record: Record,
    scene: Scene,
    window: Window,
    short_sides: np.ndarray,
    anchor: np.ndarray | None = None,
) -> None:
    """Fill ``window`` of the scene with a random view of a record."""
    size = record["height"], record["width"]
    view = _sample_view(size, window.shape, short_sides, anchor)
    scene.image[window.to_slices()] = view.apply_image(read_record_image(record))
    if "sem_seg_classes" in record:
        scene.sem_seg[window.to_slices()] = view.apply_segmentation(read_mixed_label_map(record))
    scene.unlabelled[(record.get("labelled", slice(None)), *window.to_slices())] = False

    def transform_box(box: Sequence[float]) -> tuple[np.ndarray, np.ndarray]:
        """Return ``box`` in scene coordinates, before and after clipping to the window."""
        origin = [window.left, window.top] * 2
        full_box = view.apply_box(np.array([box], float))[0] + origin
        return full_box, full_box.clip(origin, [window.right, window.bottom] * 2)

    for region in record.get("ignored", ()):
        scene.unlabelled[
            :, *Window.from_box(transform_box(xywh_to_xyxy(region))[1]).to_slices()
        ] = True
    objects = []
    for annotation in record["annotations"]:
        label = annotation["category_id"]
        full_box, box = transform_box(get_corners(annotation))
        if not (sides := box[2:] - box[:2]).all():
            continue
        mask = None
        if "segmentation" in annotation:
            pixels = LocalMask.decode(to_rle(annotation["segmentation"], *size)).to_array(*size)
            pixels = view.apply_segmentation(pixels.view(np.uint8))
            mask = LocalMask.from_pixels(pixels.astype(bool), window.top, window.left)
            box = box if annotation.get("is_guess") else np.array(mask.window.box, float)
        is_visible = sides.prod() >= _MIN_VISIBLE * (full_box[2:] - full_box[:2]).prod()
        if is_visible and min(box[2:] - box[:2]) >= _MIN_SIDE and not annotation["iscrowd"]:
            objects.append(SceneObject(label, box, mask))
        else:
            scene.unlabelled[label][Window.from_box(box).to_slices()] = True
    for item in objects:  # after the ignored ones, which may overlap them
        scene.add(item)


def _sample_view(
    size: Sequence[int], crop: Sequence[int], short_sides: np.ndarray, anchor: np.ndarray | None
) -> T.Transform:
    """Return a scaling, a crop inside the image, and a flip with probability 0.5."""
    scale = np.exp(np.random.uniform(*np.log(short_sides))) / min(size)
    scales = scale * np.exp(np.random.uniform(-0.1, 0.1) * np.array([1, -1]))
    scales *= max(*(np.divide(crop, size) / scales), 1)
    scaled = [math.ceil(side) for side in scales * size]
    max_offset = np.subtract(scaled, crop)
    if anchor is None:
        top, left = np.random.randint(max_offset + 1)
    else:
        corner = anchor * scales - np.random.uniform(0.1, 0.9, 2) * crop
        top, left = corner.clip(0, max_offset).astype(int)
    steps = [OpenCVResize(size, scaled, antialias=True), T.CropTransform(left, top, *crop[::-1])]
    return T.TransformList(steps + [T.HFlipTransform(crop[1])] * np.random.randint(2))
