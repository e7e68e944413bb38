"""RoIAlign as a weighted gather, which is much faster on a CPU than torchvision's kernel.

That kernel runs on one thread, a channel at a time. But each bin is just a weighted sum of the
few cells under it, with weights that are a product of one for the row and one for the column.

Shapes: R boxes, M×M bins per box, T cells that a bin may touch along an axis.
"""

import torch
import torch.nn.functional as F
from detectron2.modeling.poolers import assign_boxes_to_levels, convert_boxes_to_pooler_format
from detectron2.structures import Boxes
from torch import Tensor

from ..modeling import RoIAlignPooler


class GatherPooler(RoIAlignPooler):
    def forward(self, x: list[Tensor], box_lists: list[Boxes]) -> Tensor:
        size, channels = self.output_size[0], x[0].shape[1]
        rois = convert_boxes_to_pooler_format(box_lists)
        if len(rois) == 0:
            return super().forward(x, box_lists)
        levels = assign_boxes_to_levels(
            box_lists, self.min_level, self.max_level, self.canonical_box_size, self.canonical_level
        )

        # One table, with a row for each cell of each image of each level.
        maps = [level.permute(0, 2, 3, 1).reshape(-1, channels) for level in x]
        starts = torch.tensor([0, *map(len, maps)]).cumsum(0)[levels]
        heights, widths = torch.tensor([level.shape[2:] for level in x])[levels].T
        starts += rois[:, 0].long() * heights * widths

        x1, y1, x2, y2 = rois[:, 1:].T / 2 ** (levels + self.min_level)
        tops, row_weights = compute_bin_weights(y1, y2, heights, size)
        lefts, column_weights = compute_bin_weights(x1, x2, widths, size)
        corners = (starts[:, None] + tops * widths[:, None])[:, :, None] + lefts[:, None]
        cells, weights, offsets = _make_bags(corners, widths, row_weights, column_weights)

        table = torch.cat(maps).float()
        bins = F.embedding_bag(cells, table, offsets, mode="sum", per_sample_weights=weights)
        return bins.view(-1, size, size, channels).permute(0, 3, 1, 2)


def compute_bin_weights(
    start: Tensor, end: Tensor, length: Tensor, size: int
) -> tuple[Tensor, Tensor]:
    """Return each bin's first cell (R, M) along one axis, and its weights (R, M, T) from there.

    Args:
        start, end: (R,) the boxes' edges, in cells.
        length: (R,) how many cells the axis has.
    """
    start, length = (start - 0.5)[:, None, None], length[:, None, None]
    step = ((end - 0.5)[:, None, None] - start) / size
    sample_counts = step.ceil()  # in each bin
    sample_indices = torch.arange(max(int(sample_counts.max()), 1))
    bin_starts = start + torch.arange(size)[:, None] * step
    points = bin_starts + (sample_indices + 0.5) * step / sample_counts.clamp(min=1)

    # As in RoIAlign, a point within a cell of the map reads its edge, and one beyond reads zero.
    is_valid = (sample_indices < sample_counts) & (points >= -1) & (points <= length)
    sample_weights = is_valid / sample_counts.clamp(min=1)
    points = points.clamp(min=0).minimum(length - 1)
    cells = points.long()
    fractions = points - cells
    first = cells[..., :1]
    cells = (cells - first).clamp(0, len(sample_indices))

    weights = points.new_zeros(len(points), size, len(sample_indices) + 2)
    weights.scatter_add_(2, cells, sample_weights * (1 - fractions))
    weights.scatter_add_(2, cells + 1, sample_weights * fractions)
    return first[..., 0], weights


def _make_bags(
    corners: Tensor, widths: Tensor, row_weights: Tensor, column_weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the cells, weights and offsets of ``embedding_bag`` for the bins at ``corners``."""
    size = corners.shape[1]
    # First a line for each row of cells of each bin...
    box, i, j, row = (row_weights != 0)[:, :, None].expand(-1, -1, size, -1).nonzero().T
    line_starts = corners[box, i, j] + row * widths[box]
    # ...then the cells along each line.
    line_weights = column_weights[box, j] * row_weights[box, i, row, None]
    line, column = line_weights.nonzero().T
    counts = ((box * size + i) * size + j)[line].bincount(minlength=corners.numel())
    return line_starts[line] + column, line_weights[line, column], counts.cumsum(0) - counts
