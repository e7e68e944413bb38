import copy
import json
import subprocess
import sys
import threading
from functools import partial

import numpy as np
import pytest
import torch
from detectron2.checkpoint import Checkpointer
from detectron2.config import LazyCall, instantiate
from detectron2.engine import HookBase
from detectron2.engine.hooks import BestCheckpointer
from detectron2.utils.events import EventStorage
from fvcore.nn import giou_loss

from helpers import tiny_configs
from undersea import InputError, Predictor, load_config
from undersea.checkpoint import load_model, read_weights
from undersea.data import load_dataset, read_image
from undersea.engine import evaluate, train
from undersea.engine.evaluation import Scorer
from undersea.engine.train_loop import build_trainer
from undersea.engine.trainer import Trainer
from undersea.speed import prepare_for_training
from vit_uwa import Injector

MODELS = {
    "watermask": tiny_configs.WATERMASK,
    "vit_uwa": tiny_configs.WATERMASK_VIT,
    "upernet": tiny_configs.UPERNET,
}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]

pytestmark = pytest.mark.usefixtures("datasets")


def load_tiny_config(model, directory, *overrides):
    name, tiny_overrides = model
    return load_config(
        name, [*tiny_overrides, f"train.output_dir={directory}", "train.max_iter=2", *overrides]
    )


def read_metric(directory, name):
    lines = map(json.loads, (directory / "metrics.json").read_text().splitlines())
    return {line["iteration"]: line[name] for line in lines if name in line}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("model_name", MODELS)
@pytest.mark.slow
def test_trained_model_is_evaluated_and_predicts(model_name, precision, device, tmp_path):
    cfg = load_tiny_config(
        MODELS[model_name], tmp_path, f"train.precision={precision}", f"train.device={device}"
    )
    if model_name != "upernet":
        cfg.model.roi_heads.box_predictor.test_score_thresh = 0.0
    scores = train(cfg)
    assert list(scores) == (
        ["sem_seg"] if model_name == "upernet" else ["bbox", "segm", "boundary"]
    )
    assert json.loads((tmp_path / "scores.json").read_text()).keys() == scores.keys()
    assert list(tmp_path.glob("events.out.tfevents.*"))
    assert not (tmp_path / "model_best.safetensors").exists()  # these splits are test sets
    np.testing.assert_equal(evaluate(cfg), scores)
    assert len(list(tmp_path.glob("evaluation/model_*/scores.json"))) == 1

    predictor = Predictor(tmp_path / "model.safetensors", device=device, precision=precision)
    result = predictor(read_image(load_dataset("uiis_val")[0]["file_name"]))
    if model_name == "upernet":
        assert result["sem_seg"].shape == (8, 96, 128)
    else:
        assert predictor.metadata.thing_classes == ["fish", "starfish", "jellyfish"]
        assert result["instances"].pred_masks.shape[1:] == (96, 128)
        assert result["instances"].scores.dtype == torch.float32
        assert result["instances"].pred_boxes.tensor.dtype == torch.float32


@pytest.mark.parametrize("model_name", MODELS)
def test_prepare_for_training_preserves_gradients(model_name, tmp_path):
    cfg = load_tiny_config(MODELS[model_name], tmp_path)
    batch, gradients = next(iter(instantiate(cfg.dataloader.train))), []
    for prepare in (lambda model: model, prepare_for_training):
        torch.manual_seed(0)
        model = prepare(instantiate(cfg.model))
        with EventStorage():
            sum(model(batch).values()).backward()
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
    expected, actual = gradients
    assert (actual - expected).norm() < 5e-3 * expected.norm()


@pytest.mark.parametrize("is_resumed", [False, True])
def test_momentum_is_finite_after_overflow_in_first_step(is_resumed, tmp_path, monkeypatch):
    cfg = load_tiny_config(tiny_configs.WATERMASK, tmp_path)
    trainer = build_trainer(cfg, model := instantiate(cfg.model), torch.float16)
    if is_resumed:  # from a checkpoint without momentum
        trainer.load_state_dict(build_trainer(cfg, model, torch.float32).state_dict())
    trainer.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40, backoff_factor=2.0**-40)
    monkeypatch.setattr(torch, "empty_like", partial(torch.full_like, fill_value=torch.nan))
    with EventStorage():
        trainer.run_step()
        trainer.run_step()
    assert trainer.scaler.get_scale() == 1  # so the first step was skipped, and the second taken
    assert all(weight.isfinite().all() for weight in trainer.parameters)


