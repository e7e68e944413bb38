"""The static paths against Detectron2's dynamic ones, and their freedom from synchronization."""

import copy
import itertools
import weakref

import numpy as np
import pytest
import torch
from detectron2.config import instantiate
from detectron2.modeling.sampling import subsample_labels
from detectron2.utils.events import EventStorage
from torch.testing import assert_close
from torchvision.ops import batched_nms

from benchmarks.gpu.operator_counts import (
    count_model_operators,
    make_training_inputs,
    use_fake_tensors,
)
from helpers import tiny_configs
from undersea import load_config
from undersea.engine import Muon
from undersea.engine.trainer import Trainer
from undersea.modeling.comparison import to_arrays
from undersea.modeling.introspection import limit_detections
from undersea.modeling.nms import select_boxes
from undersea.modeling.padding import pad_images, sample_candidates
from undersea.speed.batched_losses import BatchedRCNN
from undersea.speed.cuda_graphs import Replay
from undersea.speed.prepare import use_batched_operations, use_cuda_graphs
from undersea.speed.static_inference import StaticRCNN


def build_model(name, *overrides):
    config, defaults = getattr(tiny_configs, name)
    model = instantiate(load_config(config, [*defaults, *overrides]).model)
    for key, parameter in model.named_parameters():
        if "cls_score" in key or "classifier.weight" in key:  # so that scores do not tie
            parameter.data.normal_(std=0.1)
    if name == "JOINT":
        model.proposal_generator.min_score = 0.0
    return model


@pytest.fixture
def make_static(monkeypatch):
    """Return a function that gives a model its static path, which runs eagerly on a CPU."""
    monkeypatch.setattr(Replay, "try_replay", lambda _, function, *inputs: function(*inputs))

    def convert(model):
        limit_detections(model.eval(), 0.0, 12)
        use_batched_operations(static := copy.deepcopy(model))
        use_cuda_graphs(static)
        return static

    with torch.no_grad():
        yield convert


def make_requests(sizes=((64, 96), (50, 70), (61, 90))):
    return [
        {"image": torch.randint(256, (3, *size), dtype=torch.uint8), "height": 90, "width": 150}
        for size in sizes
    ]


