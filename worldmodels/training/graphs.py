"""Replays a loss and its gradient as CUDA graphs, so that Python does not launch each kernel."""

import gc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class Graphed:
    """Calls `loss`, which must change nothing and read no tensor's value in Python. Each set of
    shapes is captured at its first call. A result lasts until the next call."""

    def __init__(self, loss: nn.Module) -> None:
        self._loss = loss
        self._graphs: dict[tuple[torch.Size, ...], Callable[..., Any]] = {}

    def __call__(self, *tensors: Tensor) -> Any:
        shapes = tuple(tensor.shape for tensor in tensors)
        if shapes not in self._graphs:
            # A graph overwrites the tensors that it was captured with.
            self._graphs[shapes] = capture(_Call(self._loss), tuple(x.clone() for x in tensors))
        return self._graphs[shapes](*tensors)


class _Call(nn.Module):
    """Capturing replaces a module's `forward`, so each graph needs a module of its own."""

    def __init__(self, loss: nn.Module) -> None:
        super().__init__()
        self.loss = loss

    def forward(self, *tensors: Tensor) -> Any:
        return self.loss(*tensors)


def capture(module: nn.Module, tensors: tuple[Tensor, ...]) -> Callable[..., Any]:
    gc.collect()  # freeing an earlier round's graphs in the middle would break the capture
    with torch.cuda.device(tensors[0].device):
        return torch.cuda.make_graphed_callables(module, tensors, allow_unused_input=True)
