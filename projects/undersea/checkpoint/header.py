"""Convert between a ``ModelInfo`` and the JSON header of a model file or checkpoint."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig, OmegaConf
from torch import Tensor

from ..errors import InputError
from ..fileio.checksums import compute_array_checksum, verify_checksum
from ..labels.class_names import match_classes
from ..media.transforms import MAX_LONG_SIDE
from ..model_zoo.metadata import ModelInfo
from ..model_zoo.weight_encoding import HEADER_KEY
from .architecture import serialize_architecture
from .migration import migrate_contents
from .validation import validate_header

FORMAT_VERSION = 4
_SIZING_KEYS = "min_size", "max_size", "size_multiple", "scales", "antialias"


def describe_config(
    cfg: DictConfig, class_names: Sequence[str], class_ids: Sequence[int] = ()
) -> ModelInfo:
    """Return the metadata of the model of ``cfg``. The default ``class_ids`` count from 1."""
    header = {
        "class_names": list(class_names),
        "class_ids": list(class_ids or range(1, len(class_names) + 1)),
        "architecture": serialize_architecture(cfg.model),
        "preprocessing": _describe_preprocessing(cfg),
        "cover_classes": list(cfg.dataloader.get("cover_classes", ())),
        "species": [],
        "count_thresholds": [],
        "maxn_thresholds": [],
        "learnt": cfg.dataloader.get("learnt", ""),
        "perceptual_hashes": cfg.dataloader.get("perceptual_hashes", ""),
        "annotation_area": list(cfg.dataloader.get("annotation_area", ())),
        "source_short_side": cfg.dataloader.get("source_short_side", 0),
        "point_image_hashes": cfg.dataloader.get("point_image_hashes", ""),
    }
    return _from_header(header)


def update_header(info: ModelInfo, changes: Mapping[str, Any]) -> ModelInfo:
    """Return ``info`` with new values for header keys, and with its labels assigned again."""
    return _from_header({**_to_header(info), **changes})


def encode_header(info: ModelInfo, tensors: dict[str, Tensor]) -> str:
    """Return the header to store with ``tensors``, which includes their checksum."""
    checksum = _compute_checksum(tensors)
    return json.dumps({"format_version": FORMAT_VERSION, "sha256": checksum, **_to_header(info)})


def decode_header(entries: dict[str, Any], tensors: dict[str, Tensor], path: Path) -> ModelInfo:
    """Verify and parse the header in ``entries``. An older format is migrated in place."""
    with report_invalid_header(path):
        header = json.loads(entries[HEADER_KEY])
        if expected_checksum := header.get("sha256"):
            verify_checksum(_compute_checksum(tensors), expected_checksum, path)
        if (version := header["format_version"]) not in range(1, FORMAT_VERSION + 1):
            raise InputError(
                f"{path} is in format {version}, and this release reads up to "
                f"{FORMAT_VERSION}: upgrade undersea"
            )
        migrate_contents(header, tensors, entries)
        validate_header(header)
        info = _from_header(header)
        if unknown_keys := header.keys() - {"format_version", "sha256", *_to_header(info)}:
            raise ValueError(f"unknown keys {sorted(unknown_keys)}")
        return info


@contextmanager
def report_invalid_header(path: str | Path) -> Iterator[None]:
    """Convert the errors that a malformed header causes to an ``InputError``."""
    try:
        yield
    except InputError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} has a damaged description: {error}") from error


def _describe_preprocessing(cfg: DictConfig) -> dict[str, Any]:
    """Return the sizes of the test mapper, which may be ours or Detectron2's."""
    node = OmegaConf.select(cfg, "dataloader.test.mapper")
    mapper = serialize_architecture(node) if isinstance(node, DictConfig) else {}
    if "min_size" in mapper and "max_size" in mapper:
        return {key: value for key, value in mapper.items() if key in _SIZING_KEYS}
    resizes = (call for call in mapper.get("augmentations", ()) if "short_edge_length" in call)
    resize = next(resizes, {"short_edge_length": 800, "max_size": 1333})  # Detectron2's defaults
    return {
        "min_size": int(np.max(resize["short_edge_length"])),
        "max_size": resize.get("max_size", MAX_LONG_SIDE),
        "antialias": True,  # the closest to Pillow's filter
    }


def _to_header(info: ModelInfo) -> dict[str, Any]:
    return {
        "class_names": info.class_names,
        "class_ids": info.class_ids[: len(info.class_names)],
        "architecture": info.architecture,
        "preprocessing": info.preprocessing,
        "cover_classes": info.cover_class_names,
        "species": info.species_names,
        "count_thresholds": info.count_thresholds,
        "maxn_thresholds": info.maxn_thresholds,
        "learnt": info.training_image_hashes,
        "perceptual_hashes": info.perceptual_hashes,
        "annotation_area": info.annotation_area,
        "source_short_side": info.source_short_side,
        "point_image_hashes": info.point_image_hashes,
    }


def _from_header(header: Mapping[str, Any]) -> ModelInfo:
    """Assign labels to the classes that a header lists by name."""
    class_names, class_ids, species = header["class_names"], header["class_ids"], header["species"]
    cover_head = header["architecture"].get("cover_head") or {}
    classes = [*class_names, *cover_head.get("other_classes", ())]
    labels = (
        [*match_classes(species, classes), *match_classes(["fish"], classes)] if species else []
    )
    if labels and labels[-1] is None:
        raise ValueError(f"it has species, but none of its classes {classes} is fish")
    classes += [name for name, label in zip(species, labels, strict=False) if label is None]
    unused_ids = (class_id for class_id in count(len(class_ids) + 1) if class_id not in class_ids)
    cover_labels = match_classes(header["cover_classes"], class_names)
    return ModelInfo(
        name="",
        digest="",
        classes=classes,
        class_ids=[*class_ids, *islice(unused_ids, len(classes) - len(class_ids))],
        object_classes=len(class_names),
        cover_classes=sorted(label for label in cover_labels if label is not None),
        short_side=header["preprocessing"]["min_size"],
        species=[
            classes.index(species[index]) if label is None else label
            for index, label in enumerate(labels)
        ],
        count_thresholds=header["count_thresholds"],
        maxn_thresholds=header["maxn_thresholds"],
        architecture=header["architecture"],
        preprocessing=header["preprocessing"],
        training_image_hashes=header["learnt"],
        perceptual_hashes=header["perceptual_hashes"],
        annotation_area=header["annotation_area"],
        source_short_side=header["source_short_side"],
        point_image_hashes=header["point_image_hashes"],
    )


def _compute_checksum(tensors: dict[str, Tensor]) -> str:
    arrays = {
        key: tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()
        for key, tensor in tensors.items()
    }
    return compute_array_checksum(arrays)
