"""Read a classification data set: a directory for each species, with one animal in each image."""

import re
import statistics
from itertools import takewhile
from pathlib import Path

from ...errors import InputError
from ...media.images import read_oriented_size
from ..class_names import normalize_class_name
from ..dataset import LabelledData, LabelType
from ..file_index import FileIndex

# The names that tools and cameras give to a directory of images.
_GENERIC_NAME = re.compile(r"images?|imgs?|jpegimages|photos?|frames|data|dcim|\d{3}[a-z_]\w{4}")
_MAX_MEDIAN_SIDE = 1500  # pixels; larger images are probably not crops

SpeciesDirectories = dict[Path, tuple[str, ...]]  # by image; the first name is the species


def find_species_directories(index: FileIndex) -> SpeciesDirectories:
    """Return the directory names above each image, from its species down. Empty without species.

    Splits, which may be above or below the species, and common ancestors are omitted.
    """
    depth = len(index.root.parts)
    names_by_directory = {
        directory: tuple(name for name in directory.parts[depth:] if not index.get_name_split(name))
        for directory in {image.parent for image in index.images}
    }
    nested = list(filter(None, names_by_directory.values()))
    levels = zip(*(names[:-1] for names in nested), strict=False)
    common_depth = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    is_generic = any(_GENERIC_NAME.fullmatch(names[common_depth].casefold()) for names in nested)
    top_level_count = sum(not names_by_directory[image.parent] for image in index.images)
    if is_generic or 2 * top_level_count > len(index.images):
        return {}
    return {image: names_by_directory[image.parent][common_depth:] for image in index.images}


def read_crop_dataset(source: Path, species: SpeciesDirectories, index: FileIndex) -> LabelledData:
    data = LabelledData(source, "directories of crops", LabelType.CROPS)
    labels = data.add_free_text_classes(names[0] for names in species.values() if names)
    for image, names in species.items():
        split = index.get_directory_split(image.parent) or "train"
        with data.catch_problem(split, image):
            if not names:
                raise InputError("is not in the directory of a species")
            height, width = read_oriented_size(image)
            record = {
                "file_name": str(image),
                "image_id": data.get_relative_name(image),
                "height": height,
                "width": width,
                "label": labels[normalize_class_name(names[0])],
                # The crops in a subdirectory of a species are assumed to show one animal.
                "animal": str(image.parent if len(names) > 1 else image),
            }
            data.splits[split].append(record)
    sides = [max(record["height"], record["width"]) for record in data.records]
    if sides and statistics.median(sides) > _MAX_MEDIAN_SIDE:
        data.notes.append(
            "The images are large for crops. Each directory is read as a species, and each image "
            "as one fish. If they are full scenes, their labels are missing"
        )
    return data
