"""Map the model's classes and the points' labels to the categories that cover is reported for."""

from collections.abc import Iterable

import numpy as np

from ...inference import ModelInfo
from ...labels.class_names import normalize_class_name
from ...labels.formats import suim
from ..results import Results
from .label_sheet import LabelEntry, Role, load_label_sheet

_SUIM_ROLES = {
    normalize_class_name(name): Role.SEABED if code in ("PF", "WR", "RI", "SR") else Role.OTHER
    for code in suim.CLASSES
    for name in (code, suim.NAMES[code], suim.UIIS_NAMES[code])
}


class Categories:
    """The groups of the label sheet, and each class that has no group. Shapes: C categories.

    Attributes:
        roles: ``None`` where neither the sheet nor the model says what a category is.
        reported: the indices of the categories that the tables list.
        membership: (labels, C), 1 where a label of the model belongs to a category.
    """

    def __init__(self, results: Results, point_names: Iterable[str]) -> None:
        self.entries = {
            normalize_class_name(entry.label): entry for entry in load_label_sheet(results.store)
        }
        self.names: list[str] = []
        self._indices: dict[tuple[str, bool], int] = {}
        model, class_names = results.model, results.annotations.classes.names
        labels = list(results.cover_classes)
        if model.has_class_map:  # with the classes that are not reported, which are in the total
            labels = sorted(set(map(model.get_parent_label, range(len(model.classes)))))
        indices = [self.get_index(class_names[label]) for label in labels]
        self.model_category_count = len(self.names)
        point_indices = set(map(self.get_index, point_names))
        self.membership = np.zeros((results.label_count, len(self.names)))
        self.membership[labels, indices] = 1

        default_roles = _get_default_roles(model)
        roles = {
            index: default_roles.get(label) for label, index in zip(labels, indices, strict=True)
        }
        for entry in self.entries.values():
            if entry.role and (index := self._indices.get(_get_key(entry))) is not None:
                roles[index] = entry.role
        self.roles = [roles.get(index) for index in range(len(self.names))]
        selected = self.membership[list(results.cover_classes)].any(0)
        self.reported = [
            index
            for index, role in enumerate(self.roles)
            if (selected[index] or index >= self.model_category_count) and role != Role.EXCLUDED
        ]
        self.point_indices = point_indices

    def get_index(self, class_name: str) -> int:
        """Return the category of a class, and add it if it is new."""
        entry = self.entries.get(normalize_class_name(class_name), LabelEntry(class_name, "", None))
        if (key := _get_key(entry)) not in self._indices:
            self._indices[key] = len(self.names)
            self.names.append(entry.group or class_name)
        return self._indices[key]

    def select_role(self, role: Role | None) -> np.ndarray:
        return np.array([item == role for item in self.roles], bool)


def _get_key(entry: LabelEntry) -> tuple[str, bool]:
    """Identify a category. An excluded class is separate from the rest of its group."""
    return normalize_class_name(entry.group or entry.label), entry.role == Role.EXCLUDED


def _get_default_roles(model: ModelInfo) -> dict[int, Role]:
    """Return the roles by label, for a model that declares them or has only SUIM's classes."""
    if not model.has_class_map:
        return {}
    if model.object_classes and model.cover_classes:
        labels = range(len(model.classes))
        return {
            label: Role.SEABED if label in model.cover_classes else Role.OTHER for label in labels
        }
    keys = list(map(normalize_class_name, model.classes))
    return (
        dict(enumerate(map(_SUIM_ROLES.__getitem__, keys))) if _SUIM_ROLES.keys() >= {*keys} else {}
    )
