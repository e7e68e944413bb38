"""Species training from crops and from names assigned in a review."""

import csv
import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from detectron2.structures import Boxes, Instances

from helpers.review_session import open_session
from helpers.stub_detector import ColourDetector
from helpers.synthetic_media import encode_video
from undersea import Predictor, predict
from undersea.finetune.species_training import fit_species_head
from undersea.inference import ModelOptions, load_detector
from undersea.media.duplicates import decode_hashes
from undersea.media.transforms import crop_square
from undersea.survey.training_data import read_training_data

COLOURS = {"blue": (250, 20, 20), "green": (20, 250, 20), "red": (20, 20, 250)}


def make_crop(name, seed):
    image = np.random.default_rng(seed).integers(90, size=(50, 70, 3), dtype=np.uint8)
    return cv2.ellipse(
        image, (35, 25), (30 + seed % 5, 20), seed, 0, 360, COLOURS[name], cv2.FILLED
    )


def write_crops(directory, names, seeds):
    for name in names:
        (directory / name).mkdir(parents=True)
        for seed in seeds:
            cv2.imwrite(str(directory / name / f"{seed}.png"), make_crop(name, seed))


def read_classification_scores(path):
    return json.loads(Path(path).read_bytes())["classification"]


@pytest.mark.slow
def test_species_model_trains_evaluates_and_exports(run_cli, joint_weights, tmp_path):
    write_crops(tmp_path / "crops/train", ["blue", "green"], range(4))
    write_crops(tmp_path / "crops/val", COLOURS, range(10, 13))
    run_cli("check", "crops")
    run_cli("train", "crops", "--from", joint_weights, "--output", "a", "--precision", "float32")
    run_cli("evaluate", "crops", "--weights", "a/model.safetensors", "--precision", "float32")
    assert read_classification_scores("a/scores.json") == read_classification_scores(
        "output/evaluate/scores.json"
    )
    assert read_classification_scores("a/scores.json")["accuracy"] == 100

    predictor = Predictor("a/model.safetensors", score_threshold=0.0)
    assert predictor.metadata.thing_classes == ["fish", "eel", "water", "blue", "green"]
    assert len(decode_hashes(predictor.info.perceptual_hashes)) == 8
    boxes = Boxes(torch.tensor([[5.0, 4, 65, 46], [75, 4, 135, 46], [5, 4, 65, 46]]))
    instances = Instances((50, 140), pred_boxes=boxes, pred_classes=torch.tensor([0, 0, 1]))
    predictor.assign_species(instances, np.hstack([make_crop("green", 20), make_crop("blue", 20)]))
    assert instances.pred_classes.tolist() == [4, 3, 1]
    run_cli("export", "a/model.safetensors", "a.onnx")
    crops = [crop_square(make_crop(name, 20), (5, 4, 65, 46)) for name in ("green", "blue")]
    for weights in ("a/model.safetensors", "a.onnx"):
        assert load_detector(ModelOptions(weights)).name_species(crops) == [4, 3]
    run_cli("predict", "crops/val", "--weights", "a.onnx")
    header = Path("survey/counts.csv").read_text().splitlines()[0]
    assert ("count_blue" in header, "cover_blue" in header) == (True, False)

    with pytest.raises(SystemExit, match="leave out --epochs"):
        run_cli("train", "crops", "--epochs", 1)
    with pytest.raises(SystemExit, match="names no species"):
        run_cli("evaluate", "crops", "--weights", joint_weights)


def test_closed_form_cross_validation_matches_refitting():
    labels = torch.arange(24) % 3
    features = F.normalize(torch.randn(3, 16)[labels] + 1.2 * torch.randn(2, 24, 16), dim=2)
    head, held_out_outputs, rejection_rate = fit_species_head(features, labels, range(24))

    def predict_held_out(is_held_out):
        remaining = labels[~is_held_out].unique(return_inverse=True)
        refitted_head = fit_species_head(
            features[:, ~is_held_out], remaining[1], range(int((~is_held_out).sum()))
        ).head
        scores, outputs = refitted_head(features[0, is_held_out])[:, :-1].max(1)
        return remaining[0][outputs].where(scores >= head.least_score, 3)

    assert held_out_outputs.tolist() == [
        int(predict_held_out(torch.arange(24) == index)) for index in range(24)
    ]
    is_rejected = torch.cat([predict_held_out(labels == label) == 3 for label in range(3)])
    assert 0 < rejection_rate == pytest.approx(float(is_rejected.float().mean()))
    assert head(-F.normalize(features.mean((0, 1)), dim=0)[None]).argmax() == 3


def test_crop_square_is_centred_on_box():
    image = np.zeros((40, 60, 3), np.uint8)
    image[10:20, 0:30] = 255
    bright = crop_square(image, (0, 10, 30, 20))[..., 0] > 127
    assert cv2.boundingRect(bright.view(np.uint8)) == pytest.approx((0, 61, 154, 47), abs=1)


class SpeciesDetector(ColourDetector):
    """Classifies a fish with a green tint as an eel, and one with a red tint as a ray."""

    def __init__(self):
        classes = ["fish", "diver", "robot", "eel", "ray"]
        super().__init__(classes=classes, class_ids=[1, 2, 3, 4, 5], species=[3, 4, 0])

    def name_species(self, crops):
        centres = [crop[84, 84] for crop in crops]
        return [3 if pixel[1] > 20 else 4 if pixel[2] > 20 else 0 for pixel in centres]


def write_fish_video(path, tints):
    frames = np.zeros((len(tints), 120, 160, 3), np.uint8)
    for frame_index, (frame, tint) in enumerate(zip(frames, tints, strict=True)):
        frame[10:30, 10 + 4 * frame_index :][:, :40] = 255, *tint
        frame[80:100, 90:130] = 255, 0, 0
    encode_video(path, list(frames), rate=2)
    return path


def test_track_gets_one_species_for_all_frames(tmp_path):
    video = write_fish_video(tmp_path / "a.mp4", [(40, 0), (40, 0), (0, 40), (0, 0), (40, 0)])
    predict(video, tmp_path / "out", detector=SpeciesDetector(), classes="fish", progress=False)
    with (tmp_path / "out/maxn.csv").open() as file:
        maxn_by_class = {
            row["class"]: (row["maxn"], float(row["mean_count"])) for row in csv.DictReader(file)
        }
    assert [maxn_by_class[name] for name in ("eel", "ray", "fish")] == [
        ("1", 1),
        ("0", 0),
        ("1", 1),
    ]


def test_review_names_become_training_examples(run_cli, joint_weights, tmp_path):
    video = write_fish_video(tmp_path / "a.mp4", [(40, 0)] * 6)
    predict(video, tmp_path / "out", detector=ColourDetector(), progress=False)
    with open_session(tmp_path / "out") as session:
        for animal, name in zip(
            session.get_frame(0, 0)["animals"], ("test/eel", "images"), strict=True
        ):
            session.apply_action("rename", targets=[animal["key"]], whole_track=True, name=name)
    data = read_training_data(tmp_path / "out")
    assert data.classes == ["test/eel", "images"]
    assert len({record["animal"] for record in data.splits["train"]}) == 2
    run_cli("train", "out", "--from", joint_weights)
    assert Predictor("output/train/model.safetensors").info.species_names == data.classes

    with open_session(tmp_path / "out") as session:
        keys = [animal["key"] for animal in session.get_frame(0, 0)["animals"]]
        session.apply_action("rename", targets=keys, whole_track=True, name="ray")
    assert read_training_data(tmp_path / "out").classes == ["ray"]
