"""The value of `--costs`: its parser, and its resolution to a cost matrix over a model's classes."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from tfrobust.core.class_values import ClassValues, make_class_values_parser
from tfrobust.core.errors import InputError, format_list
from tfrobust.core.parsers import make_float_parser
from tfrobust.data.class_values import find_class_indices, resolve_class_values
from tfrobust.data.tables.cost_table import read_cost_table

MAX_CLASS_COUNT = 10_000
MAX_COST = 1e15
_FLAG = "--costs"
_parse_class_costs = make_class_values_parser(make_float_parser(0, MAX_COST), "defect:20")


@dataclasses.dataclass(frozen=True)
class CostTable:
    """A cost matrix, or one column of costs by true class, as the user supplied it.

    Attributes:
        values: The cost of each true class (row) and predicted class (column). NaN marks an empty cell.
        row_names: The true classes, or empty if the rows are in output order.
        column_names: The predicted classes, or empty if the columns are in output order.
    """

    values: np.ndarray
    row_names: tuple[str, ...] = ()
    column_names: tuple[str, ...] = ()

    def has_cost_by_class(self, class_names: Sequence[str]) -> bool:
        """Returns whether the table is one column of costs by true class, and not a matrix that lacks columns."""
        return self.values.shape[1] == 1 and bool(self.row_names) and set(self.column_names).isdisjoint(class_names)


@dataclasses.dataclass(frozen=True)
class Costs:
    """The parsed value of `--costs`. Its digest covers the costs, and not the path of their file.

    Attributes:
        content: The cost of misclassifying each of some true classes, or a matrix.
        text: The flag's value: `NAME:COST,...`, a path, or the placeholder `COSTS.csv` for a matrix in memory.
    """

    content: ClassValues | CostTable
    text: str = dataclasses.field(compare=False)

    def __str__(self) -> str:
        return self.text

    def resolve_matrix(self, class_names: Sequence[str], class_count: int) -> np.ndarray:
        """Returns the cost matrix `[K,K]`, indexed by the true class and then the predicted class.

        Args:
            class_names: The model's class names in output order. It may be empty.
            class_count: The number of classes, K.

        Raises:
            InputError: A class is unknown, repeated or missing from a matrix, or no error has an extra cost.

        Examples:
            >>> parse_costs("defect:20").resolve_matrix(["defect", "ok"], 2).tolist()
            [[0.0, 20.0], [1.0, 0.0]]
        """
        if class_count > MAX_CLASS_COUNT:
            raise InputError(f"{_FLAG} supports up to {MAX_CLASS_COUNT:,} classes, and the model has {class_count:,}.")
        class_names = class_names or tuple(map(str, range(class_count)))
        content = self.content
        if isinstance(content, CostTable) and content.has_cost_by_class(class_names):
            content = _to_class_values(content)
        if isinstance(content, ClassValues):
            matrix = np.ones((class_count, class_count))
            for index, cost in resolve_class_values(content, class_names, class_count, _FLAG).items():
                matrix[index] = cost
            np.fill_diagonal(matrix, 0)
        else:
            matrix = _resolve_table(content, class_names, class_count)
        if (matrix.max(axis=1) == matrix.diagonal()).all():
            raise InputError(f"{_FLAG} has no error that costs more than the correct prediction. Expected one or more.")
        return matrix


def parse_costs(value: Any) -> Costs:
    """Parses `NAME:COST,...`, the path of a CSV file, a mapping or Series of costs, a matrix or a DataFrame.

    Raises:
        ValueError: The value is malformed, or a cost is negative or not finite.
    """
    if isinstance(value, Costs):
        return value
    path = None
    if isinstance(value, os.PathLike) or (
        isinstance(value, str) and (":" not in value or os.path.isfile(os.path.expanduser(value)))
    ):
        path = os.path.expanduser(value)
        if not os.path.isfile(path):
            raise ValueError("expected NAME:COST,..., such as defect:20, or the path of an existing CSV file.")
        value = read_cost_table(path)
    if isinstance(value, pd.DataFrame) and value.size and isinstance(value.iloc[0, 0], str):
        value = value.set_index(value.columns[0])  # The class names are a column, as `pd.read_csv` leaves them.
    if isinstance(value, pd.DataFrame | np.ndarray | list | tuple):
        return Costs(_parse_table(value), path or "COSTS.csv")
    class_costs = _parse_class_costs(value)
    return Costs(class_costs, str(class_costs))


def _parse_table(value: pd.DataFrame | np.ndarray | Sequence[Sequence[float]]) -> CostTable:
    try:
        values = np.array(value, np.float64)
    except (TypeError, ValueError):
        values = np.empty(0)
    if values.ndim != 2:
        raise ValueError("expected a matrix of numbers, with a row for each true class and a column for each class.")
    if len(invalid_values := values[(values < 0) | (values > MAX_COST)]):
        raise ValueError(f"the matrix has the cost {invalid_values[0]:g}; expected a number from 0 to {MAX_COST:g}.")
    if not isinstance(value, pd.DataFrame):
        return CostTable(values)
    row_names, column_names = (
        () if isinstance(axis, pd.RangeIndex) else tuple(str(name).strip() for name in axis) for axis in value.axes
    )
    if values.shape[1] == 1:
        return CostTable(values, row_names, column_names)
    return CostTable(values, row_names or column_names, column_names or row_names)


def _to_class_values(table: CostTable) -> ClassValues:
    items = tuple(zip(table.row_names, table.values[:, 0].tolist(), strict=True))
    if empty_names := [name for name, cost in items if np.isnan(cost)]:
        raise InputError(f"{_FLAG} has no cost for: {format_list(empty_names)}. Expected a number in each row.")
    return ClassValues(items)


def _resolve_table(table: CostTable, class_names: Sequence[str], class_count: int) -> np.ndarray:
    """Returns the values of `table` in output order, with 0 in the empty cells of the diagonal."""
    orders = []
    for axis, names, length in zip(
        ("row", "column"), (table.row_names, table.column_names), table.values.shape, strict=True
    ):
        indices = find_class_indices(names, class_names, class_count, _FLAG) if names else list(range(length))
        if names and (missing_indices := sorted(set(range(class_count)) - set(indices))):
            missing_names = format_list(class_names[index] for index in missing_indices)
            raise InputError(f"{_FLAG} has no {axis} for: {missing_names}. Expected one for each class.")
        if length != class_count:
            raise InputError(f"{_FLAG} has {length} {axis}s. Expected one for each of the {class_count} classes.")
        orders.append(np.argsort(indices))
    matrix = table.values[np.ix_(*orders)]
    np.fill_diagonal(matrix, np.nan_to_num(matrix.diagonal()))
    if len(empty_cells := np.argwhere(np.isnan(matrix))):
        true_name, predicted_name = (class_names[index] for index in empty_cells[0])
        raise InputError(f"{_FLAG} has no cost for predicting {predicted_name!r} for the true class {true_name!r}.")
    return matrix
