"""Generate one inference task for each frame of a file that has not been processed."""

import math
from collections.abc import Iterator, Sequence
from itertools import count, takewhile
from pathlib import Path
from typing import NamedTuple, Self

import cv2

from ..errors import InputError, UnreadableFileError
from ..fileio.paths import RAW_PHOTO_SUFFIXES
from ..media.images import count_pages
from ..media.video import Sample, VideoReader
from .deployments import Span
from .inputs import compute_fingerprint
from .store import File

READ_ERRORS = (InputError, OSError, cv2.error)

_MAX_PREVIEWS = 24  # per video
_MIN_PREVIEW_INTERVAL = 5  # seconds


class FrameRequest(NamedTuple):
    """The frames of a file that are in ``spans`` and ``window``, and not in ``processed``."""

    file: File
    path: Path
    spans: Sequence[Span]
    processed: frozenset[int]
    window: Span = Span()


class FrameTask(NamedTuple):
    """A frame to run inference on. A photo is decoded later, by the worker thread."""

    file: File
    path: Path
    frame_index: int
    sample: Sample | None = None  # the decoded frame of a video, or None if it is corrupt
    is_context: bool = False  # it is decoded only for the background of its neighbours
    needs_preview: bool = False


class EndOfFile(NamedTuple):
    """The marker that follows a file's last task."""

    file: File
    problem: str | None = None
    is_retryable: bool = False  # the cause is an I/O error, so the next run tries again

    @classmethod
    def from_error(cls, error: Exception, file: File) -> Self:
        if isinstance(error, OSError):
            return cls(file, f"cannot be read: {error.strerror or type(error).__name__}", True)
        problem = error.reason if isinstance(error, UnreadableFileError) else "cannot be decoded"
        return cls(file, problem)


def iterate_tasks(
    request: FrameRequest, fps: float, radius: int
) -> Iterator[FrameTask | EndOfFile]:
    """Yield a task for each requested frame, and then an end marker.

    For a video, the other frames within ``radius`` samples of a requested one are yielded too.
    """
    file, path, _, processed, _ = request
    try:
        # Most raw files are TIFF containers, so their thumbnails would be decoded as the photo.
        if path.suffix.lower() in RAW_PHOTO_SUFFIXES:
            raise UnreadableFileError(
                "is not a JPEG, PNG, TIFF, BMP or WebP: convert it to one", path
            )
        file.fingerprint = file.fingerprint or compute_fingerprint(path)
        if file.is_video:
            yield from _iterate_video_tasks(request, fps, radius)
        else:
            file.page_count = count_pages(path)
            pages = range(file.page_count)
            yield from (FrameTask(file, path, page) for page in pages if page not in processed)
    except READ_ERRORS as error:
        yield EndOfFile.from_error(error, file)
    else:
        yield EndOfFile(file)


def estimate_frame_count(file: File, spans: Sequence[Span], fps: float) -> int:
    """Estimate the number of frames that ``file`` has in ``spans``."""
    if not file.is_video:
        return file.page_count
    sample_count = math.ceil(round((file.duration or 0) * fps, 6))
    return sum(max(int(min(span.end, sample_count)) - span.first, 0) for span in spans)


def _iterate_video_tasks(request: FrameRequest, fps: float, radius: int) -> Iterator[FrameTask]:
    file, path, spans, processed, window = request
    first, end = min(span.first for span in spans), max(span.end for span in spans)
    frame_count = estimate_frame_count(file, spans, fps)
    preview_stride = math.ceil(max(frame_count / _MAX_PREVIEWS, _MIN_PREVIEW_INTERVAL * fps))

    def is_in_spans(index: int) -> bool:
        return any(span.contains(index) for span in spans)

    def is_pending(index: int) -> bool:
        return window.contains(index) and index not in processed and is_in_spans(index)

    expected_length = min(end / fps, file.duration or math.inf) if end < math.inf else 0
    has_frames = bool(processed) or window.first > first
    indices, limit = count(max(first, window.first - radius)), min(end, window.end + radius)
    with VideoReader(path, fps) as reader:
        for index in takewhile(lambda index: index < limit, indices):
            neighbours = range(index - radius, index + radius + 1)
            if not (is_in_spans(index) and any(map(is_pending, neighbours))):
                continue
            try:
                sample = reader.read(index)
            except EOFError:
                if window.contains(index):  # otherwise, the request of another window reports it
                    reader.check_ending(expected_length)
                break
            has_frames = True
            needs_preview = (index - first) % preview_stride == 0
            yield FrameTask(file, path, index, sample, not is_pending(index), needs_preview)
        reader.check_tracks()
    # A chapter's last second may contain no sample, although its declared duration implies one.
    if not has_frames and not (file.duration and first / fps > file.duration - 1):
        raise UnreadableFileError(f"has no frame to sample from {first / fps:g} s on", path)
