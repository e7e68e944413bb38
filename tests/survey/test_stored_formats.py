"""Serialized forms in ``survey.sqlite``. The literals are what releases have written."""

import hashlib
import json

from undersea.geometry import Polygons
from undersea.media.visualization import OverlayShape
from undersea.serialization import to_stored
from undersea.survey.annotations import Change
from undersea.survey.options import Settings
from undersea.survey.overlays import ImageSpec
from undersea.survey.store import AnnotationRow, ChangeRow, File, FileType, Frame


def test_annotations_round_trip_stored_json():
    shape = ["ray", [0.0, 1.0, 8.0, 9.0], "0 1 8 1 8 9", 32, 0.9, -6, True]
    rows = [
        AnnotationRow(
            "move", "ab", 500, {"target": shape, "neighbours": [[1, 2, 3, 4]], "result": shape}
        ),
        AnnotationRow(
            "confirm", "ab", 500, {"animals": [shape], "hidden": ["crab"], "basis": ["1"]}
        ),
        AnnotationRow("rename_class", "", 0, {"old": "ray", "new": "eel"}),
        AnnotationRow(
            "point",
            "ab",
            0,
            {"row": 3, "column": 4, "name": "CCA", "model": "f0", "area": [0, 0, 8, 9]},
        ),
    ]
    annotations = Change.from_row(ChangeRow("2", "", "Ana", "", rows)).annotations
    assert (annotations[0].target.box, annotations[0].result.track) == ((0, 1, 8, 9), -6)
    assert json.dumps([annotation.to_row() for annotation in annotations]) == json.dumps(rows)


def test_settings_keep_serialized_names():
    assert " ".join(to_stored(Settings())) == (
        "threshold classes save_frames all_overlays overlay_video start end joins_chapters fps "
        "tile single_frames config min_size max_size faintest annotation_area group_by"
    )


def test_overlay_signature_hashes_fixed_text():
    """With another signature, a survey whose footage is unavailable would lose its MaxN images."""
    shapes = [OverlayShape(0, (1.0, 2.0, 3.5, 4.0), Polygons("1 2 3 2 3 4"), "fish 90%", True)]
    overlay = ImageSpec(
        "a.jpg", File(3, 1, "", FileType.PHOTO), Frame(5, 8, 8), shapes, {2: "reef"}, 640
    )
    text = (
        "(3, 5, ([Shape(label=0, box=(1.0, 2.0, 3.5, 4.0), outlines=Outlines(text='1 2 3 2 3 4'), "
        "caption='fish 90%', filled=True)], {2: 'reef'}, 640, False))"
    )
    assert overlay.signature == hashlib.sha256(text.encode()).hexdigest()
