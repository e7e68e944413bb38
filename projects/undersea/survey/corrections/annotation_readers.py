"""Map a COCO or VIAME file, edited in another program, onto the frames of its survey."""

import json
import math
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from ...errors import InputError
from ...fileio.paths import make_portable_path, normalize_path
from ...fileio.text import require_max_size
from ...geometry import AnnotationArea, Box, LocalMask, Window, to_rle
from ...labels.formats import viame
from ...labels.formats.coco import CocoFile, open_coco
from ...labels.records import convert_instance, xywh_to_xyxy
from ..annotations import sanitize_class_name
from ..inputs import get_image_name
from ..results import Results
from ..store import File, Frame

_TOLERANCE = 1e-4  # for rounded frame rates
_MIN_VIAME_COLUMNS = 11  # which include a class and its score
_VIAME_SCORE_COLUMN = 7
_CERTAIN_SCORE = re.compile(r"(-?1([.,]0*)?)?")  # what annotation tools write for a drawn box
_MAX_HEADER_LENGTH = 1000
_MAX_FILE_BYTES = 2**30
_DIVE_PHOTO_SUFFIXES = {".bmp", ".jpeg", ".jpg", ".png"}  # DIVE omits other photos from its export
_MODEL_DIGEST = re.compile(r"SHA-256 (\w+)")
_CONFIRMED_ATTRIBUTE = re.compile(r"(?i)\(atr\) confirmed (true|yes|1)")

_Frames = dict[tuple[File, int], list["EditedAnnotation"]]


class EditedAnnotation(NamedTuple):
    """An annotation in an edited file. ``segmentation`` is in COCO's format, or empty."""

    name: str
    box: Box
    segmentation: object = None
    is_drawn: bool = True  # it has no score from a model
    track: int | None = None  # as in `Shape`

    def decode_mask(self, frame: Frame) -> LocalMask | None:
        """Decode ``segmentation``. Return ``None`` if it is missing, invalid or empty."""
        size = {"height": frame.height, "width": frame.width}
        try:
            instance = convert_instance(0, {"segmentation": self.segmentation}, size)
        except (TypeError, ValueError):
            return None
        mask = LocalMask.decode(to_rle(instance["segmentation"], frame.height, frame.width))
        return mask if mask.area else None


@dataclass
class EditedFile:
    """The content of an edited file, and what it declares about its export.

    Attributes:
        frames: the annotations of every frame that it covers, by file and frame index.
        confirmed: the frames that it marks as confirmed.
        revision: see :attr:`AnnotationLayer.revision`.
        at_survey_rate: its content if the frame rate that it declares were ignored.
    """

    frames: _Frames
    confirmed: set[tuple[File, int]] = field(default_factory=set)
    windows: dict[tuple[File, int], Window] = field(default_factory=dict)  # the declared areas
    threshold: float | None = None
    revision: str | None = None
    model_digest: str | None = None
    at_survey_rate: "EditedFile | None" = None


class _VideoRow(NamedTuple):
    frame_index: int  # at the rate of the file
    annotation: EditedAnnotation | None
    is_confirmed: bool


def read_edited_file(path: Path, results: Results) -> EditedFile:
    require_max_size(path, _MAX_FILE_BYTES)
    if path.suffix.lower() != ".json":
        return _map_viame(path, results)
    with open_coco(path) as coco:
        is_dive_video = any("video_id" in image and "video" not in image for image in coco.images)
        if is_dive_video or not coco.images:
            edited = _map_dive_video(path, coco, results)
        else:
            edited = _map_coco_images(path, coco, results)
    threshold, digest = (
        coco.info.get("threshold"),
        _MODEL_DIGEST.search(str(coco.info.get("model"))),
    )
    edited.threshold = threshold if isinstance(threshold, float) else None
    edited.revision, edited.model_digest = coco.info.get("revision"), digest[1] if digest else None
    return edited


