"""Synthetic hard negatives: objects that resemble a counted class and belong to none.

No source of the bundled model shows sea urchins, sea cucumbers or survey equipment often enough.
"""

from collections.abc import Sequence
from itertools import pairwise

import cv2
import numpy as np

from ...geometry import Window, compute_box_ious
from ...labels.label_maps import IGNORE
from .scene import Scene
from .schools import sample_log_uniform

_MIN_SEABED_CONTRAST = 5  # standard deviation of the grey levels behind an invertebrate
_SUPERSAMPLING = 96  # pixels a side at which an invertebrate is drawn


class DrawInvertebrates:
    """With ``probability``, adds sea urchins, sea cucumbers and starfish to textured regions.

    Args:
        label: the class that they might be mistaken for.
        counts: the range of the number of attempted positions.
        lengths: the range of their typical length, in pixels.
    """

    def __init__(
        self,
        label: int,
        probability: float,
        counts: Sequence[int] = (2, 20),
        lengths: Sequence[float] = (16, 80),
    ) -> None:
        self.label, self.probability = label, probability
        self.counts, self.lengths = list(counts), list(lengths)

    def __call__(self, scene: Scene) -> None:
        if np.random.rand() >= self.probability:
            return
        animal_boxes = [item.box for item in scene.objects if item.label == self.label]
        length, blur = sample_log_uniform(*self.lengths), sample_log_uniform(0.4, 2)
        opacity = np.random.uniform(0.55, 1)
        for _ in range(np.random.randint(self.counts[0], self.counts[1])):
            side = min(round(length * np.random.uniform(0.7, 1.6)), min(scene.sem_seg.shape) - 1)
            window = _sample_window(scene, side)
            background = scene.image[window.to_slices()]
            mean, deviation = (values[:, 0] for values in cv2.meanStdDev(background))
            if (
                deviation.mean() < _MIN_SEABED_CONTRAST
                or compute_box_ious(window.box, animal_boxes).any()
            ):
                continue
            draw = np.random.choice(_DRAW_FUNCTIONS, p=[0.5, 0.35, 0.15])
            layers = cv2.resize(np.dstack(draw()), (side, side), interpolation=cv2.INTER_AREA)
            alpha, shading = cv2.split(cv2.GaussianBlur(layers, (0, 0), blur))
            colours = mean * shading[..., None] * np.random.uniform(0.85, 1.15, 3)
            weights = opacity * alpha[..., None]
            background[...] = background + weights * (colours.clip(0, 255) - background)
            # In SUIM, invertebrates are reefs.
            scene.unlabelled[:, *window.to_slices()] |= alpha > 0.1
            scene.unlabelled[self.label][window.to_slices()] &= alpha <= 0.1
            scene.sem_seg[window.to_slices()][alpha > 0.5] = IGNORE


class DrawEquipment:
    """With ``probability``, adds the bars of a quadrat, and tapes and strings across the scene.

    Args:
        labels: the classes that they might be mistaken for.
    """

    def __init__(self, labels: Sequence[int], probability: float) -> None:
        self.labels, self.probability = list(labels), probability

    def __call__(self, scene: Scene) -> None:
        if np.random.rand() >= self.probability:
            return
        image, mask = scene.image.copy(), np.zeros(scene.sem_seg.shape, np.uint8)
        size = np.array(mask.shape[::-1])
        tint = (np.array(cv2.mean(image)[:3]) / max(image.mean(), 1)) ** np.random.rand()
        corners = size * np.random.normal([[0, 0], [1, 0], [1, 1], [0, 1]], 0.02)
        corners += (size / 2 - corners) * np.random.uniform(0, 0.25)
        frame_width = sample_log_uniform(6, 45)
        bars = [(corners[n - 1], corners[n], frame_width) for n in range(np.random.choice([0, 4]))]
        for start, end in size * np.random.uniform(-0.3, 1.3, (np.random.randint(1, 4), 2, 2)):
            bars.append((start, end, sample_log_uniform(1, 20)))
        grey = np.random.choice([40, 90, 200, 240])
        for start, end, width in bars:
            stops = np.linspace(start, end, np.random.choice([2, 2, 6, 10]))
            normal = (end - start)[::-1] * [1, -1] * width / 2 / np.linalg.norm(end - start)
            for first, last in pairwise(stops):
                is_marker = len(stops) > 2 and np.random.rand() < 0.5
                colour = np.random.uniform(20, 255, 3) if is_marker else np.full(3, grey)
                points = np.array([first + normal, last + normal, last - normal, first - normal])
                cv2.fillConvexPoly(image, points.astype(np.int32), (colour * tint).tolist())
                cv2.fillConvexPoly(mask, points.astype(np.int32), 1)

        is_covered = mask.view(bool)
        for item in scene.objects:
            is_hidden = is_covered[Window.from_box(item.box).to_slices()].mean() > 0.3
            if is_hidden and item.label in self.labels:
                is_covered[Window.from_box(item.box).to_slices()] = False
        blended = cv2.addWeighted(cv2.GaussianBlur(image, (0, 0), 0.8), 0.88, scene.image, 0.12, 0)
        cv2.copyTo(blended, mask, scene.image)
        scene.sem_seg[is_covered] = IGNORE
        for label in self.labels:
            scene.unlabelled[label] &= ~is_covered


