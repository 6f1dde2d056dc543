"""Reading of a CSV file as spreadsheets save it, with any delimiter, title and empty rows."""

import csv
import dataclasses
import gzip
import io
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import IO, override

import pandas as pd

from tfrobust.core.errors import InputError, as_input_error
from tfrobust.data.file_systems import MAX_FILES, FileSystem
from tfrobust.data.readers.image_directories import is_image
from tfrobust.data.tables.columns import is_known_column
from tfrobust.data.text_files import decode_chunks, detect_delimiter, split_cells

MAX_TABLE_BYTES = 8 * 2**30
MAX_LINE_CHARACTERS = 2**22
_SAMPLE_LINE_COUNT = 60
_CHUNK_CELL_COUNT = 2**22
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+([eE][-+]?\d+)?")


@dataclasses.dataclass(frozen=True)
class CsvFile:
    """A table in a text file.

    Attributes:
        file_system: The file system that holds the file.
        path: The path of the file.
        delimiter: The character between cells.
        columns: The names in the header, or as many empty names if there is no header.
        skipped_line_count: The number of lines before the first data row.
        first_rows: A sample of the first data rows, for inferring the columns' roles.
    """

    file_system: FileSystem
    path: str
    delimiter: str
    columns: list[str]
    skipped_line_count: int
    first_rows: list[list[str]]

    @property
    def location(self) -> str:
        """The file's name in messages."""
        return self.file_system.describe(self.path)

    def read_text(self, column_indices: Collection[int]) -> pd.DataFrame:
        """Returns the columns at `column_indices` as stripped strings. The index is the line number."""
        return pd.concat([chunk[list(column_indices)] for chunk in self.iterate_chunks(column_indices)])

    def iterate_chunks(self, text_columns: Collection[int]) -> Iterator[pd.DataFrame]:
        """Yields chunks of the non-empty rows, indexed by line number. `text_columns` are not parsed as numbers."""
        column_count = len(self.columns)
        # One cell may hold an image, so long rows count as many cells.
        row_size = max(column_count, max(sum(map(len, row)) for row in self.first_rows) // 4)
        has_decimal_commas = self.delimiter != "," and any("," in cell for row in self.first_rows for cell in row)
        with _open_text(self.file_system, self.path) as file:
            for chunk in pd.read_csv(
                file,
                sep=self.delimiter,
                names=range(column_count + 1),  # The extra column detects rows with too many cells.
                index_col=False,
                skiprows=self.skipped_line_count,
                dtype=dict.fromkeys([*text_columns, column_count], str),
                keep_default_na=False,
                na_values=[""],
                skip_blank_lines=False,
                skipinitialspace=True,
                decimal="," if has_decimal_commas else ".",
                chunksize=max(_CHUNK_CELL_COUNT // row_size, 1),
                low_memory=False,
            ):
                chunk.index += self.skipped_line_count + 1
                chunk = chunk.dropna(how="all")
                if len(overlong_rows := chunk[column_count].dropna()):
                    raise InputError(
                        f"Line {overlong_rows.index[0]} of {self.location} has more cells than the {column_count} "
                        f"above it. Put quotes around cells that contain {self.delimiter!r}."
                    )
                for column in text_columns:
                    chunk[column] = chunk[column].fillna("").str.strip()
                yield chunk


class _LimitedReader(io.TextIOBase):
    """A text stream that enforces `MAX_LINE_CHARACTERS`, `MAX_TABLE_BYTES` and `MAX_FILES` on decompressed text."""

    def __init__(self, file: IO[bytes] | gzip.GzipFile, location: str) -> None:
        self._chunks = decode_chunks(file, location)
        self._location = location
        self._line_number = 1
        self._line_length = 0
        self._character_count = 0

    @override
    def read(self, size: int | None = -1, /) -> str:
        """Returns the next chunk, whatever `size` is. Only its first line can exceed `MAX_LINE_CHARACTERS`."""
        text = next(self._chunks, "")
        self._line_length += len(text.partition("\n")[0])
        if self._line_length >= MAX_LINE_CHARACTERS:
            raise InputError(
                f"Line {self._line_number} of {self._location} has over {MAX_LINE_CHARACTERS:,} characters, the limit."
            )
        if newline_count := text.count("\n"):
            self._line_number += newline_count
            self._line_length = len(text.rpartition("\n")[2])
        self._character_count += len(text)
        _validate_table_size(self._location, self._character_count)
        _validate_row_count(self._location, self._line_number - _SAMPLE_LINE_COUNT)
        return text


def _validate_table_size(location: str, byte_count: int) -> None:
    if byte_count > MAX_TABLE_BYTES:
        raise InputError(f"{location} is over {MAX_TABLE_BYTES // 2**30} GiB, the limit for a table. Pass a subset.")


def _validate_row_count(location: str, row_count: int) -> None:
    if row_count > MAX_FILES:
        raise InputError(f"{location} has over {MAX_FILES:,} rows, the limit. Pass a subset.")


@contextmanager
def _open_text(file_system: FileSystem, path: str) -> Iterator[_LimitedReader]:
    location = file_system.describe(path)
    opener = gzip.open if path.lower().endswith(".gz") else open
    _validate_table_size(location, file_system.get_local_path(path).stat().st_size)
    with as_input_error(f"Cannot read the table {location}"), opener(file_system.get_local_path(path), "rb") as file:
        yield _LimitedReader(file, location)


def open_csv(file_system: FileSystem, path: str) -> CsvFile:
    """Opens the CSV at `path`, and locates its header and first data row below any title and empty rows."""
    with _open_text(file_system, path) as file:
        text = ""
        while text.count("\n") < _SAMPLE_LINE_COUNT and (chunk := file.read()):
            text += chunk
        lines = text.split("\n")[:_SAMPLE_LINE_COUNT]
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))  # One cell may hold an image.
        delimiter = " " if _is_space_delimited(lines) else detect_delimiter(lines) or ","
        parsed_lines = [split_cells(line, delimiter) for line in lines]
    # Empty rows and underlines are dropped.
    rows = {index: cells for index, cells in enumerate(parsed_lines) if set("".join(cells)) - set("-=")}
    header_index, start_index = _find_header_and_start(rows)
    first_rows = [cells for line_index, cells in rows.items() if start_index is not None and line_index >= start_index]
    if start_index is None or not first_rows:
        raise InputError(f"{file_system.describe(path)} has no rows of images. Expected one row per image.")
    columns = [""] * len(first_rows[0]) if header_index is None else rows[header_index]
    first_rows = [(row + [""] * len(columns))[: len(columns)] for row in first_rows]
    return CsvFile(file_system, path, delimiter, columns, start_index, first_rows)


