"""The data set type that every format is read into."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import chain, count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from ..errors import InputError
from .class_names import match_classes, normalize_class_name
from .records import Record

SPLITS = ("train", "val", "test")


class LabelType(StrEnum):
    """The type of a data set's labels. In messages, the value follows the verb "labels"."""

    OBJECTS = "instances"
    PIXELS = "a class for every pixel"
    POINTS = "points"
    CROPS = "crops of species"


class LabelProblem(NamedTuple):
    """The reason why an image, or one of its labels, is excluded.

    Attributes:
        is_resolved: the exclusion fixes the problem, which does not indicate a faulty export.
    """

    split: str
    file: str
    cause: str
    excludes_image: bool = True
    is_resolved: bool = False

    def __str__(self) -> str:
        return f"{self.file} {self.cause}"


@dataclass
class LabelledData:
    """The records of each split, with the problems that reading them revealed.

    Attributes:
        source: the directory or file that the user named.
        classes: the class names of all splits. A label is an index into this list.
        source_ids: for each split, the id that its files give to each label.
        notes: decisions of the reader, to be reported to the user.
        declared_splits: the splits that the data names, even if none of their images exist.
    """

    source: Path
    format: str
    label_type: LabelType = LabelType.OBJECTS
    classes: list[str] = field(default_factory=list)
    source_ids: dict[str, dict[int, Any]] = field(default_factory=lambda: defaultdict(dict))
    splits: dict[str, list[Record]] = field(default_factory=lambda: defaultdict(list))
    problems: list[LabelProblem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    declared_splits: set[str] = field(default_factory=set)
    _temporary_directory: TemporaryDirectory[str] | None = None

    @property
    def is_semantic(self) -> bool:
        return self.label_type in (LabelType.PIXELS, LabelType.POINTS)

    @property
    def discovered_splits(self) -> set[str]:
        """The splits that have an image, even an excluded one."""
        return {*self.splits, *(problem.split for problem in self.problems)}

    @property
    def records(self) -> list[Record]:
        """The records of all splits."""
        return list(chain(*self.splits.values()))

    def add_classes(self, split: str, names: Mapping[Any, str]) -> dict[Any, int]:
        """Merge one file's classes by name, and return the label of each id in ``names``."""
        unique_names = list(dict.fromkeys(name.strip() for name in names.values()))
        by_name = dict(zip(unique_names, match_classes(unique_names, self.classes), strict=True))
        labels = {}
        for source_id, name in names.items():
            if (label := by_name[name.strip()]) is None:
                label = by_name[name.strip()] = len(self.classes)
                self.classes.append(name.strip())
            labels[source_id] = label
            self.source_ids[split].setdefault(label, source_id)
        return labels

    def add_free_text_classes(
        self, names: Iterable[str], declared_names: Iterable[str] = ()
    ) -> dict[str, int]:
        """Add ``declared_names``, then ``names`` in alphabetical order, merging their spellings.

        Returns the label of each normalized name.
        """
        spellings: dict[str, dict[str, None]] = defaultdict(dict)
        sorted_names = sorted(dict.fromkeys(names), key=normalize_class_name)
        for name in chain(filter(str.strip, declared_names), sorted_names):
            spellings[normalize_class_name(name)][name.strip()] = None
        groups = list(map(list, spellings.values()))
        labels = self.add_classes("train", dict(enumerate((group[0] for group in groups), 1)))
        self.notes += [f"{' and '.join(group)} are one class" for group in groups if len(group) > 1]
        return dict(zip(spellings, labels.values(), strict=True))

    def get_class_ids(self, split: str) -> list[Any]:
        """Return each class's id in ``split``, or else in another split, or else an unused id."""
        ids: dict[int, Any] = {}
        for split_ids in (self.source_ids.get(split, {}), *self.source_ids.values()):
            for label, source_id in split_ids.items():
                if label not in ids and source_id not in ids.values():
                    ids[label] = source_id
        unused = (class_id for class_id in count(1) if class_id not in ids.values())
        return [ids[label] if label in ids else next(unused) for label in range(len(self.classes))]

    def add_problem(
        self, split: str, file: str | Path, cause: str | Exception, **flags: bool
    ) -> None:
        """Record a problem. Its ``cause`` follows the name of ``file`` in a sentence."""
        self.declared_splits.add(split)
        text = "is missing" if isinstance(cause, FileNotFoundError) else str(cause)
        self.problems.append(LabelProblem(split, str(file), text.removeprefix(f"{file} "), **flags))

    @contextmanager
    def catch_problem(self, split: str, file: Path) -> Iterator[None]:
        """Record an input error in the block as a problem of ``file``, and suppress it."""
        try:
            yield
        except (InputError, OSError) as error:
            self.add_problem(split, file, error)

    def get_labels(self, record: Record) -> list[int]:
        """Return the label of each object in ``record``, or of each class that has pixels."""
        if self.label_type == LabelType.CROPS:
            return [record["label"]]
        if self.is_semantic:
            return list(record["pixels"])
        return [item["category_id"] for item in record["annotations"] if not item.get("iscrowd")]

    def get_relative_name(self, file: str | Path) -> str:
        """Return the path of ``file`` relative to the data set, which survives moving the data."""
        root = self.source if self.source.is_dir() else self.source.parent
        if self._temporary_directory and Path(file).is_relative_to(self._temporary_directory.name):
            root = Path(self._temporary_directory.name)
        return Path(os.path.relpath(file, root)).as_posix()

    def get_temporary_directory(self, source: Path) -> Path:
        """Return a directory for images extracted from ``source``, deleted with this object."""
        if self._temporary_directory is None:
            self._temporary_directory = TemporaryDirectory(prefix="undersea-")
        return Path(
            self._temporary_directory.name, self.get_relative_name(source).replace("../", "")
        )

    def ensure_unique_image_ids(self) -> None:
        """Replace the image ids of a split by relative paths, if it has duplicate ids."""
        for records in self.splits.values():
            if len({str(record["image_id"]) for record in records}) < len(records):
                for record in records:
                    record["image_id"] = self.get_relative_name(record["file_name"])

    def drop_empty_splits(self) -> None:
        self.splits = {name: self.splits[name] for name in SPLITS if self.splits.get(name)}

    def rename_single_split(self) -> None:
        """Rename a single split to "train", unless the data declares a training split."""
        if len(self.splits) == 1 and "train" not in self.declared_splits:
            self.splits = {"train": next(iter(self.splits.values()))}
