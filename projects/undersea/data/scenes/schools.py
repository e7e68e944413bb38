"""Pasting schools of small fish, which the real data sets rarely label."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from ...geometry import LocalMask, Window, compute_box_ious, to_rle
from ...labels.label_maps import IGNORE
from ...labels.records import Record
from ...media.images import read_image
from .scene import Scene, SceneObject

_MIN_LENGTH = 40  # pixels, of an object that is used as a cutout
_MAX_OVERLAP = 0.25  # of a pasted animal with an existing one, as a fraction of either's area
_MIN_CONTRAST = 7  # grey levels between a pasted animal and uniform water; texture requires more


class _Cutout(NamedTuple):
    label: int
    colours: np.ndarray  # (h, w, 3), relative to the mean colour of the image that it came from
    alpha: np.ndarray  # (h, w)


class PasteSchool:
    """With ``probability``, adds copies of a few animals of similar size and heading, with haze.

    Some schools include decoys: objects of other classes, pasted in the same way, so that a model
    cannot detect animals by their pasted edges.

    Args:
        dataset: where the objects are cut from.
        label: the animals' class.
        counts: the range of the number of animals in a school.
        spacings: the range of their distance from one another, in body lengths.
        lengths: the range of the animals' typical length, in pixels.
    """

    def __init__(
        self,
        dataset: Sequence[Record],
        label: int,
        probability: float,
        counts: Sequence[int] = (1, 100),
        spacings: Sequence[float] = (0.95, 3.5),
        lengths: Sequence[float] = (13, 70),
    ) -> None:
        self.label = label
        self.probability = probability
        self.counts, self.spacings = list(counts), list(spacings)
        self.lengths = list(lengths)
        objects = [(record, item) for record in dataset for item in record["annotations"]]
        objects = [pair for pair in objects if _can_be_cut_out(*pair)]
        self.animals = [pair for pair in objects if pair[1]["category_id"] == label]
        self.decoys = [pair for pair in objects if pair[1]["category_id"] != label]

    def __call__(self, scene: Scene) -> None:
        if np.random.rand() >= self.probability:
            return
        length = sample_log_uniform(*self.lengths)
        size, spacing = scene.sem_seg.shape, length * sample_log_uniform(*self.spacings)
        positions = _sample_positions(size, spacing)[: round(sample_log_uniform(*self.counts))]
        templates = _sample_cutouts(self.animals, round(sample_log_uniform(1, 10)))
        indices = np.random.randint(len(templates), size=len(positions))
        cutouts = [templates[index] for index in indices]
        cutouts += (decoys := _sample_cutouts(self.decoys, np.random.randint(4)))
        positions = np.concatenate([positions, np.random.rand(len(decoys), 2) * size])

        heading, is_mirrored = np.random.normal(0, 20), np.random.rand() < 0.5
        y_scale, blur = sample_log_uniform(0.6, 1.1), sample_log_uniform(0.4, 0.6 + length / 40)
        opacity, gain = np.random.uniform(0.45, 1), sample_log_uniform(0.6, 1.7)
        for cutout, centre in zip(cutouts, positions, strict=True):
            transformed = _transform_cutout(
                cutout,
                length * np.exp(np.random.normal(0, 0.2)),
                y_scale,
                heading + np.random.normal(0, 12),
                is_mirrored != (np.random.rand() < 0.15),
                blur,
            )
            top, left = (centre - np.array(transformed.alpha.shape) / 2).astype(int).tolist()
            target = Window.from_origin(top, left, transformed.alpha.shape)
            self._paste(scene, transformed, target, opacity * np.random.uniform(0.8, 1), gain)

    def _paste(
        self, scene: Scene, cutout: _Cutout, target: Window, opacity: float, gain: float
    ) -> None:
        """Paste ``cutout``, unless its contrast would be too low or it would occlude an object."""
        window = target.intersect(Window.from_origin(0, 0, scene.sem_seg.shape))
        if window is None:
            return
        area = window.to_slices(within=target)
        alpha, colours = cutout.alpha[area], cutout.colours[area]
        mask = LocalMask.from_pixels(is_opaque := alpha > 0.5, window.top, window.left)
        is_mostly_inside = mask.area >= max(np.count_nonzero(cutout.alpha > 0.5) / 2, 12)
        ious = compute_box_ious(mask.window.box, [item.box for item in scene.objects])
        indices: list[int] = np.flatnonzero(ious).tolist()
        neighbours = {index: scene.objects[index] for index in indices}
        if not is_mostly_inside or any(self._occludes(mask, item) for item in neighbours.values()):
            return

        background = scene.image[window.to_slices()]
        water = background.mean((0, 1))
        ambient = (water + cv2.mean(scene.image[::16, ::16])[:3]) / 2
        lit_colours = (colours * ambient * gain).clip(0, 255)
        foreground = lit_colours * opacity + water * (1 - opacity)
        min_contrast = _MIN_CONTRAST + background.std((0, 1)).mean() / 2
        if np.abs(foreground - water)[is_opaque].mean() < min_contrast:
            return
        background[...] = background + alpha[..., None] * (foreground - background)

        for index, item in neighbours.items():
            if item.mask is not None:
                scene.objects[index] = item._replace(mask=item.mask.subtract(mask))
        labels = scene.sem_seg[window.to_slices()]
        if cutout.label == self.label:
            scene.add(SceneObject(self.label, np.array(mask.window.box, float), mask))
            labels[is_opaque & (labels != IGNORE)] = self.label
        else:
            scene.unlabelled[cutout.label][window.to_slices()] = True
            scene.unlabelled[self.label][window.to_slices()] &= ~is_opaque
            labels[is_opaque] = IGNORE

    def _occludes(self, mask: LocalMask, item: SceneObject) -> bool:
        item_mask = item.mask or LocalMask.from_window(Window.from_box(item.box))
        # An animal may be entirely in front of a reef, provided that the reef remains visible.
        area = min(mask.area, item_mask.area) if item.label == self.label else item_mask.area
        return mask.count_intersection(item_mask) > _MAX_OVERLAP * area


def _sample_positions(size: Sequence[int], spacing: float) -> np.ndarray:
    """Return positions (y, x) on a jittered grid, sorted by distance from a random centre."""
    steps = np.minimum(spacing * np.array([0.65, 1]), np.divide(size, 2))
    axes = (
        np.arange(step * np.random.rand(), side, step)
        for step, side in zip(steps, size, strict=True)
    )
    positions = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 2)
    positions += np.random.normal(0, sample_log_uniform(0.05, 0.6), positions.shape) * steps
    return positions[np.linalg.norm(positions - np.random.rand(2) * size, axis=1).argsort()]


def _can_be_cut_out(record: Record, annotation: Record) -> bool:
    x, y, width, height = annotation["bbox"]
    margin = min(x, y, record["width"] - x - width, record["height"] - y - height)
    is_complete = "segmentation" in annotation and not annotation["iscrowd"] and margin > 2
    return is_complete and max(width, height) >= _MIN_LENGTH


def _sample_cutouts(pool: Sequence[tuple[Record, Record]], count: int) -> list[_Cutout]:
    cutouts = []
    for index in np.random.randint(len(pool), size=count) if pool else ():
        record, annotation = pool[index]
        size = record["height"], record["width"]
        image = read_image(record["file_name"], size)
        mask = LocalMask.decode(to_rle(annotation["segmentation"], *size))
        colours = image[mask.window.to_slices()] / (np.array(cv2.mean(image)[:3]) + 10)
        alpha = mask.pixels.astype(np.float32)
        cutouts.append(_Cutout(annotation["category_id"], colours.astype(np.float32), alpha))
    return cutouts


def _transform_cutout(
    cutout: _Cutout, length: float, y_scale: float, angle: float, mirror: bool, blur: float
) -> _Cutout:
    layers = np.dstack([cutout.colours, cutout.alpha])[:, :: -1 if mirror else 1]
    size = np.array(layers.shape[1::-1]) * [1, y_scale]
    width, height = np.ceil(size * length / size.max()).astype(int).tolist()
    layers = cv2.resize(layers, (width, height), interpolation=cv2.INTER_AREA)

    side = int(np.hypot(width, height) + 6 * blur)
    matrix = cv2.getRotationMatrix2D((width / 2, height / 2), angle, 1)
    matrix[:, 2] += (side - width) / 2, (side - height) / 2
    colours = cv2.warpAffine(layers[..., :3], matrix, (side, side), borderMode=cv2.BORDER_REPLICATE)
    alpha = cv2.warpAffine(layers[..., 3], matrix, (side, side))
    colours, alpha = (cv2.GaussianBlur(layer, (0, 0), blur) for layer in (colours, alpha))
    return _Cutout(cutout.label, colours, alpha)


def sample_log_uniform(low: float, high: float) -> float:
    return float(np.exp(np.random.uniform(np.log(low), np.log(high))))
