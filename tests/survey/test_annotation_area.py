"""Confirmations and edited exports apply only to the annotation area that they were made in."""

import json

import cv2
import numpy as np
import pytest

from helpers.review_session import confirm_frame, open_session, read_maxima
from helpers.stub_detector import ColourDetector
from helpers.synthetic_media import encode_video, save_image
from undersea import predict, report
from undersea.survey.training_data import read_training_data

LEFT_HALF, WHOLE_IMAGE = "0,0,50,100", "0,0,100,100"


def draw_two_fish():
    image = np.zeros((100, 200, 3), np.uint8)
    image[10:30, 10:30, 0] = image[10:30, 150:170, 0] = 255
    return image


def run_survey(root, **options):
    return predict(root / "in", root / "out", detector=ColourDetector(), progress=False, **options)


def read_maxn(directory):
    (maxn,) = read_maxima(directory).values()
    return maxn


@pytest.fixture
def directory(tmp_path):
    save_image(tmp_path / "in/a.png", draw_two_fish())
    run_survey(tmp_path, annotation_area=LEFT_HALF)
    return tmp_path / "out"


def test_confirmation_covers_only_its_area(directory):
    with open_session(directory) as session:
        confirm_frame(session, 0, 0)
    for area, expected in [("0,0,40,90", (1, "yes")), ("0,0,90,90", (2, "no")), ("", (2, "no"))]:
        report(directory, annotation_area=area)
        assert read_maxn(directory) == expected
    with open_session(directory) as session:
        confirm_frame(session, 0, 0)
    for area, expected in [(WHOLE_IMAGE, (2, "yes")), (LEFT_HALF, (1, "yes"))]:
        report(directory, annotation_area=area)
        assert read_maxn(directory) == expected


def test_training_image_omits_animals_outside_the_area(directory):
    with open_session(directory) as session:
        confirm_frame(session, 0, 0)
    (record,) = read_training_data(directory, "instances", requires_review=True).records
    image = cv2.imread(str(record["file_name"]))
    assert len(record["annotations"]) == 1
    assert image[:, 100:].max() < 20 < 200 < image[20, 20, 0]


@pytest.mark.parametrize("has_metadata", [True, False])
def test_older_export_neither_deletes_nor_confirms_outside_its_area(directory, has_metadata):
    coco = json.loads((directory / "annotations.json").read_text())
    coco["images"][0]["confirmed"] = True
    if not has_metadata:
        del coco["info"], coco["images"][0]["annotation_area"]
    (path := directory.parent / "edited.json").write_text(json.dumps(coco))
    report(directory, annotation_area=WHOLE_IMAGE)
    assert any(
        "another annotation area" in note for note in report(directory, corrections=path).notes
    )
    assert read_maxn(directory) == (2, "no")
    report(directory, annotation_area=LEFT_HALF)
    assert read_maxn(directory) == (1, "yes")


def test_newer_export_deletes_an_animal_outside_the_older_area(directory):
    report(directory, annotation_area=WHOLE_IMAGE)
    coco = json.loads((directory / "annotations.json").read_text())
    coco["annotations"] = [item for item in coco["annotations"] if item["bbox"][0] < 100]
    (path := directory.parent / "edited.json").write_text(json.dumps(coco))
    report(directory, corrections=path)
    assert read_maxn(directory) == (1, "no")


@pytest.mark.parametrize("name", ["a.png", "a.mp4"])
def test_checkem_note_needs_a_sheet_of_videos(name, tmp_path):
    if is_video := name.endswith(".mp4"):
        encode_video(tmp_path / "in" / name, [draw_two_fish()] * 6, rate=2)
    else:
        save_image(tmp_path / "in" / name, draw_two_fish())
    (sheet := tmp_path / "sheet.csv").write_text(f"deployment,path\nT1,in/{name}\n")
    notes = run_survey(tmp_path, deployments=sheet).notes
    assert any("CheckEM" in note for note in notes) == is_video
