"""Repeats a small piece of torch without its Python, its autograd or its allocations.

With networks this small, those take a third of an update. So the kernels of one call are recorded,
each with its tensors, and later calls run just those. They give the same numbers, bit for bit.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils._python_dispatch import TorchDispatchMode

PLAIN_CALLS = 2  # before a recording, which takes as long as several
_ARITHMETIC = torch.ops.aten.add, torch.ops.aten.sub, torch.ops.aten.mul, torch.ops.aten.div


class Tape:
    """`work`, with its arrays as tensors on the device. On the CPU, it is recorded once the same
    shapes and the same other arguments have come often enough.

    A replay runs no Python. So `work` must change nothing but tensors, in place, and take all else
    that varies as arguments. A user's own kind has not promised that, so if one is among the
    `models`, nothing is recorded.
    """

    def __init__(
        self, work: Callable[..., Tensor], device: torch.device, *models: nn.Module
    ) -> None:
        self._work = work
        self._device = device
        self._records = device.type == "cpu" and all(map(_is_ours, models))
        self._calls: dict[Hashable, int] = defaultdict(int)
        self._replays: dict[Hashable, Callable[[Sequence[Any]], Tensor]] = {}

    def __call__(self, *given: Any) -> Tensor:
        arguments = [
            torch.from_numpy(x).to(self._device) if isinstance(x, np.ndarray) else x for x in given
        ]
        key = tuple((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in arguments)
        if key in self._replays:
            return self._replays[key](arguments)
        self._calls[key] += 1
        if not self._records or self._calls[key] != PLAIN_CALLS + 1:
            return self._work(*arguments)
        kept = [x.clone() if isinstance(x, Tensor) else x for x in arguments]
        with _Recorder() as recorder:
            result = self._work(*kept)
        if recorder.repeatable:
            self._replays[key] = _Replay(recorder.kernels, kept, result)
        return result.clone()


def _is_ours(model: nn.Module) -> bool:
    return all(type(x).__module__.startswith(("worldmodels.", "torch.")) for x in model.modules())


class _Place(NamedTuple):
    """Where a tensor's numbers lie."""

    storage: UntypedStorage
    dtype: torch.dtype
    layout: tuple[int, Sequence[int], Sequence[int]]  # offset, shape and strides

    @classmethod
    def of(cls, x: Tensor) -> "_Place":
        return cls(x.untyped_storage(), x.dtype, (int(x.storage_offset()), x.shape, x.stride()))


