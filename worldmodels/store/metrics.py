"""Metrics as CSV files."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path

from worldmodels.store.atomic import write_bytes


def read_rows(path: Path) -> list[dict[str, str]]:
    if not path.exists():
        return []
    with path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
        return list(csv.DictReader(file))


def write_rows(path: Path, rows: Sequence[Mapping[str, object]], key: Sequence[str]) -> None:
    """Add rows. One with the `key` of an earlier row replaces it, so repeated work adds nothing."""
    table: dict[tuple[str, ...], dict[str, str]] = {}
    for row in (*read_rows(path), *rows):
        text = {name: _text(value) for name, value in row.items() if name is not None}
        table[tuple(text.get(name, "") for name in key)] = text
    output = io.StringIO()
    names = list(dict.fromkeys(name for row in table.values() for name in row))
    writer = csv.DictWriter(output, names, lineterminator="\n")
    writer.writeheader()
    writer.writerows(table.values())
    write_bytes(path, output.getvalue().encode())


def _text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    return "" if value is None else str(value)
