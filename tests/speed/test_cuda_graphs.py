"""CUDA graph replay against the same work in eager mode."""

import copy
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from detectron2.config import instantiate
from detectron2.utils.events import EventStorage
from torch.testing import assert_close

from benchmarks.gpu.operator_counts import make_training_inputs
from helpers import tiny_configs
from undersea import load_config
from undersea.config.loading import iterate_nodes
from undersea.engine import Muon
from undersea.engine.environment import PRECISIONS
from undersea.engine.trainer import ReplayingTrainer, Trainer, can_replay_steps
from undersea.modeling.comparison import find_difference, to_arrays
from undersea.modeling.introspection import limit_detections, predict_compact
from undersea.speed import prepare_for_inference, prepare_for_training
from undersea.speed.cuda_graphs import Replay
from undersea.speed.replayed_module import can_capture
from undersea.speed.static_inference import StaticRCNN


def build_model(source, *overrides):
    return instantiate(load_config(source[0], [*source[1], *overrides]).model)


def make_inputs(width=96):
    return [{"image": torch.randint(256, (3, 64, width), dtype=torch.uint8)}]


def test_model_is_not_captured_without_kernels_or_with_unknown_layer(monkeypatch):
    monkeypatch.setattr("undersea.speed.replayed_module.get_kernels", lambda index: None)
    assert not can_capture(build_model(tiny_configs.UPERNET))
    model = build_model(tiny_configs.WATERMASK)
    assert can_capture(model)
    model.backbone.bottom_up.stem = type("Stem", (torch.nn.Identity,), {"__module__": "mine"})()
    assert not can_capture(model)


@pytest.mark.cuda
def test_replay_results_stay_valid_across_threads_and_streams():
    replay = Replay()

    def run_replay(index):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.full((1000 + index % 20,), float(index), device="cuda")
            result = replay(lambda x: {"twice": 2 * x}, x)
            torch.cuda.current_stream().synchronize()
        return result

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run_replay, range(160)))
    assert len(replay) == 16  # of the 20 sizes
    actual = [result["twice"].unique().tolist() for result in results]
    assert actual == [[2 * index] for index in range(160)]


@pytest.mark.cuda
@torch.no_grad()
def test_capture_works_in_thread_without_earlier_calls():
    model = torch.nn.Sequential(torch.nn.Conv2d(8, 8, 3), torch.nn.Linear(6, 4)).cuda()
    replay, x = Replay(), torch.rand(2, 8, 8, 8, device="cuda")
    run_replay = torch.no_grad()(lambda: replay(model, x))
    results = [run_replay() for _ in range(2)]
    with ThreadPoolExecutor(1) as pool:
        results += [pool.submit(run_replay).result() for _ in range(2)]
    assert len(replay) == 1
    assert_close([*results, run_replay()], [model(x)] * 5)


@pytest.mark.cuda
def test_capture_is_skipped_when_memory_is_low(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (1, 1 << 30))
    replay, x = Replay(), torch.ones(3, device="cuda")
    assert [replay(torch.sum, x).item() for _ in range(6)] == [3] * 6
    assert not replay


@pytest.mark.cuda
@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize(
    "name", ["WATERMASK", "WATERMASK_VIT", "SLIM", "JOINT", "UPERNET", "CASCADE_VIT", "GFL"]
)
@pytest.mark.filterwarnings("error:This model runs without")
@torch.no_grad()
def test_replay_matches_eager_inference(name, mixed):
    cfg = load_config(*getattr(tiny_configs, name))
    for node in iterate_nodes(cfg.model):
        node.update({"min_score": 0.0} if "min_score" in node else {})
    model = instantiate(cfg.model).cuda()
    limit_detections(model, 0.0, None)
    eager = prepare_for_inference(copy.deepcopy(model), cuda_graphs=False)
    model = prepare_for_inference(model)
    with torch.autocast("cuda", torch.bfloat16, enabled=mixed):
        for width in [90, 96, 160] * 5:
            inputs = make_inputs(width)
            results = (to_arrays(*predict_compact(module, inputs)) for module in (model, eager))
            assert find_difference(*results, 0.05 if mixed else 0.01) is None
    replayed = (getattr(model, "fast_path", None) or model.backbone.forward).replayed
    assert len(replayed.replay) > 0