class _Kernel(NamedTuple):
    """One call of an operator, with places for its tensors."""

    operator: Any
    arguments: Sequence[Any]
    keywords: dict[str, Any]
    results: Sequence[Any]
    given: list[UntypedStorage]
    made: list[UntypedStorage]


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.kernels: list[_Kernel] = []
        self.repeatable = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or torch would spend over a second importing its compiler."""
        return False

    def __torch_dispatch__(
        self, operator: Any, _: Any, arguments: Sequence[Any] = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        results = operator(*arguments, **keywords)
        places: list[_Place] = []

        def placed(x: Tensor) -> _Place:
            places.append(_Place.of(x))
            return places[-1]

        arguments, keywords = _each(Tensor, placed, (arguments, keywords))
        given = [place.storage for place in places]
        self.repeatable &= not _steers_python(operator, places)
        outputs = _each(Tensor, placed, results if isinstance(results, tuple) else [results])
        made = [place.storage for place in places if place.storage not in given]
        # A view needs no replay: whoever reads it knows its place.
        if made or (operator._schema.is_mutable and torch.Tag.inplace_view not in operator.tags):
            self.kernels.append(_Kernel(operator, arguments, keywords, outputs, given, made))
        return results


def _steers_python(operator: Any, given: Sequence[_Place]) -> bool:
    """It returns a number, or a tensor whose shape depends on the values."""
    if operator is torch.ops.aten.index.Tensor:
        return any(place.dtype == torch.bool for place in given[1:])
    tags = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape
    return any(tag in operator.tags for tag in tags)


class _Replay:
    @torch.inference_mode()
    def __init__(self, kernels: Sequence[_Kernel], arguments: list[Any], result: Tensor) -> None:
        homes = _shared_homes(kernels, result.untyped_storage())

        @cache
        def tensor(place: _Place) -> Tensor:
            home = homes.get(place.storage, place.storage)
            return torch.empty(0, dtype=place.dtype).set_(home, *place.layout)

        self._calls = [
            _bound(x.operator, *_each(_Place, tensor, (x.arguments, x.keywords, x.results)))
            for x in kernels
        ]
        self._arguments = arguments
        self._result = tensor(_Place.of(result))

    def __call__(self, arguments: Sequence[Any]) -> Tensor:
        for kept, new in zip(self._arguments, arguments, strict=True):
            if isinstance(kept, Tensor):
                kept.copy_(new)
        # oneDNN's LSTM keeps what its gradient needs only while gradients are on.
        gradients = torch.is_grad_enabled()
        with torch.inference_mode(), torch.set_grad_enabled(gradients):
            for call in self._calls:
                call()
        return self._result.clone()


def _shared_homes(
    kernels: Sequence[_Kernel], result: UntypedStorage
) -> dict[UntypedStorage, UntypedStorage]:
    """Each new tensor takes the memory of the last one of its size to fall out of use, which is
    likely to be in the cache."""
    last_use = {storage: kernel for kernel in kernels for storage in kernel.given + kernel.made}
    last_use.pop(result, None)
    free: dict[int, list[UntypedStorage]] = defaultdict(list)
    homes = {}
    for kernel in kernels:
        for storage in kernel.made:
            unused = free[storage.nbytes()]
            homes[storage] = unused.pop() if unused else storage
        for storage in dict.fromkeys(kernel.given + kernel.made):
            if storage in homes and last_use.get(storage) is kernel:
                free[storage.nbytes()].append(homes[storage])
    return homes


def _bound(
    operator: Any, arguments: Sequence[Any], keywords: dict[str, Any], results: Sequence[Any]
) -> Callable[[], object]:
    """The call, with its results written to where they are read."""
    if operator._schema.is_mutable:
        return partial(operator._op, *arguments, **keywords)
    if operator.overloadpacket in _ARITHMETIC and isinstance(arguments[1], float | int):
        first, number, *rest = arguments
        # Or the kernel would make that tensor at every call.
        if first.is_floating_point() and not rest and not keywords:
            operator, arguments = operator.overloadpacket.Tensor, [first, first.new_tensor(number)]
    writer, names = _writing_form(operator)
    if writer is not None and all(isinstance(x, Tensor) for x in results):
        return partial(writer._op, *arguments, **keywords, **dict(zip(names, results, strict=True)))

    def call_and_copy() -> None:
        found = operator(*arguments, **keywords)
        for kept, new in zip(results, found if isinstance(found, tuple) else [found], strict=True):
            if kept is not None:
                kept.copy_(new)

    return call_and_copy


@cache
def _writing_form(operator: Any) -> tuple[Any, list[str]]:
    """The overload that takes `out` tensors, if there is one, and their names."""

    def inputs(overload: Any) -> list[tuple[str, str]]:
        return [(x.name, str(x.type)) for x in overload._schema.arguments if not x.is_out]

    for name in operator.overloadpacket.overloads():
        overload = getattr(operator.overloadpacket, name)
        outs = [x.name for x in overload._schema.arguments if x.is_out]
        if outs and inputs(overload) == inputs(operator):
            return overload, outs
    return None, []


def _each(kind: type, change: Callable[[Any], Any], nested: Any) -> Any:
    """With everything of that kind changed."""
    if isinstance(nested, kind):
        return change(nested)
    if isinstance(nested, dict):
        return {name: _each(kind, change, x) for name, x in nested.items()}
    if isinstance(nested, list | tuple):
        return [_each(kind, change, x) for x in nested]
    return nested
