"""Remember the settings of each export: a detection that it omitted was not deleted by a user."""

from dataclasses import dataclass, replace
from typing import Self

from ...geometry import Window
from ...serialization import from_stored, get_stored_names, stored_as, to_stored
from ..annotations import Animal
from ..results import Results
from ..store import File, Store
from ..store.database import EXPORT_SETTINGS_PROPERTY


@dataclass(frozen=True)
class ExportSettings:
    """What determined which of the model's detections an export contained.

    Attributes:
        hidden_labels: the model's labels that were not reported.
        spans: the exported frame ranges of each video, by file id.
        areas: by file id, each frame index at which the annotation area changes, followed by the
            area's box unless that is the whole frame.
    """

    threshold: float = stored_as("threshold")
    hidden_labels: list[int] = stored_as("hidden")
    last_detection_id: int = stored_as("last_detection")
    spans: dict[str, list[list[float]]] = stored_as("spans")
    areas: dict[str, list[list[float]]] = stored_as("areas", default_factory=dict)

    @classmethod
    def from_results(cls, results: Results) -> Self:
        spans = {
            str(file.id): [[span.first, span.end] for span in results.spans[file]]
            for file in results.files
            if file.is_video
        }
        hidden_labels = results.get_labels_except(results.classes)
        last_detection_id = results.store.get_last_detection_id()
        return cls(results.threshold, hidden_labels, last_detection_id, spans, _list_areas(results))

    def get_window(self, file: File, frame_index: float) -> Window | None:
        """Return a frame's annotation area in the export, or ``None`` for the whole frame."""
        changes = reversed(self.areas.get(str(file.id), []))
        box = next((box for first, *box in changes if first <= frame_index), None)
        return Window.from_box(box) if box else None

    def contains(self, file: File, frame_index: int, animal: Animal) -> bool:
        """Return whether the export had an animal that was counted at its threshold."""
        spans = self.spans.get(str(file.id), [])
        return (
            (not file.is_video or any(first <= frame_index < end for first, end in spans))
            and animal.detection.id <= self.last_detection_id
            and animal.detection.label not in self.hidden_labels
        )


def list_export_settings(results: Results, threshold: float | None) -> list[ExportSettings]:
    """Return the settings of past exports, newest first, with ``threshold`` if that is known."""
    history = _read_history(results.store) or [ExportSettings.from_results(results)]
    if threshold is None:
        return history
    matching = [settings for settings in history if settings.threshold == threshold]
    return matching or [replace(history[0], threshold=threshold)]


def record_export_settings(results: Results) -> None:
    current = ExportSettings.from_results(results)
    previous = (settings for settings in _read_history(results.store) if settings != current)
    results.store.set_property(EXPORT_SETTINGS_PROPERTY, list(map(to_stored, (current, *previous))))


def _list_areas(results: Results) -> dict[str, list[list[float]]]:
    areas: dict[str, list[list[float]]] = {}
    for file in results.files if results.geometry.has_areas else ():
        previous = None
        for frame in results.iterate_frame_metadata(file):
            if (window := results.geometry.find_partial_window(file, frame)) != previous:
                box = window.box if window else ()
                areas.setdefault(str(file.id), []).append([frame.index, *box])
            previous = window
    return areas


def _read_history(store: Store) -> list[ExportSettings]:
    names = get_stored_names(ExportSettings)  # release 0.2 stored more
    return [
        from_stored(ExportSettings, {name: fields[name] for name in names if name in fields})
        for fields in store.get_property(EXPORT_SETTINGS_PROPERTY) or ()
    ]
