"""Report the contents and the problems of a data set."""

from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

from tabulate import tabulate

from ..errors import InputError
from ..fileio.csv_tables import write_spreadsheet
from .contact_sheets import write_label_sheet
from .dataset import LabelledData, LabelType
from .file_index import PROBLEMS_FILE, SHEET_FILE
from .records import Record

_MAX_PROBLEM_FRACTION = 0.05  # of a split's images
_HEADERS = {
    LabelType.OBJECTS: "instances of each class",
    LabelType.PIXELS: "images with each class",
    LabelType.POINTS: "points of each class",
    LabelType.CROPS: "crops of each class",
}
# Omitted if they are zero in every split.
_OPTIONAL_ROWS = "  without objects", "crowd regions", "ignored regions", "boxes without a mask"


def summarize_labels(data: LabelledData) -> str:
    """Return a table of the splits and classes, followed by the notes and the problems."""
    columns = [_count_labels(data, records) for records in data.splits.values()]
    rows = [
        row
        for index, row in enumerate(
            zip(["images", *_OPTIONAL_ROWS, *data.classes], *columns, strict=True)
        )
        if not 0 < index <= len(_OPTIONAL_ROWS) or any(row[1:])
    ]
    image_count = sum(problem.excludes_image for problem in data.problems)
    totals = f"Excluded: {image_count} images, and {len(data.problems) - image_count} other labels."
    paragraphs = [
        "\n".join([f"{data.source}, read as {data.format}", *_describe_directories(data)]),
        tabulate(rows, [_HEADERS[data.label_type], *data.splits], disable_numparse=[0]),
        "\n".join(f"Note: {note}." for note in data.notes),
        "\n".join(f"{problem.split}: {problem}" for problem in data.problems),
        totals if data.problems else "No problems found.",
    ]
    return "\n\n".join(filter(None, paragraphs)).encode(errors="backslashreplace").decode()


def write_check_report(data: LabelledData, output_directory: Path) -> None:
    """Write the table of problems, and a contact sheet of sample images with their labels."""
    write_problems(data, output_directory)
    if data.splits:
        write_label_sheet(data, output_directory / SHEET_FILE)


def write_problems(data: LabelledData, output_directory: Path) -> None:
    path = output_directory / PROBLEMS_FILE
    rows = [
        (split, file, cause, "the image" if excludes_image else "the label")
        for split, file, cause, excludes_image, _ in data.problems
    ]
    if rows:
        write_spreadsheet(path, ["split", "file", "problem", "left_out"], rows)
    else:
        path.unlink(missing_ok=True)


def require_valid_splits(data: LabelledData, splits: Collection[str]) -> None:
    """Raise ``InputError`` if one of ``splits`` has enough problems to suggest a faulty export."""
    if len(data.discovered_splits) == 1:
        splits = data.discovered_splits  # a single split is used regardless of its name
    by_file = {(item.split, item.file): item for item in data.problems if not item.is_resolved}
    for split in dict.fromkeys(split for split, _ in by_file if split in splits):
        problems = [problem for problem in by_file.values() if problem.split == split]
        excluded_count = sum(problem.excludes_image for problem in problems)
        image_count = len(data.splits.get(split, ())) + excluded_count
        if len(problems) > _MAX_PROBLEM_FRACTION * image_count:
            raise InputError(
                f"{len(problems)} of the {image_count} images of {split} have problems. For "
                f"example, {problems[0]}. Fix them, or exclude them with --skip-problems"
            )


def _count_labels(data: LabelledData, records: list[Record]) -> list[int]:
    """Return the image count, the counts of ``_OPTIONAL_ROWS``, and the count of each class."""
    counts: Counter[int] = Counter()
    for record in records:
        counts.update(
            record["pixels"] if data.label_type == LabelType.POINTS else data.get_labels(record)
        )
    annotations = [annotation for record in records for annotation in record.get("annotations", ())]
    return [
        len(records),
        sum(not data.get_labels(record) for record in records),
        sum(annotation["iscrowd"] for annotation in annotations),
        sum(len(record.get("ignored", ())) for record in records),
        sum("segmentation" not in item and not item["iscrowd"] for item in annotations),
        *(counts[label] for label in range(len(data.classes))),
    ]


def _describe_directories(data: LabelledData) -> Iterator[str]:
    for split, records in data.splits.items():
        directories = list(dict.fromkeys(Path(record["file_name"]).parent for record in records))
        suffix = f" and {len(directories) - 5} more" if len(directories) > 5 else ""
        names = ", ".join(f"{data.get_relative_name(directory)}/" for directory in directories[:5])
        yield f"  {split}: images in {names}{suffix}"
