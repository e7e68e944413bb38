"""Detect the label format of a directory or file, and read it."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from ..errors import InputError
from ..fileio.paths import make_absolute
from ..fileio.workbooks import read_worksheets
from .class_names import match_classes
from .dataset import SPLITS, LabelledData, LabelType
from .duplicates import exclude_near_duplicates
from .file_index import FileIndex
from .formats import (
    coco,
    coralnet,
    cpce,
    cvat,
    labelme,
    pascal_voc,
    point_lists,
    semantic_masks,
    viame,
    yolo,
)
from .formats.mask_legends import Legend
from .formats.species_crops import find_species_directories, read_crop_dataset
from .label_maps import IGNORE, count_pixels
from .unknown_formats import find_unread_label_files, reject_eventmeasure_exports
from .validation import exclude_repeated_entries, validate_records

_LABEL_DIRECTORY = re.compile(r"(.*[\W_])?(annotations?|labels?|json|coco|xml)", re.IGNORECASE)
_LABEL_JSON = re.compile(rb'"(images|annotations|categories|licenses|shapes)"|\A\s*\Z')
# The header of a coordinate column, or seven consecutive numbers as in a VIAME row.
_COORDINATES = re.compile(rb'(?i)\b(row|column|x_?min|x1|bbox)\b|([,;\t][ "]*-?[\d.]+"?){7}')
_TABLE_SUFFIXES = ".csv", ".tsv", ".txt", ".xlsx"  # Excel saves UTF-16 as .txt
_FORMATS = (
    "COCO, YOLO, LabelMe, Pascal VOC, CVAT's XML, VIAME's or CoralNet's CSV, CPCe, directories "
    "of images and masks, or a directory of crops for each species"
)


def read_labels(
    source: str | Path, external_images: Mapping[str, Path] | None = None
) -> LabelledData:
    """Read a directory or an annotation file, and validate every image and label in it.

    Unusable images and labels are excluded, and listed in the result's ``problems``.

    Args:
        external_images: the paths of COCO images outside ``source``, by their ``file_name``.
    """
    source = make_absolute(source)
    if not source.exists():
        raise FileNotFoundError(f"{source} does not exist")
    root = source if source.is_dir() else source.parent
    index = FileIndex(root)
    files = index.files if source.is_dir() else [source]
    if not index.images and _LABEL_DIRECTORY.fullmatch(root.name):
        index = FileIndex(root.parent)

    data = _read_any_format(source, files, index, external_images or {})
    if names := ", ".join(index.ambiguous_test_names):
        data.notes.append(f"{names} is not treated as the test split: if it is, rename it to test")
    validate_records(data)
    if data.format == "COCO":
        coco.reject_overlapping_files(data)
    exclude_repeated_entries(data)
    exclude_near_duplicates(data)
    data.problems.sort(key=lambda problem: (SPLITS.index(problem.split), problem.file))
    data.drop_empty_splits()
    return data


def convert_to_semantic(data: LabelledData) -> None:
    """Convert instance labels to semantic labels, adding a background class if there is none."""
    annotations = [annotation for record in data.records for annotation in record["annotations"]]
    if not any("segmentation" in annotation for annotation in annotations):
        raise InputError(f"{data.source} has only boxes, and semantic labels need masks")
    if len(data.classes) >= IGNORE:
        raise InputError(
            f"{data.source} has {len(data.classes)} classes; the limit is {IGNORE - 1}"
        )
    (background,) = match_classes(["background"], data.classes)
    if background is None:
        background, data.classes = 0, ["background", *data.classes]
        for annotation in annotations:
            annotation["category_id"] += 1
        for split, ids in data.source_ids.items():
            data.source_ids[split] = {label + 1: source_id for label, source_id in ids.items()}
    data.label_type = LabelType.PIXELS
    for record in data.records:
        record["background"] = background
        record["pixels"] = count_pixels(record)


def _read_any_format(
    source: Path, files: list[Path], index: FileIndex, external_images: Mapping[str, Path]
) -> LabelledData:
    coco_files: dict[Path, Any] = {}
    labelme_files: dict[Path, Any] = {}
    json_errors: dict[Path, str] = {}
    for path, content in _parse_json_files(files, json_errors):
        if "shapes" in content:
            labelme_files[path] = {**content, "imageData": None}  # which would exhaust the memory
        elif "images" in content or "annotations" in content:
            coco_files[path] = content
    yolo_files = list(filter(yolo.is_config_file, files))

    if not (labelme_files or yolo_files):  # the invalid file may label an entire split
        _raise_first_error(json_errors)
    if coco_files:
        data = coco.read_dataset(source, coco_files, index, external_images)
        for path in (*yolo_files[:1], *list(labelme_files)[:1], *json_errors):
            data.notes.append(f"{path} and similar files are not read: COCO takes precedence")
        return data
    if len(yolo_files) > 1:
        raise InputError(f"{source} has both {yolo_files[0]} and {yolo_files[1]}: pass one of them")
    if yolo_files:
        config = yolo.read_config(yolo_files[0])
        if semantic_masks.has_masks(index) and not yolo.has_label_files(index):
            names = config.names
            names = dict(enumerate(["background", *names.values()])) if len(names) == 1 else names
            legend = Legend(names) if 0 < len(names) <= IGNORE else None
            return semantic_masks.read_dataset(source, index, legend)
        return yolo.read_dataset(source, config, index)
    if labelme_files:
        return labelme.read_dataset(source, labelme_files, json_errors, index)
    if source.is_dir() and semantic_masks.has_masks(index):
        return semantic_masks.read_dataset(source, index)
    if xml_data := _read_xml_files(source, files, index):
        return xml_data
    if cpce_paths := [path for path in files if path.suffix.lower() == cpce.SUFFIX]:
        point_files = {path: cpce.read_file(path) for path in cpce_paths}
        return point_lists.read_dataset(source, "CPCe points", point_files, index)

    is_yolo = source.is_dir() and yolo.has_label_files(index)
    candidates = [path for path in files if not (is_yolo and path.suffix.lower() == ".txt")]
    tables = list(filter(_is_coordinate_table, candidates))
    if table_data := _read_tables(source, tables, index):
        return table_data
    if is_yolo:
        return yolo.read_dataset(source, None, index)
    # If there are label files in an unknown format, the image directories are not species.
    reject_eventmeasure_exports(files)
    unread = [path for path in tables if path.suffix.lower() != ".txt"]  # which may be a README
    unread += find_unread_label_files(index)
    if source.is_dir() and not unread and (species := find_species_directories(index)):
        return read_crop_dataset(source, species, index)
    example = f", such as {unread[0]}," if unread and source.is_dir() else ""
    raise InputError(
        f"{source} has no labels in a supported format. Its files{example} are not {_FORMATS}"
    )


def _parse_json_files(files: list[Path], errors: dict[Path, str]) -> Iterator[tuple[Path, Any]]:
    """Yield each file's JSON object, and add the invalid files with labels to ``errors``."""
    for path in (path for path in files if path.suffix.lower() == ".json"):
        try:
            content = json.loads(text := path.read_bytes())
        except (RecursionError, ValueError) as error:
            if len(files) == 1 or _LABEL_JSON.search(text):
                errors[path] = f"is not valid JSON in Unicode: {error}"
        else:
            if isinstance(content, dict):
                yield path, content


