"""Read SUIM in its published layout."""

from pathlib import Path

from ...media.images import open_header
from ..records import Record

NAMES = {
    "BW": "water",
    "HD": "divers",
    "PF": "plants",
    "WR": "wrecks",
    "RO": "robots",
    "RI": "reefs",
    "FV": "fish",
    "SR": "sea floor",
}
CLASSES = list(NAMES)  # the codes, which the data set and its checkpoints use as class names
# The names of the same classes in UIIS and in the bundled model.
UIIS_NAMES = NAMES | {
    "HD": "human divers",
    "PF": "aquatic plants",
    "WR": "wrecks/ruins",
    "SR": "sea-floor",
}

_SUFFIXES = {".bmp", ".jpeg", ".jpg", ".png"}


def read_suim(directory: Path) -> list[Record]:
    """Pair the files in a split's ``images`` and ``masks``. Subdirectories are ignored."""
    masks = {path.stem: path for path in _list_images(directory / "masks")}
    records = []
    for path in _list_images(directory / "images"):
        if path.stem not in masks:
            raise FileNotFoundError(f"{path} has no mask of the same name in {directory / 'masks'}")
        with open_header(path) as image:
            width, height = image.size
        records.append(
            {
                "file_name": str(path),
                "image_id": path.stem,
                "height": height,
                "width": width,
                "sem_seg_file_name": str(masks[path.stem]),
                "sem_seg_format": "suim",
            }
        )
    return records


def _list_images(directory: Path) -> list[Path]:
    paths = (path for path in directory.iterdir() if not path.name.startswith("."))
    return sorted(path for path in paths if path.suffix.lower() in _SUFFIXES)
