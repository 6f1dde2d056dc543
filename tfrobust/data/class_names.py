"""Parsing of a model's class names from a list, a mapping or a class file."""

import ast
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from tfrobust.core.errors import InputError, as_input_error, format_list
from tfrobust.data.naming import normalize_name
from tfrobust.data.text_files import decode_chunks, detect_delimiter, split_cells

MAX_CLASSES = 100_000
MAX_FILE_BYTES = 16 * 2**20
_WORDNET_ID = re.compile(r"n\d{8}(?= |$)")
_JSON_KEYS = ("id2label", "class_names", "class_indices", "classes", "labels", "names", "label2id", "categories")
_NAME_HEADER = re.compile(r"((class|label|category|display) ?)?names?|class(es)?|labels?|categor(y|ies)")
_INDEX_HEADER = re.compile(r"((class|label|category) ?)?(id|idx|index|number|no)|#|")
_INDEX_THEN_NAME = re.compile(r"(?P<index>\d+)(?:\.0)?(?:\s*[,;:|=)]\s*|\s+[-–]\s+|\.?\s+)(?P<name>.+)")
_NAME_THEN_INDEX = re.compile(r"(?P<name>.+?)\s*[,;:|=\t]\s*(?P<index>\d+)")
_UNDERLINE = re.compile(r"[-=]{3,}")
_MAX_TITLE_LINE_COUNT = 5


class NamesWithHeader(tuple[str, ...]):
    """The names in a one-column class file below a first line, such as "label", that may be a header or a class."""

    header: str


def resolve_class_names(names: tuple[str, ...], class_count: int) -> tuple[str, ...]:
    """Returns the result of `read_class_names`, with its presumed header restored if `class_count` requires it."""
    if isinstance(names, NamesWithHeader) and len(names) + 1 == class_count:
        return (names.header, *names)
    return tuple(names)


def normalize_class_name(name: str) -> str:
    """Returns the matching key of `name`: its leading WordNet id, as in ImageNet, or else `normalize_name(name)`.

    >>> normalize_class_name("Golden_Retriever "), normalize_class_name("n01440764_tench")
    ('golden retriever', 'n01440764')
    """
    key = normalize_name(name)
    return match[0] if (match := _WORDNET_ID.match(key)) else key


def read_class_names(classes: Iterable[str] | Mapping | str | os.PathLike[str]) -> tuple[str, ...]:
    """Returns class names in the order of a model's outputs.

    Args:
        classes: A list, a mapping between names and indices, comma-separated text, or the path of a file. A file has
            one name per line, with or without indices; or is a CSV; or is JSON, such as Keras's `class_indices` or
            Hugging Face's `config.json`.

    Raises:
        InputError: The file is missing or malformed, a name is empty, or there are over `MAX_CLASSES` names.

    >>> read_class_names("cat, dog"), read_class_names({"dog": 1, "cat": 0})
    (('cat', 'dog'), ('cat', 'dog'))
    """
    location = "--classes"
    names: Sequence[str]
    if isinstance(classes, NamesWithHeader):
        return classes
    if not isinstance(classes, str | os.PathLike):
        names = _parse_collection(classes if isinstance(classes, Mapping) else list(classes), location)
    elif os.path.isfile(path := os.path.expanduser(classes)):
        names = _read_class_file(Path(path), location := os.fspath(classes))
    elif "," in path:
        names = split_cells(os.fspath(classes).rstrip(", "), ",")
    else:
        raise InputError(f"The class file {classes} does not exist. Pass a file, or names as in --classes=cat,dog.")
    if not isinstance(names, NamesWithHeader):
        names = tuple(name.strip() for name in names)
    if "" in names:
        raise InputError(f"Class {names.index('')} has no name in {location}. Expected one name per output.")
    if len(names) > MAX_CLASSES:
        raise InputError(f"{location} names {len(names):,} classes, over the limit of {MAX_CLASSES:,}.")
    return names


