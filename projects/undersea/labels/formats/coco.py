"""Read COCO annotation files, including the variants that annotation tools write."""

import json
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import InputError
from ...media.images import read_oriented_size
from ..dataset import SPLITS, LabelledData
from ..file_index import FileIndex
from ..image_resolver import CocoImageResolver, find_original_photo
from ..records import (
    Converter,
    NoMaskError,
    Record,
    add_ignored_region,
    convert_box,
    convert_instance,
    convert_mask_or_box,
    make_image_record,
    xywh_to_xyxy,
)
from .record_builder import make_bounding_box


class CocoFile(NamedTuple):
    """The content of a COCO file, with validated ids."""

    categories: dict[Any, str]  # names by id, in the file's order
    images: list[Record]  # each with the list of its `annotations`
    orphans: list[Record]  # annotations with an unlisted image_id
    info: Record

    @property
    def annotations(self) -> list[Record]:
        return [annotation for image in self.images for annotation in image["annotations"]]


class CocoRecords(NamedTuple):
    records: list[Record]
    categories: dict[int, str]  # names by id; a label is an index into this order


@contextmanager
def open_coco(path: Path) -> Iterator[CocoFile]:
    """Parse a COCO file. In the block, errors from malformed values become ``InputError``."""
    with _wrap_errors(path):
        coco = _parse_content(json.loads(path.read_bytes()))
        if coco.orphans:
            raise ValueError(f"it {_describe_orphan(coco.orphans[0])}")
        yield coco


def read_coco(json_file: Path, image_root: Path, boxes_only: bool = False) -> CocoRecords:
    """Read a file for the catalog. Unlike Detectron2's reader, this keeps the order of classes.

    An invalid annotation is an error, except that one without a mask is skipped with a warning.

    Args:
        boxes_only: read the boxes as they are, and ignore any masks.
    """
    maskless_ids = []

    def handle_error(record: Record, annotation: Record, error: Exception) -> None:
        if not isinstance(error, NoMaskError):
            raise ValueError(f"a label of {record['file_name']} {error}")
        maskless_ids.append(annotation.get("id"))

    def locate_image(image: Record) -> Path:
        path = image_root / image["file_name"].replace("\\", "/")
        return path if path.exists() else find_original_photo(image, json_file) or path

    with open_coco(json_file) as coco:
        _require_unique(list(coco.categories.values()), "categories", "name")
        masks = [annotation.get("segmentation") for annotation in coco.annotations]
        if masks and not (boxes_only or any(masks)):
            raise InputError(f"{json_file} has no masks, only boxes")
        labels = {category_id: label for label, category_id in enumerate(coco.categories)}
        convert = convert_box if boxes_only else convert_instance
        records = [
            _build_record(image, locate_image(image), labels, convert, handle_error)
            for image in coco.images
        ]
    if maskless_ids:
        warnings.warn(
            f"{json_file}: {len(maskless_ids)} annotations have no mask and are skipped; the "
            f"first ids are {maskless_ids[:10]}",
            stacklevel=1,
        )
    return CocoRecords(records, coco.categories)


def read_dataset(
    source: Path, files: dict[Path, Any], index: FileIndex, external_images: Mapping[str, Path]
) -> LabelledData:
    """Read a data set from the JSON content of ``files``, which is emptied to save memory."""
    data, resolver = LabelledData(source, "COCO"), CocoImageResolver(index, external_images)
    if any("multi_class" in path.name for path in files):  # USIS10K labels every image twice
        for path in [path for path in files if path.name.startswith("foreground_")]:
            data.notes.append(f"{path} is not read: to use it instead, pass its directory")
            del files[path]

    splits = {path: index.get_file_split(path) for path in files}
    for path in sorted(files, key=lambda path: SPLITS.index(splits[path] or "train")):
        with _wrap_errors(path):
            coco = _parse_content(content := files.pop(path))
            locate_image = resolver.make_locator(path, splits[path], coco.images)
            _remove_placeholder_categories(coco, content)
            _add_file(data, splits[path] or "train", path, coco, locate_image)
    data.ensure_unique_image_ids()
    return data


def reject_overlapping_files(data: LabelledData) -> None:
    """Raise ``InputError`` if two files of a split label largely the same images."""
    for records in data.splits.values():
        sizes = Counter(record["labels_file"] for record in records)
        first_files: dict[bytes, Path] = {}
        overlaps = Counter(
            (first_files.setdefault(item["fingerprint"], item["labels_file"]), item["labels_file"])
            for item in records
        )
        for (first, second), overlap in overlaps.items():
            if first != second and 2 * overlap > min(sizes[first], sizes[second]):
                raise InputError(f"{first} and {second} label the same images: pass one of them")


@contextmanager
def _wrap_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"{path} is not a complete COCO file: it lacks {error}") from error
    except (AttributeError, OverflowError, TypeError, ValueError) as error:
        raise InputError(f"{path} cannot be read as COCO: {error}") from error


