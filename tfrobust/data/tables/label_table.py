"""`LabelTable`: the labels and splits in the columns of a table."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from tfrobust.core.errors import InputError, format_list
from tfrobust.data.class_names import normalize_class_name
from tfrobust.data.labels import NamedLabels, read_labels
from tfrobust.data.naming import match_column_names, parse_split_name
from tfrobust.data.options import ReadOptions
from tfrobust.data.tables.columns import Column, is_label_column, is_missing_value, parse_booleans, parse_numbers
from tfrobust.data.tables.label_columns import (
    describe_candidates,
    filter_traffic_candidates,
    find_label_candidates,
    merge_one_hot,
    select_label_columns,
)
from tfrobust.data.tables.split_columns import find_split_column, find_split_indicators, merge_split_indicators


class LabelTable:
    """The columns of a table other than its images.

    Args:
        location: The table's name in messages.
        columns: The table's columns, without that of the images.
        row_count: The number of rows.
        options: The options of the source.
        row_unit: The name of an index value in messages, such as "Line" or "Row".
        has_directory_labels: Directories give the labels, so a column such as `is_valid` marks a split.

    Attributes:
        columns: The columns that do not assign rows to splits: the labels and the metadata.
        splits: The row indices of each split, or of all rows under "".
        specified_column: The column or one-hot block that `--label_column` names, if this table has it.
    """

    def __init__(
        self,
        location: str,
        columns: Sequence[Column],
        row_count: int,
        options: ReadOptions,
        row_unit: str = "Line",
        *,
        has_directory_labels: bool = False,
    ) -> None:
        self.location = location
        self._options = options
        self._row_unit = row_unit
        self._class_keys = set(map(normalize_class_name, options.class_names))
        names = options.table_columns[location] = [column.name for column in columns]
        specified = [columns[index] for index in match_column_names(options.label_column, names)]
        self.specified_column = merge_one_hot(specified) if len(specified) > 1 else next(iter(specified), None)
        unspecified = [column for column in columns if column not in specified]
        has_known_labels = has_directory_labels or bool(specified) or any(map(is_label_column, names))
        split_columns: list[Column] = []
        self.splits: Mapping[str, np.ndarray] = {"": np.arange(row_count)}
        if split_column := find_split_column(unspecified):
            split_columns = [split_column]
            row_splits = split_column.cells.map(
                {value: parse_split_name(value) for value in split_column.cells.unique()}
            )
            if len(invalid := split_column.cells[row_splits.isna()]) and not options.is_traffic:
                raise self._make_row_error(invalid, f"the split {invalid.iloc[0]!r}. Write train, validation or test")
            if not len(invalid):
                self._assign_splits(row_splits)
        elif split_columns := find_split_indicators(unspecified, has_known_labels=has_known_labels):
            for column in split_columns:
                if len(invalid := column.cells[parse_booleans(column.cells).isna()]):
                    problem = f"{invalid.iloc[0]!r} where the split column {column.name} needs 0 or 1"
                    raise self._make_row_error(invalid, f"{problem}. Correct or remove the row")
            self._assign_splits(merge_split_indicators(split_columns))
        self.columns = [column for column in columns if column not in split_columns]

    def _assign_splits(self, row_splits: pd.Series) -> None:
        self.splits = {split: np.flatnonzero(row_splits == split) for split in row_splits.unique() if split}
        if not self.splits:
            raise InputError(
                f"The split columns of {self.location} mark no row. Mark each row's split, or remove them."
            )
        if unassigned_count := (row_splits == "").sum():
            self._options.add_note(f"{unassigned_count:,} rows of {self.location} are in no split, and are not read.")

    @functools.cached_property
    def label_columns(self) -> list[Column]:
        """The column that gives the labels, followed by any that agree with it. Empty if there are no labels."""
        if not self._options.is_labeled:
            return []
        if self._options.label_column:
            return [self.specified_column] if self.specified_column else []
        candidates = find_label_candidates(self.columns)
        if not self._options.is_traffic:
            return select_label_columns(self.location, candidates)
        clear_candidates = filter_traffic_candidates(candidates, self._options.class_names)
        if candidates and not clear_candidates:
            self._options.add_note(
                f"No column of {self.location} is read as labels. If one of {describe_candidates(candidates)} holds "
                "them, pass --label_column=NAME."
            )
        return select_label_columns(self.location, clear_candidates)

    def report_label_column(self) -> None:
        """Records in the source's notes which column gives the labels."""
        if self.label_columns:
            column = self.label_columns[0]
            name = describe_candidates([column])
            prefix = "column " if column.name and not column.one_hot_columns else ""
            self._options.add_note(f"The labels are read from {prefix}{name} of {self.location}.")

    def read_labels(self, rows: np.ndarray) -> NamedLabels | None:
        """Returns the labels of `rows`, or None if none has one. Columns that agree can give numbers their names."""
        results = [labels for column in self.label_columns if (labels := self._read_column(column, rows))]
        numbered = next((labels for labels in results if not labels.names), None)
        named = next((labels for labels in results if labels.names), None)
        if not (numbered and named):
            return named or numbered
        is_labeled = (numbered.indices >= 0) & (named.indices >= 0)
        numbers = numbered.indices[is_labeled]
        if not len(numbers) or (numbers.min() > 0 and numbers.max() == len(named.names)):
            return named
        names = dict(zip(numbers.tolist(), np.array(named.names)[named.indices[is_labeled]].tolist(), strict=True))
        return numbered._replace(names=tuple(names.get(number, str(number)) for number in range(max(names) + 1)))

    def get_label_cells(self, column: Column) -> pd.Series:
        """Returns the cells of `column`, with "" for a placeholder such as `N/A` that `--classes` does not name."""
        missing = [
            value
            for value in column.cells.unique()
            if is_missing_value(value) and normalize_class_name(value) not in self._class_keys
        ]
        return column.cells.mask(column.cells.isin(missing), "")

    def _read_column(self, column: Column, rows: np.ndarray) -> NamedLabels | None:
        if column.one_hot_columns:
            return self._read_one_hot(column, rows)
        cells = self.get_label_cells(column).iloc[rows]
        numbers = parse_numbers(cells)
        is_missing = cells == ""
        is_strict = not self._options.is_traffic
        if is_missing.all() or (numbers == -1).all():
            return None
        if is_missing.any() and is_strict:
            missing = column.cells.iloc[rows][is_missing]
            hint = f". If {missing.iloc[0]!r} is a class, name it in --classes" if missing.iloc[0] else ""
            raise self._make_row_error(missing, f"no label. Add one, or remove the row{hint}")
        text = cells[numbers.isna() & ~is_missing]
        is_class_name = not self._class_keys.isdisjoint(map(normalize_class_name, text.unique()))
        has_stray_text = 0 < len(text) < len(cells) / 10 and not is_class_name and (text.is_unique or not is_strict)
        if has_stray_text and is_strict:
            raise self._make_row_error(
                text, f"the label {text.iloc[0]!r} among class numbers. Correct or remove the row"
            )
        values = numbers if has_stray_text or not len(text) else cells.to_numpy(object)
        return read_labels(self.location, values, len(cells), allow_invalid=not is_strict)

    def _read_one_hot(self, block: Column, rows: np.ndarray) -> NamedLabels | None:
        names = [column.name for column in block.one_hot_columns]
        values = pd.concat([parse_booleans(column.cells.iloc[rows]) for column in block.one_hot_columns], axis=1)
        true_counts = values.sum(axis=1)
        if not true_counts.any() and values.notna().any(axis=None):
            return None
        if not self._options.is_traffic:
            for column, is_invalid in zip(block.one_hot_columns, values.isna().to_numpy().T, strict=True):
                if len(invalid := column.cells.iloc[rows[is_invalid]]):
                    problem = f"{invalid.iloc[0]!r} where the one-hot column {column.name} needs 0 or 1"
                    raise self._make_row_error(invalid, f"{problem}. Correct or remove the row")
            if len(invalid := true_counts[true_counts != 1]):
                raise self._make_row_error(
                    invalid,
                    f"{invalid.iloc[0]:g} classes marked among {format_list(names, 8)}. Mark one class in each row, or "
                    "select the label columns with --label_column",
                )
        classes = read_labels(self.location, names, len(names))
        numbers = classes.indices[(values == 1).to_numpy().argmax(axis=1)]
        return NamedLabels(np.where(true_counts == 1, numbers, -1), classes.names)

    def _make_row_error(self, cells: pd.Series, problem: str) -> InputError:
        return InputError(f"{self._row_unit} {cells.index[0]} of {self.location} has {problem}.")
