"""Migrate the surveys that release 0.1 stored in ``.progress.sqlite``.

That file has the settings and the detections above the threshold. The remaining model metadata and
the input paths are taken from the survey's annotations.json, if it exists.
"""

import errno
import json
import os
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from ..errors import InputError
from ..fileio.directories import OLD_STORE_FILE, STORE_FILE
from ..fileio.paths import VIDEO_SUFFIXES
from ..geometry import Polygons
from ..inference import Detection, Detector, ModelInfo, Prediction
from ..labels.formats.suim import UIIS_NAMES
from ..media.exif import CaptureInfo
from ..serialization import from_stored
from .deployments import Span
from .exports.image_cache import iterate_image_specs
from .inputs import Locations, compute_fingerprint
from .options import Settings, get_stored_config_name
from .results import Results
from .statistics import build_timelines, compute_maxn, load_series
from .store import File, FileState, FileType, Frame, Store, create_store

STORE_FILES = STORE_FILE, OLD_STORE_FILE  # either one marks a directory as a survey

_UNCHANGED_SETTINGS = ("threshold", "fps", "start", "end", "min_size", "max_size")


class MigratedDetector:
    """Maps a detector's labels to those of a migrated store, which has only selected classes."""

    def __init__(self, detector: Detector, stored_info: ModelInfo) -> None:
        self.detector, self.workers = detector, detector.workers
        info, names = detector.info, stored_info.classes
        self.info = replace(stored_info, short_side=info.short_side, capacity=info.capacity)
        self.labels = np.array(
            [names.index(name) if name in names else -1 for name in info.classes]
        )

    @classmethod
    def wrap_if_needed(cls, detector: Detector, store: Store) -> Detector:
        """Wrap ``detector`` if its classes differ from the store's."""
        stored_info = store.model
        if detector.info.classes == stored_info.classes:
            return detector
        if stored_info.has_class_map:
            raise InputError(
                f"cannot add to the survey in {store.directory}, because release 0.1 stored only a "
                "subset of its model's classes. Choose another output directory"
            )
        return cls(detector, stored_info)

    def __call__(self, image: np.ndarray, min_score: float) -> Prediction:
        boxes, scores, labels, masks, _ = self.detector(image, min_score)
        keep = (labels := self.labels[labels]) >= 0
        masks = None if masks is None else masks[keep]
        return Prediction(boxes[keep], scores[keep], labels[keep], masks)


def migrate_survey(directory: Path, load_model_info: Callable[[], ModelInfo] | None) -> None:
    """Create a store from the old database, which is not modified.

    Args:
        load_model_info: called only if the survey's files do not fully describe the model.
    """
    path = directory / OLD_STORE_FILE
    try:
        with closing(sqlite3.connect(path, timeout=0)) as database:
            database.execute("PRAGMA locking_mode = EXCLUSIVE")  # so its WAL needs no shared memory
            create_store(directory, lambda store: _populate_store(store, database, load_model_info))
    except (KeyError, TypeError, json.JSONDecodeError, sqlite3.Error) as error:
        raise InputError(f"cannot open the survey in {path}: {error}") from error


def add_missing_fingerprints(store: Store, locations: Locations) -> set[int]:
    """Fingerprint the migrated files that are at their recorded paths.

    Release 0.1 recorded only paths. The survey and its footage may both have been copied since.

    Returns:
        The ids of the files that had no fingerprint, which may therefore be at other paths too.
    """
    files = [
        file for file in store.get_files() if not file.fingerprint and store.count_frames(file)
    ]
    for file in files:
        if (path := locations.find_path(file)) is not None:
            with suppress(OSError):
                file.fingerprint = compute_fingerprint(path)
                store.save_file(file)
                store.mark_dirty()
    return {file.id for file in files}


