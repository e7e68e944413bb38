"""Read directories of images and masks, whose pixel values are class ids or colours."""

import re
import statistics
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...errors import InputError
from ...fileio.paths import normalize_path
from ...media.images import open_header, read_image, read_oriented_size
from ..dataset import LabelledData, LabelType
from ..file_index import FileIndex
from ..label_maps import COLOUR_FLAG, IGNORE, find_unique_values, read_pixel_values
from . import suim
from .mask_legends import Legend, read_legend
from .pascal_voc import read_image_sets

_MASK_DIRECTORY = re.compile(r"masks?|labels?|annotations?|ann_dir|gt|segmentationclass")
_IMAGE_DIRECTORY = re.compile(r"images?|imgs?|img_dir|jpegimages")
_MASK_SUFFIX = re.compile(r"[_-]mask$")
_MAX_UNNAMED_CLASSES = 64  # more values indicate JPEG noise, or a resize with interpolation

Palette = tuple[bytes, ...]


class _Pair(NamedTuple):
    split: str
    image: Path
    mask: Path


class _Scan(NamedTuple):
    size: tuple[int, int]
    values: list[int]  # the unique pixel values of the mask


def has_masks(index: FileIndex) -> bool:
    return len({_classify_path(path, index)[0] for path in index.images}) > 1


def read_dataset(source: Path, index: FileIndex, legend: Legend | None = None) -> LabelledData:
    data = LabelledData(source, "masks", LabelType.PIXELS)
    pairs, legend = _pair_files(data, index), legend or read_legend(index)
    if is_suim := legend is None and _is_suim(pairs, index):
        data.format, legend = "SUIM", Legend(dict(enumerate(suim.CLASSES)), as_colours=True)
    intern = cache(lambda palette: palette)  # avoids storing a copy for each mask
    # Image editors reorder palettes, after which only the colours identify the classes.
    palettes = {pair: intern(palette) for pair in pairs if (palette := _read_palette(pair.mask))}
    common_palette = statistics.mode(palettes.values()) if palettes else ()
    as_colours = legend.as_colours if legend else len(set(palettes.values())) > 1
    mask_format = "suim" if is_suim else "colours" if as_colours else "values"

    with ThreadPoolExecutor() as pool:
        futures = {pair: pool.submit(_scan_pair, pair, mask_format) for pair in pairs}
    scans = {}
    for pair, future in futures.items():
        with data.catch_problem(pair.split, pair.mask):
            scans[pair] = future.result()
    names = legend.names if legend else _name_values(scans)
    use_indices = as_colours or max(names) >= COLOUR_FLAG  # a colour is not a class id
    ids = {value: position if use_indices else value for position, value in enumerate(names)}
    labels_by_id = data.add_classes("train", {ids[value]: name for value, name in names.items()})
    labels = {value: labels_by_id[ids[value]] for value in names}
    if list(labels) == [0, 1] and not any(1 in scan.values for scan in scans.values()):
        labels[IGNORE] = labels[1]  # black-and-white masks, with a legend of the values 0 and 1
    if legend is None:
        data.notes.append("To name the classes, list them in a classes.txt, one per line")

    for pair, ((height, width), values) in scans.items():
        if unlisted := [value for value in values if value not in labels and value != IGNORE]:
            cause = f"has {_format_value(unlisted[0])}, which is not a listed class"
            data.add_problem(pair.split, pair.mask, cause)
        elif not as_colours and _is_reordered(palettes.get(pair, ()), common_palette, values):
            data.add_problem(pair.split, pair.mask, "has a different palette order from most masks")
        else:
            record = {
                "file_name": str(pair.image),
                "image_id": data.get_relative_name(pair.image),
                "height": height,
                "width": width,
                "sem_seg_file_name": str(pair.mask),
                "sem_seg_format": mask_format,
                "sem_seg_legend": labels,
            }
            data.splits[pair.split].append(record)
    return data


def _scan_pair(pair: _Pair, mask_format: str) -> _Scan:
    if mask_format == "suim":  # read_label_map thresholds and crops these masks
        with open_header(pair.image) as image:
            return _Scan(image.size[::-1], [])
    pixels = read_pixel_values(pair.mask, mask_format == "colours")
    values = find_unique_values(pixels)[: IGNORE + 2]
    return _Scan(pixels.shape if len(values) > 1 else read_oriented_size(pair.image), values)


