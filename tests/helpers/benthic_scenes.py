"""Synthetic quadrats with known cover, and a semantic model with a known error."""

from dataclasses import replace

import cv2
import numpy as np

from helpers.synthetic_media import read_csv_rows, save_image
from undersea.inference import ModelInfo, Prediction

CLASS_NAMES = ["sand", "algae", "coral"]  # blue, green and red
TRUE_NAMES = [*CLASS_NAMES, "sponge"]  # a sponge is dark red, so the model calls it coral
COLOURS = np.array([[200, 0, 0], [0, 200, 0], [0, 0, 200], [0, 0, 100]], np.uint8)
SIDE = 80


class ChannelSegmentor:
    """Labels each pixel by its brightest channel, and records the shape of each input."""

    workers = 1

    def __init__(self, **info):
        defaults = ModelInfo("channels", "c" * 12, CLASS_NAMES, [1, 2, 3], 0, capacity=0)
        self.info = replace(defaults, has_masks=False, has_class_map=True, **info)
        self.input_shapes = []

    def __call__(self, image, min_score):
        self.input_shapes.append(image.shape[:2])
        return Prediction(class_logits=image.transpose(2, 0, 1).astype(np.float32) / 16)


def draw_labels(seed):
    cells = np.random.default_rng(seed).choice(4, (8, 8), p=[0.4, 0.3, 0.2, 0.1])
    return cv2.resize(cells.astype(np.uint8), (SIDE, SIDE), interpolation=cv2.INTER_NEAREST)


def save_quadrats(directory, seeds):
    """Save a photo for each seed, and return the true labels by file name."""
    labels = {f"q{seed}.png": draw_labels(seed) for seed in seeds}
    for name, item in labels.items():
        save_image(directory / name, COLOURS[item])
    return labels


def write_random_points(path, labels, count, margin=0):
    random, lines = np.random.default_rng(0), ["Name,Row,Column,Label"]
    for name, item in labels.items():
        side = SIDE - 2 * margin
        pixels = np.add(np.divmod(random.choice(side**2, count, replace=False), side), margin)
        lines += [f"{name},{y},{x},{TRUE_NAMES[item[y, x]]}" for y, x in pixels.T]
    path.write_text("\n".join(lines))
    return path


def read_cover(directory, column="cover"):
    """Return one column of the cover table of a survey with one deployment, by class."""
    rows = read_csv_rows(directory / "cover.csv")
    return {row["class"]: float(row[column]) if row[column] else None for row in rows}
