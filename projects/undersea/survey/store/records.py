"""The store's files and frames as Python objects."""

from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from ...inference import Detection
from ...media.exif import CaptureInfo
from ...media.geotiff import Georeference


class FileType(StrEnum):
    PHOTO = "photo"
    VIDEO = "video"
    OTHER = "other"  # listed in passed_over.csv, and not read


class FileState(StrEnum):
    PENDING = "pending"
    DONE = "done"
    REPLACED = "replaced"  # its path has other content now. Its results are kept but not reported.


@dataclass(eq=False)
class File:
    """A file in one of a survey's inputs, which are the paths that the user passed."""

    id: int
    input_id: int
    path: str  # relative to its input, and empty if the file is the input
    kind: FileType
    state: FileState = FileState.PENDING
    size: int = 0
    mtime_ns: int = 0
    fingerprint: str | None = None  # a hash of its content when it was first read
    problem: str | None = None  # why it was skipped, or could not be read completely
    page_count: int = 1  # more than 1 only for a TIFF
    duration: float | None = None  # of a video, in seconds: see `Timing`
    clock_start: float | None = None  # likewise
    completed_spans: list[tuple[int, float]] = field(
        default_factory=list
    )  # (first, end) frame indices
    name: str = ""  # in the outputs. It is not stored, since it depends on all inputs.
    directory_id: int = (
        0  # identifies the parent directory of a file that is an input. It is not stored.
    )

    @property
    def content_key(self) -> str:
        """Identifies its content in annotations."""
        return self.fingerprint or self.fallback_key

    @property
    def fallback_key(self) -> str:
        """The ``content_key`` of a file from release 0.1 that has not been found since."""
        return f"{self.id}:{self.size}"

    @property
    def is_video(self) -> bool:
        return self.kind == FileType.VIDEO

    @property
    def is_multi_frame(self) -> bool:
        return self.is_video or self.page_count > 1

    @property
    def directory_key(self) -> tuple[int, PurePosixPath]:
        """A key that is equal for the files of one directory on disk."""
        return self.directory_id, PurePosixPath(self.name).parent

    @property
    def sequence_name(self) -> str:
        """The name of a video or a multi-page TIFF, or of a photo's directory."""
        return self.name if self.is_multi_frame else str(PurePosixPath(self.name).parent)


@dataclass
class Frame:
    """A photo, a page of a TIFF, or a sampled frame of a video."""

    index: int  # of the sample or page, from 0. It is fractional between two samples.
    height: int
    width: int
    index_in_video: int | None = None  # at the video's native frame rate
    capture: CaptureInfo = field(default_factory=CaptureInfo)
    cover: dict[int, float] = field(default_factory=dict)  # percent by label, from any class map
    is_saturated: bool = False  # the model reached its capacity
    opaque_pixel_count: int | None = None  # the count, or None if no pixel is transparent
    shift: tuple[float, float] = (0.0, 0.0)  # of the scene since the previous sample, in pixels
    georeference: Georeference | None = None
    detections: list[Detection] = field(default_factory=list)

    @property
    def is_sampled(self) -> bool:
        """Whether the model has seen it. A reviewer may also annotate a frame between samples."""
        return self.index % 1 == 0


class AnnotationRow(NamedTuple):
    """The stored form of an annotation. ``content`` is empty if it concerns no single frame."""

    kind: str
    content: str
    position: int
    data: dict[str, Any]


class ChangeRow(NamedTuple):
    """The stored form of a change, or of the undo or redo of the change ``target``."""

    id: str
    time: str
    author: str
    summary: str
    annotations: list[AnnotationRow]
    target: str | None = None
    is_undo: bool = False
