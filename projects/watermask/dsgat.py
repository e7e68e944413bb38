"""The difference similarity graph attention module (DSGAT, Eq. 1-2).

Water degrades detail, so each patch aggregates features from the *least* similar patches.

Shapes: B images, N nodes per image, K neighbours per node, C channels.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Rows in a block of the N×N distance matrix, which is never materialized. On a CPU, a block
# should fit in the cache.
_CPU_BLOCK_ROWS, _GPU_BLOCK_ROWS = 256, 2048


@torch.no_grad()
def find_farthest_neighbours(nodes: Tensor, k: int) -> Tensor:
    """Return the indices (B, N, K) of the ``k`` nodes farthest from each of ``nodes`` (B, N, C).

    An image with fewer than ``k`` nodes uses them all.
    """
    nodes = nodes.float()
    k = torch.sym_min(k, int(nodes.shape[1]) if torch.jit.is_tracing() else nodes.shape[1])
    # An exported graph cannot loop over a number of blocks that depends on the image's size.
    is_exporting = torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()
    block_rows = _CPU_BLOCK_ROWS if nodes.is_cpu else _GPU_BLOCK_ROWS
    row_blocks = [nodes] if is_exporting else nodes.split(block_rows, dim=1)
    norms = nodes.square().sum(-1).unsqueeze(1)
    with torch.autocast(nodes.device.type, enabled=False):
        # |a - b|² = |a|² + |b|² - 2ab, and |a|² does not change the order within a's row.
        indices = [
            torch.baddbmm(norms, rows, nodes.mT, alpha=-2).topk(k, sorted=False).indices
            for rows in row_blocks
        ]
    return torch.cat(indices, dim=1)


class GraphAttention(nn.Module):
    """One attention head over a fixed number of neighbours."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.projection = nn.Parameter(torch.empty(in_channels, out_channels))  # W
        self.scorer = nn.Parameter(torch.empty(2 * out_channels, 1))  # a
        for parameter in self.parameters():
            nn.init.xavier_uniform_(parameter, gain=1.414)

    def forward(self, nodes: Tensor, neighbours: Tensor) -> Tensor:
        """Aggregate ``nodes`` (N, C) over ``neighbours`` (N, K), which are indices into them."""
        values = nodes @ self.projection
        node_scores, neighbour_scores = (values @ self.scorer.view(2, -1).T).float().unbind(1)
        weights = F.leaky_relu(node_scores[:, None] + neighbour_scores[neighbours], 0.2).softmax(1)
        # A weighted gather that never materializes the (N, K, C) tensor.
        sums = F.embedding_bag(neighbours, values.float(), mode="sum", per_sample_weights=weights)
        return F.elu(sums)


class DSGAT(nn.Module):
    """Adds a residual to a feature map: two layers of graph attention over its patches.

    Args:
        channels: the number of input and output channels.
        patch_size: the side of a node in cells of the map (the paper's s).
        num_neighbours: how many nodes each node attends to (the paper's k).
        num_heads: attention heads in the first layer. The second has one.
    """

    def __init__(
        self, channels: int, patch_size: int = 3, num_neighbours: int = 11, num_heads: int = 1
    ) -> None:
        super().__init__()
        self.num_neighbours = num_neighbours
        self.to_nodes = nn.Conv2d(channels, channels, patch_size, stride=patch_size)
        self.heads = nn.ModuleList(GraphAttention(channels, channels) for _ in range(num_heads))
        self.output = GraphAttention(channels * num_heads, channels)
        self.to_map = nn.ConvTranspose2d(channels, channels, patch_size, stride=patch_size)

    def forward(self, x: Tensor) -> Tensor:
        if min(x.shape[2:]) < self.to_nodes.stride[0]:
            return x.relu()  # too small for a single node
        grid = self.attend(self.to_nodes(x).relu_())
        residual = F.interpolate(
            self.to_map(grid), x.shape[2:], mode="bilinear", align_corners=True
        )
        return residual.add_(x).relu_()

    def attend(self, grid: Tensor) -> Tensor:
        """Run both attention layers on a (B, C, rows, columns) grid of nodes."""
        batch_size, _, rows, columns = grid.shape
        nodes = grid.flatten(2).mT
        neighbours = find_farthest_neighbours(nodes, self.num_neighbours)

        # The batch becomes one graph, with no edge between images.
        node_offsets = torch.arange(batch_size, device=grid.device) * (rows * columns)
        neighbours = (neighbours + node_offsets[:, None, None]).flatten(0, 1)
        nodes = nodes.flatten(0, 1)

        nodes = torch.cat([head(nodes, neighbours) for head in self.heads], dim=1)
        nodes = self.output(nodes, neighbours)
        return nodes.view(batch_size, rows, columns, -1).permute(0, 3, 1, 2)
