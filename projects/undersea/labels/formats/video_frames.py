"""Find the video of a label file, and extract its labelled frames."""

import math
from pathlib import Path

from ...errors import InputError
from ...fileio.paths import VIDEO_SUFFIXES, normalize_path
from ...media.visualization import to_jpeg
from ...progress import ProgressBar
from ..dataset import LabelledData
from ..file_index import FileIndex, split_path
from .record_builder import RawImage, RawObject

_MAX_FRAMES = 2000  # of one video. Tracks label every frame, and adjacent frames are redundant.
_TICKS_PER_SECOND = 1000  # a sampling rate at which every frame has a sample


def find_video(label_file: Path, index: FileIndex, raw_path: str) -> Path | None:
    """Return the video that matches ``raw_path`` or the label file's stem, or its only sibling."""
    videos, directory = index.filter_by_suffix(VIDEO_SUFFIXES), label_file.parent
    names = {normalize_path(label_file.stem), *map(normalize_path, split_path(raw_path)[-1:])}
    matches = [
        video
        for video in videos
        if names & {normalize_path(video.name), normalize_path(video.stem)}
    ]
    siblings = [video for video in videos if video.parent == directory]
    label_files = index.filter_by_suffix({label_file.suffix.lower()})
    is_only_file = sum(path.parent == directory for path in label_files) == 1
    fallbacks = (
        siblings if is_only_file and Path(raw_path).suffix.lower() not in VIDEO_SUFFIXES else []
    )
    for candidates in ([video for video in matches if video in siblings], matches, fallbacks):
        if len(candidates) == 1:
            return candidates[0]
    return None


def extract_frames(
    data: LabelledData,
    split: str,
    label_file: Path,
    video: Path,
    frames: dict[int, list[RawObject]],
    fps: float | None = None,
    size: tuple[int, int] | None = None,
) -> list[RawImage]:
    """Write the labelled ``frames`` of a video to the temporary directory of ``data``.

    Args:
        fps: the rate at which the frames are numbered. By default, they are numbered as they are
            decoded, which differs from any rate if the camera dropped frames.
    """
    from ...media.video import VideoReader, read_frame_times  # here, so that training needs no PyAV

    if min(frames) < 0:
        raise InputError(f"{label_file} has the negative frame number {min(frames)}")
    times = [] if fps else read_frame_times(video)
    frame_indices = sorted(frames)[:: math.ceil(len(frames) / _MAX_FRAMES)]
    numbering = f"at {fps:g} fps" if fps else "in the order of decoding"
    data.notes.append(
        f"{len(frame_indices)} of the {len(frames)} labelled frames of {video.name} are used, "
        f"numbered {numbering}. Unlabelled frames are not used, since they may contain animals"
    )

    def get_sample_index(frame_index: int) -> int:
        if fps:
            return frame_index
        if frame_index >= len(times):
            raise EOFError
        return round(times[frame_index] * _TICKS_PER_SECOND)

    directory, images = data.get_temporary_directory(video), []
    directory.mkdir(parents=True, exist_ok=True)
    with VideoReader(video, fps or _TICKS_PER_SECOND) as reader:
        for frame_index in ProgressBar(
            frame_indices, video.name, leave=False, disable=None, delay=1
        ):
            try:
                sample, reason = reader.read(get_sample_index(frame_index)), "is damaged at"
            except EOFError:
                sample, reason = None, "ends before"
            if sample is None:
                cause = f"is missing: the video {reason} it"
                data.add_problem(split, f"{video}, frame {frame_index}", cause)
                continue
            path = directory / f"frame{sample.frame_index if fps else frame_index:06}.jpg"
            path.write_bytes(to_jpeg(sample.image, quality=95))
            images.append(RawImage(split, path, size, label_file, frames[frame_index]))
    return images
