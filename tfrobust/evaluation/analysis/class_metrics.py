"""Selects the classes whose metrics and curves a report holds."""

import collections
from collections.abc import Iterable
from typing import Any

import numpy as np

from tfrobust.evaluation.analysis.comparison import Comparison, has_results
from tfrobust.evaluation.analysis.undersampling import count_measured_images
from tfrobust.evaluation.catalog import CLASS_METRICS, make_class_key, split_key
from tfrobust.metrics.one_vs_rest import compute_curves

MAX_REPORTED_CLASS_COUNT = 100
_MAX_CURVE_CLASS_COUNT = 3


def _find_costly_classes(comparison: Comparison) -> set[str]:
    return {
        comparison.classes.get_name(name, class_index)
        for name, model in comparison.models.items()
        if (result := model.results.get("expected_cost")) and result.details
        for class_index, summary in enumerate(result.details["decision_rule"]["classes"])
        if summary["is_costly"]
    }


def select_classes(comparison: Comparison, requested_keys: Iterable[str]) -> list[str]:
    """Returns the classes that `requested_keys` name, and then up to 100 by ascending mean recall over the models.

    Of two classes, the rarer one comes first whatever its recall, or the second if their sizes are equal. The classes
    that `--costs` makes costly precede the others.
    """
    recalls = collections.defaultdict(list)
    image_counts = collections.Counter[str]()
    for name in comparison.valid_names or [name for name, model in comparison.models.items() if has_results(model)]:
        correct_counts, class_sizes = count_measured_images(comparison.models[name])
        for class_index in np.flatnonzero(class_sizes).tolist():
            class_name = comparison.classes.get_name(name, class_index)
            recalls[class_name].append(correct_counts[class_index] / class_sizes[class_index])
            image_counts[class_name] += class_sizes[class_index]
    class_names = [class_name for class_name, _ in reversed(image_counts.most_common())]
    if len(class_names) > 2:
        class_names.sort(key=lambda class_name: sum(recalls[class_name]) / len(recalls[class_name]))
    costly_names = _find_costly_classes(comparison)
    class_names.sort(key=lambda class_name: class_name not in costly_names)
    requested_names = [class_name for class_name, _ in map(split_key, requested_keys) if class_name is not None]
    return list(dict.fromkeys([*requested_names, *class_names[:MAX_REPORTED_CLASS_COUNT]]))


def list_class_keys(class_names: Iterable[str]) -> list[str]:
    """Returns the key of every class metric for each of `class_names`."""
    return [make_class_key(class_name, metric_name) for class_name in class_names for metric_name in CLASS_METRICS]


def compute_class_curves(comparison: Comparison, name: str, class_names: list[str]) -> dict[str, Any]:
    """Computes the precision-recall and ROC curves of the model `name` for the first few `class_names`, by class."""
    curves = {}
    for class_name in class_names[: 1 if len(class_names) == 2 else _MAX_CURVE_CLASS_COUNT]:
        key = make_class_key(class_name, "average_precision")
        if comparison.estimate(name, key) and not (table := comparison.get_table(name, key))["is_positive"].all():
            curves[class_name] = compute_curves(table["class_score"], table["is_positive"], table["weight"])
    return curves