def assert_same_results(actual, expected):
    assert all(len(result["instances"]) for result in expected)
    for results in zip(actual, expected, strict=True):
        assert len({result["instances"].image_size for result in results}) == 1
        assert_close(*map(to_arrays, results), atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("seed", range(40))
def test_static_nms_matches_torchvision_wherever_it_reports_exactness(seed, monkeypatch):
    torch.manual_seed(seed)
    monkeypatch.setattr("undersea.modeling.nms.MAX_GROUP_SIZE", (60, 25)[seed % 2])
    limit, capacity, iterations = (5, 200)[seed // 2 % 2], (None, 30)[seed % 5 == 4], 1 + seed % 7
    corners = 40 * torch.rand(8, 3, 60, 2)
    boxes = torch.cat([corners, corners + 20 + 5 * torch.rand_like(corners)], dim=3)
    scores = torch.rand(8, 3, 60) ** torch.linspace(1, 40, 8).view(-1, 1, 1)
    scores[-1] = 0
    selection = select_boxes(boxes, scores, 0.4, 0.2, limit, capacity, iterations)
    assert selection.is_exact[-1]
    for image, (indices, is_valid, is_exact) in enumerate(zip(*selection, strict=True)):
        candidates = (scores[image].flatten() > 0.2).nonzero()[:, 0]
        inputs = boxes[image].view(-1, 4)[candidates], scores[image].flatten()[candidates]
        expected = candidates[batched_nms(*inputs, candidates // 60, 0.4)[:limit]]
        assert not is_exact or indices[is_valid].equal(expected)
        assert is_exact or seed % 2 or capacity or iterations < 7


def test_static_nms_reports_chain_that_has_not_converged():
    starts = torch.arange(30.0)[:, None] * torch.tensor([1.0, 0])
    boxes = torch.cat([starts, starts + 4], dim=1)[None, None]  # each suppresses only the next
    scores = torch.linspace(1, 0.5, 30)[None, None]
    assert not select_boxes(boxes, scores, 0.5, 0, 100, iterations=20).is_exact
    indices, is_valid, is_exact = select_boxes(boxes, scores, 0.5, 0, 100, iterations=31)
    assert is_exact
    assert indices[is_valid].tolist() == list(range(0, 30, 2))


@pytest.mark.parametrize(("foreground", "background"), [*itertools.product([0, 2, 9], [0, 3, 20])])
def test_sampling_matches_detectron2_counts_and_is_uniform(foreground, background):
    labels = torch.tensor([1] * foreground + [0] * background + [-1] * 4)
    expected = subsample_labels(labels, 12, 0.25, 0)
    batch = labels.expand(2000, -1)
    indices, is_foreground, is_valid = sample_candidates(batch == 1, batch == 0, 12, 0.25)
    for label, is_member, samples in zip(
        (1, 0), (is_foreground, is_valid & ~is_foreground), expected, strict=True
    ):
        assert (is_member.sum(1) == len(samples)).all()
        rates = indices[is_member].bincount(minlength=len(labels)) / 2000
        is_candidate = labels == label
        expected_rates = is_candidate * len(samples) / is_candidate.sum().clamp(min=1)
        assert_close(rates, expected_rates, atol=0.05, rtol=0)


@pytest.mark.parametrize("name", ["WATERMASK", "VIT_MASK_RCNN", "CASCADE_WATERMASK", "JOINT"])
def test_static_inference_matches_dynamic(name, make_static):
    static, inputs = make_static(model := build_model(name)), make_requests()
    assert_same_results(static.fast_path.predict(inputs), model.predict_compact(inputs))


def test_image_over_capacity_takes_dynamic_path(make_static, monkeypatch):
    static, inputs = make_static(model := build_model("WATERMASK")), make_requests([(64, 96)] * 2)
    static.predict_compact(inputs)  # the first call is compared
    sixth_scores = [result["instances"].scores[5] for result in model.predict_compact(inputs)]
    for module in (model, static):
        limit_detections(module, float(sum(sixth_scores) / 2), None)
    monkeypatch.setattr("undersea.modeling.tensor_detector._DETECTION_CAPACITY", 5)
    assert static.fast_path.predict(inputs).count(None) == 1
    assert_same_results(static.predict_compact(inputs), model.predict_compact(inputs))


@pytest.mark.parametrize("cause", ["masks", "RuntimeError: capture failed"])
def test_faulty_static_path_falls_back_with_warning(cause, make_static, monkeypatch):
    static, inputs = make_static(model := build_model("WATERMASK")), make_requests()

    def predict_wrong_masks(*arguments, original=StaticRCNN._predict_masks):
        if cause != "masks":
            raise RuntimeError("capture failed")
        return 1 - original(*arguments)

    monkeypatch.setattr(StaticRCNN, "_predict_masks", predict_wrong_masks)
    with pytest.warns(UserWarning, match=cause) as caught:
        results = [static.predict_compact(inputs) for _ in range(2)]
    assert sum(cause in str(warning.message) for warning in caught) == 1
    assert_same_results(results[0] + results[1], model.predict_compact(inputs) * 2)


def test_fallback_runs_after_tensors_of_failed_call_are_freed(make_static, monkeypatch):
    static, references = make_static(build_model("WATERMASK")), []

    def raise_out_of_memory(*_):
        references.append(weakref.ref(activations := torch.zeros(1)))
        raise torch.OutOfMemoryError(f"after {activations.nbytes} bytes")

    monkeypatch.setattr(StaticRCNN, "forward", raise_out_of_memory)
    with pytest.warns(UserWarning, match="OutOfMemoryError"):
        assert static.fast_path(make_requests(), lambda _: [references[0]()]) == [None]


def test_graph_key_includes_numpy_thresholds_and_mask_head_settings(make_static):
    static, keys = make_static(build_model("WATERMASK")), set()
    for min_score, window in itertools.product(np.float32([0.1, 0.2]), [7, 9]):
        limit_detections(static, min_score, None)
        static.roi_heads.mask_head.inference_window = window
        keys.add(tuple(static.fast_path._get_settings()))
    assert len(keys) == 4


@pytest.mark.parametrize("change", ["roi_heads", "mask_on", "layer"])
def test_changed_architecture_takes_dynamic_path(change, make_static):
    static = make_static(build_model("WATERMASK"))
    if change == "roi_heads":
        static.roi_heads = copy.deepcopy(static.roi_heads)
    elif change == "mask_on":
        static.roi_heads.mask_on = False
    else:
        static.roi_heads.mask_head.dsgat = type("Mine", (torch.nn.Identity,), {})().eval()
    assert static.fast_path.predict(make_requests()) is None


@pytest.mark.parametrize("name", ["WATERMASK", "VIT_MASK_RCNN", "JOINT"])
def test_static_paths_create_no_tensor_on_default_device(name):
    """On a GPU, the default device is the host, and a copy from it invalidates a capture."""
    use_batched_operations(model := build_model(name))
    inputs = make_training_inputs([(64, 64)], [2])
    batch, (images, sizes) = model.collate(inputs), pad_images([inputs[0]["image"]])
    limit_detections(model, 0.0, 2)
    with torch.device("meta"), torch.no_grad():
        losses = model.losses(*batch)
        detections, _ = StaticRCNN(model).eval()(images, torch.stack([sizes] * 2, dim=1))
    assert all(tensor.is_cpu for tensor in [*losses.values(), detections.masks])


def test_static_path_follows_hooks_and_changed_weights_under_autocast(make_static):
    static, inputs = make_static(build_model("WATERMASK")), make_requests([(64, 96)])
    static = copy.deepcopy(static)
    with torch.autocast("cpu", cache_enabled=False):
        static.fast_path.predict(inputs)
        static.roi_heads.mask_head.fine_predictor.bias += 50
        actual = static.fast_path.predict(inputs)
        cast_weights = static.fast_path.replayed._cast_weights
        weights, cast_weights[torch.bfloat16] = cast_weights[torch.bfloat16], {}
        assert_same_results(actual, static.fast_path.predict(inputs))
        with static.backbone.bottom_up.stem.register_forward_hook(lambda *_: None):
            assert static.fast_path.predict(inputs) is None
    assert weights["model.roi_heads.box_head.fc1.weight"].dtype == torch.bfloat16
    assert "model.roi_heads.box_predictor.cls_score.weight" not in weights


@pytest.mark.parametrize("counts", [[3, 0], [1, 18], [0, 0]])
@pytest.mark.parametrize("name", ["WATERMASK", "VIT_MASK_RCNN", "SLIM"])
def test_batched_losses_match_detectron2(name, counts):
    # With room for every candidate, neither sampler is random.
    model = build_model(
        name,
        "model.proposal_generator.batch_size_per_image=4000",
        "model.roi_heads={batch_size_per_image: 50, positive_fraction: 1.0}",
    )
    use_batched_operations(batched := copy.deepcopy(model))
    inputs = make_training_inputs([(64, 96), (60, 58)], counts)
    assert type(batched) is BatchedRCNN
    assert batched.collate(inputs) is not None
    losses, gradients = [], []
    with EventStorage() as storage:
        for module in (batched, model):
            torch.manual_seed(0)  # for drop path
            losses.append(module(inputs))
            sum(losses[-1].values()).backward()
            weights = [weight for weight in module.parameters() if weight.grad is not None]
            gradients.append(torch.cat([weight.grad.flatten() for weight in weights]))
    assert_close(*losses, atol=1e-5, rtol=1e-4)
    assert (gradients[0] - gradients[1]).norm() < 1e-3 * gradients[1].norm()
    for key, (expected, _) in storage.latest().items():
        assert batched.metrics[key].item() == pytest.approx(expected, abs=1e-4), key


def test_crowded_batch_and_user_hooks_take_detectron2_losses():
    use_batched_operations(model := build_model("WATERMASK"))
    assert model.collate(make_training_inputs([(64, 64)], [65])) is None
    calls = []
    model.roi_heads.register_forward_hook(lambda *_: calls.append(1))
    with EventStorage():
        assert model(make_training_inputs([(64, 64)], [2]))["loss_mask"] > 0
    assert calls == [1]


def test_inputs_over_static_capacities_take_detectron2_losses(monkeypatch):
    model = build_model("WATERMASK", "model.proposal_generator.pre_nms_topk=[12000, 6000]")
    use_batched_operations(model)
    assert type(model) is not BatchedRCNN
    monkeypatch.setattr("undersea.speed.batched_losses._MAX_MASK_PIXELS", 16 * 64 * 64)
    use_batched_operations(model := build_model("WATERMASK"))
    assert model.collate(make_training_inputs([(64, 64)], [1])) is not None
    assert model.collate(make_training_inputs([(64, 96)], [1])) is None


@pytest.mark.slow
@pytest.mark.parametrize("name", ["WATERMASK", "VIT_MASK_RCNN", "JOINT"])
def test_static_paths_never_synchronize(name):
    for _, dynamic, static in count_model_operators(build_model(name)):
        assert dynamic.sync_count > 0 == static.sync_count


def test_dynamic_path_raises_on_fake_tensors():
    model = build_model("WATERMASK").eval()
    with (
        use_fake_tensors(model, make_requests([(64, 96)])) as (fake, inputs),
        pytest.raises(torch._subclasses.fake_tensor.DataDependentOutputException),
    ):
        fake(inputs)


class Regressor(torch.nn.Linear):
    def forward(self, batch):
        return {"loss": super().forward(batch[0]["x"]).square().mean()}


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW, Muon])
def test_deferred_results_are_logged_by_step_and_bad_step_is_skipped(optimizer):
    batches = [[{"x": torch.rand(2, 16), "file_name": f"{index}.jpg"}] for index in range(12)]
    batches[8][0]["x"][0, 0] = torch.nan
    model, weights, histories = Regressor(16, 16), [], []
    for period in (1, 6):
        module = copy.deepcopy(model)
        options = {"lr": 0.1, "weight_decay": 0.1, "fused": True}
        trainer = Trainer(module, batches, optimizer(module.parameters(), **options))
        trainer.sync_period = period
        with pytest.raises(FloatingPointError, match=r"step 9, on 8\.jpg"):
            trainer.train(0, 20)
        weights.append(module.state_dict())
        histories.append(trainer.storage.history("total_loss").values()[:6])
    assert trainer.completed_steps == 11  # it had not waited for the device
    assert_close(*weights, atol=0, rtol=0)
    assert histories[0] == histories[1]
    with pytest.raises(FloatingPointError):
        trainer.state_dict()


def test_fused_muon_keeps_finite_momentum_after_float16_overflow():
    model, scaler = torch.nn.Linear(16, 16), torch.amp.GradScaler("cpu")
    optimizer = Muon(model.parameters(), fused=True)
    for factor in (torch.inf, 1):
        optimizer.zero_grad()
        scaler.scale(factor * model(torch.rand(2, 16)).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert optimizer.state[model.weight]["momentum"].isfinite().all()
