"""Intersection over union, by class."""

from itertools import chain
from typing import Any

import numpy as np
import torch.nn.functional as F
from detectron2.utils import comm
from torch import Tensor

from ..errors import InputError
from ..labels.label_maps import IGNORE, read_label_map
from ..labels.records import Record
from .evaluator import Evaluator, Scores


class SemanticEvaluator(Evaluator):
    """The papers' mIoU: pixels are summed over the data set, at full size, then divided.

    A class that is neither present nor predicted has no IoU, and is excluded from the mean. Cover
    is compared on an image's labelled pixels, so the error for points has no sampling noise.
    """

    def reset(self) -> None:
        self.records_by_file = {record["file_name"]: record for record in self.records}
        read_label_map(self.records[0])  # fail early if the data set has no label maps
        # Rows are true labels. The last column is for the model's classes that the data lacks.
        self.confusion = np.zeros((len(self.class_names), len(self.class_names) + 1), np.int64)
        self.cover_errors: list[np.ndarray] = []

    def process(self, inputs: list[Record], outputs: list[dict[str, Any]]) -> None:
        class_count, column_count = self.confusion.shape
        columns = np.array([class_count if label is None else label for label in self.labels])
        for image, output in zip(inputs, outputs, strict=True):
            record = self.records_by_file[image["file_name"]]
            truth, predicted = _sample_labels(record, output["sem_seg"])
            if truth.max(initial=0) >= class_count:
                path = record["sem_seg_file_name"]
                raise InputError(
                    f"{path} has label {truth.max()}, expected at most {class_count - 1}"
                )
            cells = truth * column_count + columns.astype(np.int32)[predicted]
            counts = np.bincount(cells, minlength=self.confusion.size).reshape(-1, column_count)
            self.confusion += counts
            if len(truth):
                self.cover_errors.append(100 * abs(counts.sum(0)[:-1] - counts.sum(1)) / len(truth))

    @staticmethod
    def compute_overlaps(confusion: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each class's intersection and union."""
        intersection = confusion.diagonal().copy()
        return intersection, confusion.sum(1) + confusion.sum(0)[:-1] - intersection

    def evaluate(self) -> Scores:
        confusions, errors_by_rank = comm.gather(self.confusion), comm.gather(self.cover_errors)
        if not comm.is_main_process():
            return {}
        confusion = np.sum(confusions, axis=0)
        intersection, union = self.compute_overlaps(confusion)
        with np.errstate(invalid="ignore"):
            iou = 100 * intersection / union
        scores = {"mIoU": np.nanmean(iou), "pACC": 100 * intersection.sum() / confusion.sum()}
        scores |= self.map_class_scores("IoU", iou)
        errors = list(chain.from_iterable(errors_by_rank)) or [np.full_like(iou, np.nan)]
        class_errors = np.mean(errors, axis=0)
        scores["cover_error"] = class_errors[union > 0].mean()
        scores |= self.map_class_scores("cover_error", class_errors)
        return {"sem_seg": {name: float(value) for name, value in scores.items()}}


def _sample_labels(record: Record, logits: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Return the true and the predicted label of each labelled pixel or point."""
    if (points := record.get("points")) is not None:
        coordinates = (points[:, 1::-1] + 0.5) / (record["width"], record["height"]) * 2 - 1
        grid = logits.new_tensor(coordinates)[None, None]
        sampled = F.grid_sample(logits[None], grid, padding_mode="border", align_corners=False)
        return points[:, 2], sampled[0, :, 0].argmax(0).cpu().numpy()
    truth = read_label_map(record)
    if logits.shape[1:] != truth.shape:
        logits = F.interpolate(logits[None], truth.shape, mode="bilinear")[0]
    is_labelled = truth != IGNORE
    return truth[is_labelled].astype(np.int32), logits.max(0).indices.cpu().numpy()[is_labelled]