def _read_xml_files(source: Path, files: list[Path], index: FileIndex) -> LabelledData | None:
    by_tag: dict[str, dict[Path, ElementTree.Element]] = defaultdict(dict)
    errors = {}
    for path in (path for path in files if path.suffix.lower() == ".xml"):
        try:
            root = ElementTree.fromstring((text := path.read_bytes()).lstrip())
            by_tag[root.tag][path] = root
        except (ElementTree.ParseError, LookupError, ValueError) as error:
            if b"<annotation" in text or not text.strip():  # cameras also write XML
                errors[path] = f"is not valid XML: {error}"
    if voc_files := by_tag["annotation"]:
        return pascal_voc.read_dataset(source, voc_files, errors, index)
    _raise_first_error(errors)
    cvat_files = by_tag["annotations"]
    return cvat.read_dataset(source, cvat_files, index) if cvat_files else None


def _is_coordinate_table(path: Path) -> bool:
    """Return whether a file seems to be a table of image coordinates."""
    # Excel creates a lock file "~$name.xlsx" for each open workbook.
    if path.suffix.lower() not in _TABLE_SUFFIXES or path.name.startswith("~$"):
        return False
    if path.suffix.lower() == ".xlsx":
        rows = (row for worksheet in read_worksheets(path) for row in worksheet)
        return any(_COORDINATES.search("\t".join(row).encode()) for row in rows)
    with path.open("rb") as file:  # without its zero bytes, UTF-16 matches like ASCII
        return bool(_COORDINATES.search(file.read(2**16).replace(b"\0", b"")))


def _read_tables(source: Path, paths: list[Path], index: FileIndex) -> LabelledData | None:
    # A table that was saved in two file formats must not be read twice.
    csv_paths = {path.with_suffix(""): path for path in paths if path.suffix.lower() == ".csv"}
    copies = [path for path in paths if csv_paths.get(path.with_suffix(""), path) != path]
    paths = [path for path in paths if path not in copies]
    if point_files := {path: file for path in paths if (file := coralnet.read_file(path))}:
        data = point_lists.read_dataset(source, "CoralNet points", point_files, index)
    elif files := [file for file in map(viame.read_file, paths) if file.has_detections]:
        data = viame.read_dataset(source, files, index)
    else:
        return None
    data.notes += [f"{path} is not read: the CSV file of that name is" for path in copies]
    return data


def _raise_first_error(errors: dict[Path, str]) -> None:
    for path, cause in errors.items():
        raise InputError(f"{path} {cause}")
