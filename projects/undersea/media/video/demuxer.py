"""Demuxing a video stream onto a continuous timeline that starts at 0, with data loss flagged."""

import math
import re
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import av

# In seconds.
_MIN_DISCONTINUITY = 10  # timestamp jump that FFmpeg treats as a restart of a transport stream
_MAX_FRAME_GAP = 1  # between the frames of a format with a constant frame rate
DURATION_TOLERANCE = 1  # by which a video may be shorter than its declared duration

_VARIABLE_RATE_FORMATS = re.compile("mov|matroska|flv|avi")  # a frame may have any duration
_ZEROS = bytes(512)
_MAX_OVERHEAD_BYTES = 2048  # of container metadata between two packets


class Packet(NamedTuple):
    data: Any
    time: float | None  # presentation time, in seconds
    follows_gap: bool
    is_damaged: bool


class Demuxer:
    """Reads the main video stream of an open container."""

    def __init__(self, container: Any) -> None:
        self.container = container
        self.stream = container.streams.best("video")
        self.start_time = float((self.stream.start_time or 0) * self.stream.time_base)
        self.frame_duration = float(1 / (self.stream.guessed_rate or 25))
        flags = av.format.Flags(container.format.flags)
        # Timestamps of concatenated or restarted recordings may jump, so seeking is unreliable.
        self.has_discontinuities = av.format.Flags.ts_discont in flags
        self.can_seek = not self.has_discontinuities and av.format.Flags.no_timestamps not in flags
        # Frames that are stored out of order cause harmless gaps between timestamps.
        self.min_gap = self.frame_duration * (5 if self.stream.codec_context.has_b_frames else 0.5)
        has_variable_rate = _VARIABLE_RATE_FORMATS.search(container.format.name)
        self.max_gap = math.inf if has_variable_rate else _MAX_FRAME_GAP + 2 * self.min_gap

    @property
    def declared_duration(self) -> float:
        """The duration in the file's metadata, or 0 if that is only an estimate."""
        if not self.can_seek:
            return 0
        tag = re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", self.stream.metadata.get("DURATION", ""))
        if tag and not self.stream.duration:  # Matroska's tag is the stream's end time
            hours, minutes, seconds = map(float, tag.groups())
            return 3600 * hours + 60 * minutes + seconds - self.start_time
        if "avi" in self.container.format.name:  # FFmpeg shortens the duration of a truncated file
            return float(self.stream.frames * self.stream.time_base)
        if not self.stream.duration and len(self.container.streams) == 1:
            return (self.container.duration or 0) / av.time_base - self.start_time
        return float((self.stream.duration or 0) * self.stream.time_base)

    @property
    def track_count(self) -> int:
        """The number of video tracks, without cover images and low-resolution previews."""
        return sum(
            av.stream.Disposition.attached_pic not in stream.disposition
            and 2 * getattr(stream.codec_context, "width", 0) >= self.stream.codec_context.width
            for stream in self.container.streams.video
        )

    @property
    def ends_in_mid_packet(self) -> bool:
        """Whether this is a transport stream that ends within a packet of 188, 192 or 204 bytes."""
        size = self.container.size
        return self.container.format.name == "mpegts" and all(size % n for n in (188, 192, 204))

    def seek(self, time: float) -> None:
        """Seek to the last key frame before ``time``."""
        pts = int((self.start_time + time) / self.stream.time_base)
        self.container.seek(pts, stream=self.stream)

    def to_seconds(self, pts: int) -> float:
        return float(pts * self.stream.time_base) - self.start_time

    def iterate_packets(self) -> Iterator[Packet]:
        """Yield the packets from the current position, skipping data that cannot be parsed."""
        latest = 0.0
        for packet in self._iterate_timed_packets():
            latest = max(latest, packet.time or 0)
            yield packet
        # Some demuxers stop at damaged data, but can seek past it. A truncated file costs at most
        # 100 attempts.
        duration, target = self.declared_duration, latest
        step = max(1, duration / 100)
        while (target := max(target, latest) + step) < duration - DURATION_TOLERANCE:
            with suppress(av.FFmpegError):
                self.seek(target)
                for index, packet in enumerate(self._iterate_timed_packets()):
                    if index == 0 and (packet.time or 0) <= latest:
                        break  # the seek ended before the damaged data
                    latest = max(latest, packet.time or 0)
                    yield packet._replace(follows_gap=index == 0 or packet.follows_gap)

    def _iterate_timed_packets(self) -> Iterator[Packet]:
        time_base, is_reordered = self.stream.time_base, self.stream.codec_context.has_b_frames
        shift, latest, is_lagging = 0, None, True
        for packet, has_skipped_bytes in self._flag_skipped_bytes():
            if self.container.format.name == "avi":  # no timestamps: FFmpeg counts the frames
                is_lagging |= has_skipped_bytes or packet.is_keyframe
                if is_lagging and (indexed_dts := self._find_indexed_dts(packet)) is not None:
                    shift, is_lagging = packet.dts - indexed_dts, False
                packet.pts = _get_avi_pts(packet) if is_reordered else packet.dts
            follows_gap, is_damaged = False, packet.is_corrupt or self._has_zeroed_bytes(packet)
            if packet.pts is None:
                yield Packet(packet, None, has_skipped_bytes, is_damaged)
                continue
            # Formats with discontinuities also store decoding timestamps, which are in order.
            uses_dts = self.has_discontinuities and packet.dts is not None
            ticks, gap = packet.dts if uses_dts else packet.pts, 0.0
            if latest is not None:
                gap = float((ticks - shift - latest) * time_base) - self.frame_duration
            lead = max(float((packet.pts - ticks) * time_base), 0)  # large if only the PTS jumped
            if has_skipped_bytes and gap + lead > self.min_gap:
                follows_gap = True
            elif self.has_discontinuities and not -_MAX_FRAME_GAP < gap < _MIN_DISCONTINUITY:
                shift += round(gap / time_base)
            elif gap > self.max_gap:
                follows_gap = True
            packet.pts -= shift
            latest = ticks - shift if latest is None else max(latest, ticks - shift)
            yield Packet(packet, self.to_seconds(packet.pts), follows_gap, is_damaged)

    def _find_indexed_dts(self, packet: Any) -> int | None:
        entries = self.stream.index_entries
        index = bisect_right(entries, packet.pos, key=lambda entry: entry.pos) - 1
        is_listed = index >= 0 and packet.pos - entries[index].pos < 16
        return entries[index].timestamp if is_listed else None

    def _has_zeroed_bytes(self, packet: Any) -> bool:
        """Detect a run of zeros, which these codecs never encode but decode without an error."""
        codec = self.stream.codec_context
        is_intra = "Intra" in (codec.profile or "")
        may_be_padded = is_intra or self.container.format.name in ("mpegts", "mxf")
        return (
            codec.name in ("h264", "hevc", "dvvideo")
            and not may_be_padded
            and _ZEROS in bytes(packet)
        )

    def _flag_skipped_bytes(self) -> Iterator[tuple[Any, bool]]:
        """Yield each video packet, and whether the demuxer skipped bytes near it."""
        position, payload_bytes, mean_overhead, countdown = None, 0, 0.0, 0
        pending = []  # a program stream reports the position of only some packets
        for packet in self._demux():
            if packet.stream.index == self.stream.index and packet.size:
                pending.append(packet)
                if packet.pos is not None or len(pending) > 64:
                    overhead = 0.0
                    if packet.pos is not None and position is not None:
                        overhead = max(packet.pos - position - 1.1 * payload_bytes, 0)
                    limit = _MAX_OVERHEAD_BYTES + 4 * mean_overhead  # some streams are padded
                    mean_overhead += (min(overhead, limit) - mean_overhead) / 16
                    countdown = 3 if overhead > limit else max(countdown - 1, 0)  # parsers lag
                    yield from ((queued, countdown > 0) for queued in pending)
                    position, payload_bytes, pending = packet.pos, 0, []
            payload_bytes += packet.size
        yield from ((packet, False) for packet in pending)

    def _demux(self) -> Iterator[Any]:
        # A transport stream raises EAGAIN after every 64 KB without a packet.
        for _ in range(max(self.container.size, 0) // 2**15 + 1):
            try:
                yield from self.container.demux()
            except av.BlockingIOError:
                continue
            except (av.InvalidDataError, av.EOFError, av.PermissionError):
                pass
            return


def _get_avi_pts(packet: Any) -> int | None:
    """Return the timestamp of a key frame in an AVI file with B-frames, and otherwise ``None``.

    A key frame is displayed after the B-frames that are stored directly behind it. FFmpeg derives
    that delay for MPEG-1, 2 and 4, plus one frame for the decoder's buffer.
    """
    if not packet.is_keyframe:
        return None
    has_delay = packet.pts is not None and packet.stream.codec_context.name.startswith("mpeg")
    return max(packet.pts - 1, packet.dts) if has_delay else packet.dts
