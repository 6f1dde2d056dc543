"""Per-image tables, metrics with their estimators, and the result of a check."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

# Maps column names to arrays with one row per image. The column "id" holds the image ids.
Table = dict[str, np.ndarray]
HIGHER_IS_BETTER = 1
LOWER_IS_BETTER = -1
# The relative difference between two values of a metric that floating-point rounding can cause.
ROUNDING_TOLERANCE = 1e-6


def concatenate_tables(tables: Sequence[Table]) -> Table:
    """Concatenates the rows of `tables`, which must have the same columns."""
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


def take_rows(table: Table, indices: np.ndarray | slice) -> Table:
    """Returns the rows of `table` that `indices` selects: an integer array, a boolean mask or a slice."""
    return {name: column[indices] for name, column in table.items()}


def round_points(values: Any) -> Any:
    """Converts the `values` of a curve to nested lists, rounded to the 6 decimals that suffice for a plot."""
    return np.round(np.asarray(values, np.float64), 6).tolist()


class Estimate(NamedTuple):
    """A metric's value, and its 95% confidence interval over the sampling of test images."""

    value: float
    low: float
    high: float

    def as_dict(self) -> dict[str, float]:
        """Returns the JSON form of the estimate, with the interval extended to contain the value."""
        value = float(self.value)
        return {"value": value, "low": min(float(self.low), value), "high": max(float(self.high), value)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Estimator:
    """A statistic of per-image columns `[N]`, with what confidence intervals and paired comparisons need.

    Each function takes the columns as positional arguments, and may be given any non-empty subset of the rows. Exactly
    one of `influence_fn` and `bootstrap_fn` is set.

    Attributes:
        interval_fn: Returns the statistic with its confidence interval, or None if it is undefined for these rows.
        influence_fn: For a smooth statistic, returns its value, or NaN, and the influence values `[N]`. Their variance
            divided by N estimates the variance of the statistic.
        bootstrap_fn: For any other statistic, returns its value, which paired comparisons resample.
        bias_fn: Returns a bound on the bias of the statistic: positive if it overestimates, negative otherwise.
        min_influence: The influence of one image that a paired comparison allows for, even if no image differs.
        min_influence_fn: Replaces `min_influence` where that depends on the rows, as it does on the size of a class.
        is_mean: Whether the statistic is the mean of the first column if the minimum influence is 0. McNemar's test
            then applies to binary values.
        has_guide: Whether the last column is a control variate, so that rows with NaN in the first one still count.
    """

    interval_fn: Callable[..., Estimate | None]
    influence_fn: Callable[..., tuple[float, np.ndarray]] | None = None
    bootstrap_fn: Callable[..., float] | None = None
    bias_fn: Callable[..., float] | None = None
    min_influence: float = 0.0
    min_influence_fn: Callable[..., float] | None = None
    is_mean: bool = False
    has_guide: bool = False

    def find_valid_rows(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        """Returns the mask `[N]` of the rows of `columns` that count. NaN marks an image that was not measured."""
        return ~np.any([np.isnan(column) for column in (columns[-1:] if self.has_guide else columns)], axis=0)

    def estimate(self, columns: Sequence[np.ndarray]) -> Estimate | None:
        """Returns the statistic of `columns` with its confidence interval, or None if it is undefined."""
        valid_columns = self._drop_invalid_rows(columns)
        return None if valid_columns is None else self.interval_fn(*valid_columns)

    def compute_value(self, columns: Sequence[np.ndarray]) -> float:
        """Returns the statistic of `columns` as paired comparisons compute it, or NaN if no row was measured."""
        if (valid_columns := self._drop_invalid_rows(columns)) is None:
            return math.nan
        if self.influence_fn:
            return self.influence_fn(*valid_columns)[0]
        assert self.bootstrap_fn
        return self.bootstrap_fn(*valid_columns)

    def _drop_invalid_rows(self, columns: Sequence[np.ndarray]) -> list[np.ndarray] | None:
        is_valid = self.find_valid_rows(columns)
        return None if np.isnan(columns[0][is_valid]).all() else [column[is_valid] for column in columns]


@dataclasses.dataclass(frozen=True)
class Metric:
    """One number that a check reports, and how to estimate it from the check's table.

    Attributes:
        label: The name that reports display.
        direction: `HIGHER_IS_BETTER` or `LOWER_IS_BETTER`.
        columns: The columns of the check's table that `estimator` takes.
        estimator: None if the metric does not depend on the images. Models are then compared by their intervals.
        is_headline: Whether overview tables include it.
        is_fraction: Whether it ranges from 0 to 1. Reports show it as a percentage.
        is_per_pixel: Whether it grows with the square root of the input size, which comparisons divide out.
        relative_tolerance: The measurement error. A smaller relative difference is never significant.
    """

    label: str
    direction: int
    columns: tuple[str, ...] = ()
    estimator: Estimator | None = None
    is_headline: bool = False
    is_fraction: bool = False
    is_per_pixel: bool = False
    relative_tolerance: float = ROUNDING_TOLERANCE

    def __post_init__(self) -> None:
        if bool(self.columns) != bool(self.estimator):
            raise ValueError(f"The metric {self.label!r} must have both `columns` and an `estimator`, or neither.")

    def estimate(self, table: Table) -> Estimate | None:
        """Estimates the metric on `table`, which may hold any subset of the check's rows.

        Returns:
            None if the metric has no estimator, `table` lacks one of `columns`, or it is undefined for these rows.
        """
        if self.estimator is None or not table.keys() >= set(self.columns):
            return None
        return self.estimator.estimate([table[name] for name in self.columns])


def estimate_metrics(metrics: Mapping[str, Metric], table: Table) -> dict[str, Estimate]:
    """Returns the estimates of those `metrics` that are defined on `table`, by key."""
    return {key: estimate for key, metric in metrics.items() if (estimate := metric.estimate(table))}


@dataclasses.dataclass(frozen=True)
class ValidityIssue:
    """A reason not to act on a model or on some of its metrics. The verdict, the gate and `export` all enforce it.

    Attributes:
        kind: The category, as report.json stores it.
        reason: The evidence, as a clause that can follow the model's name and a colon.
        metrics: The keys of the metrics that it invalidates. If empty, it invalidates the model.
    """

    kind: Literal["at_chance", "weak_class", "training_data", "hidden_gradients"]
    reason: str
    metrics: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class CheckResult:
    """The result of one check on one model.

    Attributes:
        table: The per-image rows that the metrics are estimated from. Paired comparisons read it too.
        estimates: The metrics, by key.
        details: JSON values, such as curves, that become keys of the model's entry in the report.
        validity_issues: The reasons not to act on the model or on some of its metrics.
        notes: Sentences for the report.
        skip_reason: Why some or all of the check's metrics are missing.
    """

    table: Table = dataclasses.field(default_factory=dict)
    estimates: Mapping[str, Estimate] = dataclasses.field(default_factory=dict)
    details: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    validity_issues: tuple[ValidityIssue, ...] = ()
    notes: tuple[str, ...] = ()
    skip_reason: str | None = None