def _populate_store(
    store: Store, database: sqlite3.Connection, load_model_info: Callable[[], ModelInfo] | None
) -> None:
    old_settings = json.loads(database.execute("SELECT settings FROM run").fetchone()[0])
    coco: dict[str, Any] = {}
    with suppress(OSError, ValueError):
        coco = dict(json.loads((store.directory / "annotations.json").read_bytes()))
    model = _infer_model_info(old_settings, database, coco, store.directory)
    label_map = _infer_label_map(old_settings["classes"], database, coco)
    needs_model = label_map is None or not coco
    if needs_model and load_model_info and (loaded := load_model_info()).digest == model.digest:
        model, label_map = _select_classes(loaded, old_settings["classes"])
    if label_map is None:
        raise InputError(
            f"cannot identify the classes of the survey in {store.directory} without its model "
            f"(SHA-256 {model.digest}). Run `undersea predict` with that model as --weights"
        )
    stored_settings = {name: old_settings[name] for name in _UNCHANGED_SETTINGS} | {
        "config": old_settings["config"] and get_stored_config_name(old_settings["config"]),
        "tile": old_settings["tile"] or 0,
        "single_frames": True,
        "joins_chapters": False,  # each file had its own clock
        "faintest": old_settings["threshold"],
        "all_overlays": True,
        "save_frames": (store.directory / "frames").exists(),
        "overlay_video": (store.directory / "overlay_videos").exists(),
    }
    store.save_metadata(from_stored(Settings, stored_settings), model)

    input_id = store.add_input("footage")  # the real directory name may identify the user
    _copy_files(store, database, input_id, label_map)
    locations = Locations(store)
    if root := _find_photo_root(coco) or _find_video_root(store):
        locations.roots[input_id] = root
        locations.save()
    for name, table_hash in database.execute("SELECT name, digest FROM tables"):
        store.add_table_digest(name, table_hash)
    _register_images(Results(store, locations))


def _copy_files(
    store: Store, database: sqlite3.Connection, input_id: int, label_map: dict[int, int]
) -> None:
    """Copy the rows of the input files to ``store``, with their frames."""
    settings = store.settings
    for name, file_stat, is_done, problem in database.execute("SELECT * FROM sources").fetchall():
        file_type = (
            FileType.VIDEO
            if PurePosixPath(name).suffix.lower() in VIDEO_SUFFIXES
            else FileType.PHOTO
        )
        size, modified = map(int, file_stat.split() or (0, 0))
        store.save_file(
            file := File(0, input_id, name, file_type, FileState.PENDING, size, modified)
        )
        for observation in _read_observations(database, name):
            store.add_frame(file, _convert_observation(observation, label_map))
        is_retryable = problem in map(os.strerror, errno.errorcode)  # an OS error
        if is_done or (problem and not is_retryable and store.count_frames(file)):
            span = (
                Span.from_seconds(settings.start, settings.stop, settings.fps)
                if file.is_video
                else Span()
            )
            file.state, file.completed_spans = FileState.DONE, [(span.first, span.end)]
        file.problem = problem
        store.save_file(file)


def _register_images(results: Results) -> None:
    """Record the existing images as current, so that they are not rendered again."""
    timelines = build_timelines(results, load_series(results))
    maxima = [maxn for timeline in timelines for maxn in compute_maxn(results, timeline)]
    for spec in iterate_image_specs(results, [maxn for maxn in maxima if maxn.file.is_video]):
        path = results.directory / spec.name
        if spec.name.startswith("maxn/"):  # their prefix was an index into all the model's classes
            suffix = path.name.partition("_")[2]
            for old_path in list(path.parent.glob(f"*_{suffix}")):
                if old_path.name.partition("_")[2] == suffix:
                    old_path.replace(path)
        results.store.set_image_signature(spec.name, spec.signature)
    for file in results.files:
        if file.is_video and results.settings.overlay_video:
            results.store.set_image_signature(f"overlay_videos/{file.name}.mp4", "outdated")


def _read_observations(
    database: sqlite3.Connection, file_name: str | None = None
) -> Iterator[dict[str, Any]]:
    """Yield the old per-frame records of one file, or of all files."""
    condition, parameters = ("WHERE source = ?", [file_name]) if file_name else ("", [])
    query = f"SELECT json FROM observations {condition} ORDER BY source, frame"
    return (json.loads(text) for (text,) in database.execute(query, parameters))


def _convert_observation(observation: dict[str, Any], label_map: dict[int, int]) -> Frame:
    frame = Frame(observation["frame"] or 0, observation["height"], observation["width"])
    frame.capture = CaptureInfo(observation["taken"], *(observation["position"] or ()))
    frame.cover = {label_map[int(label)]: cover for label, cover in observation["cover"].items()}
    frame.is_saturated = observation["saturated"]
    for label, score, box, area, shapes, rle in observation["detections"]:
        detection = Detection(label_map[label], score, tuple(box), area=area, model_score=score)
        polygons, rle_counts = Polygons.from_shapes(shapes), rle and rle["counts"]
        frame.detections.append(detection._replace(polygons=polygons, rle_counts=rle_counts))
    return frame


