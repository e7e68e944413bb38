"""Parameter and FLOP counts, against the papers' and against counts by hand."""

import re

import pytest
import torch
from detectron2.config import instantiate
from detectron2.modeling import build_model

from benchmarks.speed.baseline import build_stock_config
from helpers import tiny_configs
from undersea import load_config
from undersea.analysis.flops import build_uninitialized_model, count_cost
from undersea.cli import main


def sum_below(counts, prefix):
    return sum(count for name, count in counts.items() if f"{name}.".startswith(f"{prefix}."))


@pytest.mark.slow
def test_command_prints_papers_count_for_vit_uwa_t(capsys):
    main(["analyze", "flops", "--config", "uiis/mask_rcnn_vit_uwa_t_3x", "--size", "800x1280"])
    output = capsys.readouterr().out
    parameters, flops = re.search(r"Total: (\S+) M parameters, (\S+) GFLOPs", output).groups()
    assert (round(float(parameters)), round(float(flops))) == (30, 259)
    assert "add 12.8 G" in output
    assert re.search(r"backbone\.bottom_up +\| +10\.27 ", output)


def test_watermask_head_matches_layer_sizes():
    cost = count_cost(build_uninitialized_model(load_config("uiis/watermask_r50_1x")), (790, 1333))
    assert cost.size == (800, 1344)
    head, cell_count, node_count = "roi_heads.mask_head", 200 * 336, 66 * 112
    assert sum_below(cost.parameters, head) == 6_274_701
    assert sum_below(cost.flops, f"{head}.fine_convs") == 2 * cell_count * 9 * 256**2
    assert sum_below(cost.flops, f"{head}.box_convs") == 2 * 100 * 14**2 * 9 * 256**2
    assert cost.flops[f"{head}.dsgat"] == node_count**2 * 256  # the distance matrix
    assert cost.flops["roi_heads.box_head.fc2"] == 1000 * 1024**2


def test_stock_cascade_counts_three_box_heads():
    cfg = build_stock_config()
    cfg.merge_from_list(["MODEL.DEVICE", "cpu", "MODEL.ROI_HEADS.NAME", "CascadeROIHeads"])
    cfg.MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG = True
    with torch.device("meta"):
        cfg.MODEL.DEVICE = "meta"
        model = build_model(cfg).to_empty(device="cpu").eval()
    flops = count_cost(model, (64, 64)).flops
    assert sum_below(flops, "roi_heads.box_head") == 3 * 1000 * (7 * 7 * 256 + 1024) * 1024


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["JOINT", "CASCADE_WATERMASK", "ATSS", "UPERNET", "MASK2FORMER"])
def test_every_inference_layer_is_counted_and_model_is_unchanged(kind):
    model = instantiate(load_config(*getattr(tiny_configs, kind)).model).eval()
    inputs = [{"image": torch.rand(3, 64, 64) * 255}]
    cost = count_cost(model, (64, 64))

    executed_names = set()
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Conv2d | torch.nn.Linear):
            module.register_forward_hook(lambda *_, name=name: executed_names.add(name))
    with torch.no_grad():
        model(inputs)
    assert len(executed_names) > 10
    assert not [name for name in executed_names if cost.flops[name] <= 0]
    assert cost.parameters.total() == sum(parameter.numel() for parameter in model.parameters())
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["uiis/watermask_r50_1x"], "needs --config"),
        (["--config", "uiis/watermask_r50_1x", "--size", "0x5"], "from 1 to"),
        (["--config", "suim/mask2former_beitv2_uwa_b_80k", "--size", "800"], "image_size=512"),
    ],
)
def test_invalid_arguments_are_named(arguments, message):
    with pytest.raises(SystemExit, match=message):
        main(["analyze", "flops", *arguments])