def _is_suim(pairs: list[_Pair], index: FileIndex) -> bool:
    """Return whether the masks have SUIM's directories, and colours with channels of 0 or 255."""
    names = {name for pair in pairs for name in pair.mask.parts[len(index.root.parts) - 1 :]}
    if names.isdisjoint(("train_val", "TEST")):
        return False
    masks = [read_image(pair.mask)[::8, ::8] for pair in pairs[:: len(pairs) // 10 + 1]]
    is_coloured = any(np.ptp(mask, axis=2).any() for mask in masks)
    return is_coloured and bool(
        np.median([np.isin(mask, (0, 255)).mean() for mask in masks]) > 0.99
    )


def _read_palette(mask: Path) -> Palette:
    with suppress(InputError), open_header(mask) as image:  # _scan_pair reports a corrupt file
        if palette := image.palette:
            colours, stride = bytes(palette.palette), len(palette.rawmode or palette.mode)
            return tuple(colours[start : start + 3] for start in range(0, len(colours), stride))
    return ()


def _is_reordered(palette: Palette, reference: Palette, indices: list[int]) -> bool:
    return any(
        palette[index] in reference and reference[index : index + 1] != palette[index : index + 1]
        for index in indices
        if index < len(palette)
    )


def _classify_path(path: Path, index: FileIndex) -> tuple[str, tuple[str, ...]]:
    """Return "image" or "mask", and a key that is equal for an image and its mask."""
    *parents, stem = map(normalize_path, (*path.parts[len(index.root.parts) : -1], path.stem))
    is_mask = any(map(_MASK_DIRECTORY.fullmatch, parents)) or _MASK_SUFFIX.search(stem)
    key = [
        name
        for name in parents
        if not (_MASK_DIRECTORY.fullmatch(name) or _IMAGE_DIRECTORY.fullmatch(name))
    ]
    return "mask" if is_mask else "image", (*key, _MASK_SUFFIX.sub("", stem))


def _pair_files(data: LabelledData, index: FileIndex) -> list[_Pair]:
    groups: dict[tuple[str, ...], dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for path in index.images:
        role, key = _classify_path(path, index)
        groups[key][role].append(path)
    # A directory without any pair has other content, such as SUIM's masks of single classes.
    paired_directories = {key[:-1] for key, by_role in groups.items() if len(by_role) == 2}
    if not paired_directories:
        raise InputError(f"no image in {index.root} has a mask of the same name")

    pairs, unused_directories, listed_splits = [], set(), read_image_sets(index, "segmentation")
    for key, by_role in groups.items():
        images, masks = by_role["image"], by_role["mask"]
        path, *other_paths = *images, *masks
        split = index.get_directory_split(path.parent) or listed_splits.get(key[-1], "train")
        if key[:-1] not in paired_directories:
            unused_directories.add(data.get_relative_name(path.parent))
        elif len(images) == len(masks) == 1:
            pairs.append(_Pair(split, *images, *masks))
        elif images and masks:
            data.add_problem(
                split, path, f"has the same name as {', '.join(map(str, other_paths))}"
            )
        else:
            data.add_problem(split, path, "has no mask" if images else "has no image")
    if names := ", ".join(sorted(unused_directories)):
        data.notes.append(f"These directories have no image-mask pair, and are not used: {names}")
    return pairs


def _name_values(scans: dict[_Pair, _Scan]) -> dict[int, str]:
    """Return default class names for the pixel values that occur."""
    values = {value for scan in scans.values() for value in scan.values}
    if len(values) > _MAX_UNNAMED_CLASSES:
        example = max(scans, key=lambda pair: len(scans[pair].values)).mask
        raise InputError(
            f"the masks, such as {example}, have over {_MAX_UNNAMED_CLASSES} values: save them as "
            "PNG without interpolation, or list the classes in a classes.txt"
        )
    if values <= {0, IGNORE}:
        return {0: "background", IGNORE: "foreground"}
    if max(values) < COLOUR_FLAG:
        values.discard(IGNORE)
    return {value: _format_value(value) for value in sorted(values)}


def _format_value(value: int) -> str:
    return f"colour {value - COLOUR_FLAG:06x}" if value >= COLOUR_FLAG else f"value {value}"
