"""Upgrade the contents of model files and checkpoints that have an older format."""

import json
import re
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from ..errors import InputError
from ..fileio.checksums import compute_file_sha256
from ..model_zoo.hub import download_weights


def migrate_contents(
    header: dict[str, Any], tensors: dict[str, Tensor], entries: dict[str, Any]
) -> None:
    """Add, in place, what an older format lacks.

    Args:
        entries: the metadata of a model file, or the top-level dict of a checkpoint.
    """
    if header["format_version"] == 1:
        header["class_ids"] = list(range(1, len(header["class_names"]) + 1))
        if best_score := entries.get("trainer", {}).get("hooks", {}).get("BestScore"):
            best_score.update({"step": None, "scores": {}} | best_score)
    # Format 2 has no checksum, and no keys after `preprocessing`.
    for key in ("cover_classes", "species", "count_thresholds", "maxn_thresholds"):
        header.setdefault(key, [])
    header.setdefault("learnt", "")
    # Format 3 has no perceptual hashes, and may omit tensors that are in a timm model on the hub.
    header.setdefault("perceptual_hashes", "")
    header.setdefault("annotation_area", [])
    header.setdefault("source_short_side", 0)
    header.setdefault("point_image_hashes", "")
    if reference := entries.get("undersea.borrowed"):
        tensors |= _download_external_tensors(json.loads(reference))


def _download_external_tensors(reference: dict[str, Any]) -> dict[str, Tensor]:
    name, revision = reference["name"], reference["revision"]
    if not re.fullmatch(r"timm/[\w.-]+@[0-9a-f]{40}", f"{name}@{revision}"):
        raise ValueError(f"{name!r} at {revision!r} is not one of timm's models")
    path = download_weights(name, revision)
    if compute_file_sha256(path) != reference["sha256"]:
        raise InputError(
            f"{path.resolve()} is not the {name} that this model was trained on: "
            "delete it to download it again"
        )
    tensors = load_file(path)
    return {reference["prefix"] + key: tensors[key] for key in reference["keys"]}
