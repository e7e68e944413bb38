"""Run the model on the frames that are not yet in the store, and store the results.

Frames are processed in this process or on a cluster. Either way, only this process writes.
"""

import time
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from functools import partial
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from ..fileio.atomic_write import write_atomically
from ..progress import ProgressBar
from . import temporal_rescoring
from .frame_processing import FrameResult
from .frame_source import EndOfFile, FrameRequest, estimate_frame_count
from .results import Results
from .store import File, FileState
from .store.database import COMMIT_PERIOD
from .tracking import link_tracks, relabel_by_track_vote
from .video_detections import VideoDetections

# Yields the results of requests in any order, and each file's end marker after its last result.
ProcessRequests = Callable[[Iterable[FrameRequest]], Generator[FrameResult | EndOfFile, None, None]]


def run_model(
    process_requests: ProcessRequests, results: Results, files: Sequence[File], progress: bool
) -> None:
    """Process and store the unprocessed frames of ``files``, which must exist on disk."""
    store, spans, fps = results.store, results.spans, results.settings.fps
    total_count = sum(estimate_frame_count(file, spans[file], fps) for file in files)
    stored_count = sum(map(store.count_frames, files))
    get_path, writer = results.locations.get_path, _StoreWriter(results)
    requests = (
        FrameRequest(file, get_path(file), spans[file], store.get_processed_indices(file))
        for file in files
    )
    with (
        ProgressBar(
            total=total_count, initial=stored_count, unit="image", disable=not progress
        ) as bar,
        closing(process_requests(requests)) as items,
    ):
        try:
            for item in items:
                writer.add_item(item)
                bar.update(isinstance(item, FrameResult))
        finally:
            writer.commit_writes()
        bar.total = bar.n


class _StoreWriter:
    """Batches writes, so that the store is locked only briefly and a review can continue."""

    def __init__(self, results: Results) -> None:
        self.results, self.store, self.model = results, results.store, results.model
        self._started_files: set[File] = set()
        self._pending_writes: list[Callable[[], None]] = []
        self._commit_time = time.monotonic()

    def add_item(self, item: FrameResult | EndOfFile) -> None:
        if isinstance(item, EndOfFile):
            self._pending_writes.append(partial(self._finish_file, item))
        else:
            if item.overlay is not None:
                with write_atomically(self.store.directory / item.overlay.name) as stream:
                    stream.write(item.overlay.jpeg)
            self._pending_writes.append(partial(self._add_frame, item))
        if time.monotonic() - self._commit_time > COMMIT_PERIOD:
            self.commit_writes()

    def commit_writes(self) -> None:
        """Run the pending writes in one transaction."""
        writes, self._pending_writes = self._pending_writes, []
        with self.store.connection:
            for write in writes:
                write()
        self._commit_time = time.monotonic()

    def _add_frame(self, item: FrameResult) -> None:
        self.store.mark_dirty()
        if item.file not in self._started_files:
            self._started_files.add(item.file)
            self.store.save_file(item.file)  # to store its fingerprint
        if item.frame is None:
            self.store.add_corrupt_frame(item.file, item.frame_index)
            return
        self.store.add_frame(item.file, item.frame, item.class_map, item.preview)
        if item.overlay is not None:
            self.store.set_image_signature(item.overlay.name, item.overlay.signature)

    def _finish_file(self, end: EndOfFile) -> None:
        file, store = end.file, self.store
        if file.is_video:
            self._postprocess_video(file)
        if end.problem != file.problem or end.problem is None:
            store.mark_dirty()
        # A file with no readable frame stays pending, since retrying it is cheap.
        is_final = not end.is_retryable and (end.problem is None or store.count_frames(file) > 0)
        file.completed_spans = [(span.first, span.end) for span in self.results.spans[file]]
        file.state, file.problem = FileState.DONE if is_final else FileState.PENDING, end.problem
        store.save_file(file)

    def _postprocess_video(self, file: File) -> None:
        """Update the stored scores, then the tracks, and then the species of each track."""
        store, model, settings = self.store, self.model, self.results.settings
        uses_rescoring = temporal_rescoring.is_enabled(model, settings)
        video = VideoDetections.from_frames(store.iterate_frames(file, with_masks=False), model)

        def update_column(
            column: Literal["score", "track", "label"], values: np.ndarray, stored: ArrayLike
        ) -> None:
            is_changed = values != stored
            updates = zip(values[is_changed].tolist(), video.ids[is_changed].tolist(), strict=True)
            store.update_detections(column, updates)

        if uses_rescoring:
            update_column("score", scores := temporal_rescoring.rescore_video(video), video.scores)
            video.scores = scores
        update_column("track", track_ids := link_tracks(video, settings.fps), stored=0)
        if uses_rescoring and model.species:
            labels = relabel_by_track_vote(video, track_ids, model.species)
            update_column("label", labels, video.labels)
