"""Select a validation split that has no video in common with the training split."""

import random
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import chain
from pathlib import Path

from ..errors import InputError
from ..fileio.paths import make_natural_sort_key
from ..geometry.matching import find_connected_components
from .dataset import LabelledData
from .duplicates import exclude_near_duplicates
from .records import Record

_VALIDATION_FRACTION, _MAX_VALIDATION_SIZE = 0.2, 1000
_RANGE_COUNT = 10
# A large data set gets fewer trials, because a random selection from it is already balanced.
_MAX_TRIALS, _MAX_TRIAL_IMAGES = 20, 20_000
_RANGE_METHOD = (
    "as ranges of consecutive file names. If they come from the training video, the scores will "
    "be too high"
)
# The prefix that Label Studio adds to a name, and the suffix of each of Roboflow's copies.
_TOOL_AFFIX = re.compile(r"^(?!\d{8})[0-9a-f]{8}-|(_(jpe?g|png|bmp))?\.rf\.[0-9a-f]+$")
_GOPRO_CHAPTER = re.compile(r"\b(g[hlpx]\d\d|gopr)(?=\d{4}\D)")
_FRAME_NAME = re.compile(r"(.*frame[\W_]*)(\d+)(.*)|(.*?)(\d+)(\D*)")
_VIDEO_NAME = re.compile(r"\d|frame|vid|clip|mp4|mov|avi|mts")
_PHOTO_PREFIX = re.compile(r"[\W_]*(img|image|dsc[fn]?|p|pic|photo|gopr|)[\W_]*")

Group = list[int]  # indices of records