def _map_coco_images(path: Path, coco: CocoFile, results: Results) -> EditedFile:
    by_base_name = defaultdict(list)
    for file, frame in _iterate_frames(results, results.files):
        name = get_image_name(file, frame.index) if file.is_multi_frame else file.name
        by_base_name[_get_base_name(name)].append((normalize_path(name), file, frame))

    def find_frame(file_name: str) -> tuple[File, Frame]:
        # Annotation tools add or remove leading directories.
        name = normalize_path(file_name).removeprefix("frames/")
        candidates = by_base_name.get(_get_base_name(name), [])
        matches = [(file, frame) for key, file, frame in candidates if key == name] or [
            (file, frame)
            for key, file, frame in candidates
            if f"/{key}".endswith(f"/{name}") or name.endswith(f"/{key}")
        ]
        if len(matches) != 1:
            count = "several images" if matches else "no image"
            raise InputError(f"{path} lists {file_name}, which matches {count} of this survey")
        return matches[0]

    edited = EditedFile({})
    for image in coco.images:
        file, frame = find_frame(image["file_name"])
        for key, expected in (("height", frame.height), ("width", frame.width)):
            if image.get(key) not in (None, 0, expected):
                raise InputError(
                    f"{path} gives {image['file_name']} the {key} {image[key]}; expected the "
                    f"survey's, {expected}"
                )
        annotations = edited.frames.setdefault((file, frame.index), [])
        annotations += [_convert_coco_annotation(path, coco, item) for item in image["annotations"]]
        if (area := image.get("annotation_area")) is not None:
            window = AnnotationArea.parse(str(area)).to_window((frame.height, frame.width))
            edited.windows[file, frame.index] = window
        if _is_confirmed(coco, image):
            edited.confirmed.add((file, frame.index))
    if "dive_extensions" in coco.info:  # DIVE lists only the photos that have an annotation
        names = {file.sequence_name for file, _ in edited.frames}
        for files in (results.sequences[name] for name in names):
            edited.frames = _list_covered_frames(results, files, edited.frames) | edited.frames
    return edited


def _map_dive_video(path: Path, coco: CocoFile, results: Results) -> EditedFile:
    if len(videos := json.loads(path.read_bytes()).get("videos", [])) != 1:
        raise InputError(f"{path} must list photos or one video, but has {len(videos)} videos")
    (video,) = videos
    file = _find_sequence(path, results, {_get_base_name(str(video.get("name")))})[0]
    rows = [
        _VideoRow(
            int(image["frame_index"]),
            item and _convert_coco_annotation(path, coco, item),
            _is_confirmed(coco, image),
        )
        for image in coco.images
        for item in image["annotations"] or [None]
    ]
    return _map_video_rows(path, results, file, rows, video.get("annotation_fps"))


def _convert_coco_annotation(path: Path, coco: CocoFile, item: dict[str, Any]) -> EditedAnnotation:
    values = _get_attributes(item) | item
    return EditedAnnotation(
        sanitize_class_name(coco.categories[item["category_id"]]),
        _validate_box(xywh_to_xyxy(list(map(float, item["bbox"])))),
        item.get("segmentation"),
        is_drawn=values.get("score") in (None, 1),
        track=_make_track_id(path, values.get("track_id")),
    )


def _get_attributes(item: dict[str, Any]) -> dict[str, Any]:
    attributes = item.get("dive_detection_attributes") or item.get("attributes")
    return attributes if isinstance(attributes, dict) else {}


def _is_confirmed(coco: CocoFile, image: dict[str, Any]) -> bool:
    """Return whether an image is marked. An exported mark holds only for its exported counts."""
    counts = Counter(coco.categories[item["category_id"]] for item in image["annotations"])
    records = list(map(_get_attributes, image["annotations"]))
    records += [image] if image.get("confirmed_counts", counts) == counts else []
    return any(str(item.get("confirmed")).lower() in ("true", "yes", "1") for item in records)


def _make_track_id(path: Path, track: object) -> int | None:
    """Return an id for a track of an edited file that differs from those of other imports."""
    if track is None:
        return None
    return -(
        zlib.crc32(b"%d" % path.stat().st_mtime_ns) * 2**16 + zlib.crc32(str(track).encode()) + 1
    )


def _map_viame(path: Path, results: Results) -> EditedFile:
    table = viame.read_file(path)
    if short_rows := [row for row, cells in table.rows if len(cells) < _MIN_VIAME_COLUMNS]:
        raise InputError(
            f"{path} is not a VIAME file: row {short_rows[0]} has fewer than "
            f"{_MIN_VIAME_COLUMNS} columns"
        )
    detections = table.parse_detections()
    files = _find_sequence(path, results, {_get_base_name(item.image) for item in detections})
    photos = {_get_base_name(file.name): file for file in files}
    edited, video_rows = EditedFile({}), []
    for item, (row_number, cells) in zip(detections, table.rows, strict=True):
        is_confirmed = any(map(_CONFIRMED_ATTRIBUTE.fullmatch, cells))
        try:
            name, box = sanitize_class_name(item.class_name), _validate_box(item.box)
            annotation = EditedAnnotation(
                name,
                box,
                item.polygons,
                is_drawn=_CERTAIN_SCORE.fullmatch(cells[_VIAME_SCORE_COLUMN]) is not None,
                track=_make_track_id(path, cells[0]),
            )
            if files[0].is_multi_frame:
                video_rows.append(_VideoRow(item.frame, annotation, is_confirmed))
                continue
            key = photos[_get_base_name(item.image)], 0
        except (KeyError, ValueError) as error:
            raise InputError(
                f"{path}: row {row_number} does not fit this survey ({error})"
            ) from error
        edited.frames.setdefault(key, []).append(annotation)
        edited.confirmed |= {key} if is_confirmed else set()
    if files[0].is_multi_frame:
        edited = _map_video_rows(path, results, files[0], video_rows, table.fps)
    else:
        covered = _list_covered_frames(results, files, edited.frames)
        edited.frames = {key: edited.frames.get(key, []) for key in covered}
    with path.open(errors="replace") as stream:
        header = stream.read(_MAX_HEADER_LENGTH)
    revision, digest = re.search(r"revision: (\w+)", header), _MODEL_DIGEST.search(header)
    edited.revision = revision[1] if revision else None
    edited.model_digest = digest[1] if digest else None
    return edited


