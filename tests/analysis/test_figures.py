"""The data behind each figure, and the commands that draw them."""

import json
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from detectron2.config import instantiate
from detectron2.data import Metadata
from detectron2.structures import Boxes, Instances
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from helpers import tiny_configs
from helpers.synthetic_media import read_csv_rows
from undersea import InputError, load_config
from undersea.analysis.attention import record_attention
from undersea.analysis.compare import Comparison, load_labelled_data
from undersea.analysis.features import reduce_channels
from undersea.analysis.probe import HIGH_PASS, Probe
from undersea.analysis.sources import ModelSource, make_model_sources
from undersea.analysis.spectrum import compute_log_amplitudes, compute_radial_profile
from undersea.checkpoint import describe_config, load_model, save_model
from undersea.cli import main
from undersea.data import register_coco
from undersea.data.synthetic import CLASSES, draw_scene, write_synthetic_split
from undersea.labels.formats import suim
from undersea.labels.records import xywh_to_xyxy
from undersea.labels.training_hashes import encode_perceptual_hashes
from undersea.model_zoo.metadata import ModelInfo

ADAPTER = "backbone.bottom_up"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Two untrained model files, and an image that the detector scales by 0.5, to 64×80."""
    directory = tmp_path_factory.mktemp("analysis")
    torch.manual_seed(0)
    for name, kind, classes, overrides in [
        ("detector", tiny_configs.WATERMASK_VIT, CLASSES, ["model.roi_heads.num_classes=3"]),
        ("segmentor", tiny_configs.UPERNET, suim.CLASSES, []),
    ]:
        cfg = load_config(kind[0], [*kind[1], *overrides])
        info = describe_config(cfg, list(classes))
        save_model(instantiate(cfg.model), info, directory / f"{name}.safetensors")
    cv2.imwrite(str(directory / "$a_$.png"), draw_scene(np.random.default_rng(0), 128, 160)[0])
    return directory


@pytest.fixture(scope="module")
def probe(directory):
    return Probe(ModelSource("detector", directory / "detector.safetensors"))


@pytest.fixture
def image(directory):
    return cv2.imread(str(directory / "$a_$.png"))


def test_default_maps_are_backbone_outputs_without_padding(probe, image):
    maps = probe.record_maps(image)
    sizes = {title: tuple(values.shape[1:]) for title, values in maps.items()}
    assert sizes == {
        HIGH_PASS: (64, 80),
        "res2": (16, 20),
        "res3": (8, 10),
        "res4": (4, 5),
        "res5": (2, 2),
    }
    resized = probe.sizing.scale(image)[..., ::-1].copy()
    batch = probe.model.preprocess_image([{"image": torch.from_numpy(resized).permute(2, 0, 1)}])
    with torch.no_grad():
        expected = probe.model.backbone.bottom_up(batch.tensor)["res3"][0, :, :, :10]
    torch.testing.assert_close(maps["res3"], expected, atol=1e-4, rtol=1e-4)


def test_tokens_become_maps_and_inplace_relu_does_not_change_them(probe, image):
    layers = [
        f"{ADAPTER}.vit.blocks.1",
        f"{ADAPTER}.extractors.0",
        "roi_heads.mask_head.fine_convs.0",
    ]
    maps = list(probe.record_maps(image, layers).values())
    assert [tuple(values.shape[1:]) for values in maps] == [
        (4, 5),
        (8, 10),
        (4, 5),
        (2, 2),
        (16, 20),
    ]
    assert maps[-1].min() < 0


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ("roi_heads.mask_head.dsgta", r"closest are roi_heads\.mask_head\.dsgat,"),
        ("roi_heads.mask_head.box_convs", "no map of the whole image"),
    ],
)
def test_unusable_layer_is_rejected(probe, image, layer, message):
    with pytest.raises(InputError, match=message):
        probe.record_maps(image, [layer])


def test_first_principal_component_recovers_pattern():
    pattern = torch.randn(12, 16)
    feature_map = torch.randn(8, 1, 1) * pattern + 5 + 0.01 * torch.randn(8, 12, 16)
    component = reduce_channels(feature_map, "pca")[..., 0]
    assert abs(np.corrcoef(component.ravel(), pattern.flatten().numpy())[0, 1]) > 0.99


def test_spectrum_of_sinusoid_peaks_at_its_frequency():
    wave = 1 + 0.5 * torch.cos(torch.arange(128) * torch.pi / 4).expand(1, 64, 128)
    log_amplitudes = compute_log_amplitudes(wave + 1e-3 * torch.randn(4, 64, 128))
    assert log_amplitudes[32, [24, 32, 40]] == pytest.approx(np.log([0.25, 1, 0.25]), abs=0.01)
    assert log_amplitudes[40, 32] < -8
    assert compute_radial_profile(log_amplitudes)[2:].argmax() + 2 == 8


def test_initial_sampling_points_lie_on_rings_around_query(probe, image):
    sampling_points, _ = record_attention(probe, image, (100, 50))
    injector, extractor = sampling_points[:2]
    assert len(sampling_points) == 4 + 6
    # A token covers 32 pixels of the original image, and a cell of the finest level 16.
    assert injector.query.tolist() == [112, 48]
    assert extractor.query.tolist() == [104, 56]
    for points, cell_sizes in ((injector, [16, 32, 64]), (extractor, [32])):
        # The two heads are initialized to look right and left, by 1 to 4 cells.
        distances = np.multiply.outer(np.outer([1, -1], cell_sizes), [1, 2, 3, 4])
        expected = points.query + np.stack([distances, 0 * distances], axis=-1)
        np.testing.assert_allclose(points.locations, expected, atol=1e-3)


def test_links_are_most_distant_nodes(probe, image):
    nodes = []
    to_nodes = probe.model.roi_heads.mask_head.dsgat.to_nodes
    with to_nodes.register_forward_hook(lambda *args: nodes.append(args[2].relu()[0])):
        _, (links,) = record_attention(probe, image, (100, 50))
    assert links.boxes[links.query_index].tolist() == [96, 48, 120, 72]
    distances = (nodes[0] - nodes[0][:, 2, 4, None, None]).norm(dim=0).flatten()
    assert set(links.neighbours[links.query_index]) == set(distances.topk(11).indices.tolist())
    with pytest.raises(InputError, match="160 pixels wide and 128 high"):
        record_attention(probe, image, (100, 128))


class ShiftedLabelPredictor:
    """Predicts each record's boxes, shifted by 15% of their width, with its classes reversed."""

    info = ModelInfo("", "", list(CLASSES[::-1]), [1, 2, 3], 3, has_masks=False)
    metadata = Metadata(thing_classes=info.classes)

    def __init__(self, records):
        self.records, self.results = iter(records), []

    def set_score_threshold(self, threshold):
        pass

    def predict_compact(self, images):
        record = next(self.records)
        boxes = np.array([item["bbox"] for item in record["annotations"]], float)
        boxes[:, 0] += 0.15 * boxes[:, 2] * np.random.uniform(0.2, 2, len(boxes))
        labels = torch.tensor([item["category_id"] for item in record["annotations"]])
        scores = torch.rand(len(boxes))
        self.results += [
            {"image_id": record["image_id"], "category_id": label + 1, "bbox": box, "score": score}
            for label, box, score in zip(
                labels.tolist(), boxes.tolist(), scores.tolist(), strict=True
            )
        ]
        corners = Boxes(torch.tensor([xywh_to_xyxy(box) for box in boxes.tolist()]))
        fields = {"pred_boxes": corners, "pred_classes": 2 - labels, "scores": scores}
        return [{"instances": Instances(images[0].shape[:2], **fields)}]


