"""The type of a detected or annotated object, from inference to the exports."""

from typing import NamedTuple

from ..geometry import RLE, Box, LocalMask, Polygons, Window, to_rle

EMPTY_MASK = LocalMask.from_window(Window(0, 0, 0, 0))


class Detection(NamedTuple):
    """One object, in image coordinates.

    Inference sets the first four fields. A survey encodes ``mask`` as ``polygons``, ``rle_counts``
    and ``area``, and reads only those back: decoding every mask would dominate an export.

    Attributes:
        score: the value that is compared with the threshold, after any temporal rescoring.
        mask: fills ``box`` for a model without masks. It is ``EMPTY_MASK`` once it is stored.
        area: the number of pixels in the mask.
        id: unique within a store, and negative for an object that a reviewer added.
        model_score: the score before temporal rescoring.
        contrast: see ``temporal_rescoring``. ``None`` unless the camera is fixed.
        track: shared by the detections of one animal, and unique within a file.
        colour: the mean colour of an animal in a video, for tracking.
    """

    label: int
    score: float
    box: Box
    mask: LocalMask = EMPTY_MASK
    polygons: Polygons = Polygons()
    rle_counts: str | None = None  # COCO's RLE counts, if polygons cannot represent the mask
    area: int = 0
    id: int = 0
    model_score: float = 1.0
    contrast: float | None = None
    track: int | None = None
    colour: int | None = None

    @property
    def centre(self) -> tuple[float, float]:
        x1, y1, x2, y2 = self.box
        return (x1 + x2) / 2, (y1 + y2) / 2

    def to_rle(self, height: int, width: int) -> RLE:
        """Return the encoded mask, or else the box, as COCO RLE for an image of this size."""
        if self.rle_counts is not None:
            return {"size": [height, width], "counts": self.rle_counts}
        x1, y1, x2, y2 = self.box
        rings = [ring.ravel().tolist() for ring in self.polygons.to_arrays()]
        rle = to_rle(rings or [[x1, y1, x2, y1, x2, y2, x1, y2]], height, width)
        return {**rle, "counts": rle["counts"].decode()}
