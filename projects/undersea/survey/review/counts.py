"""The counts and tracks of a survey under review, updated after each change without a scan."""

from collections import defaultdict
from collections.abc import Collection

import numpy as np

from ..annotations.layer import FrameId
from ..results import Results
from ..statistics import (
    MaxN,
    Timeline,
    build_timelines,
    compute_nonzero_maxn,
    fill_row,
    load_series,
)
from ..store import File
from .tracks import TrackIndex


class LiveCounts:
    """The timelines and the tracks of ``results``."""

    def __init__(self, results: Results) -> None:
        self.results = results
        self.timelines = build_timelines(results, load_series(results, with_cover=False))
        self._maxima: dict[Timeline, list[MaxN]] = {}
        self._top_score_rows: dict[Timeline, FrameId] = {}
        self._timelines_by_file: dict[File, list[Timeline]] = defaultdict(list)
        self._rows: dict[Timeline, dict[FrameId, int]] = {}
        for timeline in self.timelines:
            self._index_rows(timeline)
            for file in dict.fromkeys(segment.file for segment in timeline.deployment.segments):
                self._timelines_by_file[file].append(timeline)
        self.track_index = TrackIndex(results, self.timelines)

    def update_frames(self, frames: Collection[FrameId]) -> None:
        results = self.results
        for timeline in self.timelines:
            if (padding := results.label_count - timeline.counts.shape[1]) > 0:
                timeline.counts = np.pad(timeline.counts, ((0, 0), (0, padding)))
        for file, index in frames:
            self.track_index.remove_frame(file, index)
            stored = results.annotations.find_stored_frame(file, index)
            if stored is None or not results.is_in_deployment(file, index):
                continue
            frame = results.to_reported_frame(file, stored, with_masks=False)
            self.track_index.add_frame(file, frame)
            for timeline in self._timelines_by_file[file]:
                self._maxima.pop(timeline, None)
                if not frame.is_sampled:
                    exists = index in results.annotations.states[file]
                    timeline.set_unsampled_row(file, index, exists)
                    self._index_rows(timeline)
                if (row := self._rows[timeline].get((file, index))) is not None:
                    fill_row(results, file, frame, timeline, row)

    def get_nonzero_maxima(self, timeline: Timeline) -> list[MaxN]:
        if timeline not in self._maxima:
            self._maxima[timeline] = compute_nonzero_maxn(self.results, timeline)
        return self._maxima[timeline]

    def locate_frame(self, file: File, frame_index: float) -> tuple[int, int] | None:
        """Return the index of a frame's first deployment, and its row or else the one before."""
        for timeline in self._timelines_by_file[file]:
            if (row := self.find_row(timeline, file, frame_index)) is not None:
                return self.timelines.index(timeline), row
        return None

    def find_row(self, timeline: Timeline, file: File, frame_index: float) -> int | None:
        rows = self._rows[timeline]
        return rows.get((file, frame_index), rows.get((file, int(frame_index))))

    def find_top_score_row(self, timeline: Timeline) -> int:
        """Return the row of the best detection, which may be below the threshold."""
        if timeline not in self._top_score_rows:
            store, labels = self.results.store, list(self.results.counted_classes)
            candidates = [
                (best, file)
                for file, span, _ in timeline.deployment.segments
                if (best := store.find_best_detection(file, labels, span.first, span.end))
            ]
            default = (0, 0), timeline.deployment.files[0]
            (_, index), file = max(candidates, key=lambda item: item[0], default=default)
            self._top_score_rows[timeline] = file, index
        return self.find_row(timeline, *self._top_score_rows[timeline]) or 0

    def _index_rows(self, timeline: Timeline) -> None:
        frames = enumerate(timeline.frames)
        self._rows[timeline] = {(segment.file, index): row for row, (segment, index) in frames}
