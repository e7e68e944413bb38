"""Export a survey's detections as COCO JSON and as VIAME CSV."""

import csv
import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any

from ...fileio.atomic_write import write_text_atomically
from ...fileio.paths import RAW_PHOTO_SUFFIXES
from ...inference import Detection
from ...labels.formats.viame import make_dive_sort_key
from ..inputs import get_image_name
from ..results import Results
from ..store import File, Frame

_VIAME_HEADER = (
    "# 1: Detection or Track-id,2: Video or Image Identifier,3: Unique Frame Identifier,"
    "4-7: Img-bbox(TL_x,TL_y,BR_x,BR_y),8: Detection or Length Confidence,"
    "9: Target Length (0 or -1 if invalid),10-11+: Repeated Species,Confidence Pairs or Attributes"
)


class TrackIdAllocator:
    """Assigns ids from 1, file by file. A relabelled segment of a track gets a separate id."""

    def __init__(self) -> None:
        self._counter, self._file_id = count(1), 0
        self._ids: dict[tuple[int, int], int] = {}

    def get_id(self, file: File, detection: Detection) -> int:
        if file.id != self._file_id:
            self._file_id, self._ids = file.id, {}
        if detection.track is None:
            return next(self._counter)
        if (key := (detection.track, detection.label)) not in self._ids:
            self._ids[key] = next(self._counter)
        return self._ids[key]


def write_coco(results: Results, files: Sequence[File], path: Path) -> None:
    model, ids = results.model, results.category_ids
    info = {
        "description": "Model-labelled by undersea. A person has checked only the confirmed images",
        "model": f"{model.name} (SHA-256 {model.digest})",
        "threshold": results.threshold if model.object_classes else None,
    }
    if revision := results.annotations.revision:
        info["revision"] = revision
    video_ids = {file: index for index, file in enumerate((f for f in files if f.is_video), 1)}
    videos = (  # DIVE reads its frame rate here
        {"id": video_id, "name": file.name, "annotation_fps": results.settings.fps}
        for file, video_id in video_ids.items()
    )
    classes = results.object_classes if model.object_classes else results.classes
    categories = (
        {"id": ids[label], "name": name, "supercategory": ""} for label, name in classes.items()
    )
    sections = {
        "licenses": iter(()),
        "categories": map(json.dumps, categories),
        **({"videos": map(json.dumps, videos)} if video_ids else {}),
        "images": map(json.dumps, _iterate_coco_images(results, files, video_ids)),
        "annotations": _format_coco_annotations(results, files, ids),
    }
    with write_text_atomically(path) as stream:
        stream.write(f'{{"info": {json.dumps(info)}')
        for name, entries in sections.items():
            stream.write(f',\n"{name}": [')
            stream.writelines(f"{',' if i else ''}\n{entry}" for i, entry in enumerate(entries))
            stream.write("]")
        stream.write("}\n")


def _iterate_coco_images(
    results: Results, files: Sequence[File], video_ids: dict[File, int]
) -> Iterator[dict[str, Any]]:
    frames = ((file, frame) for file in files for frame in results.iterate_frame_metadata(file))
    for image_id, (file, frame) in enumerate(frames, 1):
        image: dict[str, Any] = {"id": image_id, "height": frame.height, "width": frame.width}
        if area := results.geometry.get_area(file, frame):
            image["annotation_area"] = str(area)
        if results.is_confirmed(file, frame.index):
            # With the counts, an import can tell that the flag predates an edit of this image.
            stored = results.get_stored_frame(file, frame.index)
            detections = results.to_reported_frame(file, stored, with_masks=False).detections
            counts = Counter(results.classes[detection.label] for detection in detections)
            image |= {"confirmed": True, "confirmed_counts": counts}
        image |= {"video_id": video_ids[file]} if file.is_video else {}
        if file.is_multi_frame:
            name = f"frames/{get_image_name(file, frame.index)}"
            yield {**image, "file_name": name, "video": file.name, "frame_index": frame.index}
        else:
            path = results.locations.get_shareable_path(file)
            yield {**image, "file_name": file.name, **({"path": path} if path else {})}


def _format_coco_annotations(
    results: Results, files: Sequence[File], category_ids: list[int]
) -> Iterator[str]:
    """Yield JSON text. Parsing and reformatting the polygons would dominate the export's time."""
    annotation_ids, track_ids = count(1), TrackIdAllocator()
    frames = ((file, frame) for file in files for frame in results.iterate_frames(file))
    for image_id, (file, frame) in enumerate(frames, 1):
        for detection in frame.detections:
            x1, y1, x2, y2 = detection.box
            track = ""
            if file.is_video:  # DIVE reads the first, and CVAT the attributes
                track = f'"track_id": {track_ids.get_id(file, detection)}'
                track = f', {track}, "attributes": {{{track}, "keyframe": true}}'
            yield (
                f'{{"id": {next(annotation_ids)}, "image_id": {image_id}, '
                f'"category_id": {category_ids[detection.label]}, '
                f'"bbox": [{x1}, {y1}, {round(x2 - x1, 2)}, {round(y2 - y1, 2)}], '
                f'"area": {detection.area}, "segmentation": {_format_mask(detection, frame)}, '
                f'"iscrowd": 0, "score": {detection.score}{track}}}'
            )


def _format_mask(detection: Detection, frame: Frame) -> str:
    """Return COCO polygons as JSON text, or an RLE if polygons cannot represent the mask."""
    polygons = detection.polygons
    if detection.rle_counts and (polygons.has_holes or not polygons):
        return json.dumps(detection.to_rle(frame.height, frame.width))
    return f"[{','.join(f'[{ring}]' for _, ring in polygons.iterate_rings())}]".replace(" ", ",")


def write_viame(results: Results, files: Sequence[File], path: Path) -> None:
    revision = results.annotations.revision
    # DIVE rejects frame rates below 1, so the rate and the frame indices are multiplied by this.
    multiplier = math.ceil(round(1 / results.settings.fps, 6))
    with write_text_atomically(path) as stream:
        writer, track_ids, class_names = csv.writer(stream), TrackIdAllocator(), results.classes
        writer.writerow([*_VIAME_HEADER.split(","), f"model: SHA-256 {results.model.digest}"])
        metadata = [f"fps: {multiplier * results.settings.fps:.10g}"] * files[0].is_video
        metadata += [f"revision: {revision}"] if revision else []
        if metadata:
            writer.writerow(["# metadata", *metadata])
        for file_index, file in enumerate(_sort_in_dive_order(files)):
            for frame in results.iterate_frames(file):
                if (seconds := results.get_seconds(file, frame.index)) is None:
                    frame_cells = PurePosixPath(file.name).name, file_index + frame.index
                else:
                    timestamp = datetime.min + timedelta(seconds=seconds)
                    frame_cells = f"{timestamp:%H:%M:%S.%f}", multiplier * frame.index
                for detection in frame.detections:
                    score, name = detection.score, class_names[detection.label]
                    row = [track_ids.get_id(file, detection), *frame_cells, *detection.box]
                    polygons = (
                        f"({'hole' if is_hole else 'poly'}) {ring}"
                        for is_hole, ring in detection.polygons.iterate_rings()
                    )
                    writer.writerow([*row, score, -1, name, score, *polygons])


def _sort_in_dive_order(files: Sequence[File]) -> list[File]:
    """Sort photos as DIVE indexes them: it includes unreadable files, but not raw photos."""
    listed = (
        file for file in files if PurePosixPath(file.name).suffix.lower() not in RAW_PHOTO_SUFFIXES
    )
    return sorted(listed, key=lambda file: make_dive_sort_key(PurePosixPath(file.name).name))
