"""Detection of the table columns that assign rows to splits."""

from collections.abc import Sequence

import pandas as pd

from tfrobust.data.naming import get_specific_tokens, parse_split_name
from tfrobust.data.tables.columns import SPLIT_COLUMNS, Column, is_label_column, normalize_column_name, parse_booleans
from tfrobust.data.tables.label_columns import is_boolean_column, is_one_hot_block

_MAX_SPLIT_VALUE_COUNT = 20


def find_split_column(columns: Sequence[Column]) -> Column | None:
    """Returns the column whose cells name splits, preferring one with a name such as `split`."""
    matches = filter(_has_split_names, columns)
    return min(matches, key=lambda column: normalize_column_name(column.name) not in SPLIT_COLUMNS, default=None)


def _has_split_names(column: Column) -> bool:
    values = column.cells.unique()
    if is_label_column(column.name) or not 0 < len(values) <= _MAX_SPLIT_VALUE_COUNT:
        return False
    splits = set(map(parse_split_name, values))
    return (
        splits != {None}
        if normalize_column_name(column.name) in SPLIT_COLUMNS
        else None not in splits and len(splits) > 1
    )


def find_split_indicators(columns: Sequence[Column], *, has_known_labels: bool) -> list[Column]:
    """Returns the boolean columns that each mark the rows of one split, such as `train` and `test`, or `is_valid`.

    Unless `has_known_labels`, `is_valid` or a lone `train` may be the label column, and is not returned.
    """
    indicators = [
        column
        for column in columns
        if parse_split_name(column.name) and parse_booleans(column.cells).notna().mean() > 0.5
    ]
    unprefixed = [column for column in indicators if not get_specific_tokens(column.name)]
    if len({parse_split_name(column.name) for column in unprefixed}) > 1:
        return unprefixed
    if not has_known_labels:
        return []
    boolean_columns = [column for column in columns if is_boolean_column(column) and not is_label_column(column.name)]
    is_class_name = len(boolean_columns) > 1 and is_one_hot_block(boolean_columns)  # Such as car, train and tram.
    return [
        column
        for column in indicators
        if parse_booleans(column.cells).nunique() == 2
        and (
            get_specific_tokens(column.name) in (("is",), ("in",))
            or (column in unprefixed and not is_class_name and normalize_column_name(column.name) != "valid")
        )
    ]


def merge_split_indicators(indicators: Sequence[Column]) -> pd.Series:
    """Returns each row's split.

    An unmarked row belongs to the training split if no indicator marks that, else to the test split if none marks that,
    and else to no split, which is "".
    """
    masks = {parse_split_name(column.name): parse_booleans(column.cells) == 1 for column in indicators}
    splits = pd.Series(
        next((split for split in ("train", "test") if split not in masks), ""), indicators[0].cells.index
    )
    for split in ("test", "train", "validation"):  # Validation images are often marked as training images too.
        if split in masks:
            splits[masks[split]] = split
    return splits
