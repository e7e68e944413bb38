"""Read training labels from a data set, or from what reviewers confirmed in a survey."""

import json
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError
from ..fileio.atomic_write import write_text_atomically
from ..fileio.checksums import compute_file_hash
from ..fileio.directories import STORE_FILE
from ..fileio.paths import make_absolute
from ..geometry import Box, Window
from ..inference import Detection
from ..labels import LabelledData, LabelType, convert_to_semantic, read_labels
from ..labels.class_names import match_classes
from ..labels.records import make_image_record
from ..labels.validation import validate_records
from ..media.transforms import CROP_SIDE, crop_square
from ..media.visualization import write_jpeg
from .api import contains_survey, open_survey
from .cover.training_points import read_survey_points
from .frame_cache import FrameCache
from .results import Results
from .store import File, Frame

_LABEL_TYPES_BY_TASK = {
    "instances": [LabelType.OBJECTS],
    "semantic": [LabelType.PIXELS, LabelType.POINTS],
    "species": [LabelType.CROPS],
}
_CONFIRMED_DIRECTORY = ".confirmed"  # inside the survey directory; rewritten on every read
_CROPS_PER_TRACK = 4


def read_training_data(
    source: str | Path,
    task: str | None = None,
    requires_review: bool = False,
    prefer_species: bool = True,
) -> LabelledData:
    """Read labels of any type. By default, their type determines the task.

    Args:
        requires_review: reject a survey whose only labels are the model's predictions.
        prefer_species: if ``task`` is ``None``, prefer a survey's reviewed species labels.
    """
    if task not in (None, *_LABEL_TYPES_BY_TASK):
        raise InputError(f"task must be {' or '.join(_LABEL_TYPES_BY_TASK)}, got {task!r}")
    use_species = task == "species" or (task is None and prefer_species)
    data = _read_survey_or_labels(source, task, requires_review, use_species)
    if task == "semantic" and data.label_type == LabelType.OBJECTS:
        convert_to_semantic(data)
    if task is not None and data.label_type not in _LABEL_TYPES_BY_TASK[task]:
        raise InputError(f"{source} labels {data.label_type}, which are not for the task {task}")
    return data


def _read_survey_or_labels(
    source: str | Path, task: str | None, requires_review: bool, use_species: bool
) -> LabelledData:
    """Read a data set, or else a survey's points, crops, confirmed frames or exports."""
    path = make_absolute(source)
    directory = path if path.is_dir() else path.parent
    # Only training migrates an old survey. Other callers read its exported files as they are.
    may_migrate = requires_review and path.is_dir()
    if not (contains_survey(directory) if may_migrate else (directory / STORE_FILE).exists()):
        return read_labels(source)
    with open_survey(directory) as store:
        results = Results(store)
        if path.is_dir() and task in (None, "semantic") and (points := read_survey_points(results)):
            if any(state.confirmations for *_, state in results.annotations.iterate_states()):
                points.notes.append("For its animals instead, add --task species or instances")
            return points
        if path.is_dir() and use_species and (crops := _read_species_crops(results)):
            return crops
        if path.is_dir() and _list_confirmed_frames(results):
            return read_labels(_write_confirmed_frames(results))
        coco_path, table_hashes = directory / "annotations.json", store.get_table_digests()
        is_edited = (
            coco_path.exists()
            and (coco_path.name, compute_file_hash(coco_path)) not in table_hashes
        )
    if requires_review and path.is_dir() and not is_edited:
        raise InputError(
            f"{source} has no confirmed frames, and a model cannot be trained or evaluated on its "
            "own predictions. Confirm frames with `undersea review`, or import an edited file with "
            "`undersea report --corrections`"
        )
    # The photos are outside the survey directory, and only the survey records their paths.
    image_paths = {file.name: results.locations.get_path(file) for file in results.files}
    # A survey of several videos also has a COCO file for each.
    return read_labels(coco_path if path.is_dir() and coco_path.exists() else source, image_paths)


def _write_confirmed_frames(results: Results) -> Path:
    """Write the confirmed frames as a COCO data set, and return its directory."""
    root, category_ids = results.directory / _CONFIRMED_DIRECTORY, results.category_ids
    shutil.rmtree(root, ignore_errors=True)
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    with closing(FrameCache(results.locations, results.settings.fps)) as frame_cache:
        for image_id, (name, file, frame) in enumerate(_iterate_confirmed_frames(results)):
            size = {"height": frame.height, "width": frame.width}
            images.append({"id": image_id, "file_name": name, **size})
            detections = [item for item in frame.detections if results.is_counted(item.label)]
            image = frame_cache.read_image(file, frame.index)
            if window := results.geometry.find_partial_window(file, frame):
                # Animals outside the annotation area have no labels, and must not be background.
                image = _keep_boxes(image, [window.box, *(item.box for item in detections)])
            write_jpeg(image, root / name, quality=95)
            animals = results.annotations.states[file][frame.index].animals
            outlined_ids = {animal.detection.id for animal in animals if animal.is_outlined}
            annotations += [
                {
                    "id": len(annotations) + index,
                    "image_id": image_id,
                    "category_id": category_ids[detection.label],
                    **_describe_geometry(detection, frame, detection.id in outlined_ids),
                }
                for index, detection in enumerate(detections, 1)
            ]
    used_ids = {annotation["category_id"] for annotation in annotations}
    categories = [
        {"id": category_ids[label], "name": name}
        for label, name in results.counted_classes.items()
        if category_ids[label] in used_ids
    ]
    with write_text_atomically(root / "annotations.json") as stream:
        json.dump({"images": images, "annotations": annotations, "categories": categories}, stream)
    return root


