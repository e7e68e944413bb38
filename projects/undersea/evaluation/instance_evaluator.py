"""COCO's average precision, for any registered data set."""

import contextlib
import io
import json
import math
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from detectron2.structures import BoxMode
from detectron2.utils import comm
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from ..data.catalog import load_class_ids_and_names
from ..errors import InputError
from ..fileio.atomic_write import write_text_atomically
from ..geometry import RLE, LocalMask, to_rle
from ..labels.records import Record, make_box_annotation, xywh_to_xyxy
from ..modeling.masks import iterate_local_masks
from .evaluator import Evaluator, Scores

_SUMMARY_METRICS = ("AP", "AP50", "AP75", "APs", "APm", "APl")
_MAX_DETECTIONS = 100  # of an image, as in the papers
_BOUNDARY_WIDTH = 0.02  # as a fraction of the image's diagonal


class InstanceEvaluator(Evaluator):
    """Box and mask AP, overall and by class, as pycocotools computes them.

    Unlike ``COCOEvaluator``, it matches a model's classes to the data's by name, and takes masks
    that were never pasted into the image. An object that has only a box is ignored in mask AP, and
    a record's ``ignored`` boxes are in both.

    Args:
        output_dir: where to save the detections, as ``coco_instances_results.json``.
        boundary: also score masks by :class:`BoundaryEval`.
    """

    def __init__(
        self, dataset_name: str, output_dir: str | Path | None = None, boundary: bool = False
    ) -> None:
        self.output_dir, self.boundary = output_dir, boundary
        super().__init__(dataset_name)

    def reset(self) -> None:
        if "annotations" not in self.records[0]:
            raise InputError(f"{self.dataset_name} has no instances, which a detector needs")
        self.detections: list[Record] = []
        self.has_masks = False

    def process(self, inputs: list[Record], outputs: list[dict[str, Any]]) -> None:
        for image, output in zip(inputs, outputs, strict=True):
            instances = output["instances"].to("cpu")
            order = instances.scores.argsort(descending=True, stable=True)
            instances = instances[order[:_MAX_DETECTIONS]]
            boxes = BoxMode.convert(instances.pred_boxes.tensor, BoxMode.XYXY_ABS, BoxMode.XYWH_ABS)
            labels = [self.labels[label] for label in instances.pred_classes.tolist()]
            rows = zip(labels, boxes.tolist(), instances.scores.tolist(), strict=True)
            detections = [
                {"image_id": image["image_id"], "category_id": label, "bbox": box, "score": score}
                for label, box, score in rows
            ]
            if instances.has("pred_masks"):
                self.has_masks = True
                for detection, mask in zip(detections, iterate_local_masks(instances), strict=True):
                    detection["segmentation"] = mask.encode(*instances.image_size)
            self.detections += [item for item in detections if item["category_id"] is not None]

    def evaluate(self) -> Scores:
        detections = list(chain.from_iterable(comm.gather(self.detections)))
        if not comm.is_main_process():
            return {}
        if self.output_dir is not None:
            self.save(detections, Path(self.output_dir, "coco_instances_results.json").expanduser())
        tasks = ["bbox"]
        if self.has_masks and compute_mask_fraction(self.records):
            tasks += ["segm", "boundary"] if self.boundary else ["segm"]
        with contextlib.redirect_stdout(io.StringIO()):  # pycocotools reports every step
            return {task: self._score_task(task, detections) for task in tasks}

    def save(self, detections: list[Record], path: Path) -> None:
        """Write COCO results, with the data set's category ids."""
        ids, _ = load_class_ids_and_names(self.dataset_name)
        results = [item | {"category_id": ids[item["category_id"]]} for item in detections]
        with write_text_atomically(path) as file:
            json.dump(results, file)

    def _list_ground_truth(self, record: Record, iou_type: str) -> list[Record]:
        crowds = [
            make_box_annotation(label, box) | {"iscrowd": 1}
            for box in record.get("ignored", ())
            for label in range(len(self.class_names))
        ]
        annotations = [*record["annotations"], *crowds]
        return [_to_coco_annotation(annotation, record, iou_type) for annotation in annotations]

    def compute_ap_by_iou(self, task: str) -> dict[float, float]:
        """Return the AP of this process's detections at each of COCO's ten IoU thresholds."""
        with contextlib.redirect_stdout(io.StringIO()):
            coco_eval = self._match_detections(task, self.detections)
        precisions = np.ma.masked_less(coco_eval.eval["precision"][..., 0, -1], 0)
        values = (100 * precisions.mean((1, 2))).filled(math.nan)
        return dict(zip(coco_eval.params.iouThrs.round(2).tolist(), values.tolist(), strict=True))

    def _match_detections(self, task: str, detections: list[Record]) -> COCOeval:
        iou_type, eval_class = ("segm", BoundaryEval) if task == "boundary" else (task, COCOeval)
        truth = chain.from_iterable(
            self._list_ground_truth(record, iou_type) for record in self.records
        )
        results = (
            {**detection, "area": _compute_area(detection, iou_type), "iscrowd": 0}
            for detection in detections
        )
        coco_eval = eval_class(self._build_index(truth), self._build_index(results), iou_type)
        coco_eval.evaluate()
        coco_eval.accumulate()
        return coco_eval

    def _score_task(self, task: str, detections: list[Record]) -> dict[str, float]:
        coco_eval = self._match_detections(task, detections)
        coco_eval.summarize()

        scores = dict(zip(_SUMMARY_METRICS, coco_eval.stats, strict=False))
        ap_by_iou = coco_eval.eval["precision"][..., 0, -1].mean(1)  # all sizes, 100 detections
        scores |= self.map_class_scores("AP", ap_by_iou.mean(0))
        scores |= self.map_class_scores("AP50", ap_by_iou[0])
        # pycocotools returns -1 where there is no ground truth.
        return {name: float(100 * ap) if ap >= 0 else math.nan for name, ap in scores.items()}

    def _build_index(self, annotations: Iterable[Record]) -> COCO:
        coco = COCO()
        coco.dataset = {
            "images": [{**record, "id": record["image_id"]} for record in self.records],
            "categories": [{"id": label} for label in range(len(self.class_names))],
            # Ids start at 1, since pycocotools treats a match to id 0 as no match.
            "annotations": [{**item, "id": index} for index, item in enumerate(annotations, 1)],
        }
        coco.createIndex()
        return coco


