import copy

import pytest
import torch
from detectron2.config import instantiate

from helpers import tiny_configs
from undersea import load_config
from undersea.config.loading import set_num_classes
from undersea.engine import Muon
from undersea.engine.parameter_groups import matrix_decay_groups


def run_steps(model, optimizers, steps):
    for step in steps:
        inputs = torch.randn(64, 32, generator=torch.Generator().manual_seed(step))
        model.zero_grad()
        (model(inputs) - inputs[:, :2]).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()


@pytest.fixture
def model():
    return torch.nn.Sequential(torch.nn.Linear(32, 48), torch.nn.Tanh(), torch.nn.Linear(48, 2))


def test_muon_matches_torch_muon_and_adamw(model):
    reference, initial_weight = copy.deepcopy(model), model[0].weight.clone()
    hidden, *adamw_parameters = reference.parameters()
    settings = {"lr": 0.01, "weight_decay": 0.1}
    muon = torch.optim.Muon([hidden], adjust_lr_fn="match_rms_adamw", **settings)
    run_steps(reference, [muon, torch.optim.AdamW(adamw_parameters, **settings)], range(3))
    run_steps(model, [Muon(model.parameters(), **settings)], range(3))
    # torch's Muon computes in bfloat16.
    assert (model[0].weight - hidden).norm() < 0.25 * (hidden - initial_weight).norm()
    torch.testing.assert_close(model[2].weight, reference[2].weight, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "source",
    [
        tiny_configs.JOINT,
        tiny_configs.SLIM,
        tiny_configs.CASCADE_VIT,
        tiny_configs.GFL,
        tiny_configs.UPERNET,
        tiny_configs.MASK2FORMER,
    ],
)
def test_class_layers_use_adamw(source):
    cfg, models = load_config(*source), []
    for count in (40, 41):
        set_num_classes(cfg.model, count)
        models.append(instantiate(cfg.model))
    optimizer = Muon(matrix_decay_groups(models[0]))
    for parameter in models[0].parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    pairs = zip(*(model.parameters() for model in models), strict=True)
    states = [optimizer.state[weight] for weight, larger in pairs if weight.shape != larger.shape]
    assert all("exp_avg" in state for state in states or [{}])
    assert any("momentum" in state for state in optimizer.state.values())


def test_muon_resumes_exactly(model):
    optimizer = Muon(model.parameters())
    run_steps(model, [optimizer], range(2))
    resumed = copy.deepcopy(model)
    (resumed_optimizer := Muon(resumed.parameters())).load_state_dict(
        copy.deepcopy(optimizer.state_dict())
    )
    run_steps(model, [optimizer], [2])
    run_steps(resumed, [resumed_optimizer], [2])
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)
