"""Reading the frame that is displayed at a given time, and detecting damaged intervals."""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, Self

import av
import numpy as np

from ...errors import UnreadableFileError
from .demuxer import DURATION_TOLERANCE, Demuxer, Packet
from .frame_conversion import to_display_image

# In seconds.
_TIMESTAMP_PRECISION = 1e-3  # some containers round their timestamps to this
_PREROLL = 1  # of decoding before the requested frame, since frames are stored out of order
_SEEK_DISTANCE = 6  # from which seeking is faster than decoding

_REORDER_WINDOW = 17  # packets within which every codec stores a frame's neighbours


class Sample(NamedTuple):
    image: np.ndarray  # oriented BGR
    frame_index: int  # the frame's index in the file, at the native frame rate


class Timing(NamedTuple):
    """The times in a video's metadata, in seconds, or ``None`` for those that it lacks."""

    duration: float | None = None  # approximate
    start_time: float | None = None  # of the recording, in the camera's time


class _Interval(NamedTuple):
    """The time during which one frame is displayed. ``frame`` is ``None`` in damaged video."""

    frame: Any
    start: float
    end: float


class VideoReader:
    """Reads samples of a video. Sample n is the frame displayed at n / ``fps`` seconds.

    Reading them in ascending order is fastest.

    Attributes:
        length: the readable duration in seconds, set once a sample past the end is requested.
    """

    def __init__(self, path: Path, fps: float) -> None:
        self.path, self.fps = path, fps
        self.length: float | None = None
        self._intervals: Iterator[_Interval] | None = None
        self._current: _Interval
        self._ends_in_damage = self._has_timing_error = False
        self._open()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._intervals = None
        self._demuxer.container.close()

    def read(self, sample_index: int) -> Sample | None:
        """Return a sample, or ``None`` if it is damaged. Past the end, raise ``EOFError``."""
        time = sample_index / self.fps + _TIMESTAMP_PRECISION
        with _translate_errors(self.path):
            is_near = self._current.start <= time < self._current.end + _SEEK_DISTANCE
            if self._intervals is None or not is_near:
                self._intervals = self._start_decoding(time)
            while time >= self._current.end:
                if (interval := next(self._intervals, None)) is None:
                    self.length = max(self._current.end, 0)
                    raise EOFError
                self._current = interval
            if (frame := self._current.frame) is None:
                return None
            image = to_display_image(frame, self._demuxer.stream.sample_aspect_ratio)
            return Sample(image, max(round(self._current.start / self._demuxer.frame_duration), 0))

    def check_ending(self, expected_length: float = 0) -> None:
        """After reading to the end, raise if the video is truncated or its times are wrong.

        Args:
            expected_length: in seconds, for a format that does not declare its duration.
        """
        assert self.length is not None
        path, end_time = self.path, f"{self.length:.1f} s"
        if self.length < (duration := self._demuxer.declared_duration) - DURATION_TOLERANCE:
            raise UnreadableFileError(f"is truncated at {end_time} of {duration:.1f} s", path)
        if self._has_timing_error:
            raise UnreadableFileError("has missing frames, so later times are too early", path)
        if self._ends_in_damage or self._demuxer.ends_in_mid_packet:
            raise UnreadableFileError(f"is truncated or damaged at its end, {end_time}", path)
        if self.length < expected_length - DURATION_TOLERANCE:
            raise UnreadableFileError(f"ends at {end_time}, before {expected_length:.1f} s", path)

    def check_tracks(self) -> None:
        """Raise if the file has further video tracks, as that of a 360° camera does."""
        if (count := self._demuxer.track_count) > 1:
            reason = f"has {count} video tracks, of which one was read: export it as a single video"
            raise UnreadableFileError(reason, self.path)

    def _open(self) -> None:
        with _translate_errors(self.path):
            container = av.open(str(self.path))
            if not getattr(container.streams.best("video"), "codec_context", None):
                container.close()
                raise UnreadableFileError("has no decodable video stream", self.path)
            self._demuxer = Demuxer(container)
        self._intervals = None
        self._current = _Interval(None, 0, 0)

    def _start_decoding(self, time: float) -> Iterator[_Interval]:
        if self._demuxer.can_seek and time > _PREROLL:
            packets = self._seek(time)
        else:
            if self._intervals is not None:
                self.close()
                self._open()
            packets = _skip_packets(self._demuxer.iterate_packets(), time - _PREROLL)
        self._current = _Interval(None, 0, 0)
        return self._make_intervals(packets, has_skipped=time > _PREROLL)

    def _seek(self, time: float) -> Iterator[Packet]:
        """Seek to the last key frame before ``time``, and retry if the demuxer overshoots."""
        for target in (time, time - _PREROLL):
            self._demuxer.seek(target)
            first = list(islice(packets := self._demuxer.iterate_packets(), 1))
            if first and first[0].time is not None and first[0].time <= time:
                break
        return chain(first, packets)

    def _make_intervals(self, packets: Iterator[Packet], has_skipped: bool) -> Iterator[_Interval]:
        frame_duration, time_base = self._demuxer.frame_duration, self._demuxer.stream.time_base
        previous, start, was_valid = None, -frame_duration, False
        # A recording may begin between two key frames. Its first complete frame covers the start.
        is_damaged, is_first = False, True
        for frame in self._decode(packets):
            if frame is None:
                is_damaged = True
                continue
            has_time = frame.pts is not None
            time = self._demuxer.to_seconds(frame.pts) if has_time else start + frame_duration
            # A frame before a gap may get the timestamp of one after it.
            is_damaged |= not is_first and time - start > self._demuxer.max_gap
            is_time_reliable = has_time or is_first or self._demuxer.can_seek
            self._has_timing_error |= is_damaged and not is_time_reliable
            # Until the next key frame, frames are predicted from the missing data.
            has_references = not is_damaged and (was_valid or (is_first and not has_skipped))
            is_valid = not frame.is_corrupt and (frame.key_frame or has_references)
            if is_first and not is_valid and time < _PREROLL:
                continue
            starts_late = time > (_PREROLL if is_damaged else _SEEK_DISTANCE)
            if is_first and (has_skipped or starts_late):
                yield _Interval(None, 0, time)
            if previous is not None:
                end = min(start + frame_duration, time) if is_damaged else time
                yield _Interval(previous if was_valid else None, start, end)
                yield _Interval(None, end, time)
            previous, start, was_valid = frame, time, is_valid
            is_damaged = is_first = False
        self._ends_in_damage = is_damaged or (previous is not None and not was_valid)
        if previous is not None:
            end = start + float((previous.duration or 0) * time_base or frame_duration)
            yield _Interval(previous if was_valid else None, start, end)

    def _decode(self, packets: Iterator[Packet]) -> Iterator[Any]:
        """Yield frames in presentation order, and ``None`` where frames are missing."""
        codec = self._demuxer.stream.codec_context
        for packet, is_sampled in self._mark_samples(packets):
            if packet.follows_gap or packet.is_damaged:
                yield from _drain_decoder(codec)
                yield None
            if packet.is_damaged:
                continue
            # A frame that is neither sampled nor a reference frame is never decoded.
            codec.skip_frame = "DEFAULT" if is_sampled else "NONREF"
            try:
                yield from packet.data.decode()
            except av.FFmpegError:
                yield from _drain_decoder(codec)
                yield None
        yield from _drain_decoder(codec)

    def _mark_samples(self, packets: Iterator[Packet]) -> Iterator[tuple[Packet, bool]]:
        """Yield each packet, and whether its frame may be displayed at the time of a sample."""
        pending: deque[Packet] = deque()
        times: deque[float] = deque(maxlen=2 * _REORDER_WINDOW)
        for newest in chain(packets, [None] * _REORDER_WINDOW):
            if newest is not None:
                pending.append(newest)
                times.append(math.nan if newest.time is None else newest.time)
            if pending and (newest is None or len(pending) > _REORDER_WINDOW):
                packet = pending.popleft()
                if packet.time is None or any(map(math.isnan, times)):
                    yield packet, True
                    continue
                end = min((time for time in times if time > packet.time), default=math.inf)
                sample = math.ceil((packet.time - 2 * _TIMESTAMP_PRECISION) * self.fps) / self.fps
                yield packet, sample < end


