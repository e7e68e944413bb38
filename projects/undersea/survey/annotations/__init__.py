"""The annotation layer: what people decided, independent of the model that prompted it."""

from .layer import AnnotationLayer
from .names import sanitize_class_name, to_name_key
from .records import (
    Action,
    Annotation,
    Change,
    ClassRename,
    Confirmation,
    Edit,
    FrameKey,
    Point,
    Shape,
    contains_window,
    is_centre_in_window,
)
from .replay import Animal, FrameState

__all__ = [
    "Action",
    "Animal",
    "Annotation",
    "AnnotationLayer",
    "Change",
    "ClassRename",
    "Confirmation",
    "Edit",
    "FrameKey",
    "FrameState",
    "Point",
    "Shape",
    "contains_window",
    "is_centre_in_window",
    "sanitize_class_name",
    "to_name_key",
]
