"""Keeps a GPU busy with networks this small.

An update is about a thousand kernels, and each takes Python longer to launch than the GPU to run.
So it is recorded once as a CUDA graph, and then replayed by one call.
"""

import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn


def send(array: np.ndarray, device: torch.device) -> Tensor:
    """To the device, without waiting for the work that is queued there."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class _Recorded(NamedTuple):
    graph: torch.cuda.CUDAGraph
    arguments: list[Any]
    result: Tensor


class Graphed:
    """`work`, with its arrays sent to the device. On CUDA, it is recorded when the same shapes and
    the same other arguments come a second time.

    A replay runs no Python. So `work` must change nothing but tensors, in place, and must not read
    their values. A user's own kind has not promised that, and is always run as it is written.
    """

    def __init__(
        self, work: Callable[..., Tensor], device: torch.device, *models: nn.Module | None
    ) -> None:
        self._work = work
        self._device = device
        self.records = device.type == "cuda" and all(x is None or _is_ours(x) for x in models)
        self._graphs: dict[Hashable, _Recorded | None] = {}

    def __call__(self, *given: Any) -> Tensor:
        arguments = [send(x, self._device) if isinstance(x, np.ndarray) else x for x in given]
        if not self.records:
            return self._work(*arguments)
        key = tuple((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in arguments)
        if key not in self._graphs:
            self._graphs[key] = None
            # Libraries set themselves up in their first call, which cannot be recorded.
            with _on_own_stream(self._device):
                return self._work(*arguments)
        recorded = self._graphs[key] = self._graphs[key] or self._record(arguments)
        for kept, new in zip(recorded.arguments, arguments, strict=True):
            if isinstance(kept, Tensor):
                kept.copy_(new)
        recorded.graph.replay()
        return recorded.result.clone()

    def _record(self, arguments: list[Any]) -> _Recorded:
        kept = [x.clone() if isinstance(x, Tensor) else x for x in arguments]
        graph = torch.cuda.CUDAGraph()
        torch.cuda.empty_cache()  # the memory of earlier graphs
        with _on_own_stream(self._device), _nothing_collected():
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                return _Recorded(graph, kept, self._work(*kept))
            finally:
                graph.capture_end()


def _is_ours(model: nn.Module) -> bool:
    return all(type(x).__module__.startswith(("worldmodels.", "torch.")) for x in model.modules())


@cache
def _own_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _on_own_stream(device: torch.device) -> Iterator[None]:
    """The default stream cannot be recorded."""
    usual, own = torch.cuda.current_stream(device), _own_stream(device)
    own.wait_stream(usual)
    with torch.cuda.stream(own):
        yield
    usual.wait_stream(own)


@contextmanager
def _nothing_collected() -> Iterator[None]:
    """An old graph that is destroyed meanwhile would spoil the recording."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