def _is_space_delimited(lines: list[str]) -> bool:
    """Returns whether each of `lines` is an image file name, a space and a label, as in Caffe's list files."""
    rows = (line.strip().rpartition(" ") for line in lines if line.strip())
    return all(is_image(name) and not label.startswith(tuple(",;|\t")) for name, _, label in rows)


def _find_header_and_start(rows: dict[int, list[str]]) -> tuple[int | None, int | None]:
    """Returns the line index of the header among `rows`, if there is one, and that of the first data row."""

    def count_cells(index: int) -> int:
        return sum(map(bool, rows[index]))

    def is_data_row(index: int) -> bool:
        cells = [cell for cell in rows[index] if cell]
        if any(map(is_image, cells)):
            return True
        numbers = [cell for cell in cells if _NUMBER.fullmatch(cell)]
        is_index_sequence = numbers == [str(value) for value in range(len(numbers))]
        return len(numbers) >= max(len(cells) - 2, 4) and not is_index_sequence and not any(map(is_known_column, cells))

    start = next(filter(is_data_row, rows), None)
    leading_indices = [index for index in rows if start is None or index < start]
    if start is None:  # File names lack a suffix, so only a header distinguishes them from a title.
        max_cell_count = max(map(count_cells, leading_indices), default=0)
        header = max(
            leading_indices,
            key=lambda candidate: (
                sum(map(is_known_column, rows[candidate])),
                count_cells(candidate) == max_cell_count,
            ),
            default=None,
        )
        return header, next((index for index in rows if header is not None and index > header), None)
    min_cell_count = max(count_cells(start) - 1, min(count_cells(start), 2))
    header_candidates = [index for index in leading_indices if count_cells(index) >= min_cell_count]
    header = max(
        reversed(header_candidates), key=lambda candidate: any(map(is_known_column, rows[candidate])), default=None
    )
    # Rows between the header and the first evident data row are data too, so that an invalid one is reported.
    return header, start if header is None else next(index for index in rows if index > header)