def read_timing(path: Path) -> Timing:
    try:
        with av.open(str(path)) as container:
            demuxer = Demuxer(container)
            container_duration = (container.duration or 0) / av.time_base
            stream, created = demuxer.stream, container.metadata.get("creation_time")
            duration = demuxer.declared_duration or float((stream.duration or 0) * stream.time_base)
            start = demuxer.start_time if demuxer.has_discontinuities else None
            with suppress(TypeError, ValueError):
                start = datetime.fromisoformat(created).timestamp()  # type: ignore[arg-type]
            return Timing(duration or container_duration or None, start)
    except (av.FFmpegError, AttributeError, OSError):
        return Timing()  # `VideoReader` reports the cause


def read_frame_times(path: Path) -> list[float]:
    """Return the time of each frame in display order. Dropped frames leave no entry."""
    with VideoReader(path, fps=1) as reader, _translate_errors(path):
        demuxer = reader._demuxer
        times = [item.time for item in demuxer.iterate_packets() if not item.data.is_discard]
    if None in times:
        return [index * demuxer.frame_duration for index in range(len(times))]
    return sorted(max(time or 0, 0) for time in times)


def _skip_packets(packets: Iterator[Packet], time: float) -> Iterator[Packet]:
    """Drop the packets before the last key frame that precedes ``time``, without decoding them."""
    buffered: list[Packet] = []
    for packet in packets:
        if packet.data.is_keyframe and packet.time is not None and packet.time <= time:
            buffered.clear()
        buffered.append(packet)
        # A stream without timestamps is timed by counting its frames, so all must be decoded.
        if (packet.time or 0) >= time or buffered[0].time is None:
            break
    return chain(buffered, packets)


def _drain_decoder(codec: Any) -> list[Any]:
    """Return the frames that a decoder has buffered, and reset it."""
    try:
        return codec.decode(None)
    except av.FFmpegError:
        return []
    finally:
        codec.flush_buffers()


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    """Convert FFmpeg's decoding errors to an ``UnreadableFileError`` for ``path``."""
    try:
        yield
    except av.FFmpegError as error:
        if isinstance(error, OSError):
            raise
        reason = f"is not a video, or is damaged: {error.strerror}"
        raise UnreadableFileError(reason, path) from error
