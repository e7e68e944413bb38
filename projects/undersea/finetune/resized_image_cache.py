"""Cache downscaled training images, so that each is decoded at full size only once."""

import os
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from pycocotools import mask as rle

from ..labels.label_maps import read_label_map
from ..labels.records import Record
from ..media.images import read_image
from ..media.transforms import MAX_LONG_SIDE, compute_resized_shape, resize_image
from ..media.visualization import to_jpeg
from ..progress import ProgressBar

_MIN_DOWNSCALE_FACTOR = 1.5  # smaller reductions are not cached
_THREAD_COUNT = min(os.cpu_count() or 1, 8)  # each holds a decoded image


@contextmanager
def cache_resized_images(
    records: Sequence[Record], short_side: int, run_directory: Path
) -> Iterator[list[Record]]:
    """Yield ``records`` with scaled labels, and with the cached image's path in ``copy``."""
    cache_directory = run_directory / ".copies"
    cache_directory.mkdir(exist_ok=True)

    def cache_record(index: int) -> Record:
        size = records[index]["height"], records[index]["width"]
        if min(size) < _MIN_DOWNSCALE_FACTOR * short_side:
            return records[index]
        return _resize_record(
            records[index],
            compute_resized_shape(size, short_side, MAX_LONG_SIDE),
            cache_directory / str(index),
        )

    try:
        with ThreadPoolExecutor(_THREAD_COUNT) as pool:
            results = pool.map(cache_record, range(len(records)))
            resized_records = list(
                ProgressBar(results, "Shrinking", len(records), leave=False, disable=None, delay=1)
            )
        yield resized_records
    finally:
        shutil.rmtree(cache_directory, ignore_errors=True)


def _resize_record(record: Record, size: tuple[int, int], stem: Path) -> Record:
    original_size = record["height"], record["width"]
    image = resize_image(read_image(record["file_name"], original_size), size, antialias=True)
    (path := stem.with_suffix(".jpg")).write_bytes(to_jpeg(image, quality=97))
    resized: Record = {
        key: record[key] for key in ("file_name", "image_id", "pixels") if key in record
    }
    resized |= {"copy": str(path), "height": size[0], "width": size[1]}
    scales = np.divide(size, original_size)

    def scale_coordinates(coordinates: Sequence[float]) -> list[float]:
        return [float(value * scale) for value, scale in zip(coordinates, cycle(scales[::-1]))]

    def resize_label_map(labels: np.ndarray) -> np.ndarray:
        return cv2.resize(labels, size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)

    def scale_annotation(annotation: Record) -> Record:
        changes: dict[str, Any] = {"bbox": scale_coordinates(annotation["bbox"])}
        if isinstance(mask := annotation.get("segmentation"), list):
            changes["segmentation"] = list(map(scale_coordinates, mask))
        elif mask is not None:
            changes["segmentation"] = rle.encode(
                np.asfortranarray(resize_label_map(rle.decode(mask)))
            )
        return annotation | changes

    if (points := record.get("points")) is not None:
        return resized | {"points": np.c_[(points[:, :2] + 0.5) * scales, points[:, 2]].astype(int)}
    if "pixels" in record:
        png = cv2.imencode(".png", resize_label_map(read_label_map(record)))[1]
        (path := stem.with_suffix(".png")).write_bytes(png.tobytes())
        return resized | {"sem_seg_file_name": str(path)}
    return resized | {
        "annotations": list(map(scale_annotation, record["annotations"])),
        "ignored": list(map(scale_coordinates, record.get("ignored", ()))),
    }
