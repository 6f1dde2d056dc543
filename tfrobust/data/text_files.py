"""Decoding and delimiter detection, shared by tables and class files."""

import csv
import functools
import gzip
import io
import re
from collections.abc import Iterator, Sequence
from typing import IO

import webencodings

from tfrobust.core.errors import InputError

# In order of preference. The comma follows the tab and the semicolon, since files with those may have decimal commas.
_DELIMITERS = "\t;,|"
_CHUNK_BYTES = 2**18
_MAX_SAMPLE_LINE_COUNT = 20
_MAX_SAMPLE_LINE_LENGTH = 2000
_QUOTED_TEXT = re.compile(r""""[^"]*"|["']""")


def decode_chunks(file: IO[bytes] | gzip.GzipFile, location: str) -> Iterator[str]:
    """Yields the text of `file` in non-empty chunks, with universal newlines.

    Raises:
        InputError: The file, named `location` in the message, is neither UTF-8 nor UTF-16 with a byte order mark.
    """
    message = f"{location} is not UTF-8 text, or UTF-16 with a byte order mark. Save it as UTF-8."
    newline_decoder = io.IncrementalNewlineDecoder(None, translate=True)
    try:
        chunks, _ = webencodings.iter_decode(iter(functools.partial(file.read, _CHUNK_BYTES), b""), "utf-8", "strict")
        for chunk in filter(None, map(newline_decoder.decode, chunks)):
            if "\0" in chunk:
                raise InputError(message)
            yield chunk
    except UnicodeError as error:
        raise InputError(message) from error


def detect_delimiter(lines: Sequence[str]) -> str | None:
    """Returns the delimiter that `csv.Sniffer` finds in `lines` below any title, or None for a single column.

    >>> detect_delimiter(["Pets, 2024", "file;weight", "a.png;1,5"])
    ';'
    """
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_DELIMITERS)
    rows = [line for line in lines if line.strip(f"{_DELIMITERS} ")][:_MAX_SAMPLE_LINE_COUNT]
    # The sniffer takes any character next to a quote for the delimiter, even within a cell such as "['a', 'b']".
    rows = [_QUOTED_TEXT.sub("x", row)[:_MAX_SAMPLE_LINE_LENGTH] for row in rows]
    row_counts = {delimiter: sum(delimiter in row for row in rows) for delimiter in _DELIMITERS}
    candidates = "".join(delimiter for delimiter, count in row_counts.items() if 2 * count > max(row_counts.values()))
    for title_line_count in range(len(rows)):
        try:
            return sniffer.sniff("\n".join(rows[title_line_count:]), candidates).delimiter
        except csv.Error:
            continue
    return None


def split_cells(line: str, delimiter: str) -> list[str]:
    """Returns the stripped cells of the CSV row `line`."""
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
