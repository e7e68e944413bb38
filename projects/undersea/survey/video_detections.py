"""A video's detections as columns, on which rescoring and tracking run without a loop over them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from ..inference import ModelInfo
from .store import Frame


class FrameRows(NamedTuple):
    frame_index: int
    shift: tuple[float, float]  # see `Frame`
    rows: slice  # of its detections


@dataclass
class VideoDetections:
    """The animals of a video, with one row for each detection, in the order of the frames.

    Attributes:
        frames: includes those without an animal.
        parent_labels: ``labels``, in which all species are the class fish.
        contrasts: NaN unless the camera is fixed.
        colours: in 8-bit Lab, with the shape (N, 3).
    """

    frames: list[FrameRows]
    ids: np.ndarray
    frame_indices: np.ndarray
    labels: np.ndarray
    parent_labels: np.ndarray
    scores: np.ndarray
    model_scores: np.ndarray
    contrasts: np.ndarray
    areas: np.ndarray
    colours: np.ndarray
    boxes: np.ndarray

    @classmethod
    def from_frames(cls, frames: Iterable[Frame], model: ModelInfo) -> Self:
        counted_labels = set(filter(model.is_counted, range(len(model.classes))))
        frame_rows, row_count = [], 0
        integer_blocks, float_blocks = [np.zeros((0, 5), int)], [np.zeros((0, 7))]
        for frame in frames:
            animals = [item for item in frame.detections if item.label in counted_labels]
            rows = slice(row_count, row_count := row_count + len(animals))
            frame_rows.append(FrameRows(frame.index, frame.shift, rows))
            if animals:
                integers = [
                    (it.id, frame.index, it.label, it.area, it.colour or 0) for it in animals
                ]
                floats = [(it.score, it.model_score, it.contrast, *it.box) for it in animals]
                integer_blocks.append(np.array(integers))
                float_blocks.append(np.array(floats, float))
        ids, frame_indices, labels, areas, packed_colours = np.concatenate(integer_blocks).T.copy()
        scores, model_scores, contrasts, *_ = (table := np.concatenate(float_blocks)).T
        parent_labels = np.array(list(map(model.get_parent_label, range(len(model.classes)))))
        return cls(
            frame_rows,
            ids,
            frame_indices,
            labels,
            parent_labels[labels],
            scores,
            model_scores,
            contrasts,
            areas,
            colours=packed_colours[:, None] >> [16, 8, 0] & 0xFF,
            boxes=table[:, 3:],
        )

    def get_following_rows(self, frame: FrameRows, frame_count: int) -> slice:
        """Return the rows of the ``frame_count`` samples after ``frame``."""
        stop = self.frame_indices.searchsorted(frame.frame_index + frame_count, "right")
        return slice(frame.rows.stop, stop)

    def compute_centres(self) -> np.ndarray:
        """Return the centres of the boxes as complex numbers."""
        x1, y1, x2, y2 = self.boxes.T
        return (x1 + x2 + 1j * (y1 + y2)) / 2

    def compute_sizes(self) -> np.ndarray:
        """Return the width and height of each box, which are at least 1."""
        return (self.boxes[:, 2:] - self.boxes[:, :2]).clip(1)
