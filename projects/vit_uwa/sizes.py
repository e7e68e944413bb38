"""The paper's four sizes, as arguments of the ViT and of the adapter around it."""

from typing import Any, NamedTuple


class SizeArguments(NamedTuple):
    vit: dict[str, Any]
    adapter: dict[str, Any]


def _make_size(
    width: int, depth: int, drop_path: float, heads: int, value_ratio: float
) -> SizeArguments:
    return SizeArguments(
        vit={"width": width, "depth": depth, "num_heads": width // 64, "drop_path": drop_path},
        adapter={"num_heads": heads, "value_ratio": value_ratio, "drop_path": drop_path},
    )


SIZES = {
    "T": _make_size(width=192, depth=12, drop_path=0.1, heads=6, value_ratio=1.0),
    "S": _make_size(width=384, depth=12, drop_path=0.2, heads=6, value_ratio=1.0),
    "B": _make_size(width=768, depth=12, drop_path=0.3, heads=12, value_ratio=0.5),
    "L": _make_size(width=1024, depth=24, drop_path=0.4, heads=16, value_ratio=0.5),
}
SIZES["L"].vit["pretrained_grid"] = 24  # its pretrained weights were fine-tuned at 384 pixels
