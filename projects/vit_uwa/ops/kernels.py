"""Call the compiled kernels through their C interface."""

import ctypes
from pathlib import Path

import torch
from torch import Tensor

# These and the two structures mirror csrc/problem.h.
MAX_LEVELS = 32
MAX_INDEX = 1 << 30
DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class _Level(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int) for name in ("height", "width", "start")]


class _Problem(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_void_p) for name in ("value", "locations", "weights", "output")),
        *(
            (f"grad_{name}", ctypes.c_void_p)
            for name in ("output", "value", "locations", "weights")
        ),
        *((name, ctypes.c_void_p) for name in ("lists", "entries")),
        *((name, ctypes.c_int) for name in ("dtype", "batch", "cells", "heads", "channels")),
        *((name, ctypes.c_int) for name in ("queries", "levels", "points")),
        ("level", _Level * MAX_LEVELS),
    ]


def supports_inputs(value: Tensor, weights: Tensor) -> bool:
    """Return whether the kernels support this dtype and these sizes."""
    return (
        value.dtype in DTYPES
        and weights.shape[3] <= MAX_LEVELS
        and max(value.shape[1:].numel(), value.shape[:3].numel(), weights.numel()) < MAX_INDEX
    )


class Kernels:
    """A compiled library for the current device, with the same interface as `portable`."""

    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path))
        self._call("probe")

    def forward(
        self, value: Tensor, shapes: list[int], locations: Tensor, weights: Tensor
    ) -> Tensor:
        output = value.new_empty(*weights.shape[:2], value.shape[2:].numel())
        self._launch("forward", shapes, value, locations=locations, weights=weights, output=output)
        return output

    def backward(
        self,
        grad_output: Tensor,
        value: Tensor,
        shapes: list[int],
        locations: Tensor,
        weights: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        grad_value = torch.zeros_like(value, dtype=torch.float32)
        grad_locations, grad_weights = torch.empty_like(locations), torch.empty_like(weights)
        self._launch(
            "backward",
            shapes,
            value,
            locations=locations,
            weights=weights,
            grad_output=grad_output,
            grad_value=grad_value,
            grad_locations=grad_locations,
            grad_weights=grad_weights,
            lists=value.new_zeros(value.shape[:3], dtype=torch.int32),
            entries=weights.new_empty(*weights.shape, 4),
        )
        return grad_value.to(value.dtype), grad_locations, grad_weights

    def _launch(self, name: str, shapes: list[int], value: Tensor, **tensors: Tensor) -> None:
        pointers = {key: tensor.data_ptr() for key, tensor in tensors.items()}
        problem = _Problem(value.data_ptr(), **pointers)
        problem.dtype = DTYPES.index(value.dtype)
        problem.batch, problem.cells, problem.heads, problem.channels = value.shape
        _, problem.queries, _, problem.levels, problem.points = tensors["weights"].shape
        start = 0
        for index, (height, width) in enumerate(zip(shapes[::2], shapes[1::2], strict=True)):
            problem.level[index] = height, width, start
            start += height * width
        with torch.cuda.device_of(value):
            stream = torch.cuda.current_stream().cuda_stream if value.is_cuda else None
            self._call(name, ctypes.byref(problem), ctypes.c_void_p(stream))

    def _call(self, name: str, *arguments: object) -> None:
        function = getattr(self._library, f"deform_attn_{name}")
        function.restype = ctypes.c_char_p
        if error := function(*arguments):
            raise RuntimeError(f"ms_deform_attn {name} failed: {error.decode()}")
