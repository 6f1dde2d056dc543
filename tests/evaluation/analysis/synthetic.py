"""Synthetic results built from per-image values, and models that predict given classes."""

import numpy as np

import tfrobust
from tests.numpy_model import NumpyModel
from tfrobust.core.model import ModelInfo, ModelSpec
from tfrobust.core.results import CheckResult
from tfrobust.evaluation.analysis.comparison import Comparison
from tfrobust.evaluation.catalog import METRICS, get_check_name
from tfrobust.evaluation.model_result import ModelResult
from tfrobust.stats import intervals
from tfrobust.stats.estimators import MEDIAN


def estimate_metric(key, values):
    if METRICS[key].estimator is MEDIAN:
        return intervals.estimate_median(values)
    return intervals.estimate_proportion(values) if METRICS[key].is_fraction else intervals.estimate_mean(values)


def make_model_result(name, ids=None, shape=(28, 28, 1), validity_issues=(), **values_by_key):
    """Returns a result whose metrics are the means of the per-image `values_by_key`, or the medians for radii."""
    image_count = len(next(iter(values_by_key.values())))
    ids = np.arange(image_count, dtype=np.uint64) if ids is None else np.asarray(ids, np.uint64)
    nll = np.random.default_rng(list(name.encode())).random(image_count)
    results = {"clean": CheckResult({"id": ids, "nll": nll, "label": np.arange(image_count) % 2}, {})}
    for key, values in ({"accuracy": np.ones(image_count, bool)} | values_by_key).items():
        result = results.setdefault(get_check_name(key), CheckResult({"id": ids}, {}))
        result.table.update(dict.fromkeys(METRICS[key].columns, np.asarray(values)))
        result.table["weight"] = np.ones(image_count)
        result.estimates[key] = estimate_metric(key, values)
    return ModelResult(
        spec=ModelSpec(source=None, name=name),
        info=ModelInfo(shape=shape, class_count=2),
        description="",
        class_names=(),
        label_to_class=np.arange(2),
        omitted_counts=np.zeros(2, int),
        results=results,
        validity_issues=validity_issues,
    )


def make_comparison(**arguments_by_name):
    """Returns a comparison of one `make_model_result(name, **arguments)` for each keyword."""
    return Comparison([make_model_result(name, **arguments) for name, arguments in arguments_by_name.items()])


def make_one_hot_images(count):
    """Returns `count` images with a single nonzero pixel each, which select a row of a lookup model."""
    return np.eye(count, dtype=np.float32).reshape(count, count, 1, 1)


def build_lookup_model(y_pred, class_count, margin=3.0, **info):
    """Returns a model that predicts `y_pred` for `make_one_hot_images`, with the logit margin `margin`."""
    logits = np.eye(class_count)[y_pred] * np.reshape(margin, (-1, 1))
    return NumpyModel(logits, shape=(len(logits), 1, 1), **info)


def build_model_with_errors(labels, error_indices, class_count, margin=3.0, **info):
    """Returns a lookup model that predicts `labels`, but the next class at `error_indices`."""
    y_pred = labels.copy()
    y_pred[error_indices] = (y_pred[error_indices] + 1) % class_count
    return build_lookup_model(y_pred, class_count, margin, **info)


def run_clean_check(models, labels, out=None, images=None, **options):
    """Runs `check` with only the clean metrics, on one-hot images unless `images` are given."""
    images = make_one_hot_images(len(labels)) if images is None else images
    options = {"checks": [], "trust_inputs": True, "quiet": True} | options
    return tfrobust.check(models, (images, labels), out, **options)