def _read_class_file(path: Path, location: str) -> Sequence[str]:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{location} is over {MAX_FILE_BYTES // 2**20} MiB, the limit for a class file.")
    names: Sequence[str]
    hint = "Save it as UTF-8 text with one name per line, or as JSON."
    with as_input_error(f"Cannot read the class file {location}", hint), path.open("rb") as file:
        text = "".join(decode_chunks(file, location)).strip()
        if (text and path.suffix.lower() == ".json") or (
            text[:1] + text[-1:] in ("[]", "{}") and re.search("['\"]", text)
        ):
            try:
                names = _parse_collection(json.loads(text), location)
            except json.JSONDecodeError:  # The `repr` of a Python list or dict.
                names = _parse_collection(ast.literal_eval(text), location)
        else:
            names = _parse_lines(
                [line for raw_line in text.splitlines() if (line := raw_line.rstrip(" \t,;\x1a").strip(" "))], location
            )
    if not names:
        raise InputError(f"The class file {location} names no classes. Expected one name per line.")
    return names


def _parse_collection(value: object, location: str) -> list[str]:
    """Parses a list of names or a mapping between names and indices, which may be a field of the mapping `value`."""
    if isinstance(value, Mapping):
        fields = {str(key).lower(): item for key, item in value.items() if isinstance(item, Mapping | list)}
        if key := next((key for key in _JSON_KEYS if key in fields), None):
            return _parse_collection(fields[key], location)
        has_index_keys = all(str(key).strip().isdecimal() for key in value)
        if all(str(item).isdecimal() and not (has_index_keys and isinstance(item, str)) for item in value.values()):
            return _sort_by_index([(int(index), str(name)) for name, index in value.items()], location)
        if has_index_keys:
            return _sort_by_index(
                [(int(index), _parse_name(name, location)) for index, name in value.items()], location
            )
        raise InputError(f"{location} has no list of classes. Its keys are: {format_list(value, 8)}.")
    if not isinstance(value, list | tuple):
        raise InputError(f"{location} contains {value!r}. Expected a list of class names.")
    if value and all(isinstance(item, Mapping) and {"id", "name"} <= set(item) for item in value):
        return _sort_by_index([(int(item["id"]), str(item["name"])) for item in value], location)
    return [_parse_name(item, location) for item in value]


def _parse_name(value: object, location: str) -> str:
    if isinstance(value, list | tuple) and len(value) == 2 and _WORDNET_ID.match(str(value[0])):
        return f"{value[0]}_{value[1]}"
    if value is None or isinstance(value, Mapping | list | tuple):
        raise InputError(f"{location} has {value!r} as a class name. Expected a string.")
    return value.decode() if isinstance(value, bytes) else str(value)


def _sort_by_index(indexed_names: list[tuple[int, str]], location: str, first_index: int = 0) -> list[str]:
    """Returns the names in index order. The indices must be consecutive from `first_index`."""
    indices = sorted(index for index, _ in indexed_names)
    if indices != list(range(first_index, first_index + len(indices))):
        raise InputError(
            f"The classes in {location} have the indices {format_list(indices, 12)}. Expected each "
            f"output index from 0 to {len(indices) - 1} once."
        )
    return [name for _, name in sorted(indexed_names)]


def _parse_lines(lines: list[str], location: str) -> Sequence[str]:
    if names := _parse_table(lines, location):
        return names
    if [index for index, line in enumerate(lines[:-1]) if _UNDERLINE.fullmatch(line)] == [1]:
        lines = lines[2:]  # An underlined title.
    lines = [line.strip() for line in lines if not (re.match(r"#\s.|sep=.?$", line) or _UNDERLINE.fullmatch(line))]
    if names := _parse_indexed_lines(lines, location):
        return names
    if len(lines) > 1 and lines[0].endswith(":"):
        lines = lines[1:]
    if len(lines) == 1:
        return split_cells(lines[0], detect_delimiter(lines) or ",")
    return list(map(_unquote, lines))


def _parse_table(lines: list[str], location: str) -> Sequence[str] | None:
    """Parses the `lines` below a header with a column such as `name`. Only multi-word titles may precede it."""
    for line_index, line in enumerate(lines[:_MAX_TITLE_LINE_COUNT]):
        delimiter = detect_delimiter([line]) or ","
        header = [normalize_class_name(cell) for cell in split_cells(line, delimiter)]
        name_columns = [column for column, cell in enumerate(header) if _NAME_HEADER.fullmatch(cell)]
        rows = [
            split_cells(row_text, delimiter) if len(header) > 1 else [_unquote(row_text)]
            for row_text in lines[line_index + 1 :]
        ]
        if name_columns and rows and not any(cell.isdecimal() for cell in header):
            if len(header) > 1:
                return _read_name_column(header, rows, name_columns, location)
            names = NamesWithHeader(row[0].strip() for row in rows)
            names.header = _unquote(line)
            return names
        if not re.search(r"[\s:=,;]", line) or line[0].isdecimal():
            break
    return None


def _read_name_column(header: list[str], rows: list[list[str]], name_columns: list[int], location: str) -> list[str]:
    """Returns the cells of the best of `name_columns`, ordered by the table's index column if it has one."""
    rows = [row + [""] * len(header) for row in rows]
    is_numeric = [all(re.fullmatch(r"\d+(\.0)?", row[column]) for row in rows) for column in range(len(header))]
    name_column = min(name_columns, key=lambda column: (is_numeric[column], "name" not in header[column]))
    for column, column_name in enumerate(header):
        is_index_name = column in name_columns or _INDEX_HEADER.fullmatch(column_name)
        if column != name_column and is_numeric[column] and is_index_name:
            indexed_names = [(int(float(row[column])), row[name_column]) for row in rows]
            return _sort_by_index(indexed_names, location, min(min(indexed_names)[0], 1))
    return [row[name_column] for row in rows]


def _parse_indexed_lines(lines: list[str], location: str) -> list[str] | None:
    """Parses `lines` such as "0 cat" or "cat,0" below any title. "1 euro" and "2 euro" are names without indices."""
    for pattern in (_INDEX_THEN_NAME, _NAME_THEN_INDEX):
        matches = [pattern.fullmatch(line) for line in lines]
        start = max((index + 1 for index, match in enumerate(matches) if not match), default=0)
        indexed_names = [(int(match["index"]), _unquote(match["name"])) for match in matches[start:] if match]
        if start > _MAX_TITLE_LINE_COUNT or len(indexed_names) < max(start, 2):
            continue
        min_index = min(indexed_names)[0]
        max_index = max(indexed_names)[0]
        has_distinct_names = len({name for _, name in indexed_names}) >= 0.9 * len(indexed_names)
        if (
            has_distinct_names
            and (min_index == 0 or (min_index == 1 and max_index == len(indexed_names) and not start))
            and max_index < 2 * len(indexed_names)
        ):
            return _sort_by_index(indexed_names, location, min_index)
    return None


def _unquote(name: str) -> str:
    name = name.strip()
    return name[1:-1].replace('""', '"') if len(name) > 1 and name[0] == name[-1] and name[0] in "'\"" else name
