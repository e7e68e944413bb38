import pytest
import torch
import torch.nn.functional as F
from detectron2.layers import ShapeSpec
from detectron2.structures import BitMasks, Boxes, Instances
from torch.utils._python_dispatch import TorchDispatchMode

from watermask import DSGAT, WaterMaskHead
from watermask.dsgat import GraphAttention, find_farthest_neighbours
from watermask.sampling import sample_boxes

SWITCHES = ["graph_attention", "fine_features", "boundary_merge", "boundary_loss"]


def make_head(**options):
    torch.manual_seed(0)
    return WaterMaskHead(ShapeSpec(channels=8), num_classes=3, channels=16, **options)


def run_head(head, counts=(2, 1), side=32):
    """Return the loss or the masks for images of ``side`` pixels, with ``counts`` boxes in each."""
    torch.manual_seed(1)
    images = []
    for count in counts:
        boxes = Boxes(torch.tensor([[2.0, 3, side - 4, side - 2]]).repeat(count, 1))
        labels, masks = torch.arange(count), torch.zeros(count, side, side)
        masks[:, : side // 2] = 1
        fields = {"proposal_boxes": boxes, "gt_classes": labels, "gt_masks": BitMasks(masks)}
        images.append(Instances((side, side), pred_boxes=boxes, pred_classes=labels, **fields))
    pooled = torch.randn(sum(counts), 8, 14, 14)
    finest = torch.randn(len(counts), 8, side // 4, side // 4)
    result = head(pooled, finest, images)
    if head.training:
        return sum(result.values())
    return torch.cat([image.pred_masks for image in result])


def test_farthest_neighbours_match_cdist():
    nodes = torch.randn(2, 700, 5)
    expected = torch.cdist(nodes.double(), nodes.double()).topk(11).indices
    assert find_farthest_neighbours(nodes, 11).sort().values.equal(expected.sort().values)
    with torch.autocast("cpu", torch.bfloat16):
        assert find_farthest_neighbours(nodes, 11).sort().values.equal(expected.sort().values)


def test_graph_attention_matches_dense_formulation():
    layer, nodes = GraphAttention(6, 4), torch.randn(30, 6)
    neighbours = find_farthest_neighbours(nodes[None], 5)[0]
    values = nodes @ layer.projection
    pairs = torch.cat(torch.broadcast_tensors(values[:, None], values[None]), dim=2)
    scores = F.leaky_relu(pairs @ layer.scorer, 0.2)[..., 0]
    edges = torch.zeros(30, 30, dtype=torch.bool).scatter(1, neighbours, True)
    expected = F.elu(scores.masked_fill(~edges, -torch.inf).softmax(1) @ values)
    torch.testing.assert_close(layer(nodes, neighbours), expected)


def test_dsgat_allocates_no_quadratic_tensor():
    class MaxTensorSize(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            self.size = max(self.size, result.numel() if torch.is_tensor(result) else 0)
            return result

    x = torch.randn(1, 4, 200, 336, requires_grad=True)
    with MaxTensorSize() as max_tensor:
        DSGAT(4, patch_size=2)(x).sum().backward()
    assert x.numel() <= max_tensor.size < (100 * 168) ** 2 / 50


@pytest.mark.parametrize("seed", range(5))
def test_sample_boxes_matches_grid_sample(seed):
    torch.manual_seed(seed)
    features, corners = torch.randn(1, 3, 9, 13), torch.rand(20, 2) * 80 - 20
    boxes = torch.cat([corners, corners + torch.rand(20, 2) * 40], dim=1)
    steps = (torch.arange(7) + 0.5) / 7
    x = (boxes[:, :1] + steps * (boxes[:, 2:3] - boxes[:, :1])) / 52
    y = (boxes[:, 1:2] + steps * (boxes[:, 3:] - boxes[:, 1:2])) / 36
    grid = torch.stack(torch.broadcast_tensors(x[:, None], y[:, :, None]), dim=-1) * 2 - 1
    expected = F.grid_sample(features.expand(20, -1, -1, -1), grid, align_corners=False)
    actual = sample_boxes(features, F.pad(boxes, (1, 0)), 7, stride=4)
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize("counts", [(0, 0), (0, 2), (2, 1)])
@pytest.mark.parametrize("switch", [None, *SWITCHES])
def test_all_parameters_get_finite_gradients(counts, switch):
    head = make_head(**({switch: False} if switch else {}))
    loss = run_head(head, counts)
    loss.backward()
    assert (loss > 0) == (sum(counts) > 0)
    assert all(parameter.grad.isfinite().all() for parameter in head.parameters())
    assert run_head(head.eval(), counts).shape == (sum(counts), 1, 56, 56)


@pytest.mark.parametrize(
    ("switch", "changes_loss", "changes_masks"),
    [
        ("graph_attention", True, True),
        ("fine_features", True, True),
        ("boundary_merge", False, True),
        ("boundary_loss", True, False),
    ],
)
def test_ablation_switch_changes_loss_or_masks(switch, changes_loss, changes_masks):
    full, ablated = make_head(), make_head(**{switch: False})
    shapes = {key: value.shape for key, value in ablated.state_dict().items()}
    common_state = {
        key: value for key, value in full.state_dict().items() if shapes.get(key) == value.shape
    }
    ablated.load_state_dict(common_state, strict=False)
    assert run_head(full).equal(run_head(ablated)) != changes_loss
    assert run_head(full.eval()).equal(run_head(ablated.eval())) != changes_masks


@pytest.mark.parametrize("side", [8, 12, 32])
def test_head_accepts_fewer_nodes_than_neighbours(side):
    head = make_head()
    assert run_head(head, side=side).isfinite()
    assert run_head(head.eval(), side=side).isfinite().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision_loss_is_close_to_float32(dtype):
    head = make_head()
    exact = run_head(head)
    with torch.autocast("cpu", dtype):
        loss = run_head(head)
    loss.backward()
    assert loss.dtype == torch.float32
    assert loss.item() == pytest.approx(exact.item(), rel=0.1)
    assert all(parameter.grad.isfinite().all() for parameter in head.parameters())


@pytest.mark.parametrize(("heads", "count"), [(1, 6_274_701), (2, 6_406_285)])
def test_parameter_count_matches_published_head(heads, count):
    head = WaterMaskHead(ShapeSpec(channels=256), num_classes=7, num_heads=heads)
    assert sum(parameter.numel() for parameter in head.parameters()) == count


def test_boundary_arguments_change_masks_and_loss():
    masks, loss = run_head(make_head().eval()), run_head(make_head())
    for options, changes_masks, changes_loss in [
        ({"inference_window": 3}, True, False),
        ({"training_window": 3}, False, True),
        ({"boundary_threshold": 0.4}, True, True),
    ]:
        assert run_head(make_head(**options).eval()).equal(masks) != changes_masks
        assert run_head(make_head(**options)).equal(loss) != changes_loss
    with pytest.raises(ValueError, match="got 4 and 9"):
        make_head(training_window=4)


def test_batch_without_boxes_reports_every_loss():
    class AreaHead(WaterMaskHead):
        def compute_losses(self, logits, *args):
            return super().compute_losses(logits, *args) | {"loss_area": logits.fine.mean()}

    head = AreaHead(ShapeSpec(channels=8), num_classes=3, channels=16)
    losses = head(torch.zeros(0, 8, 14, 14), torch.zeros(1, 8, 8, 8), [Instances((32, 32))])
    names = ["loss_mask", "loss_mask_middle", "loss_mask_fine", "loss_area"]
    assert losses == dict.fromkeys(names, 0)