def test_ap_curve_matches_pycocotools(tmp_path):
    labels = write_synthetic_split(tmp_path, "val", 6, seed=0, size=(96, 128))
    dataset = load_labelled_data(str(tmp_path))
    predictor = ShiftedLabelPredictor(dataset.records)
    curves = Comparison([("shifted", predictor)], dataset).score_models(dataset.records)

    truth = COCO(labels)
    reference = COCOeval(truth, truth.loadRes(json.loads(json.dumps(predictor.results))), "bbox")
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    (values,) = curves.values
    assert curves.metric == "box AP"
    assert [values.mean(), values[0], values[5]] == pytest.approx(100 * reference.stats[:3])
    assert values[0] > values[5] > values[9]


@pytest.mark.parametrize(
    ("is_registered", "trained_count", "outcome", "scored_count"),
    [(True, 2, "those are excluded", 1), (False, 3, "its scores will be too high", 3)],
)
def test_compare_excludes_training_images(
    is_registered, trained_count, outcome, scored_count, directory, tmp_path, capsys
):
    labels = write_synthetic_split(tmp_path, "val", 3, seed=0, size=(96, 128))
    records = load_labelled_data(source := str(tmp_path)).records
    if is_registered:
        register_coco(source := "compared_val", labels, Path(records[0]["file_name"]).parent)
    model, info = load_model(directory / "detector.safetensors")
    hashes = encode_perceptual_hashes(records[:trained_count], None)
    save_model(model, replace(info, perceptual_hashes=hashes), tmp_path / "a.safetensors")
    options = ["--weights", str(tmp_path / "a.safetensors"), "--output", str(tmp_path / "figures")]
    main(["analyze", "compare", source, *options, "--format", "svg"])
    output = capsys.readouterr().out
    assert f"{trained_count} of the 3 images, or on copies of them, so {outcome}" in output
    assert f"Scored {scored_count} of the 3 images" in output


