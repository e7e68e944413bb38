"""Detectron2's own lazy configs under our trainer, and our YAML configs under its classes."""

import json
import runpy
import sys
from pathlib import Path

import cv2
import detectron2
import numpy as np
import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import LazyCall as L
from detectron2.config import LazyConfig, get_cfg, instantiate
from detectron2.data import DatasetCatalog, DatasetMapper, MetadataCatalog
from detectron2.engine import DefaultPredictor, DefaultTrainer
from detectron2.modeling import build_model
from detectron2.utils.events import EventStorage
from detectron2.utils.visualizer import Visualizer

from helpers import tiny_configs
from undersea import InputError, Predictor, load_config, model_zoo, run_script, train_net
from undersea.checkpoint import describe_config, read_weights, save_model
from undersea.cli import main
from undersea.data import InferenceMapper
from undersea.data.synthetic import write_synthetic_split
from undersea.engine import evaluate, train
from undersea.engine.train_loop import build_trainer
from watermask import WaterMaskHead

STOCK = Path(detectron2.__file__).with_name("model_zoo") / "configs"
OURS = Path(model_zoo.get_config_file("common/train")).parents[1]
SCENE = (
    np.random.RandomState(0)
    .randint(256, size=(12, 16, 3), dtype=np.uint8)
    .repeat(8, 0)
    .repeat(8, 1)
)

pytestmark = pytest.mark.usefixtures("datasets")


def shrink_stock_config(cfg, output_directory):
    cfg.train.update(output_dir=str(output_directory), init_checkpoint="", device="cpu", max_iter=1)
    cfg.optimizer.lr, loaders = 1e-5, cfg.dataloader
    for loader, name in ((loaders.train, "uiis_train"), (loaders.test, "uiis_val")):
        loader.update(num_workers=0)
        loader.dataset.names = name
        loader.mapper.augmentations[0].short_edge_length = 96
    loaders.train.total_batch_size = 2
    loaders.train.mapper.instance_mask_format = "bitmask"
    resnet = cfg.model.backbone.bottom_up
    resnet.stem.norm = "GN"
    resnet.stages = L(resnet.stages._target_)(depth=18, norm="GN")
    if "roi_heads" in cfg.model:
        cfg.model.roi_heads.batch_size_per_image = 4
        cfg.model.proposal_generator.post_nms_topk = [4, 4]
    return cfg


def load_stock_config(name, output_directory):
    return shrink_stock_config(LazyConfig.load(str(STOCK / name)), output_directory)


@pytest.mark.slow
def test_stock_mask_rcnn_trains_resumes_and_predicts(tmp_path):
    cfg = load_stock_config("COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.py", tmp_path)
    cfg.dataloader.evaluator.output_dir = "${train.output_dir}"
    cfg.model.roi_heads.box_head.fc_dims = [8, 1024]
    cfg.model.roi_heads.mask_head.conv_dims = [8, 8]
    scores = train(cfg)
    assert "AP-starfish" in scores["segm"]
    np.testing.assert_equal(evaluate(cfg), scores)
    train(
        load_config(cfg, ["train.max_iter=2", "train.average_decay=0.5"]), True, ["train.max_iter"]
    )

    # The model was trained on BGR images, which the predictor must also give it.
    record = DatasetCatalog.get("uiis_val")[0]
    predictor = Predictor(tmp_path / "model.safetensors", cfg, precision="float32")
    expected = instantiate(cfg.dataloader.test.mapper)(record)["image"]
    assert predictor.mapper.prepare(cv2.imread(record["file_name"]))["image"].equal(expected)


def test_fine_tuning_refuses_stock_config(tmp_path):
    write_synthetic_split(tmp_path / "data", "train", 2, seed=0, size=(96, 128))
    config = str(STOCK / "COCO-Detection/retinanet_R_50_FPN_1x.py")
    with pytest.raises(SystemExit, match=r"mapper of .* is DatasetMapper.*undersea\.train_net"):
        main(["train", str(tmp_path / "data"), "--config", config, "--output", str(tmp_path / "a")])


def test_override_error_lists_valid_keys():
    with pytest.raises(InputError, match=r"no 'min_size' there; its keys are.* prob, horizontal"):
        load_config("uiis/watermask_r50_1x", ["dataloader.train.mapper.augmentations.1.min_size=9"])


