"""Validate class names, and map them to labels."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache

from ...errors import InputError
from .records import Change, ClassRename

_MAX_NAME_LENGTH = 200


class ClassTable:
    """The model's classes, followed by those that reviewers introduced.

    Attributes:
        names: by label. It only grows, so that labels stay valid after an undo.
        model_label_map: the new label of each class of the model that was renamed.
    """

    def __init__(self, model_classes: Sequence[str]) -> None:
        self.names, self._model_classes = list(model_classes), model_classes
        self.model_label_map: dict[int, int] = {}
        self._label_by_name = {to_name_key(name): label for label, name in enumerate(self.names)}
        self._label_by_name |= {name: label for label, name in enumerate(self.names)}
        self._renames: list[tuple[str, ClassRename]] = []  # each with its time

    def load_renames(self, changes: Sequence[Change]) -> None:
        """Replace the class renames with those of ``changes``, which are active and in order."""
        self._renames = [
            (change.time, annotation)
            for change in changes
            for annotation in change.annotations[:1]  # a rename is a change of its own
            if isinstance(annotation, ClassRename)
        ]
        labels = enumerate(map(self.get_label, self._model_classes))
        self.model_label_map = {old: new for old, new in labels if old != new}

    def register_names(self, change: Change) -> None:
        """Add the classes that ``change`` introduces. The latest spelling takes precedence."""
        for name in change.names:
            if (label := self.get_label(name, change.time)) >= len(self._model_classes):
                self.names[label] = self._apply_renames(name, change.time)

    def find_label(self, name: str, time: str | None = None) -> int | None:
        """Return the label that a name from ``time``, by default from now, has now."""
        name = name if time is None else self._apply_renames(name, time)
        return self._label_by_name.get(name, self._label_by_name.get(to_name_key(name)))

    def get_label(self, name: str, time: str = "") -> int:
        """Return the label that a name from ``time`` has now, and add its class if it is new."""
        if (label := self.find_label(name, time)) is None:
            name = self._apply_renames(name, time)
            label = self._label_by_name[to_name_key(name)] = len(self.names)
            self.names.append(name)
        return label

    def _apply_renames(self, name: str, time: str) -> str:
        for rename_time, rename in self._renames:
            if rename_time > time and to_name_key(name) == to_name_key(rename.old_name):
                name = rename.new_name
        return name


@lru_cache(4096)
def to_name_key(name: str) -> str:
    """Normalize the case and separators of a class name. A "?" or a "♀" stays significant."""
    return re.sub(r"[\s_/-]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def sanitize_class_name(raw_name: str) -> str:
    """Collapse the whitespace in a class name, and validate the result."""
    name = " ".join(raw_name.split())
    if not (0 < len(name) <= _MAX_NAME_LENGTH and name.isprintable()):
        raise InputError(
            f"a class name needs 1 to {_MAX_NAME_LENGTH} printable characters, got {name!r:.60}"
        )
    return name
