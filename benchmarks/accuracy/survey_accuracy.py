"""Measure the accuracy of counts and cover with the defaults of ``undersea predict``."""

import contextlib
import csv
import re
import shutil
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from undersea import predict
from undersea.geometry import Box, compute_box_ious, match_greedily
from undersea.inference.detector import MIN_STORED_SCORE
from undersea.labels.formats import suim
from undersea.labels.formats.coco import open_coco
from undersea.labels.label_maps import read_label_map
from undersea.labels.records import xywh_to_xyxy

from .simulated_reviewer import simulate_review

_INVERTEBRATES = "animal_starfish", "animal_shells", "animal_crab", "animal_etc"
_FISH = "animal_fish", "animal_eel"

Row = tuple[str, str]  # a metric's description and value


@dataclass
class SurveyAccuracy:
    """Each ``score_*`` method runs the model on one data set, and yields rows of the table."""

    DEFAULT_SCORES = (
        "ozfish",
        "deepfish",
        "invertebrates",
        "schools",
        "brackish",
        "cover",
        "miou",
        "uiis",
    )
    ALL_SCORES = *DEFAULT_SCORES, "precision", "review"

    data_root: Path
    output_root: Path
    weights: Path | None

    def score_ozfish(self) -> Iterator[Row]:
        yield from self._score_fish("OzFish")

    def score_deepfish(self) -> Iterator[Row]:
        yield from self._score_fish("DeepFish")

    def _score_fish(self, dataset: str) -> Iterator[Row]:
        survey = self._run_survey(dataset.lower(), self.data_root / dataset / "val")
        labelled = _read_boxes(self.data_root / dataset / "val.json")
        detected = _read_boxes(survey / "annotations.json")
        match_count = sum(
            len(match_greedily(compute_box_ious(detected[name], boxes), 0.3))
            for name, boxes in labelled.items()
        )
        label_count = sum(map(len, labelled.values()))
        detection_count = sum(map(len, detected.values()))
        precision = 100 * match_count / max(detection_count, 1)
        recall = 100 * match_count / label_count
        f1 = 200 * match_count / (label_count + detection_count)
        error = sum(abs(len(detected[name]) - len(boxes)) for name, boxes in labelled.items())
        yield f"{dataset} val: F1", f"{f1:.1f} (precision {precision:.0f}, recall {recall:.0f})"
        yield f"{dataset} val: summed count error over summed count", f"{error / label_count:.2f}"

    def score_invertebrates(self) -> Iterator[Row]:
        """Count the fish reported in TrashCan's frames that show invertebrates and no fish."""
        paths = []
        for split in ("train", "val"):
            labels = self.data_root / f"TrashCan/instance_version/instances_{split}_trashcan.json"
            animals, fish = _read_boxes(labels, _INVERTEBRATES), _read_boxes(labels, _FISH)
            paths += [
                labels.parent / split / name for name in animals if animals[name] and not fish[name]
            ]
        detected = _read_boxes(self._run_survey("invertebrates", paths) / "annotations.json")
        mean_count = sum(map(len, detected.values())) / len(paths)
        yield (
            f"TrashCan's {len(paths)} frames of invertebrates: false fish an image",
            f"{mean_count:.2f}",
        )

    def score_schools(self) -> Iterator[Row]:
        """Compare the counts of schools with the true counts, which are in the file names."""
        rows = read_rows(self._run_survey("schools", self.data_root / "schools") / "counts.csv")
        true_counts = (re.sub(r"\D", "", row["file"]) for row in rows)
        yield f"Schools of {', '.join(true_counts)}", ", ".join(row["count_fish"] for row in rows)

    def score_brackish(self) -> Iterator[Row]:
        yield from compare_brackish_maxn(
            self.data_root, self.predict_maxn(self.data_root / "Brackish/videos")
        )

    def predict_maxn(self, videos: Path | list[Path]) -> dict[str, int]:
        rows = read_rows(self._run_survey("brackish", videos) / "maxn.csv")
        return {row["video"]: int(row["maxn"]) for row in rows if row["class"] == "fish"}

    def score_cover(self) -> Iterator[Row]:
        split = self.data_root / "SUIM/TEST"
        rows = read_rows(self._run_survey("cover", split / "images") / "counts.csv")
        label_maps = {
            Path(record["file_name"]).name: read_label_map(record)
            for record in suim.read_suim(split)
        }
        for code in ("RI", "SR"):
            name, label = suim.UIIS_NAMES[code], suim.CLASSES.index(code)
            errors = [
                float(row[f"cover_{name}"]) - 100 * (label_maps[row["file"]] == label).mean()
                for row in rows
            ]
            value = f"{np.abs(errors).mean():.1f} points (bias {np.mean(errors):+.1f})"
            yield f"SUIM TEST: error of a photo's cover of {name}", value

    def score_miou(self) -> Iterator[Row]:
        scores = self.evaluate("miou", self.data_root / "SUIM", "test")["sem_seg"]
        yield "SUIM TEST: mIoU", f"{scores['mIoU']:.1f}"

    def score_uiis(self) -> Iterator[Row]:
        scores = self.evaluate("uiis", self.data_root / "UIIS/UDW/annotations/val.json", "val")
        yield (
            "UIIS val: mask AP; fish",
            f"{scores['segm']['AP']:.1f}; {scores['segm']['AP-fish']:.1f}",
        )

    def score_precision(self) -> Iterator[Row]:
        """Score the survey's backend in each precision, on the detections that it stores."""
        root = self.data_root / "UIIS/UDW"
        for name in ("float32", "auto"):
            options = {"precision": name, "threshold": MIN_STORED_SCORE, "tile": 0}
            detections = (
                self._run_survey(f"precision_{name}", root / "val", **options) / "annotations.json"
            )
            ap = _compute_mask_ap(root / "annotations/val.json", detections)
            yield f"UIIS val: mask AP of a survey, in the precision {name}", f"{ap:.2f}"

    def score_review(self) -> Iterator[Row]:
        root = self.data_root / "LifeCLEF"
        survey = self._run_survey("review", root / "videos")
        for style, plays_video in (("peaks only", False), ("with playback", True)):
            copy = shutil.copytree(survey, survey.with_name(f"review, {style}"))
            result = simulate_review(copy, root / "boxes.csv", plays_video)
            breakdown = ", ".join(f"{count} {name}" for name, count in result.decisions.items())
            prefix = f"LifeCLEF, {result.track_count} tracks, {style}"
            yield f"{prefix}: decisions", f"{result.decisions.total()} ({breakdown})"
            yield f"{prefix}: right MaxN", f"{result.correct_count} of {result.species_count}"
            yield f"{prefix}: video watched", f"{result.played_seconds:.0f} s"

    def _run_survey(self, name: str, footage: Path | list[Path], **options: Any) -> Path:
        predict(footage, self.output_root / name, weights=self.weights, progress=False, **options)
        return self.output_root / name

    def evaluate(self, name: str, labels: Path, split: str) -> dict[str, dict[str, float]]:
        from undersea.finetune import evaluate  # the other scores do not need torch

        with contextlib.redirect_stdout(None):
            return evaluate(labels, self.output_root / name, split=split, weights=self.weights)