@pytest.mark.slow
def test_watermask_trains_under_stock_cascade_heads(tmp_path):
    cfg = LazyConfig.load(str(STOCK / "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.py"))
    cfg.model = LazyConfig.load(str(STOCK / "common/models/cascade_rcnn.py")).model
    cfg = shrink_stock_config(cfg, tmp_path)
    for box_head in cfg.model.roi_heads.box_heads:
        box_head.fc_dims = [8, 1024]
    runpy.run_path(str(OURS / "common/models/watermask.py"))["use_watermask"](cfg.model)
    cfg.model.roi_heads.mask_head.channels = 16
    cfg.train.amp.enabled = True
    assert "AP" in train(cfg)["segm"]
    metrics = json.loads((tmp_path / "metrics.json").read_text().splitlines()[0])
    assert metrics["loss_cls_stage2"] > 0 < metrics["loss_mask_fine"]

    predictor = Predictor(tmp_path / "model.safetensors", cfg, score_threshold=0, max_detections=2)
    assert predictor(np.zeros((96, 96, 3), np.uint8))["instances"].pred_masks.shape == (2, 96, 96)


def test_config_without_detection_parts_trains(tmp_path):
    class Regressor(torch.nn.Linear):
        def forward(self, batch):
            return (super().forward(batch) - 1).square().mean()

    cfg = LazyConfig.load(str(STOCK / "COCO-Detection/retinanet_R_50_FPN_1x.py"))
    cfg.model = L(Regressor)(in_features=2, out_features=1)
    cfg.dataloader = {"train": L(lambda: torch.ones(50, 1, 2))()}
    cfg.optimizer.lr = 0.05
    cfg.train = {"max_iter": 50, "output_dir": str(tmp_path)}
    assert train(cfg) == {}
    weights = read_weights(tmp_path / "model.safetensors").tensors
    assert (weights["weight"].sum() + weights["bias"]).item() == pytest.approx(1, abs=0.1)


def test_config_may_register_data_and_parts(datasets, tmp_path, monkeypatch):
    path = tmp_path / "reef.py"
    path.write_text(f"""
from detectron2.data.datasets import register_coco_instances
from undersea import load_config

register_coco_instances("stock_reef", {{}}, "{datasets}/UIIS/UDW/annotations/val.json", "{datasets}/UIIS/UDW/val")
with open("{tmp_path}/loads.txt", "a") as _file:
    _file.write("x")
globals().update(load_config(*{tiny_configs.WATERMASK!r}))
dataloader.train.dataset.names = dataloader.test.dataset.names = "stock_reef"
""")  # noqa: E501
    arguments = ["--config-file", str(path), "train.epochs=0.5", f"train.output_dir={tmp_path}"]
    monkeypatch.setattr(sys, "argv", ["train_net", *arguments])
    monkeypatch.setattr(train_net, "tune_process", lambda: None)
    train_net.main()
    assert (tmp_path / "loads.txt").read_text() == "x"
    assert (tmp_path / "log.txt").read_text().count("images in COCO format") <= 2
    Predictor(tmp_path / "model.safetensors", load_config(path))
    load_config(tiny_configs.WATERMASK[0])
    assert len(DatasetCatalog.get("stock_reef")) == 3


def test_optimizer_clips_or_refuses_under_another_trainer():
    cfg = load_config(*tiny_configs.WATERMASK)
    cfg.optimizer.update(lr=1, momentum=0, weight_decay=0)
    cfg.optimizer.params.model = layer = torch.nn.Linear(1, 1)
    before = torch.cat([layer.weight[0], layer.bias]).detach()
    (300 * layer.weight + 400 * layer.bias).sum().backward()
    instantiate(cfg.optimizer).step()
    change = before - torch.cat([layer.weight[0], layer.bias])
    assert change.tolist() == pytest.approx([21, 28])  # a norm of 35

    cfg.train.average_decay = 0.99
    with pytest.raises(InputError, match=r"would ignore train\.average_decay=0\.99"):
        instantiate(cfg.optimizer)
    assert not build_trainer(cfg, layer, torch.float32).optimizer._optimizer_step_pre_hooks


