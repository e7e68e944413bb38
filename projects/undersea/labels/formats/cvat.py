"""Read CVAT's XML, for images and for video."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from ...errors import InputError
from ...geometry import LocalMask, Window
from ..dataset import LabelledData
from ..file_index import FileIndex
from ..image_resolver import ImageResolver
from ..records import Record
from .record_builder import (
    NoAreaError,
    RawImage,
    RawObject,
    add_images,
    make_bounding_box,
    make_ellipse,
    merge_shapes,
    parse_size,
    rotate_points,
)
from .video_frames import extract_frames, find_video

_FRAME_NAME = re.compile(r"frame_(\d+)(\.\w+)?")


class _ImageEntry(NamedTuple):
    name: str
    subset: str
    size: tuple[int, int] | None
    objects: list[RawObject]


def read_dataset(source: Path, files: dict[Path, Element], index: FileIndex) -> LabelledData:
    data, resolver = LabelledData(source, "CVAT XML"), ImageResolver(index)
    images: list[RawImage] = []
    for path, root in files.items():
        try:
            images += _list_images(data, path, root, resolver)
        except InputError:
            raise
        except (KeyError, ValueError) as error:
            raise InputError(f"{path} cannot be read as CVAT's XML: {error!r}") from error
    labels = (label for root in files.values() for label in root.iterfind("meta/*/labels/label"))
    names = [label.findtext("name", "") for label in labels if label.findtext("type") != "tag"]
    add_images(data, images, names)
    return data


def _list_images(
    data: LabelledData, path: Path, root: Element, resolver: ImageResolver
) -> list[RawImage]:
    """Return a file's images. If a video's frames were not exported, extract them from it."""
    entries = [*map(_parse_image, root.iterfind("image")), *_parse_tracks(path, root)]
    index, names = resolver.index, [entry.name for entry in entries]
    file_split = index.get_file_split(path)
    frame_indices = [int(match[1]) for match in map(_FRAME_NAME.fullmatch, names) if match]
    is_video = len(frame_indices) == len(entries) > 0
    video = find_video(path, index, root.findtext("meta//source", "")) if is_video else None
    search_root = path.parent if video else resolver.find_search_root(path, names)
    files = [resolver.resolve(entry.name, path, search_root, entry.subset) for entry in entries]
    if video and not any(file.exists() for file in files):
        frames = dict(zip(frame_indices, (entry.objects for entry in entries), strict=True))
        return extract_frames(
            data, file_split or "train", path, video, frames, size=entries[0].size
        )
    images = []
    for entry, file in zip(entries, files, strict=True):
        split = index.get_name_split(entry.subset) or file_split
        split = split or index.get_directory_split(file.parent) or "train"
        images.append(RawImage(split, file, entry.size, file, entry.objects))
    return images


def _parse_image(image: Element) -> _ImageEntry:
    groups = defaultdict(list)
    for shape_index, shape in enumerate(child for child in image if child.tag != "tag"):
        groups[shape.get("label", ""), shape.get("group_id") or shape_index].append(shape)
    objects = [_make_object(name, shapes) for (name, _), shapes in groups.items()]
    size = parse_size(image.get("height"), image.get("width"))
    return _ImageEntry(image.attrib["name"], image.get("subset", ""), size, objects)


def _parse_tracks(path: Path, root: Element) -> list[_ImageEntry]:
    """Return an entry for each frame in which a track is visible."""
    if len({track.get("task_id") for track in root.iterfind("track")}) > 1:
        raise InputError(f"{path} has the tracks of several videos: export each task separately")
    frames: dict[int, list[RawObject]] = defaultdict(list)
    for track in root.iterfind("track"):
        for shape in track:
            if shape.get("frame") and shape.get("outside") != "1":
                frame = int(shape.attrib["frame"])
                location = f" in frame {frame}"
                frames[frame].append(_make_object(track.get("label", ""), [shape], location))
    size = parse_size(*(root.findtext(f"meta//original_size/{tag}") for tag in ("height", "width")))
    return [_ImageEntry(f"frame_{frame:06}.png", "", size, frames[frame]) for frame in frames]


def _make_object(name: str, shapes: Sequence[Element], location: str = "") -> RawObject:
    has_area = shapes[0].tag in ("box", "ellipse", "mask", "polygon")
    return RawObject(name.strip(), partial(merge_shapes, _parse_shape, shapes), location, has_area)


def _parse_shape(shape: Element, image: Record) -> Record:
    def get_floats(*names: str) -> np.ndarray:
        return np.array([float(shape.attrib[name]) for name in names])

    degrees = float(shape.get("rotation", 0))
    match shape.tag:
        case "box":
            return make_bounding_box(get_floats("xtl", "ytl", "xbr", "ybr"), degrees)
        case "ellipse":
            offsets = rotate_points(make_ellipse(get_floats("rx", "ry")), degrees)
            return {"segmentation": [(get_floats("cx", "cy") + offsets).ravel().tolist()]}
        case "polygon":
            return {"segmentation": [list(map(float, re.split("[,;]", shape.attrib["points"])))]}
        case "mask":
            top, left, *size = get_floats("top", "left", "height", "width").astype(int).tolist()
            return _parse_mask(shape.attrib["rle"], Window.from_origin(top, left, size), image)
    coordinates = np.array(re.findall(r"-?[\d.]+", shape.get("points", "")), float)
    raise NoAreaError(shape.tag, coordinates, image)


def _parse_mask(rle_text: str, window: Window, image: Record) -> Record:
    """Parse row-major run lengths within ``window``. The first run is background."""
    counts, size = np.array(rle_text.split(","), int), (image["height"], image["width"])
    visible = window.intersect(Window.from_origin(0, 0, size))
    if (
        visible is None
        or max(window.shape) > 2 * max(size)
        or counts.sum() != np.prod(window.shape)
    ):
        raise ValueError("has run lengths that do not fit its box and its image")
    pixels = np.repeat(np.arange(len(counts)) % 2 == 1, counts).reshape(window.shape)
    return {
        "segmentation": LocalMask(visible, pixels[visible.to_slices(within=window)]).encode(*size)
    }
