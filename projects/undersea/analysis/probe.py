"""Run a model on one image, and record its feature maps through forward hooks."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from difflib import get_close_matches
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from detectron2.modeling import GeneralizedRCNN
from torch import Tensor, nn

from vit_uwa import ViTUWA
from vit_uwa.high_frequency import extract_high_frequencies
from vit_uwa.tokens import Grid, to_maps

from ..checkpoint import load_model
from ..data.mappers import to_tensor
from ..errors import InputError
from ..model_zoo.metadata import deserialize_sizing
from ..modeling import Segmentor
from .flops import make_full_image_detections
from .sources import ModelSource

HIGH_PASS = "high-pass (HFCP)"
_BOX_COUNT = 2  # so that the output of a per-box layer is not mistaken for a map of the image


class InputGeometry(NamedTuple):
    """The height and width of a model's input, before and after padding."""

    size: Grid
    padded_size: Grid

    def crop_padding(self, feature_map: Tensor) -> Tensor:
        """Return the cells of ``feature_map`` (..., H, W) that are mostly within the image."""
        sides = zip(feature_map.shape[-2:], self.size, self.padded_size, strict=True)
        height, width = (max(round(cells * side / padded), 1) for cells, side, padded in sides)
        return feature_map[..., :height, :width]


class Probe:
    """A model in float32 on the CPU, with none of the folding that ``Predictor`` applies.

    Args:
        min_size: the short side of the input, if not the model's. A segmentor's input is also
            limited to one window.
    """

    def __init__(self, source: ModelSource, min_size: int | None = None) -> None:
        self.name = source.name
        self.model: Any
        self.model, info = load_model(source.weights, source.config)
        self.model.flip = False
        window_size = self.model.window_size if isinstance(self.model, Segmentor) else None
        self.sizing = deserialize_sizing(info.preprocessing).override_sizes(min_size, window_size)

    @torch.no_grad()
    def run_model(self, image: np.ndarray) -> InputGeometry:
        """Run the model on a BGR ``image``. An R-CNN's mask head runs on given boxes."""
        pixels = to_tensor(self.sizing.scale(image))  # RGB
        is_bgr = getattr(self.model, "input_format", None) == "BGR"
        inputs = [{"image": pixels.flip(0) if is_bgr else pixels}]
        size, shapes = inputs[0]["image"].shape, []
        backbone = self.model.backbone
        with backbone.register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape)):
            if isinstance(self.model, GeneralizedRCNN):
                boxes = make_full_image_detections(size[1:], _BOX_COUNT)
                self.model.inference(inputs, [boxes], do_postprocess=False)
            else:
                self.model(inputs)
        return InputGeometry((size[1], size[2]), (shapes[0][2], shapes[0][3]))

    def record_maps(self, image: np.ndarray, layers: Sequence[str] = ()) -> dict[str, Tensor]:
        """Return the output maps (C, H, W) of the modules ``layers``, by title, without padding.

        By default, these are ViT-UWA's high-pass image and the backbone's maps before any FPN.
        """
        modules = dict(self.model.named_modules())
        outputs: dict[str, dict[str, Tensor]] = {}

        def record_output(title: str, _: nn.Module, inputs: Sequence[Any], output: Any) -> None:
            maps = _iterate_maps(title, output, inputs)
            # A later in-place operation, such as a ReLU, would change the recorded values.
            outputs.setdefault(title, {name: values.clone() for name, values in maps})

        def record_high_pass(backbone: Any, inputs: Sequence[Tensor]) -> None:
            prior = extract_high_frequencies(inputs[0], backbone.high_pass, backbone.wrap_high_pass)
            outputs[HIGH_PASS] = {HIGH_PASS: prior[0]}

        with ExitStack() as stack:
            for name in layers:
                if name not in modules:
                    matches = get_close_matches(name, modules, cutoff=0)
                    raise InputError(
                        f"{self.name} has no module {name!r}; the closest are {', '.join(matches)}"
                    )
                hook = partial(record_output, name)
                stack.enter_context(modules[name].register_forward_hook(hook))
            if not layers:
                backbone = _get_bottom_up(self.model.backbone)
                stack.enter_context(backbone.register_forward_hook(partial(record_output, "")))
                if isinstance(backbone, ViTUWA) and backbone.high_pass is not None:
                    stack.enter_context(backbone.register_forward_pre_hook(record_high_pass))
            geometry = self.run_model(image)
        if missing := [name for name in layers if not outputs.get(name)]:
            raise InputError(
                f"the module {missing[0]} of {self.name} returns no map of the whole image: choose "
                "a convolution, a block, an injector or an extractor that precedes the boxes"
            )
        return {
            title: geometry.crop_padding(values)
            for name in layers or outputs
            for title, values in outputs[name].items()
        }


def _get_bottom_up(backbone: nn.Module) -> nn.Module:
    return getattr(backbone, "bottom_up", backbone)


def _iterate_maps(title: str, output: Any, inputs: Sequence[Any]) -> Iterator[tuple[str, Tensor]]:
    """Yield each map (C, H, W) in a module's ``output``, with ``title`` and the map's key."""
    if isinstance(output, Mapping | list | tuple):
        for key, item in output.items() if isinstance(output, Mapping) else enumerate(output):
            yield from _iterate_maps(f"{title}[{key}]" if title else str(key), item, inputs)
    elif isinstance(output, Tensor) and output.ndim == 4 and len(output) == 1:
        yield title, output[0]
    elif isinstance(output, Tensor) and output.ndim == 3 and len(output) == 1:
        maps = _unflatten_tokens(output, inputs)
        yield from _iterate_maps(title, maps[0] if len(maps) == 1 else maps, inputs)


def _unflatten_tokens(tokens: Tensor, inputs: Sequence[Any]) -> list[Tensor]:
    """Return ``tokens`` (1, N, C) as maps, on the grid or list of grids in ``inputs`` that fits."""
    for argument in inputs:
        grids = [argument] if isinstance(argument, tuple) else argument
        if isinstance(grids, list) and all(isinstance(grid, tuple) for grid in grids):
            class_token_count = tokens.shape[1] - sum(height * width for height, width in grids)
            if class_token_count in (0, 1):
                return to_maps(tokens[:, class_token_count:], grids)
    return []
