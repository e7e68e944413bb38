"""Simulate a reviewer who knows the LifeCLEF labels and uses the review page's actions."""

import csv
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from undersea.geometry import compute_box_ious, match_greedily
from undersea.survey.review import ReviewSession
from undersea.survey.review.grid import GridQuery
from undersea.survey.store import open_store

_MIN_IOU = 0.3

Label = tuple[str, list[float]]  # species and box
Frame = dict[str, Any]  # as the page receives it
LabelsByFrame = dict[tuple[str, int], list[Label]]  # by clip name and frame index


class ReviewResult(NamedTuple):
    """The effort and accuracy of a simulated review.

    Attributes:
        decisions: by category. Each renames or deletes tracks, or edits or confirms one frame.
        species_count: pairs of a clip and a species that is labelled in it.
        correct_count: pairs whose MaxN equals the labelled MaxN over all of the clip's frames.
        played_seconds: the video that the reviewer watched, which costs no decision.
    """

    track_count: int
    decisions: Counter[str]
    species_count: int
    correct_count: int
    played_seconds: float


def simulate_review(
    survey_directory: Path, labels_path: Path, plays_video: bool = True
) -> ReviewResult:
    """Label the tracks in the grid, then correct frames until every MaxN is confirmed.

    Args:
        plays_video: also watch each clip, and pause where it shows more than the page's MaxN.
    """
    labels: LabelsByFrame = defaultdict(list)
    with labels_path.open(newline="") as file:
        for row in csv.DictReader(file):
            x, y, width, height = (float(row[key]) for key in ("x", "y", "width", "height"))
            box = [x, y, x + width, y + height]
            labels[row["video"], int(row["frame"])].append((row["species"], box))

    with (
        open_store(survey_directory) as store,
        closing(ReviewSession(store, "a simulated reviewer")) as session,
    ):
        reviewer = _Reviewer(session, labels)
        track_count, species_count, correct_count = reviewer.label_tracks(), 0, 0
        for index, deployment in enumerate(session.get_overview()["deployments"]):
            reviewed = reviewer.review_deployment(index, plays_video)
            clip = deployment["name"]
            expected = _compute_maxn(fish for (name, _), fish in labels.items() if name == clip)
            species_count += len(expected)
            correct_count += sum(reviewed[name] == expected[name] for name in expected)
    return ReviewResult(
        track_count, reviewer.decisions, species_count, correct_count, reviewer.played_seconds
    )


class _Reviewer:
    """Uses only the page's API, and knows the labels only of the frames that it has displayed."""

    def __init__(self, session: ReviewSession, labels: LabelsByFrame) -> None:
        self.session, self.labels, self.decisions = session, labels, Counter[str]()
        self.played_seconds = 0.0

    def label_tracks(self) -> int:
        """Rename each track by its thumbnail's label, or delete it. Return the track count."""
        keys_by_species = defaultdict(list)
        for page in range(self.session.get_tracks()["pages"]):
            for track in self.session.get_tracks(GridQuery(page))["tracks"]:
                frame = self.session.get_frame_by_key(track["deployment"], track["key"][:2])
                index = [animal["key"] for animal in frame["animals"]].index(track["key"])
                keys_by_species[self._match_labels(frame)[0].get(index)].append(track["key"])
        for name, keys in keys_by_species.items():
            action = {"action": "rename", "name": name} if name else {"action": "delete"}
            self._apply_action("in the grid", **action, targets=keys, whole_track=True)
        return sum(map(len, keys_by_species.values()))

    def review_deployment(self, deployment: int, plays_video: bool) -> Counter[str]:
        """Correct and confirm frames until no MaxN is open. Return the MaxN by species."""
        watched = self._play_video(deployment) if plays_video else []
        seen_maxn = _compute_maxn(map(self._get_labels, watched))
        while True:
            peaks = self.session.get_overview()["deployments"][deployment]["peaks"]
            maxn = Counter({peak["name"]: peak["maxn"] for peak in peaks})
            if too_low := seen_maxn - maxn:
                frame = self._choose_frame(watched, {name: seen_maxn[name] for name in too_low})
            elif unconfirmed := [peak for peak in peaks if not peak["confirmed"]]:
                frame = self.session.get_frame(deployment, unconfirmed[0]["row"])
            else:
                return maxn
            self._correct_frame(deployment, frame["key"])

    def _play_video(self, deployment: int) -> list[Frame]:
        frames = [self.session.get_frame(deployment, 0)]
        while True:
            video = frames[-1]["video"]
            frame = self.session.get_frame_at(deployment, video["seconds"] + 1 / video["rate"])
            if frame["key"] == frames[-1]["key"]:
                self.played_seconds += len(frames) / video["rate"]
                return frames
            frames.append(frame)

    def _choose_frame(self, frames: list[Frame], maxn: dict[str, int]) -> Frame:
        """Return the frame that reaches most of ``maxn``, and then needs the fewest corrections."""

        def compute_cost(frame: Frame) -> tuple[int, int]:
            counts = _compute_maxn([self._get_labels(frame)])
            reached_count = sum(counts[name] == value for name, value in maxn.items())
            return -reached_count, len(self._list_corrections(frame))

        return min(frames, key=compute_cost)

    def _correct_frame(self, deployment: int, key: list[float]) -> None:
        frame = self.session.get_frame_by_key(deployment, key)
        while corrections := self._list_corrections(frame):
            self._apply_action("corrections", **corrections[0])
            frame = self.session.get_frame_by_key(deployment, key)
        targets = [animal["key"] for animal in frame["animals"] if animal["counts"]]
        self._apply_action("confirmations", action="confirm", targets=targets, frame=key)

    def _list_corrections(self, frame: Frame) -> list[dict[str, Any]]:
        species, missed_labels = self._match_labels(frame)
        corrections = []
        for index, animal in enumerate(frame["animals"]):
            name, targets = species.get(index), [animal["key"]]
            if name is None and animal["counts"]:
                corrections.append({"action": "delete", "targets": targets})
            elif name is not None and (name != animal["name"] or not animal["counts"]):
                corrections.append({"action": "rename", "name": name, "targets": targets})
        for name, box in missed_labels:
            corrections.append({"action": "add", "name": name, "box": box, "frame": frame["key"]})
        return corrections

    def _get_labels(self, frame: Frame) -> list[Label]:
        return self.labels.get((frame["file"], frame["video"]["frame"]), [])

    def _match_labels(self, frame: Frame) -> tuple[dict[int, str], list[Label]]:
        """Return the species by the index of each of a frame's animals, and the other labels."""
        animals, labels = frame["animals"], self._get_labels(frame)
        ious = compute_box_ious([box for _, box in labels], [animal["box"] for animal in animals])
        priorities = (ious >= _MIN_IOU) * (ious + [animal["counts"] for animal in animals])
        matches = dict(match_greedily(priorities, _MIN_IOU))
        species = {index: labels[label_index][0] for label_index, index in matches.items()}
        return species, [label for index, label in enumerate(labels) if index not in matches]

    def _apply_action(self, category: str, **request: Any) -> None:
        self.decisions[category] += 1
        self.session.apply_action(**request)


def _compute_maxn(frames: Iterable[list[Label]]) -> Counter[str]:
    maxn = Counter[str]()
    for labels in frames:
        maxn |= Counter(name for name, _ in labels)
    return maxn
