"""Decode every image and label as training will, so that errors surface before it starts."""

import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
from pycocotools import mask as mask_utils

from ..errors import InputError
from ..fileio.checksums import compute_file_hash
from ..geometry import to_rle
from ..media.duplicates import make_thumbnail
from ..media.images import apply_orientation, read_image, read_orientation
from ..media.transforms import downscale_image
from ..progress import ProgressBar
from .dataset import SPLITS, LabelledData, LabelType
from .label_maps import count_pixels, read_label_map
from .records import Record, add_ignored_region
from .training_hashes import compute_image_hashes

_THREAD_COUNT = min(os.cpu_count() or 1, 8)  # each thread keeps one decoded image in memory
_EDGE_MAP_SIDE = 256
_MIN_CONTRAST_RATIO = 1.3  # between the two orientations of a mask
_MIN_BOX_IOU = 0.3  # between an annotation's box and its mask's


def validate_records(data: LabelledData) -> None:
    """Move the unusable images and labels of ``data`` from its splits to its problems.

    Each record gains a ``fingerprint`` of its pixels, a ``thumbnail``, a perceptual ``signature``,
    a ``checksum`` of its file and, if it has a mask, the count of ``pixels`` of each label.
    """
    originals: dict[bytes, tuple[str, str]] = {}  # a split and a path, by fingerprint
    # Train is last, so that it loses a duplicate and the scored splits stay complete.
    for split in reversed(SPLITS):
        records, valid_records = data.splits.get(split, []), []
        with ThreadPoolExecutor(_THREAD_COUNT) as pool:
            results = zip(records, pool.map(_inspect_image, records), strict=True)
            title = f"Checking {split}"
            for record, error in ProgressBar(
                results, title, len(records), leave=False, disable=None, delay=1
            ):
                path = record["file_name"]
                if error is not None:
                    data.add_problem(split, path, error)
                    continue
                first_split, first_path = originals.setdefault(record["fingerprint"], (split, path))
                if first_split != split:
                    cause = f"is the same image as {first_path} in {first_split}"
                    data.add_problem(split, path, cause)
                    continue
                if data.label_type == LabelType.OBJECTS:
                    _validate_masks(data, split, record)
                valid_records.append(record)
        data.splits[split] = valid_records
        if count := sum("sem_seg_orientation" in record for record in valid_records):
            data.notes.append(f"{count} masks of {split} get the EXIF rotation of their photos")


def exclude_repeated_entries(data: LabelledData) -> None:
    """Exclude the images that a split lists several times, since no entry may be complete."""
    for split, records in data.splits.items():
        counts = Counter(record["file_name"] for record in records)
        for path in (path for path, count in counts.items() if count > 1):
            data.add_problem(split, path, f"is listed {counts[path]} times")
        records[:] = [record for record in records if counts[record["file_name"]] == 1]


def _inspect_image(record: Record) -> Exception | None:
    try:
        image = read_image(record["file_name"], (record["height"], record["width"]))
        if "sem_seg_file_name" in record:
            _detect_mask_orientation(record, image)
            record["pixels"] = count_pixels(record)
    except (InputError, OSError) as error:
        return error
    record.update(compute_image_hashes(image))
    record["thumbnail"] = make_thumbnail(image)
    record["checksum"] = compute_file_hash(Path(record["file_name"]))
    return None


def _detect_mask_orientation(record: Record, image: np.ndarray) -> None:
    """Set ``sem_seg_orientation`` if the mask was drawn on the photo before its EXIF rotation.

    The mask's boundaries follow the photo's edges in only one of the two orientations.
    """
    orientation = read_orientation(record["file_name"])
    if record["sem_seg_format"] == "suim" or orientation == 1:
        return
    if orientation > 4 and record["height"] != record["width"]:
        return  # the size determines the orientation
    grey = cv2.cvtColor(downscale_image(image, _EDGE_MAP_SIDE), cv2.COLOR_BGR2GRAY)
    labels = cv2.resize(read_label_map(record), grey.shape[::-1], interpolation=cv2.INTER_NEAREST)
    edges = cv2.morphologyEx(grey, cv2.MORPH_GRADIENT, np.ones((3, 3)))
    boundaries = cv2.morphologyEx(labels, cv2.MORPH_GRADIENT, np.ones((3, 3)))
    if not boundaries.any():
        return
    # Without local normalization, a textured reef would outweigh a dim fish in open water.
    contrast = (edges + 1.0) / (cv2.blur(edges, (15, 15)) + 1.0)
    upright_contrast = contrast[boundaries > 0].mean()
    stored_contrast = contrast[apply_orientation(boundaries, orientation) > 0].mean()
    if stored_contrast > _MIN_CONTRAST_RATIO * upright_contrast:
        record["sem_seg_orientation"] = orientation
    elif upright_contrast <= _MIN_CONTRAST_RATIO * stored_contrast:
        raise InputError(
            f"has the EXIF orientation {orientation}, and its mask fits both orientations: save "
            "the photo without EXIF data, in the orientation of its mask"
        )


def _validate_masks(data: LabelledData, split: str, record: Record) -> None:
    """Exclude corrupt and empty masks, and replace the boxes that do not fit their masks."""
    valid_annotations = []
    for annotation in record["annotations"]:
        if "segmentation" in annotation:
            rle = to_rle(annotation["segmentation"], record["height"], record["width"])
            if error := _find_mask_error(rle, isinstance(annotation["segmentation"], list)):
                cause = f"has a {data.classes[annotation['category_id']]!r} {error}"
                data.add_problem(split, record["file_name"], cause, excludes_image=False)
                add_ignored_region(record, annotation)
                continue
            mask_box = mask_utils.toBbox(rle).tolist()
            if not _is_similar_box(annotation["bbox"], mask_box):
                annotation["bbox"] = mask_box  # some tools write a placeholder box
        valid_annotations.append(annotation)
    record["annotations"] = valid_annotations


def _find_mask_error(rle: Record, is_polygon: bool) -> str | None:
    if not is_polygon:
        try:
            mask_utils.decode(rle)
        except ValueError:
            return "whose run lengths are damaged"
    return None if mask_utils.area(rle) else "that covers no pixel of the image"


def _is_similar_box(box: list[float], mask_box: list[float]) -> bool:
    is_valid = len(box) == 4 and min(box[2:]) >= 1
    return is_valid and mask_utils.iou([box], [mask_box], [0])[0, 0] > _MIN_BOX_IOU