class DrawDebris:
    """With ``probability``, adds blurred, rounded blobs, lighter or darker than the background.

    Args:
        label: the class that they might be mistaken for.
        counts: the range of the number of blobs.
        widths: the range of their widths, in pixels.
    """

    def __init__(
        self,
        label: int,
        probability: float,
        counts: Sequence[int] = (1, 12),
        widths: Sequence[float] = (8, 36),
    ) -> None:
        self.label, self.probability = label, probability
        self.counts, self.widths = list(counts), list(widths)

    def __call__(self, scene: Scene) -> None:
        if np.random.rand() >= self.probability:
            return
        animal_boxes = [item.box for item in scene.objects if item.label == self.label]
        for _ in range(np.random.randint(self.counts[0], self.counts[1])):
            alpha = _draw_blob(sample_log_uniform(*self.widths))
            window = _sample_window(scene, len(alpha))
            if compute_box_ious(window.box, animal_boxes).any():
                continue
            background = scene.image[window.to_slices()]
            contrast = np.random.choice([-1, 1]) * np.random.uniform(15, 70)
            colour = background.mean((0, 1)) + contrast * np.random.uniform(0.7, 1.3, 3)
            background[...] = background + alpha[..., None] * (colour.clip(0, 255) - background)
            scene.unlabelled[self.label][window.to_slices()] &= alpha < 0.1


def _sample_window(scene: Scene, side: int) -> Window:
    top, left = np.random.randint(np.subtract(scene.sem_seg.shape, side)).tolist()
    return Window.from_origin(top, left, (side, side))


def _draw_urchin() -> tuple[np.ndarray, np.ndarray]:
    """Return an opacity, and a brightness relative to the background."""
    alpha, centre = _make_canvas()
    radii = _SUPERSAMPLING * np.random.uniform(0.2, 0.36) * np.array([1, np.random.uniform(0.7, 1)])
    for angle in np.random.uniform(0, 2 * np.pi, np.random.randint(30, 160)):
        tip = centre + radii * np.random.uniform(1, 1.4) * [np.cos(angle), np.sin(angle)]
        cv2.line(alpha, centre.tolist(), tip.astype(int).tolist(), np.random.uniform(0.5, 1))
    cv2.ellipse(alpha, centre.tolist(), (0.85 * radii).astype(int).tolist(), 0, 0, 360, 1, -1)
    return alpha, np.random.uniform(0.05, 0.45) * _make_texture(24, 0.3)


def _draw_cucumber() -> tuple[np.ndarray, np.ndarray]:
    alpha, centre = _make_canvas()
    shading = sample_log_uniform(0.3, 1.1) * _make_texture(16, 0.25)
    radius = _SUPERSAMPLING * np.random.uniform(0.07, 0.14)
    headings = np.random.uniform(0, np.pi) + np.linspace(-1, 1, 24) * np.random.normal(0, 0.6)
    axis = np.stack([np.cos(headings), np.sin(headings)], 1).cumsum(0) * _SUPERSAMPLING / 40
    has_papillae, papilla_shading = np.random.rand() < 0.75, sample_log_uniform(0.5, 1.5)
    for point in axis - axis.mean(0) + centre:
        cv2.circle(alpha, point.astype(int).tolist(), round(radius), 1, -1)
        for offset in np.random.uniform(-1.1, 1.1, (2 * has_papillae, 2)) * radius:
            base, tip = ((point + offset * scale).astype(int).tolist() for scale in (0.8, 1.25))
            cv2.line(alpha, base, tip, 1, 2)
            cv2.line(shading, base, tip, papilla_shading, 2)
    return alpha, shading * (0.6 + 0.5 * cv2.GaussianBlur(alpha, (0, 0), radius / 2))


def _draw_starfish() -> tuple[np.ndarray, np.ndarray]:
    alpha, centre = _make_canvas()
    angles = np.arange(10) * np.pi / 5 + np.random.uniform(0, np.pi) + np.random.normal(0, 0.1, 10)
    radii = _SUPERSAMPLING * np.tile([0.42, np.random.uniform(0.1, 0.25)], 5)
    points = np.stack([np.cos(angles), np.sin(angles) * np.random.uniform(0.45, 1)], 1)
    polygon = [(centre + points * radii[:, None]).astype(np.int32)]
    cv2.polylines(cv2.fillPoly(alpha, polygon, 1), polygon, True, 1, 5)
    return alpha, sample_log_uniform(0.35, 1.6) * _make_texture(12, 0.25)


def _make_canvas() -> tuple[np.ndarray, np.ndarray]:
    """Return an empty opacity map and its centre."""
    return np.zeros([_SUPERSAMPLING] * 2, np.float32), np.full(2, _SUPERSAMPLING // 2)


def _make_texture(cell_count: int, deviation: float) -> np.ndarray:
    noise = np.random.normal(1, deviation, (cell_count, cell_count)).astype(np.float32)
    return cv2.resize(noise, [_SUPERSAMPLING] * 2)


_DRAW_FUNCTIONS = np.array([_draw_urchin, _draw_cucumber, _draw_starfish])


def _draw_blob(width: float) -> np.ndarray:
    """Return the opacity of a disc, or of a few that overlap, in a square around them."""
    side = round(1.6 * width)
    alpha = np.zeros((side, side), np.float32)
    count = np.random.randint(1, 7)
    radius = width / 2 / count**0.4
    for centre in side / 2 + np.random.uniform(-1, 1, (count, 2)) * (width / 2 - radius):
        opacity = np.random.uniform(0.6, 1)
        cv2.circle(alpha, centre.round().astype(int).tolist(), round(radius), opacity, cv2.FILLED)
    return cv2.GaussianBlur(alpha, (0, 0), np.random.uniform(0.5, 0.6 + width / 12))
