"""A survey's single source of truth: its settings, files, detections and annotations."""

from .connection import (
    create_memory_store,
    create_store,
    lock_survey,
    open_store,
    open_store_read_only,
    translate_sqlite_errors,
)
from .database import Store
from .records import AnnotationRow, ChangeRow, File, FileState, FileType, Frame

__all__ = [
    "AnnotationRow",
    "ChangeRow",
    "File",
    "FileState",
    "FileType",
    "Frame",
    "Store",
    "create_memory_store",
    "create_store",
    "lock_survey",
    "open_store",
    "open_store_read_only",
    "translate_sqlite_errors",
]
