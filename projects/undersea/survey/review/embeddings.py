"""Compute the ViT's features of each track in the background, and cache them in the store."""

import logging
from collections import deque
from collections.abc import Sequence
from contextlib import closing
from threading import RLock, Thread

import numpy as np

from ...geometry import Box
from ...inference.backends.crop_embedder import CropEmbedder, get_embedder_digest
from ...media.transforms import crop_square
from ..frame_cache import FrameCache
from ..results import Results
from ..store import File, Store
from .tracks import Track

logger = logging.getLogger(__name__)

_VECTORS_PER_COMMIT = 64


class TrackEmbeddings:
    """``lock`` guards the store, and must be held to call any method but :meth:`close`."""

    def __init__(self, store: Store, lock: RLock) -> None:
        self.store, self.lock = store, lock
        self._vectors: dict[str, np.ndarray | None] = {}  # None if the image is unreadable
        self._queue: deque[tuple[str, File, float, Box]] = deque()
        self._embedder: CropEmbedder | None = None
        self._thread: Thread | None = None
        self._is_running = False
        self._digest = ""

    @property
    def pending_count(self) -> int:
        return len(self._queue) + self._is_running

    def request_vectors(self, results: Results, tracks: Sequence[Track]) -> dict[Track, np.ndarray]:
        """Return the features that are ready, and start to compute the others in order."""
        if not self._digest:
            self._digest = get_embedder_digest()
            for key, data in self.store.get_embeddings().items():
                self._vectors[key] = np.frombuffer(data, np.float16).astype(np.float32)
        vectors, missing = {}, []
        for track in tracks:
            index, box = track.best.frame_index, track.best.box
            key = f"{self._digest} {tuple(results.annotations.get_key(track.file, index))} {box}"
            if key not in self._vectors:
                missing.append((not track.best.is_named, (key, track.file, index, box)))
            elif (vector := self._vectors[key]) is not None:
                vectors[track] = vector
        self._queue = deque(job for _, job in sorted(missing, key=lambda item: item[0]))
        if self._queue and not self._is_running:
            self._is_running = True
            self._thread = Thread(target=self._process_queue, args=[results], daemon=True)
            self._thread.start()
        return vectors

    def wait_until_idle(self) -> None:
        if self._thread is not None:
            self._thread.join()

    def close(self) -> None:
        with self.lock:
            self._queue.clear()
        self.wait_until_idle()

    def _process_queue(self, results: Results) -> None:
        unsaved: dict[str, bytes] = {}
        try:
            embedder = self._embedder = self._embedder or CropEmbedder()
            with closing(FrameCache(results.locations, results.settings.fps)) as frame_cache:
                while job := self._pop_job(unsaved):
                    key, file, frame_index, box = job
                    if (image := frame_cache.find_image(file, frame_index)) is None:
                        self._vectors[key] = None
                        continue
                    vector = embedder(crop_square(image, box)).astype(np.float16)
                    self._vectors[key], unsaved[key] = vector.astype(np.float32), vector.tobytes()
        except Exception:
            logger.exception("cannot compute the features of the tracks")
            with self.lock:
                self._vectors |= dict.fromkeys(key for key, *_ in self._queue)
                self._queue.clear()
                self._is_running = False

    def _pop_job(self, unsaved: dict[str, bytes]) -> tuple[str, File, float, Box] | None:
        """Save the finished vectors if that is due, and return the next job or else stop."""
        with self.lock:
            if len(unsaved) >= _VECTORS_PER_COMMIT or not self._queue:
                with self.store.connection:
                    self.store.add_embeddings(unsaved)
                unsaved.clear()
            self._is_running = bool(self._queue)
            return self._queue.popleft() if self._queue else None
