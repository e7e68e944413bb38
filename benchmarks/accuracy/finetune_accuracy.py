"""Measure the accuracy after ``undersea train`` with its defaults, for each label type."""

import contextlib
import csv
import json
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import av
import cv2
import numpy as np

from undersea.labels.formats import suim
from undersea.labels.label_maps import read_label_map
from undersea.media.transforms import crop_square

from .survey_accuracy import Row, SurveyAccuracy, compare_brackish_maxn, read_rows

_POINT_COUNT = 50  # per image
_MAX_CROP_COUNTS = {"train": 10, "val": 30}  # per species
_NON_SUIM_MODEL = "suim/upernet_slim"  # unlike the bundled model, it was not trained on SUIM


@dataclass
class FineTuningAccuracy:
    """Each ``score_*`` method fine-tunes ``weights`` on one data set, and yields table rows."""

    ALL_SCORES = "deepfish", "brackish", "fish4knowledge", "lifeclef", "masks", "points"
    DEFAULT_SCORES = ALL_SCORES

    data_root: Path
    output_root: Path
    weights: Path | None

    def score_deepfish(self) -> Iterator[Row]:
        labels = self.data_root / "DeepFish"
        before = SurveyAccuracy(self.data_root, self.output_root / "deepfish_before", self.weights)
        after = self._train_model("deepfish", labels)
        for phase, accuracy in ("before", before), ("after", after):
            boxes = accuracy.evaluate("val", labels, "val")["bbox"]
            yield f"DeepFish val: box AP; AP50, {phase}", f"{boxes['AP']:.1f}; {boxes['AP50']:.1f}"
            yield from ((f"{name}, {phase}", value) for name, value in accuracy.score_deepfish())

    def score_brackish(self) -> Iterator[Row]:
        """Survey each half of the clips with a model trained without their frames."""
        source = self.data_root / "Brackish"
        predicted: dict[str, int] = {}
        clips = sorted((source / "videos").iterdir())
        for name, held_out in (("brackish_even", clips[::2]), ("brackish_odd", clips[1::2])):
            _copy_frames(source, self.output_root / name, tuple(clip.stem for clip in held_out))
            predicted |= self._train_model(name, self.output_root / name).predict_maxn(held_out)
        yield from compare_brackish_maxn(self.data_root, predicted)

    def score_fish4knowledge(self) -> Iterator[Row]:
        yield from self._score_species("Fish4Knowledge", self.data_root / "Fish4Knowledge")

    def score_lifeclef(self) -> Iterator[Row]:
        _write_crops(self.data_root / "LifeCLEF", self.output_root / "LifeCLEF")
        yield from self._score_species("LifeCLEF", self.output_root / "LifeCLEF")

    def score_masks(self) -> Iterator[Row]:
        yield from self._score_semantic("masks", self.data_root / "SUIM")

    def score_points(self) -> Iterator[Row]:
        _write_point_labels(self.data_root / "SUIM/train_val", self.output_root / "points")
        yield from self._score_semantic("points", self.output_root / "points")

    def _score_species(self, name: str, crops: Path) -> Iterator[Row]:
        start = time.perf_counter()
        run = self._train_model(name, crops).output_root / "run"
        yield f"{name}: seconds to train and score", f"{time.perf_counter() - start:.0f}"
        scores = json.loads((run / "scores.json").read_bytes())["classification"]
        yield f"{name}: named rightly; unnamed", "{accuracy:.1f}%; {unnamed:.1f}%".format(**scores)
        yield f"{name}: a left-out species unnamed", f"{scores['strangers_unnamed']:.0f}%"

    def _score_semantic(self, label_type: str, labels: Path) -> Iterator[Row]:
        for name, initial_model in (("default", None), ("novice", _NON_SUIM_MODEL)):
            accuracy = self._train_model(f"{label_type}_{name}", labels, initial_model)
            scores = accuracy.evaluate("test", self.data_root / "SUIM", "test")["sem_seg"]
            source = initial_model or "the default"
            yield (
                f"SUIM TEST: mIoU; error of cover, with {label_type}, from {source}",
                "{mIoU:.1f}; {cover_error:.1f}".format(**scores),
            )

    def _train_model(
        self, name: str, labels: Path, initial_model: str | None = None
    ) -> SurveyAccuracy:
        from undersea.finetune import fine_tune  # the survey scores do not need torch

        directory = self.output_root / f"{name}_after"
        directory.mkdir(parents=True)
        with (
            (directory / "train.log").open("w", encoding="utf-8") as log_file,
            contextlib.redirect_stdout(log_file),
        ):
            fine_tune(labels, directory / "run", start=initial_model or self.weights)
        return SurveyAccuracy(self.data_root, directory, directory / "run/model.safetensors")


def _copy_frames(source: Path, target: Path, excluded_prefixes: tuple[str, ...]) -> None:
    coco = json.loads((source / "frames.json").read_bytes())
    images = {
        image["id"]: image
        for image in coco["images"]
        if not image["file_name"].startswith(excluded_prefixes)
    }
    coco["images"] = list(images.values())
    coco["annotations"] = [label for label in coco["annotations"] if label["image_id"] in images]
    (target / "frames").mkdir(parents=True)
    (target / "frames.json").write_text(json.dumps(coco), encoding="utf-8")
    for image in images.values():
        shutil.copy(source / "frames" / image["file_name"], target / "frames")


def _write_crops(source: Path, target: Path) -> None:
    """Crop the species that occur in several clips. Per species, each clip is in one split."""
    boxes: dict[str, dict[str, list[dict[str, str]]]] = defaultdict(lambda: defaultdict(list))
    for row in read_rows(source / "boxes.csv"):
        boxes[row["species"]][row["video"]].append(row)
    crops_by_frame = defaultdict(list)
    for species, by_clip in boxes.items():
        clips = list(by_clip.values())
        if len(clips) < 2:
            continue
        for split_index, (split, max_count) in enumerate(_MAX_CROP_COUNTS.items()):
            rows = [row for clip in clips[split_index::2] for row in clip]
            for index in np.unique(np.linspace(0, len(rows) - 1, max_count).astype(int)):
                path = target / split / species / f"{index}.png"
                row = rows[index]
                crops_by_frame[row["video"], int(row["frame"])].append((path, row))
    for clip in {clip for clip, _ in crops_by_frame}:
        with av.open(source / "videos" / clip) as video:
            for frame_index, frame in enumerate(video.decode(video=0)):
                for path, row in crops_by_frame.get((clip, frame_index), ()):
                    x, y, width, height = (int(row[key]) for key in ("x", "y", "width", "height"))
                    crop = crop_square(
                        frame.to_ndarray(format="bgr24"), (x, y, x + width, y + height)
                    )
                    path.parent.mkdir(parents=True, exist_ok=True)
                    cv2.imwrite(str(path), crop)


def _write_point_labels(split: Path, target: Path) -> None:
    """Write a split's images with CoralNet's table of random points, labelled from the masks."""
    shutil.copytree(split / "images", target / "images", copy_function=shutil.copyfile)
    rng = np.random.default_rng(0)
    with (target / "points.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["Name", "Row", "Column", "Label"])
        for record in suim.read_suim(split):
            labels, name = read_label_map(record), Path(record["file_name"]).name
            for y, x in rng.integers(labels.shape, size=(_POINT_COUNT, 2)):
                writer.writerow([name, y, x, suim.CLASSES[labels[y, x]]])
