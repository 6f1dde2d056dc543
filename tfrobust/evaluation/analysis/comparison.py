"""`Comparison`: which models are eligible for ranking, and the paired differences between them."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfrobust.core.preprocessing import Shape
from tfrobust.core.results import ROUNDING_TOLERANCE, Estimate, Table, ValidityIssue, take_rows
from tfrobust.evaluation.analysis.class_resolver import ClassResolver
from tfrobust.evaluation.catalog import get_check_name, get_metric, split_key
from tfrobust.evaluation.class_table import build_class_table
from tfrobust.evaluation.model_result import ModelResult
from tfrobust.metrics.classification import compute_class_log_odds
from tfrobust.stats.paired_comparison import (
    Difference,
    compute_critical_score,
    estimate_paired_difference,
    estimate_unpaired_difference,
    find_common_rows,
    make_row_keys,
)

COVERAGE_INDICES = ("coverage_cv", "coverage_dispersion")
_MAX_SATURATED_LOSS = 1e-4
_MIN_SHARED_FRACTION = 0.25
_ZERO_ESTIMATE = Estimate(0.0, 0.0, 0.0)


def has_results(model: ModelResult) -> bool:
    """Returns whether the evaluation of `model` ran to completion."""
    has_clean_table = "clean" in model.results and bool(model.results["clean"].table)
    return has_clean_table and not (model.failure or model.is_not_finite)


def get_model_issues(model: ModelResult) -> list[ValidityIssue]:
    """Returns the validity issues that invalidate `model` as a whole, and not only some of its metrics."""
    return [issue for issue in model.validity_issues if not issue.metrics]


class MetricCaveat(NamedTuple):
    """Why a metric is invalid for a model: a short `label` for tables, and the full `reason`."""

    label: str
    reason: str


def find_metric_caveat(key: str, details: Mapping[str, Any], issues: Iterable[ValidityIssue]) -> MetricCaveat | None:
    """Returns why a model is ineligible for ranking and gating on the metric `key`, or None if it is eligible.

    Args:
        key: The name of the metric.
        details: The `details` of the model's coverage check, or its entry in a report, which includes them.
        issues: The model's validity issues.
    """
    if key in COVERAGE_INDICES and details.get("coverage", {}).get("meaningless"):
        return MetricCaveat("meaningless", "σ/μ is meaningless where nearly every neuron is active")
    return next((MetricCaveat("not trusted", issue.reason) for issue in issues if key in issue.metrics), None)


def get_invalid_reason(model: ModelResult, key: str) -> str | None:
    """Returns why the metric `key` is invalid for `model`, or None if it is valid."""
    details = model.results["coverage"].details if "coverage" in model.results else {}
    caveat = find_metric_caveat(key, details, model.validity_issues)
    return caveat.reason if caveat else None


@dataclasses.dataclass(frozen=True)
class SharedValues:
    """The `values` of one metric by model name, on the `image_count` images that all those models were measured on."""

    image_count: int
    values: dict[str, float]


class Comparison:
    """The estimates and paired differences of the models of one run.

    Methods identify a model by its name, and a metric by its `key`, which may be `class:NAME.METRIC`. A metric with
    `is_per_pixel` is rescaled to the smallest input size.

    Attributes:
        models: The results, by model name.
        classes: Resolves class names, among them the data's `label_names`.
        valid_names: The names of the models that have results and no model-level validity issue.
        common_shape: The smallest input shape, or None if all inputs have the same size.
    """

    def __init__(self, models: Sequence[ModelResult], label_names: Sequence[str] = ()) -> None:
        self.models = {model.spec.name: model for model in models}
        self.classes = ClassResolver(self.models, label_names)
        self._get_class_estimate = functools.cache(self._estimate_class_metric)
        # A paired comparison reads two models, and the probabilities of more may not fit in memory.
        self._get_log_probabilities = functools.lru_cache(2)(self._load_log_probabilities)
        measured_models = [model for model in models if has_results(model)]
        self.valid_names = [model.spec.name for model in measured_models if not get_model_issues(model)]
        shapes_by_size = {math.prod(model.info.shape): model.info.shape for model in measured_models}
        self.common_shape: Shape | None = shapes_by_size[min(shapes_by_size)] if len(shapes_by_size) > 1 else None

    def get_scale(self, name: str, key: str) -> float:
        """Returns the factor for the model's value: √(smallest input size / its input size) if `is_per_pixel`, or 1."""
        if not self.common_shape or not get_metric(key).is_per_pixel:
            return 1.0
        return math.sqrt(math.prod(self.common_shape) / math.prod(self.models[name].info.shape))

    def estimate(self, name: str, key: str) -> Estimate | None:
        """Returns the metric `key` of the model `name`, or None if it was not measured."""
        model = self.models[name]
        result = model.results.get(get_check_name(key)) if has_results(model) else None
        if result and result.table and split_key(key)[0] is not None:
            return self._get_class_estimate(name, key)
        if result is None or key not in result.estimates:
            return None
        return Estimate(*(value * self.get_scale(name, key) for value in result.estimates[key].as_dict().values()))

    def sort_by_metric(self, names: Sequence[str], key: str) -> list[str]:
        """Returns those `names` that have the metric `key`, from best to worst."""
        return _sort_best_first({name: estimate.value for name in names if (estimate := self.estimate(name, key))}, key)

    def list_candidates(self, key: str) -> list[str]:
        """Returns the models that are eligible to win on `key`, from best to worst on their shared images."""
        if shared := self.estimate_on_shared_images(key):
            return _sort_best_first(shared.values, key)
        return self._list_eligible(key)

    def estimate_on_shared_images(self, key: str) -> SharedValues | None:
        """Computes the metric `key` of the eligible models on the images that all of them were measured on.

        Returns:
            None if they were measured on the same images anyway, or share less than a quarter of the smallest sample.
        """
        estimator = get_metric(key).estimator
        if estimator is None:
            return None
        tables = {name: self.get_table(name, key) for name in self._list_eligible(key)}
        id_arrays = [table["id"] for table in tables.values()]
        if all(np.array_equal(ids, id_arrays[0]) for ids in id_arrays):
            return None
        shared_keys = functools.reduce(np.intersect1d, map(make_row_keys, id_arrays))
        row_counts = list(map(len, id_arrays))
        if len(shared_keys) < _MIN_SHARED_FRACTION * min(row_counts) or len(shared_keys) == max(row_counts):
            return None
        values = {}
        for name, table in tables.items():
            shared_rows = take_rows(table, np.isin(make_row_keys(table["id"]), shared_keys))
            values[name] = estimator.compute_value(self._get_columns(name, key, shared_rows))
        return None if np.isnan(list(values.values())).any() else SharedValues(len(shared_keys), values)

    def get_paired_tables(self, first: str, second: str, check: str) -> tuple[Table, Table]:
        """Returns the aligned rows of `check` for the images that both `first` and `second` were measured on."""
        return _align_tables(self.models[first].results[check].table, self.models[second].results[check].table)

    def get_table(self, name: str, key: str) -> Table:
        """Returns a table of the model `name` that has the columns of the metric `key`."""
        table = self.models[name].results[get_check_name(key)].table
        class_name, _ = split_key(key)
        if class_name is None:
            return table
        class_index = self.classes.find_index(name, class_name)
        return build_class_table(
            table,
            get_metric(key).columns,
            class_index,
            lambda: compute_class_log_odds(self._get_log_probabilities(name), class_index),
        )

    def has_class_images(self, name: str, key: str) -> bool:
        """Returns whether the check of the class metric `key` measured the model `name` on an image of that class."""
        class_index = self.classes.find_index(name, split_key(key)[0] or "")
        return class_index >= 0 and class_index in self.models[name].results[get_check_name(key)].table["label"]

    def list_conflicting_devices(self, names: Iterable[str], key: str) -> list[str]:
        """Returns the devices of the models `names` if they differ and `key` depends on the device, or else none."""
        devices = sorted({device for name in names if (device := self.models[name].info.device)})
        return devices if key == "latency_ms" and len(devices) > 1 else []

    def has_identical_outputs(self, first: str, second: str) -> bool:
        """Returns whether `first` and `second` gave the same probabilities, so more images would not separate them.

        Saturated models all have losses of about 0 on correctly classified images, so only their digests differ.
        """
        first_nll, second_nll = (table["nll"] for table in self.get_paired_tables(first, second, "clean"))
        if not (len(first_nll) and np.allclose(first_nll, second_nll, rtol=1e-4, atol=1e-6)):
            return False
        digests = {self.models[name].info.digest or name for name in (first, second)}
        return len(digests) == 1 or bool(first_nll.max() > _MAX_SATURATED_LOSS)

    def estimate_difference(self, first: str, second: str, key: str) -> Difference | None:
        """Estimates the metric `key` of `first` minus that of `second` on their shared images, if both have it."""
        metric = get_metric(key)
        first_estimate = self.estimate(first, key)
        second_estimate = self.estimate(second, key)
        if first_estimate is None or second_estimate is None or self.list_conflicting_devices((first, second), key):
            return None
        if metric.estimator is None:
            return estimate_unpaired_difference(first_estimate, second_estimate)
        tables = _align_tables(self.get_table(first, key), self.get_table(second, key))
        difference = self._estimate_paired_difference(first, second, key, *tables)
        difference = difference or estimate_unpaired_difference(first_estimate, second_estimate)
        if metric.is_fraction:
            return difference._replace(estimate=Estimate(*np.clip(difference.estimate, -1, 1).tolist()))
        return difference

    def compute_lead_score(self, first: str, second: str, key: str) -> float:
        """Computes the z-score by which `first` is better than `second` on `key`, or 0. Both must have the metric."""
        metric = get_metric(key)
        first_estimate = self.estimate(first, key)
        second_estimate = self.estimate(second, key)
        assert first_estimate
        assert second_estimate
        difference = estimate_unpaired_difference(first_estimate, second_estimate)
        has_same_images = metric.estimator is None or np.array_equal(
            self.get_table(first, key)["id"], self.get_table(second, key)["id"]
        )
        # Intervals that are far apart on the same images need no paired test, which saves time with many models.
        if difference.score <= compute_critical_score(len(self.models)) or not has_same_images:
            difference = self.estimate_difference(first, second, key) or difference
        min_improvement = metric.relative_tolerance * abs(second_estimate.value)
        return difference.score if metric.direction * difference.estimate.value > min_improvement else 0.0

    def _list_eligible(self, key: str) -> list[str]:
        valid_names = [name for name in self.valid_names if not get_invalid_reason(self.models[name], key)]
        return [] if self.list_conflicting_devices(valid_names, key) else self.sort_by_metric(valid_names, key)

    def _estimate_class_metric(self, name: str, key: str) -> Estimate | None:
        return get_metric(key).estimate(self.get_table(name, key)) if self.has_class_images(name, key) else None

    def _load_log_probabilities(self, name: str) -> np.ndarray:
        load_probabilities = self.models[name].load_probabilities
        assert load_probabilities
        with np.errstate(divide="ignore"):
            return np.log(load_probabilities())

    def _get_columns(self, name: str, key: str, table: Table) -> list[np.ndarray]:
        """Returns the columns of `table` that the metric `key` takes, rescaled for the model `name`."""
        metric = get_metric(key)
        columns = [table[column_name] for column_name in metric.columns]
        return [column * self.get_scale(name, key) for column in columns] if metric.is_per_pixel else columns

    def _estimate_paired_difference(
        self, first: str, second: str, key: str, first_table: Table, second_table: Table
    ) -> Difference | None:
        """Estimates the difference in `key` on any aligned subset of rows. It is exactly 0 for identical models."""
        estimator = get_metric(key).estimator
        assert estimator
        difference = estimate_paired_difference(
            estimator, self._get_columns(first, key, first_table), self._get_columns(second, key, second_table)
        )
        is_zero = difference is not None and abs(difference.estimate.value) <= ROUNDING_TOLERANCE
        return Difference(_ZERO_ESTIMATE, 0.0) if is_zero and self.has_identical_outputs(first, second) else difference


def _align_tables(first: Table, second: Table) -> tuple[Table, Table]:
    if np.array_equal(first["id"], second["id"]):
        return first, second
    first_rows, second_rows = find_common_rows(first["id"], second["id"])
    return take_rows(first, first_rows), take_rows(second, second_rows)


def _sort_best_first(values: Mapping[str, float], key: str) -> list[str]:
    """Returns the model names in `values`, from the best value of the metric `key` to the worst."""
    direction = get_metric(key).direction
    return sorted(values, key=lambda name: -direction * values[name])
