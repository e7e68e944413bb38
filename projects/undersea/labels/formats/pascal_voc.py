"""Read Pascal VOC's format: an XML file of boxes for each image."""

from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element

from ...fileio.paths import normalize_path
from ...fileio.text import read_lines
from ..dataset import LabelledData
from ..file_index import FileIndex, parse_split
from ..image_resolver import ImageResolver, report_unlabelled_images
from ..records import Record
from .record_builder import RawImage, RawObject, add_images, make_bounding_box, parse_size


def read_dataset(
    source: Path, files: dict[Path, Element], errors: dict[Path, str], index: FileIndex
) -> LabelledData:
    data, resolver, images = LabelledData(source, "Pascal VOC"), ImageResolver(index), []
    listed_splits = read_image_sets(index, "main")

    def get_split(path: Path, image: Path) -> str:
        split = index.get_directory_split(path.parent) or index.get_directory_split(image.parent)
        return split or listed_splits.get(normalize_path(path.stem), "train")

    for path, cause in errors.items():
        data.add_problem(get_split(path, path), path, cause)
    for path, root in files.items():
        image = resolver.resolve_single_image(root.findtext("filename", ""), path)
        size = parse_size(root.findtext("size/height"), root.findtext("size/width"))
        objects = [
            RawObject(element.findtext("name", "").strip(), partial(_parse_object, element))
            for element in root.iterfind("object")
        ]
        images.append(RawImage(get_split(path, image), image, size, path, objects))
    add_images(data, images)
    report_unlabelled_images(data, index, "have no XML file", "give it one without objects")
    return data


def read_image_sets(index: FileIndex, task: str) -> dict[str, str]:
    """Return the split of each image name that the lists in ImageSets/``task`` hold out."""
    return {
        normalize_path(Path(line).name): split
        for path in index.filter_by_suffix({".txt"})
        # A list such as fish_val.txt is of one class, and not a split.
        if normalize_path(path.parent.name) == task and path.stem.isalpha()
        if (split := parse_split([path.stem])) in ("val", "test")
        for line in read_lines(path)
    }


def _parse_object(element: Element, _image: Record) -> Record:
    def parse_floats(tag: str) -> dict[str, float]:
        children = element.iterfind(f"{tag}/*")
        return {child.tag: float((child.text or "").replace(",", ".")) for child in children}

    box = parse_floats("bndbox")
    annotation = make_bounding_box([box[name] for name in ("xmin", "ymin", "xmax", "ymax")])
    if polygon := parse_floats("polygon"):  # Roboflow's extension, as x1, y1, x2 and so on
        annotation["segmentation"] = [list(polygon.values())]
    # VOC neither rewards nor penalizes detecting a difficult object, as COCO does with a crowd.
    return annotation | {"iscrowd": element.findtext("difficult", "").strip() == "1"}