def test_suim_records_suit_stock_mapper_and_visualizer(real_datasets):
    (record,) = (
        item for item in DatasetCatalog.get("suim_train") if "f_r_1058_" in item["image_id"]
    )
    sample = DatasetMapper(is_train=True, augmentations=[], image_format="RGB")(record)
    assert sample["sem_seg"].shape == sample["image"].shape[1:]
    assert 0 < sample["sem_seg"].max() < 8
    image = sample["image"].permute(1, 2, 0).numpy()
    drawing = Visualizer(image, MetadataCatalog.get("suim_train")).draw_dataset_dict(record)
    assert (drawing.get_image() != image).any()


def save_random_model(name, path):
    """Save the model of a shipped config, with weights that make its outputs vary."""
    cfg = load_config(name, ["model.proposal_generator.post_nms_topk=[20,20]"])
    model = instantiate(cfg.model)
    for key, parameter in model.named_parameters():
        if key.endswith("conv3.norm.weight"):
            parameter.data.fill_(0.2)
        elif "injectors" in key and key.endswith("gamma"):
            parameter.data.fill_(0.5)

    def centre_logits(layer, _, logits):  # so that masks are neither empty nor full
        layer.bias.data -= (mean := logits.mean((0, 2, 3)))
        return logits - mean[:, None, None]

    for key, layer in model.roi_heads.mask_head.named_modules():
        if key.endswith("predictor"):
            layer.register_forward_hook(centre_logits)
    model.roi_heads.box_predictor.test_topk_per_image = 3
    with torch.no_grad():
        model.eval()([InferenceMapper(96, 128).prepare(SCENE)])
    save_model(model, describe_config(cfg, cfg.dataloader.class_names), path)


@pytest.fixture(scope="module")
def resnet_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("resnet") / "model.safetensors"
    save_random_model("uiis/watermask_r50_1x", path)
    return path


def load_yaml_config(name, weights):
    cfg = model_zoo.get_config(f"{name}.yaml")
    cfg.merge_from_list(["MODEL.WEIGHTS", f"undersea://{weights}", "MODEL.DEVICE", "cpu"])
    cfg.MODEL.RPN.update(POST_NMS_TOPK_TEST=20, POST_NMS_TOPK_TRAIN=20)
    cfg.INPUT.update(MIN_SIZE_TEST=96, MIN_SIZE_TRAIN=(96,))
    cfg.TEST.DETECTIONS_PER_IMAGE = 3
    return cfg


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(f"uiis/{path.stem}" for path in OURS.glob("uiis/*.yaml")))
def test_yaml_config_gives_outputs_of_lazy_config(name, resnet_file, tmp_path):
    path = resnet_file if "r50" in name else tmp_path / "model.safetensors"
    if path != resnet_file:
        save_random_model(name, path)
    expected = Predictor(path, min_size=96, max_detections=3, device="cpu", precision="float32")
    expected = expected(SCENE)["instances"]
    actual = DefaultPredictor(load_yaml_config(name, path))(SCENE)["instances"]
    assert len(actual) == 3
    assert actual.pred_classes.equal(expected.pred_classes)
    torch.testing.assert_close(actual.scores, expected.scores, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        actual.pred_boxes.tensor, expected.pred_boxes.tensor, atol=1e-2, rtol=0
    )
    assert (actual.pred_masks != expected.pred_masks).sum() < 0.002 * expected.pred_masks.sum()


def test_other_boundary_settings_are_refused(resnet_file):
    cfg = load_yaml_config("uiis/watermask_r50_1x", resnet_file)
    cfg.MODEL.WATERMASK.update(BOUNDARY_MERGE=False, BOUNDARY_THRESHOLD=0.4, INFERENCE_WINDOW=13)
    with pytest.raises(InputError, match=r"(?s)BOUNDARY_MERGE.*THRESHOLD.*INFERENCE_WINDOW"):
        DefaultPredictor(cfg)


