"""Convert SUIM's colour masks to the label images that Detectron2's records refer to."""

import hashlib
from pathlib import Path

import cv2
from filelock import FileLock
from platformdirs import user_cache_path

from ..fileio.atomic_write import write_atomically
from ..labels.label_maps import read_label_map
from ..labels.records import Record


def convert_suim_records(records: list[Record]) -> list[Record]:
    """Return ``records`` whose masks are PNG files of labels, in the user's cache directory."""
    directory = user_cache_path("undersea", appauthor=False) / "suim"
    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(directory / ".lock"):  # the processes of a job load the data set together
        return [_convert_record(dict(record), directory) for record in records]


def _convert_record(record: Record, directory: Path) -> Record:
    source = Path(record["sem_seg_file_name"]).absolute()
    status = source.stat()
    version = str(source), status.st_size, status.st_mtime_ns, record["height"], record["width"]
    path = directory / f"{hashlib.sha256(repr(version).encode()).hexdigest()[:32]}.png"
    if not path.exists():
        _, encoded = cv2.imencode(".png", read_label_map(record))
        with write_atomically(path) as file:
            file.write(encoded.tobytes())
    del record["sem_seg_format"]
    return record | {"sem_seg_file_name": str(path)}
