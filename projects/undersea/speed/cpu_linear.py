"""Linear layers without gradients, on oneDNN's matrix product."""

from typing import Any

import torch
from timm.layers import Mlp
from torch import Tensor, nn

_MIN_ROWS = 128  # at which oneDNN becomes faster than torch's default


class FastLinear(nn.Linear):
    """Keeps its weights in the layout and the precision that oneDNN computes in.

    torch dispatches float32 products to MKL, which is slower than oneDNN on an AMD processor, and
    under autocast it converts and rearranges frozen weights on every call.
    """

    _packed: tuple[object, Tensor, Tensor | None] | None = None

    def forward(self, x: Tensor, with_gelu: bool = False) -> Tensor:
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
        if not self._can_be_packed(x, dtype):
            x = super().forward(x)
            return nn.functional.gelu(x) if with_gelu else x
        # These are the operators that torch.compile uses. They have no public API.
        cache_key = dtype, self.weight.data_ptr(), self.weight._version
        if self._packed is None or self._packed[0] != cache_key:
            weight = torch.ops.mkldnn._reorder_linear_weight(self.weight.to(dtype), 1024)
            self._packed = cache_key, weight, None if self.bias is None else self.bias.to(dtype)
        activation: Any = ("gelu", [], "none") if with_gelu else ("none", [], "")
        return torch.ops.mkldnn._linear_pointwise(x.to(dtype), *self._packed[1:], *activation)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_packed": None}  # which cannot be copied

    def _can_be_packed(self, x: Tensor, dtype: torch.dtype) -> bool:
        if self.weight.requires_grad or (torch.is_grad_enabled() and x.requires_grad):
            return False
        if x.numel() < _MIN_ROWS * self.in_features or not torch.backends.mkldnn.is_available():
            return False
        if dtype == torch.bfloat16:
            return torch.ops.mkldnn._is_mkldnn_bf16_supported()
        return dtype == torch.float32


class FastMlp(Mlp):
    """timm's MLP, with its GELU fused into the first product."""

    def forward(self, x: Tensor) -> Tensor:
        is_exact_gelu = type(self.act) is nn.GELU and self.act.approximate == "none"
        if not (is_exact_gelu and isinstance(self.fc1, FastLinear)):
            return super().forward(x)
        return self.drop2(self.fc2(self.norm(self.drop1(self.fc1(x, with_gelu=True)))))