class BoundaryEval(COCOeval):
    """Matches masks by the minimum of their IoU and the IoU of their boundaries."""

    def computeIoU(self, image_id: Any, category_id: int) -> Any:
        ious = super().computeIoU(image_id, category_id)
        if len(ious) == 0:
            return ious
        truth = self._gts[image_id, category_id]
        detections = sorted(self._dts[image_id, category_id], key=lambda item: -item["score"])
        boundaries = (
            [extract_boundary(instance["segmentation"]) for instance in instances]
            for instances in (detections[: len(ious)], truth)
        )
        min_ious = np.minimum(ious, rle.iou(*boundaries, [0] * len(truth)))
        return np.where([annotation["iscrowd"] for annotation in truth], ious, min_ious)


def extract_boundary(encoded_mask: RLE) -> RLE:
    """Return the pixels of a mask that are near its contour or the edge of the image."""
    mask, size = LocalMask.decode(encoded_mask), encoded_mask["size"]
    width = max(round(_BOUNDARY_WIDTH * math.hypot(*size)), 1)
    distances = cv2.distanceTransform(np.pad(mask.pixels, 1).view(np.uint8), cv2.DIST_C, 3)
    return LocalMask(mask.window, mask.pixels & (distances[1:-1, 1:-1] <= width)).encode(*size)


def compute_mask_fraction(records: Sequence[Record]) -> float:
    """Return the fraction of the instances that have a mask, and not only a box."""
    annotations = chain.from_iterable(record["annotations"] for record in records)
    has_mask = ["segmentation" in item for item in annotations if not item.get("iscrowd")]
    return sum(has_mask) / len(has_mask) if has_mask else 1.0


def _to_coco_annotation(annotation: Record, image: Record, iou_type: str) -> Record:
    truth = {
        "iscrowd": 0,
        **annotation,
        "image_id": image["image_id"],
        "bbox": BoxMode.convert(annotation["bbox"], annotation["bbox_mode"], BoxMode.XYWH_ABS),
    }
    if iou_type == "segm" and "segmentation" not in truth:
        x1, y1, x2, y2 = xywh_to_xyxy(truth["bbox"])
        truth |= {"segmentation": [[x1, y1, x2, y1, x2, y2, x1, y2]], "iscrowd": 1}
    if "segmentation" in truth:
        truth["segmentation"] = to_rle(truth["segmentation"], image["height"], image["width"])
    if "area" not in truth:
        truth["area"] = _compute_area(truth, "segm" if "segmentation" in truth else "bbox")
    return truth


def _compute_area(instance: Record, iou_type: str) -> float:
    if iou_type == "segm":
        return float(rle.area(instance["segmentation"]))
    return float(np.prod(instance["bbox"][2:]))
