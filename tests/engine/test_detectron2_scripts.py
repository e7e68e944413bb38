"""The shipped configs, with the components that Detectron2's scripts use."""

import pytest
import safetensors.torch
import timm
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import instantiate
from detectron2.engine import SimpleTrainer, hooks
from detectron2.evaluation import inference_on_dataset
from fvcore.nn import FlopCountAnalysis

from helpers import tiny_configs
from undersea import load_config
from undersea.checkpoint import describe_config, load_pretrained, save_model
from undersea.data.mappers import InferenceMapper
from undersea.modeling.introspection import limit_detections, predict_compact
from vit_uwa.attention import SelfAttention

DETECTORS = {
    "watermask": tiny_configs.WATERMASK,
    "joint": tiny_configs.JOINT,
    "cascade": tiny_configs.CASCADE_VIT,
    "gfl": tiny_configs.GFL,
}


def build_detector(source, *overrides):
    model = instantiate(load_config(source[0], [*source[1], *overrides]).model).eval()
    limit_detections(model, 0.0, 8)
    if hasattr(proposals := getattr(model, "proposal_generator", None), "min_score"):
        proposals.min_score = 0.0
    for name, parameter in model.named_parameters():
        if name.endswith("class_logits.bias"):
            parameter.data.zero_()
    return model.requires_grad_(False)


class TensorAdapter(torch.nn.Module):
    """Replaces Detectron2's ``TracingAdapter``, which needs Caffe2 in the 2021 release."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, image):
        (result,) = self.model([{"image": image}])
        instances = result.get("instances")
        return (
            result["sem_seg"]
            if instances is None
            else (instances.scores, getattr(instances, "pred_masks", instances.scores))
        )


def make_noise_image(*size):
    return torch.randint(256, (3, *size), dtype=torch.uint8)


@pytest.mark.parametrize("name", ["uiis/watermask_r50_1x", "suim/upernet_vit_uwa_t_160k"])
def test_detection_checkpointer_loads_hub_name(name, tmp_path, monkeypatch):
    cfg = load_config(name)
    source = cfg.train.init_checkpoint
    tensors = timm.create_model(source.removeprefix("timm/")).state_dict()
    safetensors.torch.save_file(tensors, tmp_path / "hub.safetensors")
    monkeypatch.setattr(
        "undersea.checkpoint.transfer.download_weights", lambda _: tmp_path / "hub.safetensors"
    )

    model = instantiate(cfg.model)
    before = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    DetectionCheckpointer(model).load(source)
    loaded = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    model.load_state_dict(before)
    load_pretrained(model, source)
    torch.testing.assert_close(loaded, model.state_dict())


def test_detection_checkpointer_loads_model_file(tmp_path):
    cfg = load_config(*tiny_configs.UPERNET)
    saved, model = instantiate(cfg.model), instantiate(cfg.model)
    save_model(saved, describe_config(cfg, list("abcdefgh")), tmp_path / "a.safetensors")
    DetectionCheckpointer(model).load(f"undersea://{tmp_path}/a.safetensors")
    torch.testing.assert_close(model.state_dict(), saved.state_dict())


def test_simple_trainer_runs_shipped_config(datasets, tmp_path):
    name, tiny_overrides = tiny_configs.WATERMASK
    overrides = ["model.roi_heads.num_classes=3", "train.max_iter=2", "train.checkpoint_period=0"]
    cfg = load_config(name, [*tiny_overrides, *overrides, f"train.output_dir={tmp_path}"])
    assert not cfg.train.amp.enabled
    cfg.optimizer.params.model = model = instantiate(cfg.model).to(load_config(name).train.device)
    trainer = SimpleTrainer(model, instantiate(cfg.dataloader.train), instantiate(cfg.optimizer))
    checkpoint_hook = hooks.PeriodicCheckpointer(
        DetectionCheckpointer(model, tmp_path), **cfg.train.checkpointer
    )
    trainer.register_hooks(
        [hooks.LRScheduler(scheduler=instantiate(cfg.lr_multiplier)), checkpoint_hook]
    )
    trainer.train(0, cfg.train.max_iter)
    loader, evaluator = instantiate(cfg.dataloader.test), instantiate(cfg.dataloader.evaluator)
    assert "AP" in inference_on_dataset(model, loader, evaluator)["segm"]
    assert (tmp_path / "model_final.pth").exists()


def test_flop_count_includes_attention():
    load_config(tiny_configs.UPERNET[0])
    tokens, width = 50, 32
    counts = FlopCountAnalysis(SelfAttention(width, 2), (torch.ones(1, tokens, width), (5, 10)))
    assert counts.total() == 4 * tokens * width**2 + 2 * tokens**2 * width


@pytest.mark.parametrize(
    "source",
    [tiny_configs.WATERMASK_VIT, tiny_configs.JOINT, tiny_configs.GFL, tiny_configs.UPERNET],
)
def test_flop_count_covers_full_models(source):
    counts = FlopCountAnalysis(TensorAdapter(build_detector(source)), make_noise_image(64, 96))
    assert {"conv", "scaled_dot_product_attention", "grid_sampler"} <= set(counts.by_operator())


@pytest.mark.parametrize("model_name", ["watermask", "joint"])
def test_trace_matches_model_and_rejects_other_sizes(model_name):
    # Without a limit, the number of proposals differs from image to image.
    unlimited = ["model.proposal_generator.test_proposals=999"] * (model_name == "joint")
    model, image = (
        TensorAdapter(build_detector(DETECTORS[model_name], *unlimited)),
        make_noise_image(64, 96),
    )
    traced = torch.jit.trace(model, make_noise_image(64, 96), check_trace=False)
    (scores, masks), expected = traced(image), model(image)
    torch.testing.assert_close(scores, expected[0])
    assert (masks == expected[1]).float().mean() > 0.999
    with pytest.raises(Exception, match="was traced at the size"):
        traced(make_noise_image(40, 70))  # which is padded to the same size


@pytest.mark.parametrize("model_name", DETECTORS)
def test_flip_augmentation_mirrors_detections(model_name):
    model, image = (
        build_detector(DETECTORS[model_name], "model.flip=true"),
        make_noise_image(64, 96),
    )
    first, second = (
        predict_compact(model, [{"image": view}])[0]["instances"] for view in (image, image.flip(2))
    )
    mirrored = second.pred_boxes.tensor[:, [2, 1, 0, 3]] * torch.tensor([-1, 1, -1, 1])
    assert len(first) > 0
    torch.testing.assert_close(first.pred_boxes.tensor, mirrored + torch.tensor([96, 0, 96, 0]))
    if first.has("pred_masks"):
        torch.testing.assert_close(first.pred_masks, second.pred_masks.flip(3), atol=1e-3, rtol=0)


@pytest.mark.parametrize("model_name", DETECTORS)
def test_single_scale_matches_equivalent_min_size(model_name):
    model, image = (
        build_detector(DETECTORS[model_name]),
        make_noise_image(128, 192).permute(1, 2, 0).numpy(),
    )
    mappers = InferenceMapper(64, 999, scales=[1.5]), InferenceMapper(96, 999)
    scaled, expected = (
        predict_compact(model, [mapper.prepare(image)])[0]["instances"] for mapper in mappers
    )
    torch.testing.assert_close(scaled.pred_boxes.tensor, expected.pred_boxes.tensor)
    if expected.has("pred_masks"):
        torch.testing.assert_close(scaled.pred_masks, expected.pred_masks, atol=1e-3, rtol=0)
