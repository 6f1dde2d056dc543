"""Writes JSON and CSV files."""

import csv
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tfrobust.storage.spreadsheet import escape_cell

StrPath = str | os.PathLike[str]


def sync_file(path: Path) -> None:
    """Flushes the file at `path` to the disk."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def write_json(path: Path, content: Any) -> None:
    """Writes `content` to `path` as strict JSON. NaN and infinity raise a `ValueError`."""
    path.write_text(json.dumps(content, allow_nan=False, indent=1) + "\n", encoding="utf-8")


def _format_cell(value: Any) -> Any:
    if isinstance(value, str):
        return escape_cell(value)
    return f"{value:.6g}" if isinstance(value, float) else value


def write_csv(path: Path, rows: Iterable[Mapping[str, Any]], columns: Sequence[str] = ()) -> None:
    """Writes a CSV file, escaping strings that a spreadsheet would evaluate or convert.

    Args:
        path: The file to write.
        rows: The cells of each row by column name. Floats are written with 6 significant digits.
        columns: The column names. If given, `rows` is streamed. The default is the union of the keys of all rows.
    """
    if not columns:
        rows = list(rows)
        columns = list(dict.fromkeys(key for row in rows for key in row))
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.DictWriter(file, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows({key: _format_cell(value) for key, value in row.items()} for row in rows)