@pytest.mark.cuda
@torch.no_grad()
def test_capture_error_falls_back_to_working_dynamic_path(monkeypatch):
    model, inputs = prepare_for_inference(build_model(tiny_configs.WATERMASK).cuda()), make_inputs()
    model.predict_compact(inputs)
    expected = to_arrays(*model.predict_compact(inputs))  # the next call is captured

    def synchronize(self, images, *arguments, forward=StaticRCNN.forward):
        images.sum().item()
        return forward(self, images, *arguments)

    monkeypatch.setattr(StaticRCNN, "forward", synchronize)
    with pytest.warns(UserWarning, match="without its CUDA graph"):
        assert_close(to_arrays(*model.predict_compact(inputs)), expected)
    assert torch.rand(1, device="cuda").item() < 1


@pytest.mark.cuda
def test_failed_capture_warns_once_and_later_captures_work():
    replay, x = Replay(), torch.ones(3, device="cuda")
    with pytest.warns(UserWarning, match="without its CUDA graph") as caught:
        assert [replay(lambda x: x.sum().item(), x) for _ in range(6)] == [3] * 6
    assert sum("its CUDA graph" in str(warning.message) for warning in caught) == 1
    replay = Replay()
    assert len({replay(torch.rand_like, x).sum().item() for _ in range(6)}) == 6
    assert len(replay) == 1


@pytest.mark.cuda
@torch.no_grad()
def test_hooks_and_replaced_weights_apply_after_capture():
    model, hook_calls = prepare_for_inference(build_model(tiny_configs.GFL).cuda()), []
    image = torch.rand(1, 3, 64, 64, device="cuda")
    expected = [model.backbone(image) for _ in range(5)][-1]
    assert len(model.backbone.forward.replayed.replay) == 1
    with model.backbone.bottom_up.register_forward_hook(lambda *_: hook_calls.append(1)):
        model.backbone(image)
    assert hook_calls == [1]
    model.backbone.fpn_output3.bias.data = model.backbone.fpn_output3.bias + 1
    assert_close(model.backbone(image)["p3"], expected["p3"] + 1, atol=1e-3, rtol=0)


@pytest.mark.cuda
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", ["UPERNET", "WATERMASK", "JOINT"])
def test_replayed_training_step_matches_eager_gradients(name, precision):
    cfg = load_config(*getattr(tiny_configs, name))
    for node in iterate_nodes(cfg.model):
        node.update({"drop_path": 0.0} if "drop_path" in node else {})
    batches = [make_training_inputs([(64, 64)] * 2, [1 + index % 2, 1]) for index in range(6)]
    for sample in itertools.chain(*batches):
        sample["sem_seg"] = torch.randint(7, (64, 64))
    model = prepare_for_training(instantiate(cfg.model).cuda())
    assert can_replay_steps(cfg.train, model)
    assert not can_replay_steps({"hooks": ["any"]}, model)
    assert not can_replay_steps({"accumulation_steps": 2}, model)

    replayed, eager = (
        cls(module, batches, torch.optim.SGD(module.parameters(), 0.01), PRECISIONS[precision], 1.0)
        for cls, module in [(ReplayingTrainer, model), (Trainer, copy.deepcopy(model))]
    )
    for trainer in (replayed, eager):
        trainer.scaler = torch.amp.GradScaler(init_scale=1, enabled=precision == "float16")
    for step in range(len(batches)):
        eager.model.load_state_dict(model.state_dict())
        for trainer in (replayed, eager):
            torch.manual_seed(step)  # a graph draws the same random numbers as eager calls
            with EventStorage():
                trainer.run_step()
        actual, expected = (
            torch.cat([item.grad.flatten() for item in trainer.parameters if item.requires_grad])
            for trainer in (replayed, eager)
        )
        assert (actual - expected).norm() < 0.05 * expected.norm()
        assert_close(list(model.buffers()), list(eager.model.buffers()), atol=0.01, rtol=0.01)
    assert len(replayed.replay) == 1


@pytest.mark.cuda
def test_replayed_muon_step_matches_eager():
    layers = [torch.nn.Conv2d(16, 32, 3), torch.nn.Conv2d(16, 32, 3), torch.nn.Linear(48, 16)]
    model = torch.nn.ModuleList(layers).to("cuda", memory_format=torch.channels_last)
    replayed, eager = (Muon(copy.deepcopy(model).parameters()) for _ in range(2))
    eager.cuda_graphs = False
    for step, optimizer in itertools.product(range(8), (replayed, eager)):
        torch.manual_seed(step)
        for weight in optimizer.param_groups[0]["params"]:
            weight.grad = torch.randn_like(weight)
        optimizer.param_groups[0]["lr"] = 0.01 * step
        optimizer.step()
    assert (len(replayed._replay), len(eager._replay)) == (1, 0)
    assert_close(*(optimizer.param_groups[0]["params"] for optimizer in (replayed, eager)))
