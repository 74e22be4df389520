"""Several copies of one module, worked out as one batch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap


class Stacked(nn.Module):
    """Its arguments and results have a first axis with a row for each module.

    Each module's tensors become views of their rows in the stack. So whatever changes them in
    place, such as their own optimisers, changes the stack too.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        super().__init__()
        self._copies = tuple(modules)
        each = [dict([*x.named_parameters(), *x.named_buffers()]) for x in modules]
        self._stacks: dict[str, Tensor] = {}
        self._rows: list[list[Tensor]] = []  # of the weights that learn
        self.weights = nn.ParameterList()
        for name in each[0]:
            rows = [tensors[name] for tensors in each]
            stack = torch.stack(rows).detach()
            for row, view in zip(rows, stack, strict=True):
                row.data = view
            if rows[0].requires_grad:
                stack = nn.Parameter(stack)
                self.weights.append(stack)
                self._rows.append(rows)
            self._stacks[name] = stack

    def forward(self, *arguments: Tensor) -> Any:
        def one(tensors: dict[str, Tensor], *own: Tensor) -> Any:
            return functional_call(self._copies[0], tensors, own, tie_weights=False)

        return vmap(one)(self._stacks, *arguments)

    def hand_out_gradients(self) -> None:
        """From the stack to each module."""
        for stack, rows in zip(self.weights, self._rows, strict=True):
            if stack.grad is not None:
                for row, gradient in zip(rows, stack.grad, strict=True):
                    row.grad = gradient
                stack.grad = None