def test_step_without_instances_has_finite_gradients(tmp_path):
    cfg = load_tiny_config(tiny_configs.WATERMASK_VIT, tmp_path)
    cfg.dataloader.train.dataset = [
        record | {"annotations": []} for record in load_dataset("uiis_train")
    ]
    model = prepare_for_training(instantiate(cfg.model))
    with EventStorage() as storage:
        build_trainer(cfg, model, torch.float32).run_step()
    assert storage.latest()["loss_mask"][0] == 0 < storage.latest()["loss_cls"][0]
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_gradient_is_clipped_by_global_norm():
    class Model(torch.nn.Linear):
        def forward(self, _):
            return {"loss": 30 * self.weight.sum() + 40 * self.bias.sum()}

    model = Model(1, 1)
    trainer = Trainer(model, [[None]], torch.optim.SGD(model.parameters()), max_gradient_norm=5)
    with EventStorage():
        trainer.run_step()
    assert [weight.grad.item() for weight in model.parameters()] == pytest.approx([3, 4])


def test_accumulation_matches_full_batch_gradient():
    class Model(torch.nn.Linear):
        def forward(self, batch):
            sizes.append(len(batch))
            return {"loss": super().forward(torch.stack(batch)).square().mean()}

    model, batch, sizes, results = Model(3, 1), list(torch.randn(6, 3)), [], []
    for step_count in (1, 3):
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        with EventStorage() as storage:
            Trainer(model, [batch], optimizer, accumulation_steps=step_count).run_step()
        results.append((model.weight.grad, storage.latest()["total_loss"][0]))
    torch.testing.assert_close(*results, atol=1e-6, rtol=1e-6)
    assert sizes == [6, 2, 2, 2]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.slow
def test_resume_preserves_schedule_and_best_model(device, tmp_path, monkeypatch):
    model = "usis10k/watermask_vit_uwa_t_3x", tiny_configs.VIT_DETECTOR
    options = [
        "train.max_iter=8",
        "train.log_period=1",
        "train.eval_period=2",
        f"train.device={device}",
    ]
    uninterrupted, interrupted = tmp_path / "uninterrupted", tmp_path / "interrupted"
    train(load_tiny_config(model, uninterrupted, *options))

    scores = iter([1.0, 3.0, KeyboardInterrupt(), 2.0, 2.5])

    def get_next_scores(*_):
        if isinstance(value := next(scores), BaseException):
            raise value
        return {"segm": {"AP": value}}

    monkeypatch.setattr("undersea.engine.evaluation.Scorer.__call__", get_next_scores)
    cfg = load_tiny_config(model, interrupted, *options)
    with pytest.raises(KeyboardInterrupt):
        train(cfg)
    best = (interrupted / "model_best.safetensors").read_bytes()
    with pytest.raises(InputError, match="--resume"):
        train(cfg)

    assert train(cfg, resume=True) == {"segm": {"AP": 2.5}}
    assert read_metric(interrupted, "lr") == read_metric(uninterrupted, "lr")
    assert (interrupted / "model_best.safetensors").read_bytes() == best
    assert (interrupted / "model.safetensors").read_bytes() != best
    state = torch.load(interrupted / "checkpoint.pth")["trainer"]["optimizer"]["state"]
    assert state[0]["step"] == 8


def test_resume_migrates_format_1_checkpoint(tmp_path):
    model = "usis10k/watermask_vit_uwa_t_3x", tiny_configs.VIT_DETECTOR
    train(load_tiny_config(model, tmp_path))
    state = torch.load(tmp_path / "checkpoint.pth")
    header = json.loads(state["undersea"]) | {"format_version": 1}
    del header["class_ids"]
    state["trainer"]["hooks"]["BestScore"] = {"best": 99.0}
    torch.save(state | {"undersea": json.dumps(header)}, tmp_path / "checkpoint.pth")

    train(load_tiny_config(model, tmp_path, "train.max_iter=3"), True, ["train.max_iter"])
    state = torch.load(tmp_path / "checkpoint.pth")["trainer"]
    assert (state["iteration"], state["hooks"]["BestScore"]["best"]) == (2, 99)


def test_resume_changes_recipe_only_with_override(tmp_path):
    train(load_tiny_config(tiny_configs.UPERNET, tmp_path))
    longer = load_tiny_config(
        tiny_configs.UPERNET, tmp_path, "train.max_iter=4", "optimizer.lr=1e-6"
    )
    with pytest.raises(InputError, match=r"max_iter=2, which would now be train\.max_iter=4"):
        train(longer, resume=True, overridden_keys=["optimizer.lr"])
    train(longer, resume=True, overridden_keys=["train.max_iter", "optimizer.lr"])
    assert read_metric(tmp_path, "lr")[3] == pytest.approx(1e-6 / 4)
    assert torch.load(tmp_path / "checkpoint.pth")["trainer"]["iteration"] == 3


