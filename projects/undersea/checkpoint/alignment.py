"""Map the keys of weights from any source to the keys of a model, to initialize training."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from detectron2.modeling import ResNet
from torch import Tensor, nn

from vit_uwa import ViT

from .key_mapping import RESNET_RULES, Rules, translate_key
from .weights import Weights

State = dict[str, Tensor]

# From timm's keys to those of its `features_only` models, and to those of the original Swin.
_TIMM_VARIANTS: list[Rules] = [
    [(r"^(\w+)\.(\d+)\.", r"\1_\2.")],
    [(r"^layers\.(\d+)\.downsample", lambda m: f"layers.{int(m[1]) - 1}.downsample")],
]


class Alignment(NamedTuple):
    tensors: State  # by the model's keys. Their shapes may differ from the model's
    unexpected_keys: list[str]


def align_weights(weights: Weights, model: nn.Module) -> Alignment:
    """Return the mapping under which the most parameters of ``weights`` fit ``model``."""
    state = model.state_dict()
    candidates = (
        Alignment(
            {key: tensors[source] for key, source in sources.items() if source in tensors},
            sorted(tensors.keys() - set(sources.values())),
        )
        for tensors, sources in _iterate_key_maps(weights, model, state)
    )
    return max(candidates, key=lambda candidate: count_matching_values(candidate.tensors, state))


def count_matching_values(tensors: State, state: State) -> int:
    """Return the total size of those ``tensors`` that have the same shape in ``state``."""
    return sum(value.numel() for key, value in tensors.items() if value.shape == state[key].shape)


def _iterate_key_maps(
    weights: Weights, model: nn.Module, state: State
) -> Iterator[tuple[State, dict[str, str]]]:
    """Yield source tensors, with the source key for each model key. The first wins a tie."""
    tensors = weights.tensors
    yield tensors, {key: translate_key(key, weights.key_rules) for key in state}
    for name, module in model.named_modules():
        prefix = f"{name}." if name else ""
        if isinstance(module, ResNet):
            keys = module.state_dict()
            yield tensors, {prefix + key: translate_key(key, RESNET_RULES) for key in keys}
        elif isinstance(module, ViT) and "blocks.0.norm1.weight" in tensors:
            keys = module.state_dict()
            yield module.convert_timm_weights(tensors), {prefix + key: key for key in keys}
    for rules in ((), *_TIMM_VARIANTS):
        renamed = {translate_key(key, rules): tensor for key, tensor in tensors.items()}
        yield renamed, _match_prefixes(renamed, state)


def _match_prefixes(tensors: State, state: State) -> dict[str, str]:
    """Return the source key for each model key, under the best replacement of one prefix.

    Detectron2 matches each key's suffix separately, and fails if one is ambiguous.
    """
    prefixes_by_suffix = defaultdict(list)
    for key, tensor in state.items():
        for prefix, suffix in _split_key(key):
            prefixes_by_suffix[suffix, tensor.shape].append(prefix)
    sizes = Counter({("", ""): 0})
    for key, tensor in tensors.items():
        for source_prefix, suffix in _split_key(key):
            for prefix in prefixes_by_suffix.get((suffix, tensor.shape), ()):
                sizes[source_prefix, prefix] += tensor.numel()
    source_prefix, prefix = max(sizes, key=lambda pair: (sizes[pair], -len("".join(pair))))
    return {
        key: source_prefix + key.removeprefix(prefix) if key.startswith(prefix) else key
        for key in state
    }


def _split_key(key: str) -> Iterator[tuple[str, str]]:
    """Yield each split of ``key`` into a path of modules without an index, and the rest."""
    yield "", key
    for name in re.finditer(r"[^.]+\.", key):
        if name[0][:-1].isdigit():
            return
        yield key[: name.end()], key[name.end() :]