def compare_brackish_maxn(data_root: Path, predicted: dict[str, int]) -> Iterator[Row]:
    """Compare the ``predicted`` MaxN of fish in each clip with the labelled MaxN."""
    labelled: dict[str, int] = defaultdict(int)
    for row in read_rows(data_root / "Brackish/counts.csv"):
        labelled[row["video"]] = max(labelled[row["video"]], int(row["fish"]))
    error = sum(abs(predicted[clip] - maxn) for clip, maxn in labelled.items())
    false_alarms = [predicted[clip] > 0 for clip, maxn in labelled.items() if not maxn]
    yield "Brackish: summed error of MaxN over summed MaxN", f"{error / sum(labelled.values()):.2f}"
    yield "Brackish: empty clips with fish", f"{sum(false_alarms)} of {len(false_alarms)}"


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def _compute_mask_ap(labels: Path, annotations: Path) -> float:
    with contextlib.redirect_stdout(None):
        labelled, predicted = COCO(labels), COCO(annotations)
        image_ids = {image["file_name"]: image["id"] for image in labelled.imgs.values()}
        detections = [
            {
                "image_id": image_ids[predicted.imgs[annotation["image_id"]]["file_name"]],
                "segmentation": predicted.annToRLE(annotation),
                **{key: annotation[key] for key in ("category_id", "score")},
            }
            for annotation in predicted.anns.values()
        ]
        evaluation = COCOeval(labelled, labelled.loadRes(detections))
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return 100 * evaluation.stats[0]


def _read_boxes(path: Path, class_names: Collection[str] = ("fish",)) -> dict[str, list[Box]]:
    """Return a COCO file's boxes of ``class_names`` by file name, including empty images."""
    with open_coco(path) as coco:
        return {
            image["file_name"]: [
                xywh_to_xyxy(annotation["bbox"])
                for annotation in image["annotations"]
                if coco.categories[annotation["category_id"]] in class_names
            ]
            for image in coco.images
        }