def test_resume_and_evaluate_reject_dropped_override(tmp_path):
    run, ablation = tmp_path / "run", ["model.backbone.high_pass=null", "train.average_decay=0.9"]
    keys = [override.partition("=")[0] for override in ablation]
    scores = train(load_tiny_config(tiny_configs.UPERNET, run, *ablation), overridden_keys=keys)
    model = (run / "model.safetensors").read_bytes()

    with pytest.raises(InputError, match=" ".join(ablation)):
        train(load_tiny_config(tiny_configs.UPERNET, run), resume=True)
    with pytest.raises(InputError, match=r"with train\.average_decay=0\.9, which .* Repeat"):
        train(load_tiny_config(tiny_configs.UPERNET, run, ablation[0]), True, keys[:1])
    assert (run / "model.safetensors").read_bytes() == model

    by_name = f"train.init_checkpoint=undersea://{run}/model.safetensors"
    for cfg in (
        load_tiny_config(tiny_configs.UPERNET, run),
        load_tiny_config(tiny_configs.UPERNET, tmp_path, by_name),
    ):
        with pytest.raises(InputError, match=r"high_pass=null, which .* Repeat"):
            evaluate(cfg)
    np.testing.assert_equal(
        evaluate(load_tiny_config(tiny_configs.UPERNET, run, ablation[0])), scores
    )

    changed_cfg = load_tiny_config(
        tiny_configs.UPERNET, run, "model.backbone.high_pass=0.25", "model.flip=true"
    )
    evaluate(changed_cfg, keys[:1])
    names = {path.parent.name for path in run.glob("evaluation/*/scores.json")}
    assert names == {"model_suim_test", "model_suim_test_flip"}


class StepCounter(HookBase):
    step_count = 0

    def after_step(self):
        self.step_count += 1
        self.trainer.storage.put_scalar("step_count", self.step_count, smoothing_hint=False)

    def state_dict(self):
        return {"step_count": self.step_count}

    def load_state_dict(self, state):
        self.step_count = state["step_count"]


def stub_scorer(monkeypatch, values):
    """Make evaluations return ``values``, and return a list of the weights that they receive."""
    values, states = iter(values), []

    def score_model(_, model):
        if (value := next(values)) is None:
            raise KeyboardInterrupt
        states.append(copy.deepcopy(model.state_dict()))
        return {"sem_seg": {"mIoU": value}}

    monkeypatch.setattr(Scorer, "__call__", score_model)
    return states


def load_best_checkpointer_config(directory):
    overrides = "train.max_iter=3", "train.eval_period=1", "train.average_decay=0.9"
    cfg = load_tiny_config(tiny_configs.UPERNET, directory, *overrides)
    cfg.train.hooks = [
        LazyCall(BestCheckpointer)(eval_period="${train.eval_period}", val_metric="sem_seg/mIoU")
    ]
    return cfg


@pytest.mark.parametrize(("values", "best_index"), [([1, 3, 2], 1), ([1, 2, 3], 2)])
def test_best_checkpointer_saves_scored_weights(values, best_index, tmp_path, monkeypatch):
    states = stub_scorer(monkeypatch, values)
    train(load_best_checkpointer_config(tmp_path))
    for key, parameter in load_model(tmp_path / "model_best.pth")[0].named_parameters():
        assert parameter.equal(states[best_index][key])
    # As in Detectron2, the final scores are logged at `max_iter`.
    assert read_metric(tmp_path, "sem_seg/mIoU") == dict(zip([0, 1, 3], values, strict=True))