def test_model_names_are_shortest_distinct_paths():
    def get_names(*weights):
        return [source.name for source in make_model_sources(weights)]

    assert get_names("bundled", "runs/a/model.safetensors", "x.pth") == ["bundled", "a", "x"]
    assert get_names("a/model_best.pth", "b/model_best.pth") == ["a/model_best", "b/model_best"]
    assert make_model_sources(["a", "b"], ["-", "c.py"]) == [("a", "a", None), ("b", "b", "c.py")]
    with pytest.raises(InputError, match="2 values for 3 --weights"):
        make_model_sources(["a", "b", "c"], ["x", "y"])


@pytest.mark.parametrize(
    ("arguments", "file_names"),
    [
        ("features $a_$.png --weights DETECTOR SEGMENTOR --format svg", ["features.svg"]),
        ("spectrum $a_$.png --weights DETECTOR --format pdf", ["spectrum.csv", "spectrum.pdf"]),
        ("attention $a_$.png --weights SEGMENTOR --point 5,100 --format svg", ["attention.svg"]),
        ("attention $a_$.png --weights DETECTOR --format svg", ["attention.svg"]),
        (
            "compare uiis_val --weights DETECTOR --images synthetic_0002.jpg --threshold 0.2",
            ["comparison.png", "curves.csv", "curves.png"],
        ),
        (
            "compare suim_test --weights SEGMENTOR --limit 2 --format svg",
            ["comparison.svg", "curves.csv", "curves.svg"],
        ),
    ],
)
def test_command_writes_figure(arguments, file_names, directory, datasets, tmp_path, monkeypatch):
    monkeypatch.chdir(directory)
    words = [
        f"{word.lower()}.safetensors" if word.isupper() else word for word in arguments.split()
    ]
    main(["analyze", *words, "--output", str(tmp_path)])
    assert sorted(path.name for path in tmp_path.iterdir()) == file_names
    if "curves.csv" in file_names:
        (row,) = read_csv_rows(tmp_path / "curves.csv")
        expected = ("mask AP", "0.95") if "uiis_val" in words else ("IoU", "SR")
        assert (row["metric"], list(row)[-1]) == expected


def test_compare_rejects_wrong_task_and_foreign_output_directory(directory, datasets, tmp_path):
    weights = str(directory / "detector.safetensors")
    command = ["analyze", "compare", "suim_test", "--weights", weights, "--output"]
    with pytest.raises(SystemExit, match="every pixel, which detector does not predict"):
        main([*command, str(tmp_path)])
    with pytest.raises(SystemExit, match="is not empty"):
        main([*command, str(directory)])
    with pytest.raises(SystemExit, match="--output is a directory"):
        main([*command, str(tmp_path / "figure.png")])
