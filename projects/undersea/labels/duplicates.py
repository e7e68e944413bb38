"""Exclude images that another split contains in resized or recompressed form."""

from collections.abc import Sequence
from itertools import combinations

from ..media.duplicates import ImageFile, find_copies
from .dataset import SPLITS, LabelledData
from .records import Record


def exclude_near_duplicates(data: LabelledData) -> None:
    """Remove each duplicate from train, or else from val, so that scored splits stay complete."""
    for split, other_split in combinations(SPLITS, 2):
        records, duplicate_paths = data.splits.get(split, []), set()
        references = _to_image_files(data.splits.get(other_split, []))
        for path, original in find_copies(_to_image_files(records), references):
            cause = f"is a near-duplicate of {original} in {other_split}"
            data.add_problem(split, path, cause, is_resolved=True)
            duplicate_paths.add(path)
        records[:] = [record for record in records if record["file_name"] not in duplicate_paths]


def _to_image_files(records: Sequence[Record]) -> list[ImageFile]:
    return [
        ImageFile(record["file_name"], (record["height"], record["width"]), record["thumbnail"])
        for record in records
    ]
