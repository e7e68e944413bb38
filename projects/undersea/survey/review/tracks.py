"""An index of a survey's counted tracks, which a change updates frame by frame."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from ...geometry import Box
from ..annotations import is_centre_in_window
from ..annotations.layer import FrameId
from ..results import Results
from ..statistics import Timeline
from ..store import File, Frame


class Sighting(NamedTuple):
    """A track's detection in one frame."""

    frame_index: float
    id: int
    box: Box
    score: float
    area: int
    is_named: bool


@dataclass(eq=False)
class Track:
    """The detections with one track id and one label. In a photo, each is a track."""

    id: str
    file: File
    deployment_index: int
    label: int
    sightings: dict[float, Sighting] = field(default_factory=dict)

    @cached_property
    def best(self) -> Sighting:
        """The detection that represents it. Naming the track does not change which one it is."""
        items = self.sightings.values()
        return max(items, key=lambda item: (item.score * item.area**0.5, -item.frame_index))

    def invalidate_best(self) -> None:
        vars(self).pop("best", None)


class TrackIndex:
    def __init__(self, results: Results, timelines: Sequence[Timeline]) -> None:
        self.results = results
        self.tracks: dict[str, Track] = {}
        self._tracks_by_frame: dict[FrameId, list[Track]] = {}
        self._spans = defaultdict(list)
        for index, timeline in enumerate(timelines):
            for file, span, _ in timeline.deployment.segments:
                self._spans[file].append((index, span))
        for file in results.files:
            for frame in results.iterate_frames(file, with_masks=False, with_unsampled=True):
                self.add_frame(file, frame)

    def remove_frame(self, file: File, frame_index: float) -> None:
        for track in self._tracks_by_frame.pop((file, frame_index), ()):
            track.sightings.pop(frame_index, None)
            track.invalidate_best()
            if not track.sightings:
                self.tracks.pop(track.id, None)

    def add_frame(self, file: File, frame: Frame) -> None:
        """Add the detections of a reported frame."""
        state = self.results.annotations.states[file].get(frame.index)
        windows = state.windows if state else ()
        named_ids = {item.detection.id for item in state.animals if item.named_by} if state else ()
        tracks = self._tracks_by_frame[file, frame.index] = []
        for index, span in self._spans[file]:
            for item in frame.detections if span.first <= frame.index < span.end else ():
                if not self.results.is_counted(item.label):
                    continue
                number = f"{frame.index}/{item.id}" if item.track is None else item.track
                track_id = f"{index}/{file.id}/{number}/{item.label}"
                if (track := self.tracks.get(track_id)) is None:
                    track = self.tracks[track_id] = Track(track_id, file, index, item.label)
                is_species = item.label >= self.results.model.object_classes
                is_confirmed = any(is_centre_in_window(item.box, window) for window in windows)
                is_named = item.id in named_ids or (is_confirmed and is_species)
                sighting = Sighting(frame.index, item.id, item.box, item.score, item.area, is_named)
                track.sightings[frame.index] = sighting
                track.invalidate_best()
                tracks.append(track)