def _infer_model_info(
    settings: dict[str, Any], database: sqlite3.Connection, coco: dict[str, Any], directory: Path
) -> ModelInfo:
    """Reconstruct the model's metadata, with only the classes that the survey reports."""
    names, has_masks, is_semantic = settings["classes"], True, any(_read_observations(database))
    for observation in _read_observations(database):
        detections = observation["detections"]
        has_masks &= bool(observation["cover"]) or not detections
        # A semantic model gives one region for each class, and together they cover the image.
        is_semantic &= len({label for label, *_ in detections}) == len(detections)
        is_semantic &= abs(sum(observation["cover"].values()) - 100) < 1e-6
    with suppress(OSError):  # the header of a finished survey's table is authoritative
        header = (directory / "counts.csv").read_text("utf-8-sig", "replace").partition("\n")[0]
        if "count_" in header or "cover_" in header:
            has_masks, is_semantic = "cover_" in header, "count_" not in header
    is_semantic &= has_masks

    ids = {category.get("name"): category.get("id") for category in coco.get("categories", ())}
    has_all_ids = all(isinstance(ids.get(name), int) for name in names)
    return ModelInfo(
        name=str(coco.get("info", {}).get("model", "model")).partition(" (SHA")[0],
        digest=settings["weights"].removeprefix("SHA-256 "),
        classes=names,
        class_ids=[ids[name] if has_all_ids else index for index, name in enumerate(names, 1)],
        object_classes=0 if is_semantic else len(names),
        has_masks=has_masks and not is_semantic,
        has_class_map=is_semantic,
        short_side=settings["min_size"] or 0,  # the model's default was not recorded
    )


def _infer_label_map(
    names: list[str], database: sqlite3.Connection, coco: dict[str, Any]
) -> dict[int, int] | None:
    """Map the model's labels to indices in ``names``, a subset of its classes, if possible."""
    categories = {item.get("id"): item.get("name") for item in coco.get("categories", ())}
    exported_names = {
        (item.get("score"), *item.get("bbox", ())[:2]): categories.get(item.get("category_id"))
        for item in coco.get("annotations", ())
    }
    votes: dict[int, Counter[Any]] = defaultdict(Counter)  # annotations.json may have been edited
    for observation in _read_observations(database):
        for label, score, box, *_ in observation["detections"]:
            name = exported_names.get((score, *box[:2]))
            votes[label].update([name] if name in names else [])
    if len(votes) == len(names):
        return {label: index for index, label in enumerate(sorted(votes))}
    if {*names, "water"} == set(UIIS_NAMES.values()):  # all the classes of the bundled model
        return {label: label for label in votes}
    label_map = {
        label: names.index(counts.most_common()[0][0]) for label, counts in votes.items() if counts
    }
    return label_map if len(set(label_map.values())) == len(votes) else None


def _select_classes(model: ModelInfo, names: list[str]) -> tuple[ModelInfo, dict[int, int]]:
    """Return ``model`` restricted to the classes in ``names``, and the map to its new labels."""
    labels = [model.classes.index(name) for name in names]
    restricted_model = replace(
        model,
        classes=names,
        class_ids=[model.class_ids[label] for label in labels],
        object_classes=len(names) if model.object_classes else 0,
    )
    return restricted_model, {label: index for index, label in enumerate(labels)}


def _find_photo_root(coco: dict[str, Any]) -> Path | None:
    """Return the directory that file names are relative to, if any photo's path was exported."""
    for image in coco.get("images", ()):
        if str(image.get("path")).endswith(image.get("file_name", "\0")):
            return Path(image["path"].removesuffix(image["file_name"]))
    return None


def _find_video_root(store: Store) -> Path | None:
    """Search the survey's parent and sibling directories for videos, which had no stored path."""
    files, parent = store.get_files(), store.directory.resolve().parent
    for directory in [parent, *sorted(parent.iterdir())] if files else []:
        with suppress(OSError):
            if (directory / files[0].path).stat().st_size == files[0].size:
                return directory
    return None
