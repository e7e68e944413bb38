"""Propose the animals of a video frame that lies between two samples."""

import math

import numpy as np

from ...geometry import Polygons
from ..annotations import Animal, FrameState
from ..results import Results
from ..store import File


def interpolate_state(results: Results, file: File, frame_index: float) -> FrameState:
    """Interpolate the tracks of both adjacent samples. One that is in only one does not count."""
    layer, weight = results.annotations, frame_index % 1
    before, after = (
        layer.get_state(file, frame).counted_animals
        if (frame := layer.find_stored_frame(file, math.floor(frame_index) + step))
        else []
        for step in (0, 1)
    )
    successors = {_get_track_key(animal): animal for animal in after}
    animals = []
    for animal in before:
        if (successor := successors.pop(_get_track_key(animal), None)) is None:
            animals.append(_place_animal(animal, animal, 0, is_counted=False))
        else:
            animals.append(_place_animal(animal, successor, weight, is_counted=True))
    animals += [_place_animal(item, item, 0, is_counted=False) for item in successors.values()]
    return FrameState([item for item in animals if results.is_counted(item.detection.label)])


def _get_track_key(animal: Animal) -> tuple[int, int | None, int]:
    detection = animal.detection
    return detection.label, detection.track, detection.id if detection.track is None else 0


def _place_animal(first: Animal, second: Animal, weight: float, is_counted: bool) -> Animal:
    box = (1 - weight) * np.array(first.detection.box) + weight * np.array(second.detection.box)
    x1, y1, x2, y2 = box.round(2).tolist()
    detection = first.detection._replace(box=(x1, y1, x2, y2), polygons=Polygons(), area=0)
    return Animal(detection, is_counted, first.model_label)
