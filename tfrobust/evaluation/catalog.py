"""The tables of all checks, in execution order, and of all metrics. Flags, ranking, the gate and reports read them."""

import dataclasses

from tfrobust.core.results import Metric
from tfrobust.evaluation.checks import (
    clean,
    corruptions,
    cost,
    coverage,
    expected_cost,
    ood,
    radius,
    rotation,
    served,
    temperature,
)

CHECKS = {
    check.name: check
    for check in (
        clean.CHECK,
        temperature.CHECK,
        expected_cost.CHECK,
        coverage.CHECK,
        corruptions.CHECK,
        rotation.CHECK,
        radius.CHECK,
        ood.CHECK,
        cost.CHECK,
        served.CHECK,
    )
}
METRICS = {key: metric for check in CHECKS.values() for key, metric in check.metrics.items()}
CLASS_METRICS = {name: metric for check in CHECKS.values() for name, metric in check.class_metrics.items()}


def make_class_key(class_name: str, metric_name: str) -> str:
    """Returns the key of the class metric `metric_name` for the class `class_name`."""
    return f"class:{class_name}.{metric_name}"


def split_key(key: str) -> tuple[str | None, str]:
    """Returns the class that `key` is restricted to, or None, and the name of its metric.

    >>> split_key("class:v1.5.recall"), split_key("ece")
    (('v1.5', 'recall'), (None, 'ece'))
    """
    prefix, _, metric_name = key.rpartition(".")
    return prefix.removeprefix("class:") if prefix else None, metric_name


def get_metric(key: str) -> Metric:
    """Returns the metric of `key`, which is `METRIC` or `class:NAME.METRIC`.

    >>> get_metric("class:defect.recall").label
    'recall of class defect'
    """
    class_name, metric_name = split_key(key)
    if class_name is None:
        return METRICS[key]
    metric = CLASS_METRICS[metric_name]
    return dataclasses.replace(metric, label=f"{metric.label} of class {class_name}")


def get_check_name(key: str) -> str:
    """Returns the name of the check that reports the metric `key`."""
    class_name, metric_name = split_key(key)
    return next(
        name
        for name, check in CHECKS.items()
        if metric_name in (check.metrics if class_name is None else check.class_metrics)
    )