@pytest.mark.parametrize(
    ("values", "best_index"), [([3, None, 1, 2], 0), ([1, None, 3, 2], 1), ([1, 2, None, 3], 2)]
)
def test_best_checkpointer_survives_interrupted_evaluation(
    values, best_index, tmp_path, monkeypatch
):
    states, cfg = stub_scorer(monkeypatch, values), load_best_checkpointer_config(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        train(cfg)
    train(cfg, resume=True)
    saved_state = read_weights(tmp_path / "model_best.pth").tensors
    torch.testing.assert_close(saved_state, states[best_index], rtol=0, atol=0)


def test_best_checkpointer_of_another_model_is_rejected(tmp_path):
    cfg = load_best_checkpointer_config(tmp_path)
    cfg.train.hooks[0].checkpointer = LazyCall(Checkpointer)(model="${model}")
    with pytest.raises(InputError, match="untrained copy"):
        train(cfg)


def test_generated_seed_repeats_run(tmp_path):
    cfg = load_tiny_config(tiny_configs.UPERNET, tmp_path / "a", "train.seed=-1")
    del cfg.dataloader.evaluator
    train(cfg)
    repeated = load_config(tmp_path / "a/config.yaml", [f"train.output_dir={tmp_path}/b"])
    train(repeated)
    first, second = (read_weights(tmp_path / name / "model.safetensors").tensors for name in "ab")
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    cfg.train.max_iter = 3
    train(cfg, True, ["train.max_iter"])
    assert load_config(tmp_path / "a/config.yaml").train.seed == repeated.train.seed


def test_block_may_keep_activations_and_have_any_attribute(tmp_path):
    class NormalizedConv(torch.nn.Conv2d):
        def forward(self, x):
            return self.norm(super().forward(x))

    class PlottingInjector(Injector):
        def __init__(self, *args):
            super().__init__(*args)
            self.fold, self.lock = torch.nn.Fold((2, 2), 1), threading.Lock()
            self.conv = NormalizedConv(1, 1, 1)
            self.conv.norm = torch.nn.BatchNorm2d(1)
            self.register_buffer("mean", torch.zeros(()), persistent=False)

        def forward(self, *inputs):
            self.output = super().forward(*inputs)
            self.history, self.mean = [{"output": self.output}], self.output.mean()
            return self.output + self.conv(self.output[:, None])[:, 0]

    cfg = load_tiny_config(tiny_configs.UPERNET, tmp_path, "train.eval_period=1")
    cfg.model.backbone.injector = PlottingInjector
    assert 0 <= train(cfg)["sem_seg"]["mIoU"] <= 100


def test_several_test_sets_are_scored_separately(tmp_path):
    override = "dataloader.test.dataset.names=[usis10k_test,usis10k_val]"
    cfg = load_tiny_config(tiny_configs.WATERMASK, tmp_path, override, "train.max_iter=1")
    cfg.model.roi_heads.box_predictor.update(test_score_thresh=0.0, test_topk_per_image=2)
    scores = train(cfg)
    assert list(scores) == list(json.loads((tmp_path / "scores.json").read_text()))
    assert read_metric(tmp_path, "usis10k_val/segm/AP") == {1: scores["usis10k_val"]["segm"]["AP"]}
    assert (tmp_path / "model_best.safetensors").exists()  # selected on the validation set
    assert read_metric(tmp_path, "loss_mask_fine")

    cfg.dataloader.test.dataset.names = "usis10k_val"
    evaluate(cfg)
    test, val, val_alone = (
        (tmp_path / directory / "coco_instances_results.json").read_text()
        for directory in (*scores, "evaluation/model_usis10k_val")
    )
    assert test != val == val_alone


@pytest.mark.parametrize("override", ["mapper.min_size=32", "mapper={min_size: 32}"])
def test_evaluate_repeats_test_size_of_run(override, tmp_path):
    key, size_key = (
        "dataloader.test." + override.partition("=")[0],
        "dataloader.test.mapper.min_size",
    )
    cfg = load_tiny_config(tiny_configs.UPERNET, tmp_path, "train.max_iter=1")
    scores = train(load_config(cfg, [f"dataloader.test.{override}"]), overridden_keys=[key])
    np.testing.assert_equal(evaluate(cfg), scores)
    assert evaluate(cfg, [size_key])["sem_seg"]["pACC"] != scores["sem_seg"]["pACC"]
    assert (tmp_path / "evaluation/model_suim_test_64px/scores.json").exists()


def test_resume_after_failed_last_step_restores_hook_state(tmp_path, monkeypatch):
    states, run_step = stub_scorer(monkeypatch, [1]), Trainer.run_step
    overrides = "train.eval_period=0", "train.checkpoint_period=1", "train.log_period=1"
    cfg = load_tiny_config(tiny_configs.UPERNET, tmp_path, *overrides)
    cfg.train.hooks = [LazyCall(StepCounter)()]

    def fail_second_step(trainer):
        if trainer.iter == 1:
            raise FloatingPointError
        run_step(trainer)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "run_step", fail_second_step)
        with pytest.raises(FloatingPointError):
            train(cfg)
    assert states == []
    train(cfg, resume=True)
    assert read_metric(tmp_path, "step_count") == {0: 1, 1: 2}