def _describe_geometry(detection: Detection, frame: Frame, is_outlined: bool) -> dict[str, Any]:
    """Return the box, and the mask only if a person drew it: a count does not check masks."""
    x1, y1, x2, y2 = detection.box
    mask = detection.to_rle(frame.height, frame.width) if is_outlined else []
    return {"bbox": [x1, y1, x2 - x1, y2 - y1], "segmentation": mask}


def _keep_boxes(image: np.ndarray, boxes: list[Box]) -> np.ndarray:
    """Return a copy of ``image`` that is black outside ``boxes``."""
    result = np.zeros_like(image)
    for box in boxes:
        slices = Window.from_box(np.maximum(box, 0)).to_slices()
        result[slices] = image[slices]
    return result


def _list_confirmed_frames(results: Results) -> list[tuple[File, float]]:
    states = results.annotations.iterate_states()
    return [(file, index) for file, index, _ in states if results.is_confirmed(file, index)]


def _iterate_confirmed_frames(results: Results) -> Iterator[tuple[str, File, Frame]]:
    """Yield each confirmed frame once, with the relative path for its image.

    Each deployment has one directory, so that it stays in one split.
    """
    remaining = set(_list_confirmed_frames(results))
    for deployment_number, deployment in enumerate(results.deployments, 1):
        # The prefix and the suffix prevent the name from being read as a split, such as "test".
        short_name = re.sub(r"[^0-9A-Za-z]+", "", deployment.name)[:40]
        directory = f"deployment{short_name}x{deployment_number}"
        for file, span, _ in deployment.segments:
            for index in sorted(results.annotations.states[file]):
                if (file, index) in remaining and span.first <= index < span.end:
                    remaining.remove((file, index))
                    position = results.annotations.get_key(file, index).position
                    # With these names, the chapters of a deployment are read as one video.
                    name = f"{directory}/frame{file.id:06}{position:09}.jpg"
                    yield name, file, results.get_reported_frame(file, index)


def _read_species_crops(results: Results) -> LabelledData | None:
    """Return a few crops of each track with a reviewed species, or ``None`` if there is none."""
    tracks: dict[tuple[int, int, int], list[tuple[File, float, Detection]]] = defaultdict(list)
    for file, frame_index, fish in _iterate_reviewed_species(results):
        tracks[fish.label, file.id, fish.track or fish.id].append((file, frame_index, fish))
    if not tracks:
        return None

    data = LabelledData(results.directory, "named fish", LabelType.CROPS)
    data.notes.append("To fine-tune on its confirmed frames instead, add --task instances")
    class_names = {label: results.annotations.classes.names[label] for label, *_ in tracks}
    labels = data.add_classes("train", class_names)
    samples = [
        (*track[index], track_index)
        for track_index, track in enumerate(tracks.values())
        for index in np.unique(np.linspace(0, len(track) - 1, _CROPS_PER_TRACK).astype(int))
    ]
    samples.sort(key=lambda sample: (sample[0].id, sample[1]))  # decoding order
    with closing(FrameCache(results.locations, results.settings.fps)) as frame_cache:
        for file, frame_index, fish, track_index in samples:
            directory = data.get_temporary_directory(results.directory / str(file.id))
            path = directory / f"{frame_index}_{fish.id}.jpg"
            crop = crop_square(frame_cache.get_image(file, frame_index), fish.box)
            write_jpeg(crop, path, quality=95)
            record = make_image_record(path, data.get_relative_name(path), CROP_SIDE, CROP_SIDE)
            fields = {"label": labels[fish.label], "animal": track_index, "is_framed": True}
            data.splits["train"].append(record | fields)
    validate_records(data)
    data.drop_empty_splits()
    return data


def _iterate_reviewed_species(results: Results) -> Iterator[tuple[File, float, Detection]]:
    """Yield each fish whose species a reviewer has checked, with its file and frame index."""
    model = results.model
    (fish_label,) = match_classes(["fish"], model.classes)
    if fish_label is None:
        return
    for file, frame_index, state in results.annotations.iterate_states():
        is_confirmed = results.is_confirmed(file, frame_index)
        for animal in state.counted_animals:
            label, model_label = animal.detection.label, animal.model_label
            is_fish = model_label is None or model.get_parent_label(model_label) == fish_label
            is_species = label >= len(model.classes) or model.get_parent_label(label) != label
            if is_fish and is_species and (is_confirmed or animal.named_by):
                yield file, frame_index, animal.detection
