"""Annotations, and their stored form. None refers to a detection's id or a model's label."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple, Self

from ...geometry import Box, Polygons, Window
from ...inference import Detection
from ..store import AnnotationRow, ChangeRow


class FrameKey(NamedTuple):
    """Identifies an image independently of its path and of the survey's sampling rate."""

    content: str  # the fingerprint of its file
    position: int  # milliseconds into a video, or else the index of the page


class Shape(NamedTuple):
    """An animal as a reviewer saw or drew it."""

    name: str
    box: Box
    polygons: str = ""  # the text of its `Polygons`
    area: int = 0
    score: float = 1.0
    track: int | None = None  # negative, and shared by the boxes that were drawn as one track
    is_outlined: bool = False  # a person drew `polygons`

    def to_json(self) -> list[Any]:
        mask = self.polygons, self.area
        return [self.name, self.box, *mask, self.score, self.track, self.is_outlined]

    @classmethod
    def from_json(cls, stored: Sequence[Any]) -> Self:
        return cls(stored[0], tuple(stored[1]), *stored[2:])

    def to_detection(self, label: int, detection_id: int, track: int | None) -> Detection:
        x1, y1, x2, y2 = self.box
        return Detection(
            label,
            self.score,
            self.box,
            polygons=Polygons(self.polygons),
            area=self.area or round((x2 - x1) * (y2 - y1)),
            id=detection_id,
            track=track,
        )


def is_centre_in_window(box: Box, window: Window | None) -> bool:
    """Return whether an animal is in an annotation area. ``None`` is the whole frame."""
    return window is None or window.contains_point((box[0] + box[2]) / 2, (box[1] + box[3]) / 2)


def contains_window(outer: Window | None, inner: Window | None) -> bool:
    """Return whether one annotation area includes another. ``None`` is the whole frame."""
    return outer is None or (inner is not None and outer.intersect(inner) == inner)


class Action(StrEnum):
    NAME = "name"  # does not make a low-score detection count
    ACCEPT = "accept"  # the animal counts at any threshold, and with any model
    ADD = "add"
    MOVE = "move"
    DELETE = "delete"


class Edit(NamedTuple):
    """A decision about one animal in one frame.

    Attributes:
        target: the animal before the edit, or the one to add.
        neighbours: the boxes of the other animals that overlapped ``target``. They compete for the
            match, so that deleting a duplicate never deletes the animal itself.
        result: the new name or geometry, for ``NAME`` and ``MOVE``.
    """

    frame: FrameKey
    action: Action
    target: Shape
    neighbours: Sequence[Box] = ()
    result: Shape | None = None

    @property
    def outcome(self) -> Shape:
        return self.result or self.target

    def get_names(self) -> list[str]:
        return [] if self.action == Action.DELETE else [self.outcome.name]

    def to_row(self) -> AnnotationRow:
        data = {
            "target": self.target.to_json(),
            "neighbours": self.neighbours,
            "result": self.result and self.result.to_json(),
        }
        return AnnotationRow(self.action, *self.frame, data)

    @classmethod
    def from_row(cls, row: AnnotationRow) -> Self:
        data = row.data
        return cls(
            FrameKey(row.content, row.position),
            Action(row.kind),
            Shape.from_json(data["target"]),
            list(map(tuple, data["neighbours"])),
            data["result"] and Shape.from_json(data["result"]),
        )


class Confirmation(NamedTuple):
    """The statement that a frame contains exactly ``animals``.

    Attributes:
        hidden_classes: the classes that were not displayed, about which it states nothing.
        basis: the ids of the changes to this frame that its author had seen.
        window: the annotation area at that time, outside which it states nothing, or ``None`` for
            the whole frame.
    """

    frame: FrameKey
    animals: Sequence[Shape]
    hidden_classes: Sequence[str] = ()
    basis: Sequence[str] = ()
    window: Window | None = None

    def get_names(self) -> list[str]:
        return [animal.name for animal in self.animals]

    def to_row(self) -> AnnotationRow:
        animals = [animal.to_json() for animal in self.animals]
        data: dict[str, Any] = {
            "animals": animals,
            "hidden": self.hidden_classes,
            "basis": self.basis,
        }
        data |= {"area": self.window.box} if self.window else {}
        return AnnotationRow("confirm", *self.frame, data)

    @classmethod
    def from_row(cls, row: AnnotationRow) -> Self:
        key, data = FrameKey(row.content, row.position), row.data
        animals = list(map(Shape.from_json, data["animals"]))
        window = Window.from_box(data["area"]) if "area" in data else None
        return cls(key, animals, data["hidden"], data["basis"], window)


class ClassRename(NamedTuple):
    """Replaces a name in the model's output and in all earlier annotations."""

    old_name: str
    new_name: str

    @property
    def frame(self) -> None:
        return None

    def get_names(self) -> list[str]:
        return [self.new_name]

    def to_row(self) -> AnnotationRow:
        return AnnotationRow("rename_class", "", 0, {"old": self.old_name, "new": self.new_name})

    @classmethod
    def from_row(cls, row: AnnotationRow) -> Self:
        return cls(row.data["old"], row.data["new"])


class Point(NamedTuple):
    """The class at one random pixel of the upright image.

    Attributes:
        model_digest: of the survey's model when the review drew the point, which shows that this
            model was not trained on it. It is empty for an imported point.
        drawn_from: the box of the annotation area at that time, or ``None`` for an imported point.
    """

    frame: FrameKey
    row: int
    column: int
    name: str
    model_digest: str = ""
    drawn_from: Sequence[float] | None = None

    def get_names(self) -> list[str]:
        return []  # it does not introduce a class of animals

    def to_row(self) -> AnnotationRow:
        data = {"row": self.row, "column": self.column, "name": self.name}
        origin = {"model": self.model_digest, "area": self.drawn_from}
        return AnnotationRow("point", *self.frame, data | origin)

    @classmethod
    def from_row(cls, row: AnnotationRow) -> Self:
        key, data = FrameKey(row.content, row.position), row.data
        return cls(key, data["row"], data["column"], data["name"], data["model"], data["area"])


Annotation = Edit | Confirmation | ClassRename | Point

_TYPE_BY_KIND: dict[str, type[Annotation]] = {
    **dict.fromkeys(Action, Edit),
    "confirm": Confirmation,
    "rename_class": ClassRename,
    "point": Point,
}


@dataclass(eq=False)
class Change:
    """The annotations of one action of one person. They are stored and undone together."""

    id: str
    time: str
    author: str
    summary: str
    annotations: list[Annotation]
    is_active: bool = True  # it has not been undone

    @classmethod
    def from_row(cls, row: ChangeRow) -> Self:
        annotations = [_TYPE_BY_KIND[item.kind].from_row(item) for item in row.annotations]
        return cls(row.id, row.time, row.author, row.summary, annotations)

    @cached_property
    def names(self) -> list[str]:
        """The class names that it uses."""
        return list(dict.fromkeys(name for item in self.annotations for name in item.get_names()))

    @property
    def sort_key(self) -> tuple[str, str]:
        """The order of replay, which is the same in every survey that has this change."""
        return self.time, self.id
