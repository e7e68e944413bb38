"""Filter and sort a survey's tracks for the page's grid, with their suggested names."""

import math
from collections import Counter
from collections.abc import Callable
from threading import RLock
from typing import Any, NamedTuple

import numpy as np

from ...inference.name_suggestion import suggest_labels
from ..store import Store
from .embeddings import TrackEmbeddings
from .requests import Json, make_thumbnail_url, translate_parse_errors
from .tracks import Track, TrackIndex

TRACKS_PER_PAGE = 120


class GridQuery(NamedTuple):
    """Selects a page of the tracks that have a ``deployment`` index and a class ``name``.

    Attributes:
        order: "time", "size", "score", "similarity" to the track with the id ``reference``, or
            "suggestion", which lists the unnamed tracks: those unlike all named ones first.
    """

    page: int = 0
    deployment: int | None = None
    name: str | None = None
    order: str = "time"
    reference: str | None = None


class TrackGrid:
    def __init__(self, store: Store, lock: RLock) -> None:
        self.embeddings = TrackEmbeddings(store, lock)

    def close(self) -> None:
        self.embeddings.close()

    def get_page(self, index: TrackIndex, query: GridQuery) -> Json:
        page, deployment, name, order, reference = query
        class_names, file_order = (
            index.results.classes,
            {f: i for i, f in enumerate(index.results.files)},
        )
        everything = sorted(
            index.tracks.values(),
            key=lambda item: (
                item.deployment_index,
                file_order[item.file],
                *item.best[:1],
                item.best.box,
            ),
        )
        tracks = [
            track
            for track in everything
            if deployment in (None, track.deployment_index)
            and name in (None, class_names[track.label])
        ]
        vectors: dict[Track, np.ndarray] = {}
        if needs_features := order in ("similarity", "suggestion"):
            vectors = self.embeddings.request_vectors(index.results, everything)
        suggestions = _suggest_names(vectors) if order == "suggestion" else {}
        if order == "suggestion":
            tracks = [track for track in tracks if not track.best.is_named]
        anchor = vectors.get(index.tracks.get(reference or ""))  # type: ignore[arg-type]

        def compute_distance(track: Track) -> float:
            return 2 if anchor is None or track not in vectors else -float(vectors[track] @ anchor)

        def make_suggestion_key(track: Track) -> tuple[int, int, float]:
            if track not in suggestions:
                return 2, 0, 0
            label, similarity = suggestions[track]
            return (0, 0, similarity) if label is None else (1, label, -similarity)

        sort_keys: dict[str, Callable[[Track], Any]] = {
            "time": lambda _: 0,
            "size": lambda track: -track.best.area,
            "score": lambda track: track.best.score,
            "similarity": compute_distance,
            "suggestion": make_suggestion_key,
        }
        with translate_parse_errors():
            sort_key, page = sort_keys[order], int(page)
        tracks.sort(key=sort_key)

        def describe_track(track: Track) -> Json:
            best, file, class_name = track.best, track.file, class_names[track.label]
            label = suggestions.get(track, (None, 0))[0]
            return {
                "id": track.id,
                "key": [file.id, best.frame_index, best.id, class_name],
                "name": class_name,
                "is_named": best.is_named,
                "suggestion": None if label is None else class_names[label],
                "is_novel": track in suggestions and label is None,
                "deployment": track.deployment_index,
                "frames": len(track.sightings),
                "score": best.score,
                "thumbnail": make_thumbnail_url(file, best.frame_index, best.box, best.id),
            }

        page_count = max(math.ceil(len(tracks) / TRACKS_PER_PAGE), 1)
        page = min(max(page, 0), page_count - 1)
        return {
            "tracks": list(map(describe_track, tracks[page * TRACKS_PER_PAGE :][:TRACKS_PER_PAGE])),
            "total": len(tracks),
            "page": page,
            "pages": page_count,
            "track_counts": Counter(class_names[track.label] for track in everything),
            "pending_features": self.embeddings.pending_count if needs_features else 0,
        }


def _suggest_names(vectors: dict[Track, np.ndarray]) -> dict[Track, tuple[int | None, float]]:
    """Return a label, or ``None``, and a similarity for each track that no person has named."""
    examples = [track for track in vectors if track.best.is_named]
    queries = [track for track in vectors if not track.best.is_named]
    if not (examples and queries):
        return {}
    suggestions = suggest_labels(
        np.stack([vectors[track] for track in examples]),
        np.array([track.label for track in examples]),
        np.stack([vectors[track] for track in queries]),
    )
    return dict(zip(queries, suggestions, strict=True))