def test_other_settings_are_refused(resnet_file):
    cfg = get_cfg()
    cfg.merge_from_file(str(STOCK / "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml"))
    cfg.MODEL.DEVICE = "cpu"
    cfg.MODEL.ANCHOR_GENERATOR.SIZES = [[16], [32], [64], [128], [256]]
    keys = "(?s)PIXEL_MEAN.*PIXEL_STD.*INPUT.FORMAT.*STRIDE_IN_1X1.*ANCHOR_GENERATOR"
    with pytest.raises(InputError, match=keys):
        DetectionCheckpointer(build_model(cfg)).load(f"undersea://{resnet_file}")


@pytest.mark.slow
def test_default_trainer_loads_partial_weights_and_default_predictor_does_not(
    resnet_file, tmp_path
):
    cfg = load_yaml_config("uiis/watermask_r50_1x", resnet_file)
    cfg.MODEL.ROI_HEADS.update(NUM_CLASSES=3, BATCH_SIZE_PER_IMAGE=4)
    cfg.DATALOADER.NUM_WORKERS, cfg.OUTPUT_DIR = 0, str(tmp_path)
    trainer = DefaultTrainer(cfg)
    trainer.resume_or_load(resume=False)
    key = "roi_heads.box_head.fc2.weight"
    assert trainer.model.state_dict()[key].equal(read_weights(resnet_file).tensors[key])
    with EventStorage() as storage:
        trainer.run_step()
    assert storage.latest()["loss_mask_fine"][0] > 0
    with pytest.raises(InputError, match=r"wrong shape: roi_heads\.box_predictor"):
        DetectionCheckpointer(trainer.model.eval()).load(cfg.MODEL.WEIGHTS)


def test_yacs_cascade_heads_take_watermask_head():
    cfg = model_zoo.get_config("uiis/watermask_r50_1x.yaml")
    cfg.MODEL.RESNETS.update(DEPTH=18, RES2_OUT_CHANNELS=64, NORM="GN")
    cfg.MODEL.ROI_HEADS.NAME, cfg.MODEL.DEVICE = "CascadeROIHeads", "cpu"
    cfg.MODEL.ROI_BOX_HEAD.update(CLS_AGNOSTIC_BBOX_REG=True, FC_DIM=8)
    cfg.MODEL.ROI_MASK_HEAD.update(POOLER_TYPE="", CONV_DIM=16)
    cfg.MODEL.RPN.POST_NMS_TOPK_TEST = cfg.TEST.DETECTIONS_PER_IMAGE = 2
    model, inputs = build_model(cfg).eval(), [{"image": torch.rand(3, 64, 64)}]
    assert model(inputs)[0]["instances"].pred_masks.shape == (2, 64, 64)
    model.roi_heads.mask_pooler = model.roi_heads.mask_head.pooler
    with pytest.raises(TypeError, match="POOLER_TYPE"):
        model(inputs)


def test_run_script_adds_keys_for_unmodified_script(tmp_path, monkeypatch, capsys):
    (script := tmp_path / "demo.py").write_text(
        "import sys; from detectron2.config import get_cfg\n"
        "cfg = get_cfg(); cfg.merge_from_file(sys.argv[2]); print(cfg.MODEL.WATERMASK.NUM_HEADS)"
    )
    path = model_zoo.get_config_file("uiis/watermask_vit_uwa_t_3x.yaml")
    monkeypatch.setattr(sys, "argv", ["run_script", str(script), "--config-file", path])
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(run_script, "DEFAULT_CONFIG", defaults := get_cfg())
    monkeypatch.setattr("detectron2.config.defaults._C", defaults)
    run_script.main()
    assert capsys.readouterr().out == "2\n"
    with pytest.raises(InputError, match="run_script"):
        load_config(path)


def test_model_zoo_returns_configs_and_models(resnet_file):
    name = "uiis/watermask_r50_1x"
    assert model_zoo.get_config_file(f"{name}.py") == str(OURS / f"{name}.py")
    assert model_zoo.get_config("common/optim.py").sgd.momentum == 0.9
    with pytest.raises(InputError, match=f"did you mean {name}"):
        model_zoo.get_config(name[:-1])
    assert isinstance(
        model_zoo.get("synthetic/watermask_r18_demo").roi_heads.mask_head, WaterMaskHead
    )
    model = model_zoo.get(name, resnet_file, "cpu")
    torch.testing.assert_close(dict(model.state_dict()), read_weights(resnet_file).tensors)