def _list_covered_frames(results: Results, files: list[File], listed: _Frames) -> _Frames:
    """Return an empty list for each photo that the exporting tool is known to have read."""

    def get_suffix(file: File) -> str:
        return PurePosixPath(file.name).suffix.lower()

    suffixes = {get_suffix(file) for file, _ in listed} | _DIVE_PHOTO_SUFFIXES
    files = [file for file in files if get_suffix(file) in suffixes or not listed]
    return {(file, frame.index): [] for file, frame in _iterate_frames(results, files)}


def _map_video_rows(
    path: Path, results: Results, file: File, rows: list[_VideoRow], declared_fps: float | None
) -> EditedFile:
    survey_fps = results.settings.fps if file.is_video else 1
    fps = declared_fps if file.is_video and declared_fps is not None else survey_fps
    if fps < survey_fps - _TOLERANCE:
        raise InputError(f"{path} has {fps:g} fps; expected at least the survey's {survey_fps:g}")
    last_seconds = max((row.frame_index for row in rows), default=0) / fps
    if file.duration and last_seconds > file.duration + 1:
        raise InputError(
            f"{path} has a detection at {last_seconds:g} s, but {file.name} lasts "
            f"{file.duration:g} s: it is of another video, or its rate is not {fps:g} fps"
        )

    def map_rows(frames_per_sample: float) -> EditedFile:
        edited = EditedFile(
            {(file, frame.index): [] for frame in results.iterate_frame_metadata(file)}
        )
        for frame_index, annotation, is_confirmed in rows:
            index = _to_sample_index(frame_index, frames_per_sample)
            if index is not None and (file, index) in edited.frames:
                edited.frames[file, index] += [annotation] if annotation else []
                edited.confirmed |= {(file, index)} if is_confirmed else set()
        return edited

    edited = map_rows(fps / survey_fps)
    if any(row.annotation for row in rows) and not any(edited.frames.values()):
        raise InputError(f"{path} has no detection on any frame of {file.name}")
    edited.at_survey_rate = map_rows(1) if fps > survey_fps + _TOLERANCE else None
    return edited


def _to_sample_index(frame_index: int, frames_per_sample: float) -> int | None:
    """Return the sample at a frame, or ``None`` for the frames between samples that DIVE writes."""
    index = math.ceil(frame_index / frames_per_sample - _TOLERANCE)
    return index if math.floor(index * frames_per_sample + _TOLERANCE) == frame_index else None


def _find_sequence(path: Path, results: Results, image_names: set[str]) -> list[File]:
    """Return the files of the one video or photo directory that a file describes."""
    sequences = results.sequences
    if len(sequences) == 1:
        return next(iter(sequences.values()))
    resolved_path = normalize_path(path.resolve())
    matches = [
        name
        for name in sequences
        if resolved_path.endswith(normalize_path(f"/{make_portable_path(name)}/{path.name}"))
    ]
    matches = sorted(matches, key=len)[-1:] or [
        name
        for name, files in sequences.items()
        if normalize_path(path.stem)
        in (_get_base_name(name), normalize_path(PurePosixPath(name).stem))
        or (image_names and image_names <= {_get_base_name(file.name) for file in files})
    ]
    if len(matches) != 1:
        raise InputError(
            f"{path} does not identify one of the survey's videos or directories: name it after "
            "the one that it describes, as in dive.mp4.csv, or save it in that one's directory "
            "under sequences/"
        )
    return sequences[matches[0]]


def _iterate_frames(results: Results, files: list[File]) -> Iterator[tuple[File, Frame]]:
    return ((file, frame) for file in files for frame in results.iterate_frame_metadata(file))


def _get_base_name(name: str) -> str:
    return normalize_path(name).rpartition("/")[2]


def _validate_box(corners: Sequence[float]) -> Box:
    x1, y1, x2, y2 = corners
    if not (np.isfinite(corners).all() and x1 <= x2 and y1 <= y2):
        raise ValueError(f"the box {list(corners)} is not left, top, right and bottom")
    return x1, y1, x2, y2