def select_validation_records(
    data: LabelledData, seed: int, was_trained_on: Callable[[Record], bool] = lambda _: False
) -> tuple[list[Record], str]:
    """Return about a fifth of the training records, and a phrase that describes their selection.

    A group of related images is not selected if any of them satisfies ``was_trained_on``.
    """
    records = data.splits["train"]
    trained = {index for index, record in enumerate(records) if was_trained_on(record)}
    labels = [data.get_labels(record) for record in records]
    label_sets = list(map(set, labels))
    trials = range(max(min(_MAX_TRIALS, _MAX_TRIAL_IMAGES // len(records)), 1))
    target_size = min(max(_VALIDATION_FRACTION * len(records), 1), _MAX_VALIDATION_SIZE)

    def compute_cost(indices: Group) -> tuple[bool, float]:
        return len(indices) < target_size / 2, _compute_imbalance(indices, labels, target_size)

    attempts = []
    for groups, method in _iterate_groupings(records):
        groups = list(filter(trained.isdisjoint, _merge_duplicates(groups, records)))
        rng = random.Random(seed)
        samples = [_sample_groups(groups, label_sets, target_size, rng) for _ in trials]
        selected = min(samples, key=compute_cost)
        attempts.append(([records[index] for index in sorted(selected)], method))
        if len(selected) >= target_size / 2:
            break
    best = max(attempts, key=lambda attempt: len(attempt[0]))
    if not best[0]:
        images = "images that the model was not trained on" if trained else "labelled images"
        raise InputError(f"{data.source} has too few {images} for a validation split")
    return best


def split_validation_set(data: LabelledData, checksums: Collection[str]) -> None:
    """Move the training images with these ``checksums`` to the validation split."""
    data.rename_single_split()
    splits = defaultdict(list)
    for record in data.splits.get("train", ()):
        splits["val" if record["checksum"] in checksums else "train"].append(record)
    data.splits = {**data.splits, "train": [], **splits}
    exclude_near_duplicates(data)
    data.drop_empty_splits()


def group_by_recording(records: Sequence[Record]) -> list[Group]:
    """Group video frames by their video, and photos into ranges of consecutive names."""
    _, videos, photos = _group_by_source(records)
    return [*videos, *_split_into_ranges(photos)]


def _iterate_groupings(records: Sequence[Record]) -> Iterator[tuple[list[Group], str]]:
    """Yield groupings of related images with their descriptions, least prone to leakage first."""
    directories, videos, photos = _group_by_source(records)
    yield directories, "as entire directories"
    if videos:
        method = "as entire videos" if 2 * sum(map(len, videos)) > len(records) else _RANGE_METHOD
        yield [*videos, *_split_into_ranges(photos)], method
    yield _split_into_ranges(directories), _RANGE_METHOD


def _group_by_source(records: Sequence[Record]) -> tuple[list[Group], list[Group], list[Group]]:
    """Return all images by directory, the frames by video, and the photos by directory."""
    paths = list(map(_restore_original_path, records))
    by_directory: dict[Path, Group] = defaultdict(list)
    for index in sorted(range(len(paths)), key=lambda index: make_natural_sort_key(paths[index])):
        by_directory[paths[index].parent].append(index)
    directories = list(by_directory.values())
    videos = [video for group in directories for video in _find_videos(group, paths)]
    frames = set(chain(*videos))
    photos = [[index for index in group if index not in frames] for group in directories]
    return directories, videos, photos


def _restore_original_path(record: Record) -> Path:
    path = Path(record["file_name"])
    return path.parent / (_TOOL_AFFIX.sub("", path.stem.casefold()) or "_")


def _find_videos(group: Group, paths: Sequence[Path]) -> Iterator[Group]:
    """Yield the subsets of ``group`` whose names differ only in a frame number."""
    by_video: dict[str, dict[int, str]] = defaultdict(dict)
    for index in group:
        if match := _FRAME_NAME.fullmatch(paths[index].name):
            prefix, digits, suffix = (text for text in match.groups() if text is not None)
            by_video[_GOPRO_CHAPTER.sub("", prefix) + suffix][index] = digits
    for name, frame_numbers in by_video.items():
        widths = set(map(len, frame_numbers.values()))
        is_counter = len(widths) == 1 and min(widths) >= 3 and not _PHOTO_PREFIX.fullmatch(name)
        if len(frame_numbers) > 1 and (is_counter or _VIDEO_NAME.search(name)):
            yield list(frame_numbers)


def _split_into_ranges(groups: list[Group]) -> list[Group]:
    size = max(sum(map(len, groups)) // _RANGE_COUNT, 1)
    return [group[start : start + size] for group in groups for start in range(0, len(group), size)]


def _merge_duplicates(groups: list[Group], records: Sequence[Record]) -> list[Group]:
    """Merge the groups that contain identical images, or copies of one original."""
    edges = [(group[0], index) for group in groups for index in group]
    first_indices: dict[object, int] = {}
    for index, record in enumerate(records):
        for key in (record["fingerprint"], _restore_original_path(record)):
            edges.append((index, first_indices.setdefault(key, index)))
    return find_connected_components(len(records), edges)


def _compute_imbalance(selected: Group, labels: list[list[int]], target_size: float) -> float:
    """Return the chi-square distance of the ``selected`` class counts from proportional ones."""
    # Empty images reveal false positives, so they are balanced like a class.
    labels = [image_labels or [-1] for image_labels in labels]
    totals, counts = Counter(chain(*labels)), Counter(chain(*(labels[index] for index in selected)))
    fraction = target_size / len(labels)
    return sum((counts[label] - fraction * total) ** 2 / total for label, total in totals.items())


def _sample_groups(
    groups: list[Group], label_sets: list[set[int]], target_size: float, rng: random.Random
) -> Group:
    """Select entire groups, such that every class keeps a quarter of its images for training."""
    groups, totals = list(map(list, groups)), Counter(chain(*label_sets))
    selected: Group = []
    counts: Counter[int] = Counter()

    def add_if_allowed(group: Group, max_size: float) -> None:
        added = Counter(label for index in group for label in label_sets[index])
        is_in_quota = all(counts[label] + added[label] <= 0.75 * totals[label] for label in added)
        # A split of only empty images would measure nothing.
        if is_in_quota and len(selected) + len(group) <= max_size and (added or selected):
            selected.extend(group)
            counts.update(added)
            group.clear()

    for group in rng.sample(groups, len(groups)):
        if len(selected) < target_size:
            add_if_allowed(group, 1.5 * target_size)
    for group in sorted(groups, key=len):
        if len(selected) < target_size / 2:
            add_if_allowed(group, len(label_sets) / 2)
    return selected
