"""Selection of a table's label column. It is user-specified or the only plausible one, and never guessed."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from tfrobust.core.errors import InputError, format_list
from tfrobust.data.class_names import normalize_class_name
from tfrobust.data.naming import tokenize_name
from tfrobust.data.tables.columns import (
    FILE_COLUMNS,
    MAIN_LABEL_COLUMNS,
    Column,
    is_label_column,
    is_metadata_column,
    is_prediction_name,
    normalize_column_name,
    parse_booleans,
    parse_numbers,
)

# Names that compete with any label column, such as `coarse_label` or `label_v2`.
_LABEL_VARIANT = re.compile(r".+(labels?|class)|(labels?|class|target)(v?\d+|new|old|clean|corrected|final|fixed)")
# Words that compete with a name less specific than `label`, such as `category` or `target`.
_SUBJECT_TOKENS = frozenset(
    "breed defect diagnosis disease dx emotion finding grade outcome pathology species".split()  # noqa: SIM905
)
_BOOKKEEPING = re.compile(r"|unnamed\d*|index|idx|no|row|notes?|comments?")
_MEASUREMENTS = ("width", "height", "size")
_MIN_IDENTIFIER_ROW_COUNT = 20


class AmbiguousLabelsError(InputError):
    """Several columns, or a table and directories, could each give the labels."""


def is_boolean_column(column: Column) -> bool:
    """Returns whether `column` is named and over 90% of its cells are boolean or empty, with one boolean at least."""
    is_boolean = parse_booleans(column.cells).notna()
    return bool(column.name) and is_boolean.mean() > 0.9 and is_boolean[column.cells != ""].any()


def is_one_hot_block(columns: Sequence[Column]) -> bool:
    """Returns whether exactly one of `columns` is true in over 90% of the rows."""
    return bool((_stack_booleans(columns).sum(axis=1) == 1).mean() > 0.9)


def merge_one_hot(columns: Sequence[Column]) -> Column:
    """Returns a column with the name of the true column in each row, or "" unless exactly one is true."""
    is_true = _stack_booleans(columns)
    names = [column.name for column in columns]
    cells = np.where(is_true.sum(axis=1) == 1, np.array(names, object)[is_true.argmax(axis=1)], "")
    return Column(",".join(names), pd.Series(cells, columns[0].cells.index), tuple(columns))


def _stack_booleans(columns: Sequence[Column]) -> np.ndarray:
    return np.stack([parse_booleans(column.cells) == 1 for column in columns], axis=1)


def is_categorical(column: Column) -> bool:
    """Returns false for a column of measurements with fractions, or of identifiers that differ in every row."""
    return not _has_fractions(column) and not (
        len(column.cells) >= _MIN_IDENTIFIER_ROW_COUNT and column.cells.is_unique
    )


def _has_fractions(column: Column) -> bool:
    return bool((parse_numbers(column.cells) % 1 > 0).mean() > 0.5)


def _is_bookkeeping(column: Column) -> bool:
    """Returns whether `column` holds row numbers, sizes, file names or notes."""
    if not column.name:
        return len(column.cells) > 2 and column.cells.is_unique and column.cells.str.isdecimal().all()
    key = normalize_column_name(column.name)
    if key in _MEASUREMENTS:
        return bool(parse_numbers(column.cells).notna().any())
    return bool(_BOOKKEEPING.fullmatch(key)) or key in FILE_COLUMNS[:-1]


def is_label_like(column: Column) -> bool:
    """Returns whether the name of `column` suggests labels, as `class`, `coarse_label` and `diagnosis` do."""
    return is_label_column(column.name) or _is_label_variant(column) or _has_subject_name(column)


def _is_label_variant(column: Column) -> bool:
    return bool(_LABEL_VARIANT.fullmatch(normalize_column_name(column.name))) and not is_prediction_name(column.name)


def _has_subject_name(column: Column) -> bool:
    return not _SUBJECT_TOKENS.isdisjoint(tokenize_name(column.name)[-1:]) and not is_prediction_name(column.name)


def is_main_label_column(column: Column) -> bool:
    """Returns whether `column` is named `label` or an equivalent."""
    return normalize_column_name(column.name) in MAIN_LABEL_COLUMNS


def find_label_candidates(columns: Sequence[Column]) -> list[Column]:
    """Returns the columns and one-hot blocks that could plausibly give the labels, the likeliest first."""
    columns = [column for column in columns if (column.cells != "").any()]
    booleans = list(filter(is_boolean_column, columns))
    if {"x", "y"} <= {
        normalize_column_name(column.name) for column in columns if parse_numbers(column.cells).notna().any()
    }:
        columns = [
            column for column in columns if column in booleans or normalize_column_name(column.name) not in ("x", "y")
        ]
    if named := [column for column in columns if is_label_column(column.name)]:
        named = [column for column in named if not _has_fractions(column)] or named
        named.sort(key=lambda column: not is_main_label_column(column))
        return named + _find_competitors(named, columns, booleans)
    other_columns = [column for column in columns if column not in booleans and not _is_bookkeeping(column)]
    categorical = list(filter(is_categorical, other_columns))
    if len(booleans) > 1 and (not categorical or is_one_hot_block(booleans)):
        return [*categorical, merge_one_hot(booleans)]
    return other_columns + booleans


def _find_competitors(named: list[Column], columns: list[Column], booleans: list[Column]) -> list[Column]:
    """Returns the columns and the one-hot block that are as plausible as the `named` label columns."""
    has_main = is_main_label_column(named[0])
    competitors = [
        column
        for column in columns
        if column not in named
        and (_is_label_variant(column) or (not has_main and _has_subject_name(column)))
        and is_categorical(column)
    ]
    if len(booleans) > 1 and is_one_hot_block(booleans):
        block = merge_one_hot(booleans)
        if any(column in booleans for column in named):  # A class may be called `target`.
            is_plausible = len(booleans) > 2 or not has_main
        else:
            is_plausible = bool(_normalize_cells(block.cells).isin(_normalize_cells(named[0].cells)).all())
        if is_plausible:
            return [*(column for column in competitors if column not in booleans), block]
    return competitors


def _normalize_cells(cells: pd.Series) -> pd.Series:
    """Returns `cells` in the form in which labels match, in which "1.0" is "1" and "Cat" is "cat"."""
    values = pd.Series(cells.unique())
    keys = [
        normalize_class_name(value) if np.isnan(number) else str(number)
        for value, number in zip(values, parse_numbers(values), strict=True)
    ]
    return cells.map(dict(zip(values, keys, strict=True)))


def has_same_labels(first: pd.Series, second: pd.Series) -> bool:
    """Returns whether two columns of cells are equal, or group the rows identically under names that none shares.

    >>> cells = pd.Series(["0", "1", "0"])
    >>> has_same_labels(cells, pd.Series(["cat", "dog", "cat"])), has_same_labels(cells, pd.Series(["1", "0", "1"]))
    (True, False)
    """
    first = _normalize_cells(first)
    second = _normalize_cells(second)
    if first.isin(second).any():
        return first.tolist() == second.tolist()
    return np.array_equal(pd.factorize(first)[0], pd.factorize(second)[0])


def select_label_columns(location: str, candidates: Sequence[Column]) -> list[Column]:
    """Returns the `candidates` that give the labels of the table `location`: none, one, or several that agree.

    Raises:
        AmbiguousLabelsError: The candidates disagree, or the only one has the name of metadata.
    """
    if not candidates:
        return []
    first, *other_columns = candidates
    if not other_columns and is_metadata_column(first):
        raise AmbiguousLabelsError(
            f"{location} has no label column, only {first.name}, which may be metadata. If it holds the labels, pass "
            f"--label_column={first.name}."
        )
    for other in other_columns:
        is_labeled = (first.cells != "") & (other.cells != "") if other.one_hot_columns else slice(None)
        if not has_same_labels(first.cells[is_labeled], other.cells[is_labeled]) or not (
            is_label_column(first.name) or _normalize_cells(first.cells).isin(_normalize_cells(other.cells)).any()
        ):
            raise AmbiguousLabelsError(
                f"Cannot determine which column of {location} holds the labels. The candidates disagree: "
                f"{describe_candidates(candidates)}. Pass --label_column=NAME"
                + (", or the comma-separated names of a one-hot block." if _has_block(candidates) else ".")
            )
    return [first, *(column for column in other_columns if is_label_column(column.name))]


def _has_block(candidates: Sequence[Column]) -> bool:
    return any(column.one_hot_columns for column in candidates) or sum(map(is_boolean_column, candidates)) > 1


def describe_candidates(candidates: Sequence[Column]) -> str:
    """Returns the names of `candidates`, for a message."""
    return format_list(
        f"the one-hot block ({format_list((member.name for member in column.one_hot_columns), 8)})"
        if column.one_hot_columns
        else column.name or "a column without a header"
        for column in candidates
    )


def filter_traffic_candidates(candidates: Sequence[Column], class_names: Sequence[str]) -> list[Column]:
    """Returns the `candidates` that clearly hold the labels of production inputs, by their names or their values."""
    class_keys = {normalize_class_name(name) for name in class_names if not name.isdecimal()}

    def has_class_names(column: Column) -> bool:
        counts = column.cells[column.cells != ""].value_counts()
        return bool(
            counts[[normalize_class_name(value) in class_keys for value in counts.index]].sum() > counts.sum() / 2
        )

    return [
        column
        for column in candidates
        if is_label_column(column.name) or (has_class_names(column) and not is_prediction_name(column.name))
    ]