def _parse_content(content: Record) -> CocoFile:
    for key in ("categories", "images"):
        _require_unique([entry["id"] for entry in content[key]], key, "id")
    categories = {category["id"]: category["name"] for category in content["categories"]}
    if not all(isinstance(name, str) and name.strip() for name in categories.values()):
        raise ValueError(f"a category has no name, among {categories}")
    images = {image["id"]: image | {"annotations": []} for image in content["images"]}
    orphans: list[Record] = []
    for annotation in content["annotations"]:
        image = images.get(annotation["image_id"])
        (image["annotations"] if image else orphans).append(annotation)
    info = content["info"] if isinstance(content.get("info"), dict) else {}
    return CocoFile(categories, list(images.values()), orphans, info)


def _require_unique(values: list[Any], section: str, key: str) -> None:
    for value, count in Counter(values).items():
        if count > 1:
            raise ValueError(f"{count} {section} have the {key} {value!r}")


def _describe_orphan(annotation: Record) -> str:
    return f"has an annotation with the unlisted image_id {annotation['image_id']!r}"


def _build_record(
    image: Record,
    path: Path,
    labels: dict[int, int],
    convert: Converter,
    handle_error: Callable[[Record, Record, Exception], None],
) -> Record:
    """Convert an image, and pass its record and each invalid annotation to ``handle_error``."""
    size = image.get("height"), image.get("width")
    try:  # Label Studio omits the size of an image without labels
        record = make_image_record(
            path, image["id"], *(size if all(size) else read_oriented_size(path))
        )
    except (InputError, OSError):
        record = make_image_record(path, image["id"], 1, 1)  # decoding the image reports the error
    for annotation in image["annotations"]:
        try:
            if (category_id := annotation["category_id"]) not in labels:
                raise ValueError(f"has the unlisted category_id {category_id!r}")
            converted = convert(labels[category_id], annotation, record)
            converted["iscrowd"] *= not _is_cvat_mask(annotation)
            record["annotations"].append(converted)
        except (TypeError, ValueError) as error:
            handle_error(record, annotation, error)
    return record


def _add_file(
    data: LabelledData, split: str, path: Path, coco: CocoFile, locate: Callable[[Record], Path]
) -> None:
    add_problem = partial(data.add_problem, split, excludes_image=False)

    def handle_error(record: Record, annotation: Record, error: Exception) -> None:
        cause = f"has a label ({path.name}, id {annotation.get('id')}) that {error}"
        add_problem(record["file_name"], cause)
        add_ignored_region(record, annotation)

    if count := sum(map(_is_cvat_mask, coco.annotations)):
        data.notes.append(f"{count} masks in {path} are read as objects, despite CVAT's iscrowd")
    for annotation in coco.orphans:
        add_problem(path, _describe_orphan(annotation))
    labels, records = data.add_classes(split, coco.categories), data.splits[split]
    for image in coco.images:
        image_path = locate(image)
        if "Label Studio" in coco.info.values():
            _fix_label_studio_scale(image, image_path)
        record = _build_record(image, image_path, labels, _convert_annotation, handle_error)
        records.append(record | {"labels_file": path})


def _is_cvat_mask(annotation: Record) -> bool:
    """Return whether a crowd region is one object. CVAT sets iscrowd on every raster mask."""
    attributes = annotation.get("attributes")  # which only CVAT writes
    return bool(
        annotation.get("iscrowd")
        and isinstance(annotation.get("segmentation"), dict)
        and isinstance(attributes, dict)
        and not (attributes.get("is_crowd") or attributes.get("iscrowd"))
    )


def _convert_annotation(label: int, annotation: Record, image: Record) -> Record:
    attributes = annotation.get("attributes")  # in which CVAT stores the rotation of a box
    degrees = attributes.get("rotation") if isinstance(attributes, dict) else None
    if degrees and annotation.get("bbox") and not annotation.get("segmentation"):
        annotation = annotation | make_bounding_box(
            xywh_to_xyxy(annotation["bbox"]), float(degrees)
        )
    return convert_mask_or_box(label, annotation, image)


def _fix_label_studio_scale(image: Record, path: Path) -> None:
    """Rescale labels that Label Studio drew on the upright photo, but scaled by its stored size."""
    with suppress(InputError, OSError):  # decoding the image reports the error
        height, width = read_oriented_size(path)
        if (image.get("height"), image.get("width")) != (width, height):
            return

        def scale_coordinates(values: list[float]) -> list[float]:
            factors = cycle([width / height, height / width])
            return [value * factor for value, factor in zip(values, factors, strict=False)]

        image.update(height=height, width=width)
        for annotation in image["annotations"]:
            annotation["bbox"] = scale_coordinates(annotation.get("bbox") or [])
            if isinstance(polygons := annotation.get("segmentation"), list):
                annotation["segmentation"] = list(map(scale_coordinates, polygons))


def _remove_placeholder_categories(coco: CocoFile, content: Record) -> None:
    """Remove the unused categories that Roboflow adds for a project, and LabelMe for background."""
    used_ids = {annotation["category_id"] for annotation in content["annotations"]}
    parents = {category.get("supercategory") for category in content["categories"]}
    for category in content["categories"]:
        is_project = category.get("supercategory") == "none" and category["name"] in parents
        if category["id"] not in used_ids and (is_project or category["name"] == "_background_"):
            del coco.categories[category["id"]]
