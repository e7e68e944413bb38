"""Species classification by similarity to a few examples of each species.

Shapes: N crops, E examples, S species, C channels of the ViT.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vit_uwa import DINOv2

_PATCH_WEIGHT_STD = 0.21  # of the Gaussian weights on the patches, as a fraction of a crop's side
_KERNEL_SHARPNESS = 2.0  # of the kernel


class SpeciesHead(nn.Module):
    """Kernel ridge regression on a frozen ViT's tokens. It is fitted in closed form.

    Far from all examples every score tends to zero, so an unknown species is rejected.

    Attributes:
        examples: (E, 2C), from :func:`embed_crops`.
        weights: (E, S).
        least_score: the minimum score at which a species is assigned.
    """

    examples: Tensor
    weights: Tensor
    least_score: Tensor

    def __init__(self, num_examples: int, num_species: int, channels: int) -> None:
        super().__init__()
        self.register_buffer("examples", torch.zeros(num_examples, channels))
        self.register_buffer("weights", torch.zeros(num_examples, num_species))
        self.register_buffer("least_score", torch.zeros(1))

    def forward(self, features: Tensor) -> Tensor:
        """Return scores (N, S + 1). The argmax is the species; the last column means unknown."""
        with torch.autocast(features.device.type, enabled=False):  # large weights cancel out
            scores = compute_kernel_similarity(features, self.examples) @ self.weights
        return torch.cat([scores, self.least_score.expand(scores.shape[0], 1)], dim=1)


def compute_kernel_similarity(first: Tensor, second: Tensor) -> Tensor:
    """Return the Gaussian kernel between unit vectors."""
    return torch.exp(_KERNEL_SHARPNESS * (first @ second.T - 1))


def embed_crops(vit: DINOv2, crops: Tensor) -> Tensor:
    """Return a unit vector (N, 2C) for each normalised, square crop.

    It concatenates the class token with a centre-weighted mean of the patch tokens.
    """
    side = crops.shape[-1] // vit.patch_size
    tokens = vit.embed(crops, None, (side, side))
    for block in vit.blocks:
        tokens = block(tokens, (side, side))
    tokens = F.layer_norm(tokens.float(), [vit.width])

    offsets = (torch.arange(side, device=crops.device) + 0.5) / side - 0.5
    squared_distances = offsets[:, None] ** 2 + offsets**2
    weights = torch.exp(-squared_distances / (2 * _PATCH_WEIGHT_STD**2)).view(-1, 1)
    embeddings = tokens[:, 0], (weights * tokens[:, 1:]).sum(1)
    return torch.cat([F.normalize(embedding, dim=1) for embedding in embeddings], dim=1) / 2**0.5
