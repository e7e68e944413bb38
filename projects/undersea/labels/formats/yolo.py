"""Read YOLO's format: for each image, a text file of boxes or polygons."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from ...errors import InputError
from ...fileio.paths import normalize_path
from ...fileio.text import read_lines, read_text
from ...media.images import read_oriented_size
from ..dataset import SPLITS, LabelledData
from ..file_index import FileIndex, parse_split, split_path
from ..image_resolver import report_unlabelled_images
from ..records import (
    Converter,
    Record,
    add_ignored_region,
    convert_box,
    convert_mask_or_box,
    make_image_record,
)
from .record_builder import make_bounding_box

_NON_LABEL_FILE = re.compile(r"(classes|labels|readme.*|train|val|valid|test)\.txt", re.IGNORECASE)
_CLASS_LIST_FILE = re.compile(r"(classes|labels)\.txt|.*\.(names|labels)", re.IGNORECASE)
_MAX_UNNAMED_CLASSES = 10_000
_BOX_ROW_LENGTH, _ORIENTED_ROW_LENGTH = 5, 9  # including the class

LabelFiles = dict[Path, Path | None]  # by image


class YoloConfig(NamedTuple):
    """The YAML file of a data set."""

    path: Path
    settings: dict[str, Any]
    names: dict[int, str]  # may be empty


def is_config_file(path: Path) -> bool:
    if path.suffix.lower() not in (".yaml", ".yml"):
        return False
    keys = set(re.findall(rb"(?m)(?:^|\r)\W*(names|nc|train)\s*:", path.read_bytes().lower()))
    return b"names" in keys or len(keys) > 1  # a model's YAML file also has `nc`


def has_label_files(index: FileIndex) -> bool:
    return any(_find_label_file(image, index) for image in index.images)


def read_config(path: Path) -> YoloConfig:
    try:
        # BaseLoader returns every scalar as a string, so a class may be named "no" or "1".
        content = yaml.load(path.read_bytes(), yaml.BaseLoader)
        settings = {key.lower(): value for key, value in content.items()}
        names = settings.get("names") or []
        names = dict(enumerate(names)) if isinstance(names, list) else names
        names = dict(sorted((int(key), name.strip()) for key, name in names.items()))
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    except (AttributeError, ValueError) as error:
        raise InputError(f"{path} needs `names`: a list, or a mapping from class ids") from error
    if not all(names.values()):
        raise InputError(f"{path} has a class without a name")
    return YoloConfig(path, settings, names)


def read_split_boxes(config_file: Path, split: str) -> tuple[list[Record], list[str]]:
    """Return the records and class names of one split for the catalog. Invalid rows are errors."""
    names, index = read_config(config_file).names, FileIndex(config_file.parent / split)
    labels = {class_id: label for label, class_id in enumerate(names)}

    def raise_error(label_file: Path, cause: str) -> None:
        raise InputError(f"{label_file} {cause}")

    records = [
        _read_record(image, _list_label_paths(image)[0], labels, convert_box, raise_error)
        for image in index.images
    ]
    return records, list(names.values())


def read_dataset(source: Path, config: YoloConfig | None, index: FileIndex) -> LabelledData:
    data = LabelledData(source, "YOLO")
    images = _list_config_images(data, config, index) if config else _discover_images(index)
    splits = {
        split: {image: _find_label_file(image, index) for image in split_images}
        for split, split_images in images.items()
    }
    names = (config and config.names) or _read_class_list(index) or _name_class_ids(data, splits)
    is_pose = bool(config and "kpt_shape" in config.settings)
    convert: Converter = convert_mask_or_box
    if not is_pose and _has_oriented_boxes(splits):
        convert = _convert_oriented_box
        data.notes.append("The polygons are rectangles, so they are read as boxes, not masks")

    for split, label_files in splits.items():
        labels = data.add_classes(split, names)
        if not any(label_files.values()):
            example = _list_label_paths(images[split][0])[0]
            cause = f"no image of {split} has a label file, such as {example}"
            if split != "test":
                raise InputError(cause)
            data.notes.append(f"The test split is not used, since {cause}")
            continue
        add_problem = partial(data.add_problem, split, excludes_image=False)
        for image, file in _exclude_ambiguous_images(data, split, label_files, index).items():
            with data.catch_problem(split, image):
                record = _read_record(image, file, labels, convert, add_problem, is_pose)
                data.splits[split].append(record)
    if config is None:
        report_unlabelled_images(data, index, "have no label file", "give it an empty one")
    data.ensure_unique_image_ids()
    return data


def _read_record(
    image: Path,
    label_file: Path | None,
    labels: dict[int, int],
    convert: Converter,
    handle_error: Callable[[Path, str], None],
    is_pose: bool = False,
) -> Record:
    """Return an image's record. Repeated rows are skipped, and invalid rows are ignored regions."""
    record = make_image_record(image, image.stem, *read_oriented_size(image))
    if label_file is None:
        return record
    previous_rows: set[tuple[float, ...]] = {()}
    for line_number, line in enumerate(read_text(label_file).splitlines(), 1):
        annotation: Record = {}
        try:
            if (row := _parse_row(line)) in previous_rows:
                continue
            previous_rows.add(row)
            annotation = _parse_geometry(row[1:], record, is_pose)
            if row[0] not in labels:
                raise ValueError(f"has the class {row[0]:g}, which is not among the names")
            record["annotations"].append(convert(labels[int(row[0])], annotation, record))
        except ValueError as error:
            handle_error(label_file, f"line {line_number} {error}")
            add_ignored_region(record, annotation)
    return record


