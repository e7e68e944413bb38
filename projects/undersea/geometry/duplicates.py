"""Mask-based suppression of duplicate detections, so that each object is counted once.

Box NMS keeps both a fish and its head, and a diver detected as both a diver and a fish. MaxN would
select exactly the frames where that happens. No rule here depends on the score threshold, so a
survey can change the threshold without running the model again.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from .masks import LocalMask

_DUPLICATE_IOU = 0.6
_MIN_CONTAINMENT = 0.8  # fraction of a fragment's area that is inside the full object
_MIN_AREA_RATIO = 0.02  # of fragment to object. A smaller mask is another animal, such as a remora.
_MIN_SCORE_RATIO = 0.75  # of object to fragment, for the object to replace the fragment


class Candidate(NamedTuple):
    label: int
    score: float
    mask: LocalMask


class DuplicateFilter(NamedTuple):
    """The duplicate suppression rules for one model.

    Attributes:
        has_masks: false if each mask is only a filled box.
        cover_labels: the classes that are not individuals, such as reefs.
    """

    has_masks: bool
    cover_labels: Collection[int]

    def select_distinct(self, candidates: Sequence[Candidate]) -> list[tuple[int, float]]:
        """Return the index and the score of each distinct object, by descending score."""
        selected: list[tuple[int, float]] = []
        windows = np.zeros((len(candidates), 4), np.int64)  # by row of `selected`
        for index, candidate in sorted(enumerate(candidates), key=lambda item: -item[1].score):
            top, left, bottom, right = window = candidate.mask.window
            tops, lefts, bottoms, rights = windows[: len(selected)].T
            overlaps = (tops < bottom) & (lefts < right) & (bottoms > top) & (rights > left)
            rows = [
                row
                for row in np.flatnonzero(overlaps)
                if self._is_duplicate(candidate, candidates[selected[row][0]])
            ]
            if not rows:
                windows[len(selected)] = window
                selected.append((index, candidate.score))
            elif len(rows) == 1:
                fragment_index, score = selected[rows[0]]
                if _should_replace(candidates[fragment_index]._replace(score=score), candidate):
                    windows[rows[0]], selected[rows[0]] = window, (index, score)
        return selected

    def _is_duplicate(self, candidate: Candidate, selected: Candidate) -> bool:
        intersection = candidate.mask.count_intersection(selected.mask)
        smaller, larger = sorted((candidate.mask.area, selected.mask.area))
        if intersection >= _DUPLICATE_IOU * (smaller + larger - intersection):
            return True
        # Nested boxes do not imply nested objects, so this rule needs real masks.
        is_contained = self.has_masks and intersection >= _MIN_CONTAINMENT * smaller
        if not is_contained or smaller < _MIN_AREA_RATIO * larger:
            return False
        # A fish in front of a reef is not a fragment of it. Distinguishing that from a diver's fin
        # requires `cover_labels`.
        are_animals = all(item.label not in self.cover_labels for item in (candidate, selected))
        is_limb = are_animals and bool(self.cover_labels) and candidate.mask.area == smaller
        return candidate.label == selected.label or is_limb


def _should_replace(fragment: Candidate, candidate: Candidate) -> bool:
    """Return whether ``candidate`` is the full object to which ``fragment`` belongs."""
    is_larger = _DUPLICATE_IOU * candidate.mask.area > fragment.mask.area
    has_similar_score = candidate.score >= _MIN_SCORE_RATIO * fragment.score
    return candidate.label == fragment.label and is_larger and has_similar_score
