"""Checks the arguments of public functions against their annotations."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cache, wraps
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    Literal,
    ParamSpec,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

from pydantic import ConfigDict, TypeAdapter

from worldmodels.errors import WorldModelsError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_WORDS = {
    int: "a whole number",
    float: "a number",
    bool: "True or False",
    str: "text",
    os.PathLike: "a path",
    Mapping: "a dict",
    Sequence: "a list",
    list: "a list",
    Callable: "a function",
    NoneType: "None",
}


class CallError(WorldModelsError, TypeError):
    """An unknown or a missing argument, which Python itself would raise as a `TypeError`."""


def checked(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """A wrong kind of argument raises a `WorldModelsError` that names it.

    NumPy's numbers arrive as Python's, 0, 1 and None as flags, and any iterable as the `list` that
    is asked for. Everything else arrives as it was given. For a class, decorate its methods.
    """
    signature = inspect.signature(function)
    if any(each.kind == each.VAR_POSITIONAL for each in signature.parameters.values()):
        raise TypeError("*args have no names to be checked by")
    title = function.__qualname__.removesuffix(".__init__").lstrip("_")

    @cache
    def parameters() -> dict[str, "_Parameter"]:
        hints = get_type_hints(function, include_extras=True)
        for name, parameter in signature.parameters.items():
            if parameter.kind == parameter.VAR_KEYWORD:  # as in `**options: Unpack[Options]`
                (options,) = get_args(hints.pop(name))
                hints |= get_type_hints(options, include_extras=True)
        hints.pop("return", None)
        return {name: _Parameter(title, name, hint) for name, hint in hints.items()}

    def conformed(name: str, value: Any) -> Any:
        return parameters()[name].conformed(value) if name in parameters() else value

    @wraps(function)
    def call(*positional: Any, **keywords: Any) -> Result:
        try:
            signature.bind(*positional, **keywords)
        except TypeError as error:
            raise CallError(f"{title}(): {error}.") from None
        if unknown := keywords.keys() - parameters().keys():
            raise CallError(f"{title}(): got an unexpected keyword argument {min(unknown)!r}.")
        unchecked: Callable[..., Result] = function
        return unchecked(
            *map(conformed, signature.parameters, positional),
            **{name: conformed(name, value) for name, value in keywords.items()},
        )

    return call


class _Parameter:
    def __init__(self, function: str, name: str, hint: Any) -> None:
        self._hint = hint
        self._rule = f"{function}(): {name} must be {_in_words(hint)}"
        # In a tuple, since an adapter takes no config for a type that has its own.
        self._adapter = TypeAdapter(tuple[hint], config=ConfigDict(arbitrary_types_allowed=True))

    def conformed(self, value: Any) -> Any:
        if value is None and self._hint is bool:
            return False
        try:
            (taken,) = self._adapter.validate_python((value,))
        except (ValueError, TypeError) as error:
            raise self._refusal(value) from error
        # Pydantic would read "3" as 3, and "no" as False.
        if isinstance(value, str | bytes) and isinstance(taken, int | float):
            raise self._refusal(value)
        return taken if isinstance(taken, int | float | list | str) else value

    def _refusal(self, value: Any) -> WorldModelsError:
        return WorldModelsError(f"{self._rule}, not {value!r:.80}.")


def _in_words(hint: Any) -> str:
    kind = get_origin(hint) or hint
    if kind in (Union, UnionType):
        return " or ".join(dict.fromkeys(map(_in_words, get_args(hint))))
    if kind is Literal:
        return " or ".join(map(repr, get_args(hint)))
    if kind is Annotated:
        return _in_words(get_args(hint)[0])
    if kind in (Sequence, list) and get_args(hint):
        return f"a list ({_in_words(get_args(hint)[0])} in each place)"
    return _WORDS.get(kind) or f"of the type {getattr(kind, '__name__', kind)}"