@pytest.mark.parametrize(
    ("coordinate", "expected_error"), [(torch.nan, FloatingPointError), (1.0, AssertionError)]
)
def test_only_giou_assertion_is_reported_as_non_finite_loss(coordinate, expected_error):
    class Model(torch.nn.Linear):
        def forward(self, _):
            boxes = torch.tensor([[0, 0, coordinate, 1]])
            giou_loss(boxes, boxes)
            raise AssertionError("bad box")

    model = Model(1, 1)
    trainer = Trainer(model, [[{"file_name": "a.jpg"}]], torch.optim.SGD(model.parameters()))
    with pytest.raises(expected_error):
        trainer.run_step()


def test_unsafe_hook_state_does_not_replace_checkpoint(tmp_path):
    class Counts(HookBase):
        def state_dict(self):
            return {"counts": np.ones(3) if self.trainer.iter else []}

    cfg = load_tiny_config(tiny_configs.UPERNET, tmp_path, "train.checkpoint_period=1")
    cfg.train.hooks = [LazyCall(Counts)()]
    with pytest.raises(InputError, match="state_dict of Counts"):
        train(cfg)
    assert torch.load(tmp_path / "checkpoint.pth")["trainer"]["iteration"] == 0


@pytest.mark.parametrize(
    ("model_name", "override", "message"),
    [
        ("upernet", "dataloader.train.total_batch_size=1", "two images"),
        ("upernet", "dataloader.test.dataset.names=uiis_val", "no label map"),
        ("watermask", "dataloader.train.total_batch_size=0", "total_batch_size is 0"),
        ("watermask", "dataloader.train.dataset.names=suim_train", "no image with an object"),
        ("watermask", "dataloader.train.dataset.names=uiis", "uiis_train, uiis_val"),
        ("watermask", "optimizer.lr=-1", "optimizer.lr is -1"),
        ("watermask", "dataloader.train.num_workers=-1", "num_workers is -1"),
        ("watermask", "train.eval_period=-1", "eval_period is -1"),
        ("watermask", "train.accumulation_steps=3", "does not divide the 2 images"),
        ("watermask", "model.roi_heads.num_classes=5", "uiis_train has 3 classes"),
        ("watermask", "model.backbone.bottom_up.norm=null", "To train from scratch"),
        ("watermask", "train.seed=1.5", "seed is 1.5"),
        ("watermask", "dataloader.test.mapper.scales=1.5", "must be a list"),
        ("watermask", "train.hooks=[foo]", "'foo', expected a HookBase"),
        ("watermask", "train.hooks=[{_target_: detectron2.engine.Foo}]", "cannot build"),
        ("watermask", "train.writers=[{_target_: detectron2.utils.events.JSONWriter}]", "json_f"),
        ("watermask", "train.device=cuda:9", "no device cuda:9"),
    ],
)
def test_invalid_config_raises_input_error(model_name, override, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train(
            load_tiny_config(MODELS[model_name], tmp_path, override),
            overridden_keys=override.split("=")[:1],
        )


def test_evaluate_without_model_raises(tmp_path):
    with pytest.raises(InputError, match=r"set train\.init_checkpoint"):
        evaluate(load_config("uiis/watermask_r50_1x", [f"train.output_dir={tmp_path}"]))


@pytest.mark.slow
def test_two_processes_match_single_process_scores(tmp_path):
    name, tiny_overrides = tiny_configs.WATERMASK_VIT
    overrides = [*tiny_overrides, f"train.output_dir={tmp_path}", "train.epochs=20"]
    overrides += ["optimizer.lr=4e-3", "train.eval_period=0", "train.accumulation_steps=2"]
    overrides.append("model.roi_heads.box_predictor.test_score_thresh=0")
    command = [
        sys.executable,
        "-m",
        "undersea.train_net",
        "--config-file",
        name,
        "--num-gpus",
        "2",
        *overrides,
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

    assert max(read_metric(tmp_path, "total_loss")) == 39  # six images at four a step, 20 times
    assert read_weights(tmp_path / "model.safetensors").class_names[0] == "fish"
    distributed_scores = json.loads((tmp_path / "scores.json").read_text())
    assert distributed_scores["bbox"]["AP50"] > 0
    assert evaluate(load_config(name, overrides))["bbox"]["AP50"] == pytest.approx(
        distributed_scores["bbox"]["AP50"]
    )
