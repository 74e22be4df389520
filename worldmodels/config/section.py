"""What every section of a config is made of: kinds of value, and the roles of its keys."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Self, TypeVar, cast

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from worldmodels.config.roles import Incidental, Shapes
from worldmodels.config.trust import name_of

T = TypeVar("T")


def _not_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _listed(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


def _place_as_text(value: object) -> object:
    return str(value) if type(value) is int else value


def ordered(ends: tuple[float, float] | None) -> tuple[float, float] | None:
    if ends is not None and ends[0] >= ends[1]:
        raise ValueError("must be [low, high] with low under high")
    return ends


NUMBER = BeforeValidator(_not_bool)
LISTED = BeforeValidator(_listed)
NAMED = BeforeValidator(name_of)
Count = Annotated[int, Field(ge=0), NUMBER]
Size = Annotated[int, Field(ge=1), NUMBER]
Width = Annotated[int, Field(ge=1, le=16384), NUMBER]
Simulations = Annotated[int, Field(ge=0, le=100_000), NUMBER]
Real = Annotated[float, NUMBER]
Amount = Annotated[float, Field(ge=0), NUMBER]
Rate = Annotated[float, Field(gt=0), NUMBER]
Share = Annotated[float, Field(ge=0, le=1), NUMBER]
Path = Annotated[str, Field(min_length=1)]
Entry = Annotated[str, BeforeValidator(_place_as_text)]  # of a dict or a tuple observation
# One value, or one for each round; the last one repeats.
ByRound = Annotated[tuple[T, ...], Field(min_length=1), LISTED]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, validate_default=True
    )

    @classmethod
    def keys_with(cls, role: type[T]) -> dict[str, T]:
        """The keys that declare this kind of role, each with its declaration."""
        fields = cls.model_fields.items()
        return {key: x for key, field in fields for x in field.metadata if isinstance(x, role)}

    def with_defaults(self, defaults: Mapping[str, Any], *, over: Collection[str] = ()) -> Self:
        """These values for the keys that were not stated, and for those named in `over`."""
        stated = {key: getattr(self, key) for key in self.model_fields_set if key not in over}
        filled = self.model_validate({**vars(self), **defaults, **stated})
        return cast(Self, type(self).model_construct(set(stated), **vars(filled)))

    def fingerprint_values(self) -> dict[str, Any]:
        """The values that identify a piece of work."""
        return self.model_dump(mode="json", exclude=set(self.keys_with(Incidental)))

    def sizes(self) -> dict[str, Any]:
        """The arguments of this section's network."""
        values = self.model_dump(mode="json")
        return {role.stored_as or key: values[key] for key, role in self.keys_with(Shapes).items()}
