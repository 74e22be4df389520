"""Reads a CSV file of numbers, as people and spreadsheets save them."""

import csv
import re
from collections import Counter
from pathlib import Path

import numpy as np

from worldmodels.errors import WorldModelsError

SUFFIXES = (".csv", ".tsv")
DELIMITERS = ",;\t|"
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|[-+]?(inf|nan)", re.IGNORECASE)
_FLAGS = {"true": 1.0, "false": 0.0}


class Table:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            lines = path.read_text(encoding="utf-8-sig").splitlines()
            delimiter = max(DELIMITERS, key=lambda mark: _fit(lines, mark))
            reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
            rows = {line: [cell.strip() for cell in row] for line, row in enumerate(reader, 1)}
        except UnicodeError:
            raise self._refusal('it is not UTF-8 text. Save it as "CSV UTF-8"') from None
        except (OSError, csv.Error) as error:
            raise self._refusal(str(error)) from error
        self._decimal_commas = delimiter != "," and any(";" in x or "\t" in x for x in lines)
        rows = {line: row for line, row in rows.items() if any(row) and not _is_comment(row)}
        first = next((line for line, row in rows.items() if self._is_data(row)), None)
        if first is None:
            raise self._refusal("it has no row of numbers")
        self._rows = {line: row for line, row in rows.items() if line >= first}
        width = len(rows[first])
        # Whatever stands above the header is a title.
        above = [row for line, row in rows.items() if line < first]
        header = above[-1] if above else [f"column{n + 1}" for n in range(width)]
        if len(above) > 1 and len(header) == len(above[-2]) == sum(map(bool, above[-2])) > 1:
            raise self._refusal("it has two header lines. Keep only the one with the names")
        self._rows = {line: row for line, row in self._rows.items() if row != header}
        self._header = [header[0].removeprefix("# "), *header[1:]]  # as NumPy writes it
        self._places = self._columns()
        self.names = list(self._places)

    def __len__(self) -> int:
        return len(self._rows)

    def has_numbers(self, name: str) -> bool:
        place = self._places[name]
        cells = (cell for row in self._rows.values() for cell in row[place : place + 1])
        return any(self._number(cell) is not None for cell in cells)

    def column(self, name: str) -> np.ndarray:
        """It is a row short if the last row leaves it blank, as one with no action does."""
        place = self._places[name]
        cells = {line: "".join(row[place : place + 1]) for line, row in self._rows.items()}
        if not cells[max(cells)]:
            cells.popitem()
        for line, cell in cells.items():
            if self._number(cell) is None:
                found = f"{cell!r:.40}, which is not a number," if cell else "nothing"
                raise self._refusal(f"line {line} has {found} in the column {name!r}")
        return np.array([self._number(cell) for cell in cells.values()], float)

    def _columns(self) -> dict[str, int]:
        for line, row in self._rows.items():
            if any(row[len(self._header) :]):
                raise self._refusal(
                    f"line {line} has {len(row)} cells, but the header has {len(self._header)}. "
                    "With decimal commas, separate the cells by semicolons"
                )
        places: dict[str, int] = {}
        for place, name in enumerate(self._header):
            if name in places:
                raise self._refusal(f"it has two columns named {name!r}")
            if name or any("".join(row[place : place + 1]) for row in self._rows.values()):
                places[name or f"unnamed{place + 1}"] = place
        return places

    def _is_data(self, row: list[str]) -> bool:
        """Half of its cells are numbers. pandas heads a bare array's columns with 0, 1, 2."""
        cells = [cell for cell in row if cell]
        numbered = len(row) > 1 and row == ["", *map(str, range(len(row) - 1))]
        count = sum(self._number(cell) is not None for cell in cells)
        return not numbered and 2 * count >= len(cells)

    def _number(self, cell: str) -> float | None:
        text = cell.lower().replace("\N{MINUS SIGN}", "-")
        if self._decimal_commas:
            text = text.replace(",", ".")
        return float(text) if _NUMBER.fullmatch(text) else _FLAGS.get(text)

    def _refusal(self, reason: str) -> WorldModelsError:
        return WorldModelsError(f"Cannot import {self.path}: {reason}.")


def _fit(lines: list[str], delimiter: str) -> tuple[int, bool]:
    """How many lines it splits alike. A comma loses a tie, since it may be a decimal one."""
    counts = Counter(line.count(delimiter) for line in lines if delimiter in line)
    return max(counts.values(), default=0), delimiter != ","


def _is_comment(row: list[str]) -> bool:
    """Not a spreadsheet's #N/A."""
    return row[0].startswith("# ") and not any(row[1:])
