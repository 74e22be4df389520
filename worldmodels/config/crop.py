"""`crop_range` text such as "[30:183, 28:131, :]". It is parsed, never evaluated."""

import re

_NUMBER = r"(-?[0-9]{1,9})?"
_SLICE = re.compile(f"{_NUMBER}:{_NUMBER}(?::{_NUMBER})?")


def parse_crop(text: str) -> tuple[slice, ...]:
    """Slices of rows, columns and channels. Raises `ValueError` for anything else."""
    body = re.sub(r"\s*([][,:])\s*", r"\1", text.strip())
    if body.startswith("[") and body.endswith("]"):
        body = body[1:-1]
    if not body:
        return ()
    slices: list[slice] = []
    for part in body.removesuffix(",").split(","):
        match = _SLICE.fullmatch(part)
        if match is None or len(slices) == 3:
            raise ValueError('must be up to three slices, such as "[30:183, 28:131, :]"')
        start, stop, step = (None if group is None else int(group) for group in match.groups())
        if step == 0:
            raise ValueError("must not have a step of zero")
        slices.append(slice(start, stop, step))
    return tuple(slices)
