"""Mirrors metrics to TensorBoard's event files."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from worldmodels.errors import missing_extra
from worldmodels.store.atomic import writing

_LABELS = {"job", "epoch", "generation", "n"}


class TensorBoard:
    def __init__(self, folder: Path) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise missing_extra("tensorboard", "run.tensorboard") from error
        self._folder = folder
        self._open = SummaryWriter
        self._writer: Any = None  # made on first use, so an idle command leaves no empty file

    def add(self, table: str, step: int, row: Mapping[str, object]) -> None:
        with writing(self._folder):
            self._writer = self._writer or self._open(str(self._folder), flush_secs=5)
            for name, value in row.items():
                if name not in _LABELS:
                    with suppress(ValueError):  # not a number
                        self._writer.add_scalar(f"{table}/{name}", float(str(value)), step)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._writer is not None:
            self._writer.close()
