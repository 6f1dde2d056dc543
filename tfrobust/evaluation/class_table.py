"""Derives the columns of a class metric from a check's table."""

from collections.abc import Callable, Iterable

import numpy as np

from tfrobust.core.results import Table


def build_class_table(
    table: Table, column_names: Iterable[str], class_index: int, compute_scores: Callable[[], np.ndarray]
) -> Table:
    """Returns the columns `id` and `column_names` of `table` for the class `class_index` against the rest.

    `is_positive` and `is_predicted` compare `label` and `predicted` with the class, and `is_recalled` is `is_predicted`
    with NaN for the other classes. `class_score` is the result of `compute_scores`, and `weight` defaults to 1. Any
    other column is that of `table`, with NaN for the other classes.

    >>> table = {"id": np.arange(2), "label": np.array([0, 1]), "correct": np.array([True, False])}
    >>> build_class_table(table, ["correct"], 1, np.zeros)["correct"].tolist()
    [nan, 0.0]
    """
    is_positive = table["label"] == class_index

    def build_column(name: str) -> np.ndarray:
        match name:
            case "is_positive":
                return is_positive
            case "is_predicted":
                return table["predicted"] == class_index
            case "is_recalled":
                return np.where(is_positive, table["predicted"] == class_index, np.nan)
            case "class_score":
                return compute_scores()
            case "weight":
                return table.get("weight", np.ones(len(is_positive)))
        return np.where(is_positive, table[name], np.nan)

    return {"id": table["id"]} | {name: build_column(name) for name in column_names}