def _parse_row(line: str) -> tuple[float, ...]:
    """Return a row's numbers. In a row without a decimal point, commas are decimal commas."""
    fields = re.findall(r"[^\s,;]+", line if "." in line else line.replace(",", "."))
    try:
        return tuple(map(float, fields))
    except ValueError:
        raise ValueError("is not numbers separated by spaces") from None


def _parse_geometry(values: tuple[float, ...], image: Record, is_pose: bool) -> Record:
    """Return the COCO annotation for the values after a row's class."""
    if is_pose or len(values) == 5:  # a box, followed by keypoints or a score
        values = values[:4]
    if len(values) < 4:
        raise ValueError("has too few numbers for a box")
    if len(values) % 2:
        raise ValueError("has a polygon with an odd number of coordinates")
    if invalid := [value for value in values if not -0.5 <= value <= 1.5]:
        raise ValueError(f"has the coordinate {invalid[0]:g}; expected a fraction from 0 to 1")
    points, size = np.reshape(values, (-1, 2)), (image["width"], image["height"])
    if len(points) == 2:
        centre, sides = points
        return {"bbox": (np.array([centre - sides / 2, sides]) * size).ravel().tolist()}
    return {"segmentation": [(points * size).ravel().tolist()]}


def _iterate_rows(splits: dict[str, LabelFiles]) -> Iterator[tuple[float, ...]]:
    """Yield the valid rows of all label files. ``_read_record`` reports the others."""
    for file in filter(None, (file for files in splits.values() for file in files.values())):
        with suppress(InputError):
            for line in read_lines(file):
                with suppress(ValueError):
                    yield _parse_row(line)


def _has_oriented_boxes(splits: dict[str, LabelFiles]) -> bool:
    """Return whether the labels are oriented boxes, whose rows look like those of polygons."""
    votes = 0  # a box stays a parallelogram when it is normalized, unless the image clips it
    for row in _iterate_rows(splits):
        if len(row) == _ORIENTED_ROW_LENGTH:
            corners = np.reshape(row[1:], (4, 2))
            error = abs(corners[::2].sum(0) - corners[1::2].sum(0)).max()
            votes += 1 if error <= 0.02 * np.ptp(corners, axis=0).max() else -1
        elif len(row) > _BOX_ROW_LENGTH + 1:
            return False
    return votes > 0


def _convert_oriented_box(label: int, annotation: Record, image: Record) -> Record:
    if polygons := annotation.get("segmentation"):
        annotation = make_bounding_box(polygons[0])
    return convert_mask_or_box(label, annotation, image)


def _find_label_file(image: Path, index: FileIndex) -> Path | None:
    return next(filter(None, map(index.find, _list_label_paths(image))), None)


def _list_label_paths(image: Path) -> list[Path]:
    """Return the possible paths of an image's label file: under labels/, or next to the image."""
    sibling = image.with_suffix(".txt")
    return [Path(re.sub(r"(?i)(.*)/images/", r"\1/labels/", sibling.as_posix(), count=1)), sibling]


def _exclude_ambiguous_images(
    data: LabelledData, split: str, label_files: LabelFiles, index: FileIndex
) -> LabelFiles:
    """Report label files without an image. If there are any, unlabelled images may not be empty."""
    used_files = set(filter(None, label_files.values()))
    label_directories = {file.parent for file in used_files}
    image_directories = {image.parent for image in label_files}
    used_files.update(
        file
        for image in index.images
        if image.parent in image_directories and image not in label_files
        if (file := _find_label_file(image, index))
    )
    orphans = [
        file
        for file in index.filter_by_suffix({".txt"})
        if file.parent in label_directories and file not in used_files
        if not _NON_LABEL_FILE.fullmatch(file.name)
    ]
    for file in orphans:
        data.add_problem(split, file, "has no image")
    if count := sum(file is None for file in label_files.values()):
        effect = "are not used while label files have no image" if orphans else "count as empty"
        data.notes.append(f"{count} images of {split} have no label file, and {effect}")
    return {image: file for image, file in label_files.items() if file or not orphans}


