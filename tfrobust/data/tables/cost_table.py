"""Reading of a table of misclassification costs, as spreadsheets save it."""

import itertools
import math
import os
import re
from collections.abc import Sequence

import pandas as pd

from tfrobust.core.errors import as_input_error
from tfrobust.data.tables.columns import is_missing_value
from tfrobust.data.text_files import decode_chunks, detect_delimiter, split_cells

MAX_FILE_BYTES = 2**26
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)


def read_cost_table(path: str) -> pd.DataFrame:
    """Reads a matrix, or a column of class names and a column of costs, from the CSV file at `path`.

    Returns:
        The costs, with NaN in empty cells and a `RangeIndex` on an axis without names.

    Raises:
        ValueError: The file is too large, is not text, or has a cost that is not a number.
    """
    if (byte_count := os.path.getsize(path)) > MAX_FILE_BYTES:
        raise ValueError(f"the file has {byte_count:,} bytes, over the limit of {MAX_FILE_BYTES // 2**20} MiB.")
    with as_input_error(f"Cannot read the table {path}"), open(path, "rb") as file:
        lines = "".join(decode_chunks(file, path)).split("\n")
        delimiter = detect_delimiter(lines) or ("," if any("," in line for line in lines) else " ")
        rows = _crop_table([split_cells(line, delimiter) for line in lines if not line.startswith(("# ", "sep="))])
    if not any(_NUMBER.fullmatch(cell) for row in rows for cell in row):
        raise ValueError("the file has no table of numbers. Expected a row of costs for each true class.")
    has_header, has_row_names = _detect_names(rows)
    header = rows.pop(0) if has_header else []
    if header and has_row_names:
        del header[0 if header[-1] else -1]  # The corner cell, which R omits.
    return pd.DataFrame(
        [[_parse_cost(cell, delimiter) for cell in row[has_row_names:]] for row in rows],
        index=[row[0] for row in rows] if has_row_names else None,
        columns=header or None,
    )


def _crop_table(rows: list[list[str]]) -> list[list[str]]:
    """Returns `rows` as a rectangle, without titles, notes, and empty rows and columns."""

    def has_content(cells: Sequence[str]) -> bool:
        return sum(map(bool, cells)) > 1 or any(map(_NUMBER.fullmatch, cells))

    rows = [row for row in rows if has_content(row) or (len(row) == 2 and row[1])]
    if len(rows) > 1 and len(rows[0]) < len(rows[1]) and not any(map(_is_cost, rows[1][1:])):
        del rows[0]  # A title that contains the delimiter.
    columns = filter(has_content, itertools.zip_longest(*rows, fillvalue=""))
    return [list(row) for row in zip(*columns, strict=True)]


def _detect_names(rows: list[list[str]]) -> tuple[bool, bool]:
    """Returns whether the first row, and whether the first column, of `rows` hold names.

    Class names may be numbers. Then only the shape of the table, or its corner cell, distinguishes them from costs.
    """
    first_row = rows[0]
    width = len(first_row)
    has_text_header = not all(map(_is_cost, first_row[1:]))
    has_text_column = not all(_is_cost(row[0]) for row in rows[1:])
    if width == 2 and (has_text_column or "cost" in first_row[1].lower()):
        return has_text_header or not first_row[0], True
    is_index_header = first_row == ["", *map(str, range(width - 1))]
    if not (has_text_header or is_index_header or len(rows) == width + _is_cost(first_row[0])):
        return False, has_text_column or not _is_cost(first_row[0])
    return True, has_text_column or not first_row[0] or not first_row[-1] or len(rows) == width


def _is_cost(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell)) or is_missing_value(cell)


def _parse_cost(cell: str, delimiter: str) -> float:
    may_have_thousands_separator = re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", cell) and ("," in cell or delimiter == ";")
    if may_have_thousands_separator or not _is_cost(cell):
        raise ValueError(f"the table has the cost {cell!r}; expected a number without units or thousands separators.")
    return math.nan if is_missing_value(cell) else float(cell.replace(",", "."))
