"""Reject a model file whose header is inconsistent, or would exhaust time or memory."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ..geometry import AnnotationArea
from ..media.duplicates import decode_hashes
from ..model_zoo.metadata import deserialize_sizing

# Limits, by key, on sizes that cost time or memory without adding tensors to the file.
_LIMITS = {
    re.compile(r"depth|stages|layers|convs|heads|extractors|injectors|output_size|pool_sizes"): 256,
    re.compile(r"window_size|window_stride|neighbours|queries"): 4096,
    re.compile(""): 1_000_000,
}
_MAX_LIST_LENGTH = 256
_TEST_IMAGE_SHAPE = 3, 64, 64


def validate_header(header: dict[str, Any]) -> None:
    """Raise a ``ValueError`` that names the first invalid entry of ``header``."""
    class_names, species, architecture = (
        header[key] for key in ("class_names", "species", "architecture")
    )
    for value in (*class_names, *header["cover_classes"], *species, header["learnt"]):
        if not isinstance(value, str):
            raise ValueError(f"expected a string for a class name or hash, got {value!r}")
    if len(header["class_ids"]) != len(class_names):
        raise ValueError(f"it has {len(header['class_ids'])} ids for {len(class_names)} classes")
    for key in ("count_thresholds", "maxn_thresholds"):
        values = header[key]
        if len(values) not in (0, len(class_names)) or not all(0 < value < 1 for value in values):
            raise ValueError(f"{key} is {values}, expected one value in (0, 1) for each class")
    decode_hashes(header["perceptual_hashes"])
    decode_hashes(header["point_image_hashes"])
    if header["annotation_area"]:
        AnnotationArea.parse(header["annotation_area"])
    if header["source_short_side"] not in range(10**6):
        raise ValueError(f"source_short_side is {header['source_short_side']!r}, expected pixels")
    deserialize_sizing(header["preprocessing"])
    heads = {key: node for key, node in architecture.items() if key != "backbone"}
    class_count = next(_find_values(heads, "num_classes"), len(class_names))
    if class_count != len(class_names):
        raise ValueError(f"it names {len(class_names)} classes, but predicts {class_count}")
    if (species_count := next(_find_values(architecture, "num_species"), 0)) != len(species):
        raise ValueError(f"it names {len(species)} species, but predicts {species_count}")


def validate_forward_pass(model: nn.Module, architecture: dict[str, Any]) -> None:
    """Raise whatever ``model`` would raise on its first image."""
    features = set(model.get_submodule("backbone").output_shape())  # type: ignore[operator]
    heads = {key: node for key, node in architecture.items() if key != "backbone"}
    for key in ("in_features", "box_in_features", "mask_in_features"):
        required = {name for names in _find_values(heads, key) for name in names or ()}
        if missing := sorted(required - features):
            raise ValueError(f"{key} names {missing}, but the backbone outputs {sorted(features)}")
    with torch.no_grad():
        model([{"image": torch.zeros(_TEST_IMAGE_SHAPE, dtype=torch.uint8)}])


def validate_sizes(node: Any, key: str = "architecture") -> None:
    """Raise for a number or a list that is far larger than in any real model."""
    if isinstance(node, dict):
        for name, value in node.items():
            validate_sizes(value, name)
    elif isinstance(node, list):
        if len(node) > _MAX_LIST_LENGTH:
            raise ValueError(f"{key} has {len(node)} items, and the limit is {_MAX_LIST_LENGTH}")
        for item in node:
            validate_sizes(item, key)
    elif isinstance(node, int | float):
        limit = next(limit for pattern, limit in _LIMITS.items() if pattern.search(key))
        if not abs(node) <= limit:
            raise ValueError(f"{key} is {node}, and the limit is {limit}")


def _find_values(node: Any, key: str) -> Iterator[Any]:
    """Yield every value of ``key`` in an architecture, parents first."""
    if isinstance(node, dict) and key in node:
        yield node[key]
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _find_values(child, key)
