"""Capture and replay of CUDA graphs, for work that is limited by kernel launch overhead."""

import gc
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

_CALLS_BEFORE_CAPTURE = 2  # so that rare input sizes get no graph
_MAX_GRAPHS = 16
_CAPTURE_LOCK = threading.Lock()  # a capture synchronizes the device, which invalidates another


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    result: Any


class Replay:
    """Runs one function, and replays it as a CUDA graph for the first few recurring input sizes.

    Its arguments are tensors and hashable constants, or containers of them. It must not
    synchronize with the device, and any other tensor that it reads may change only in place.
    After a failed capture, it warns once and captures no more graphs.

    Args:
        copy: if false, a result is valid only until the next call.
    """

    def __init__(self, copy: bool = True) -> None:
        self._copy = copy
        self._call_counts: Counter[Hashable] = Counter()
        self._graphs: dict[Hashable, _Graph] = {}
        self._has_failed = False
        self._lock = threading.Lock()
        self._stream: torch.cuda.Stream | None = None
        self._completion_event: Any = None

    def __len__(self) -> int:
        return len(self._graphs)

    def __reduce__(self) -> tuple[type, tuple[bool]]:
        return type(self), (self._copy,)  # a graph belongs to the tensors that it captured

    def __call__(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return ``function(*arguments)``, from a graph if there is one."""
        result = self.try_replay(function, *arguments, replay_first_call=False)
        return function(*arguments) if result is None else result

    def try_replay(
        self, function: Callable[..., Any], *arguments: Any, replay_first_call: bool = True
    ) -> Any:
        """Return the result from a graph, or ``None`` if these arguments get no graph.

        Args:
            replay_first_call: if false, a new graph is not replayed. The result is then that of
                the eager call before the capture, so that its side effects happen once.
        """
        tensors = _get_tensors(arguments)
        if not tensors[0].is_cuda or torch.cuda.is_current_stream_capturing():
            return None
        with self._lock, torch.cuda.device_of(tensors[0]):
            if (key := _get_signature(arguments)) not in self._graphs:
                if self._has_failed or len(self) == _MAX_GRAPHS:
                    return None
                self._call_counts[key] += 1
                if self._call_counts[key] <= _CALLS_BEFORE_CAPTURE or not _has_free_memory():
                    return None
                # cuBLAS and cuDNN need a call on the thread and the stream that then capture.
                with self._use_capture_stream():
                    result = function(*arguments)
                try:
                    self._graphs[key] = self._capture(function, arguments)
                except RuntimeError as error:  # such as a synchronization, or out of memory
                    self._has_failed = True
                    warn_of_fallback(describe_error(error))
                if self._has_failed or not replay_first_call:
                    return result
            return self._replay(self._graphs[key], tensors)

    def _capture(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> _Graph:
        arguments = tree_map_only(Tensor, torch.clone, arguments)
        # One graph runs at a time, so they all use one memory pool.
        pool = next((captured.graph.pool() for captured in self._graphs.values()), None)
        graph, pool = torch.cuda.CUDAGraph(), pool or torch.cuda.graph_pool_handle()
        with (
            _CAPTURE_LOCK,
            _disable_gc(),
            _recover_from_failed_capture(pool),
            torch.cuda.graph(graph, pool, self._stream, "thread_local"),
        ):
            result = function(*arguments)
        return _Graph(graph, _get_tensors(arguments), result)

    def _replay(self, captured: _Graph, tensors: list[Tensor]) -> Any:
        stream = torch.cuda.current_stream()
        if self._completion_event is not None:  # the previous caller may have used another stream
            stream.wait_event(self._completion_event)
        torch._foreach_copy_(captured.inputs, tensors)
        captured.graph.replay()
        result = captured.result
        if self._copy:
            result = tree_map_only(Tensor, torch.clone, result)
        self._completion_event = stream.record_event()
        return result

    @contextmanager
    def _use_capture_stream(self) -> Iterator[None]:
        self._stream = self._stream or torch.cuda.Stream()
        caller_stream = torch.cuda.current_stream()
        self._stream.wait_stream(caller_stream)
        try:
            with self._stream:
                yield
        finally:
            caller_stream.wait_stream(self._stream)


def describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def warn_of_fallback(cause: str) -> None:
    warnings.warn(
        f"This model runs without its CUDA graph, and so more slowly, because of this: {cause}",
        stacklevel=1,
    )


@contextmanager
def _recover_from_failed_capture(pool: Any) -> Iterator[None]:
    """On an error, reset the stream, allocator and generator, which torch leaves capturing."""
    try:
        with torch.cuda.stream(torch.cuda.current_stream()):
            yield
    except Exception:
        with suppress(RuntimeError):  # if the capture stayed valid, torch has ended it
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
            torch._C._cuda_releasePool(torch.cuda.current_device(), pool)
        # Until a capture completes, every random operation on this device raises.
        with torch.cuda.graph(torch.cuda.CUDAGraph(), None, torch.cuda.Stream(), "thread_local"):
            torch.zeros(1, device="cuda")
        raise


def _get_tensors(arguments: tuple[Any, ...]) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]


def _get_signature(arguments: tuple[Any, ...]) -> Hashable:
    precision = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    layouts = [
        (leaf.shape, leaf.stride(), leaf.dtype) if isinstance(leaf, Tensor) else leaf
        for leaf in tree_leaves(arguments)
    ]
    return precision, torch.is_inference_mode_enabled(), *layouts


def _has_free_memory() -> bool:
    """Return whether a graph's memory pool is likely to fit, judging by the eager calls."""
    free, _ = torch.cuda.mem_get_info()
    return free > 2 * torch.cuda.memory_reserved()


@contextmanager
def _disable_gc() -> Iterator[None]:
    """Disable garbage collection, since freeing a graph during a capture would invalidate it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