def _read_class_list(index: FileIndex) -> dict[int, str]:
    """Read the class names that Label Studio, labelImg, CVAT and Darknet write, one per line."""
    paths = [path for path in index.files if _CLASS_LIST_FILE.fullmatch(path.name)]
    class_lists = list(map(read_lines, paths))
    for path, names in zip(paths, class_lists, strict=True):
        if names != class_lists[0]:
            raise InputError(f"{paths[0]} and {path} list different classes")
    return dict(enumerate(class_lists[0] if class_lists else ()))


def _name_class_ids(data: LabelledData, splits: dict[str, LabelFiles]) -> dict[int, str]:
    """Return default class names for the ids that occur."""
    ids = {row[0] for row in _iterate_rows(splits) if row}
    data.notes.append("To name the classes, list them in a classes.txt, one per line")
    return {index: f"class {index}" for index in range(_MAX_UNNAMED_CLASSES) if index in ids}


def _discover_images(index: FileIndex) -> dict[str, list[Path]]:
    """Return, by split, the images of each directory in which some image has a label file."""
    directories = {image.parent for image in index.images if _find_label_file(image, index)}
    images = defaultdict(list)
    for image in index.images:
        if image.parent in directories:
            images[index.get_directory_split(image.parent) or "train"].append(image)
    return {split: images[split] for split in SPLITS if split in images}


def _list_config_images(
    data: LabelledData, config: YoloConfig, index: FileIndex
) -> dict[str, list[Path]]:
    """Return the images of each split that ``config`` declares."""
    path, settings, _ = config
    images: dict[str, list[Path]] = {}
    for split in SPLITS:
        entries: Any = next(
            (value for key, value in settings.items() if value and parse_split([key]) == split), []
        )
        split_images: list[Path] = []
        for entry in [entries] if isinstance(entries, str) else entries:
            data.declared_splits.add(split)
            if entry_path := _resolve_entry(str(entry), str(settings.get("path", "")), path.parent):
                split_images += _iterate_images(entry_path, index, path.parent)
            else:
                data.notes.append(f"{path} lists {entry} as {split}, which does not exist")
        if split_images and split_images in images.values():
            data.notes.append(f"{path} lists the same images again as {split}")
        elif split_images:
            images[split] = list(dict.fromkeys(split_images))
    if not images:
        raise InputError(f"{path} lists no existing images: check its `train` and `val`")
    return images


def _resolve_entry(entry: str, base: str, config_directory: Path) -> Path | None:
    """Find a split's directory or list. Its path may be from another machine, or be Roboflow's."""
    components = [*split_path(base), *split_path(entry)]
    entry_split = parse_split(reversed(split_path(entry)))
    local_paths = [
        config_directory.joinpath(*tail)
        for tail in (components[start:] for start in range(len(components) + 1))
        if ".." not in tail and (tail or not split_path(entry))
        # The split must be kept, or a missing test/images would resolve to images.
        if parse_split(reversed(tail)) == entry_split or tail == components
    ]
    literal_path = config_directory / base.replace("\\", "/") / entry.strip().replace("\\", "/")
    is_roboflow = re.fullmatch(r"\.\./(train|valid|test)/images", entry)  # whose ".." is spurious
    candidates = [*local_paths, literal_path] if is_roboflow else [literal_path, *local_paths]
    return next(filter(None, map(_find_ignoring_case, candidates)), None)


def _find_ignoring_case(path: Path) -> Path | None:
    if path.exists():
        return path
    parent = _find_ignoring_case(path.parent)
    siblings = parent.iterdir() if parent and parent.is_dir() else ()
    return next(
        (
            sibling
            for sibling in siblings
            if normalize_path(sibling.name) == normalize_path(path.name)
        ),
        None,
    )


def _iterate_images(path: Path, index: FileIndex, config_directory: Path) -> Iterator[Path]:
    """Yield the images in the directory ``path``, or those that the text file ``path`` lists."""
    if path.is_dir():
        yield from FileIndex(Path(os.path.normpath(path))).images
        return
    for line in read_lines(path):
        components = split_path(line)
        candidates = [
            base.joinpath(*components[start:])
            for start in range(len(components))
            for base in (path.parent, config_directory)
        ]
        matches = filter(None, map(index.find, [*candidates, Path(line)]))
        yield next(matches, path.parent.joinpath(*components))
