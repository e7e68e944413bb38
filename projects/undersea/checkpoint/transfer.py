"""Initialize a model from a pretrained backbone, or from a model with other layers or classes."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import torch
from detectron2.config import instantiate
from omegaconf import DictConfig
from safetensors.torch import load_file
from torch import nn

from ..config.loading import set_num_classes
from ..errors import InputError
from ..labels.class_names import match_classes
from ..model_zoo.hub import download_weights, is_hub_name
from .alignment import align_weights, count_matching_values
from .key_mapping import translate_key
from .weights import Weights, drop_ignored_keys, read_weights

# Weights are rejected if they match less than either fraction, counted in values.
_MIN_MODEL_FRACTION = 0.01
_MIN_SHARED_FRACTION = 0.1  # of the weights or of the model, whichever is smaller
_MAX_ROWS_PER_CLASS = 4  # box deltas. Layers with more, such as RetinaNet's, order rows by anchor


def read_initial_weights(source: str) -> Weights:
    """Read a file or a URL as :func:`read_weights` does, or a timm model on the hub."""
    if is_hub_name(source):
        return Weights(source, load_file(download_weights(source)))
    return read_weights(source)


def load_pretrained(model: nn.Module, name: str) -> str:
    """Load the hub model or the file ``name`` with :func:`load_matching_weights`."""
    return load_matching_weights(read_initial_weights(name), model)


def load_matching_weights(weights: Weights, model: nn.Module) -> str:
    """Load the tensors that fit ``model``, and return a report that lists the other keys."""
    state = model.state_dict()
    tensors, unexpected_keys = align_weights(weights, model)
    expected, actual = drop_ignored_keys(state), drop_ignored_keys(weights.tensors)
    matching = {key: value for key, value in tensors.items() if value.shape == state[key].shape}
    mismatches = {
        "missing": _group_keys([key for key in expected if key not in tensors], expected),
        "unexpected": _group_keys([key for key in unexpected_keys if key in actual], actual),
        "of another shape": [
            f"{key} is {tuple(tensor.shape)}, not {tuple(state[key].shape)}"
            for key, tensor in tensors.items()
            if key not in matching
        ],
    }
    listing = "".join(f"\n  {reason}: {key}" for reason, keys in mismatches.items() for key in keys)

    loaded_size = count_matching_values(tensors, state)
    model_size, source_size = (
        sum(tensor.numel() for tensor in values.values()) for values in (state, weights.tensors)
    )
    summary = f"{len(matching.keys() & expected)} of the model's {len(expected)} tensors"
    summary += f", with {loaded_size / model_size:.1%} of its values"
    if loaded_size < max(
        _MIN_MODEL_FRACTION * model_size, _MIN_SHARED_FRACTION * min(model_size, source_size)
    ):
        raise InputError(
            f"{weights.source} does not fit the model:{listing}\nIt matches only {summary}"
        )
    state.update(matching)
    model.load_state_dict(state)
    return f"Loaded {summary}, from {weights.source}{listing}"


def transfer_weights(
    weights: Weights, model: nn.Module, cfg: DictConfig, class_names: Sequence[str]
) -> None:
    """Load ``weights``, which may differ only in their classes, into the ``model`` of ``cfg``."""
    adapt_class_layers(weights, model, cfg, class_names).load_into(model)


def adapt_class_layers(
    weights: Weights, model: nn.Module, cfg: DictConfig, class_names: Sequence[str]
) -> Weights:
    """Return ``weights`` with class layers for the ``model`` of ``cfg``, and its ``class_names``.

    A class that ``weights`` also have gets its rows of the class layers. The rows of the other
    classes have the model's initial values.
    """
    source_names = weights.class_names or class_names
    if list(source_names) == list(class_names):
        return weights
    source_labels = match_classes(class_names, source_names)
    tensors, state = dict(weights.tensors), model.state_dict()
    for key, rows in _count_rows_per_class(state, cfg, len(class_names)).items():
        source_key = translate_key(key, weights.key_rules)
        source, target = tensors.get(source_key), state[key].clone()
        background_rows = len(target) - rows * len(class_names)  # which come last
        expected_shape = (rows * len(source_names) + background_rows, *target.shape[1:])
        if source is None or source.shape != expected_shape or rows > _MAX_ROWS_PER_CLASS:
            continue  # loading reports the mismatch
        target[rows * len(class_names) :] = source[rows * len(source_names) :]
        for label, source_label in enumerate(source_labels):
            if source_label is not None:
                target[label * rows :][:rows] = source[source_label * rows :][:rows]
        tensors[source_key] = target
    return replace(weights, tensors=tensors)


@torch.random.fork_rng(devices=[])
def _count_rows_per_class(
    state: dict[str, torch.Tensor], cfg: DictConfig, class_count: int
) -> dict[str, int]:
    """Return, by key, the rows that each class layer of ``state`` gains with one more class."""
    cfg = cfg.copy()  # all of it, or `${model.roi_heads.num_classes}` would read the original
    set_num_classes(cfg.model, class_count + 1)
    larger = instantiate(cfg.model).state_dict()  # not all constructors run on the meta device
    return {
        key: len(larger[key]) - len(tensor)
        for key, tensor in state.items()
        if larger[key].shape != tensor.shape
    }


def _group_keys(keys: Collection[str], all_keys: Iterable[str]) -> list[str]:
    """Return ``keys``, with ``module.*`` for each module that has no other key in ``all_keys``."""

    def list_prefixes(key: str) -> list[str]:
        return [key[: index + 1] for index, character in enumerate(key) if character == "."]

    shared = {prefix for key in set(all_keys).difference(keys) for prefix in list_prefixes(key)}
    groups = (
        next((f"{prefix}*" for prefix in list_prefixes(key) if prefix not in shared), key)
        for key in keys
    )
    return list(dict.fromkeys(groups))
