"""Tests which inexpensive index predicts measured robustness, by rank correlation over many small models."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from scipy import stats

import tfrobust
from tfrobust.config.study import (
    CORRUPTION_SAMPLE_COUNT,
    RADIUS_IMAGE_COUNT,
    StudyConfig,
    get_dataset_label,
    get_study_status,
)
from tfrobust.core.errors import DivergenceError
from tfrobust.evaluation.catalog import METRICS
from tfrobust.experiments.study_cache import RunResult, StudyCache
from tfrobust.experiments.study_report import Claim, StudyReport
from tfrobust.reporting.plots.canvas import Plot, create_plot, use_plot_style
from tfrobust.storage.output_directory import OutputDirectory

FILES = ("models.csv", "correlations.csv", "costs.csv", "correlations.png", "models.png")
_FORWARD_PASS_INDICES = ("coverage_cv", "coverage_dispersion", "mean_confidence", "accuracy")
_MARGIN_INDICES = ("margin_l2", "margin_linf")
_INDICES = (*_FORWARD_PASS_INDICES, *_MARGIN_INDICES)
_RADIUS_METRICS = ("radius_l2", "radius_linf")
_ROBUSTNESS_METRICS = (*_RADIUS_METRICS, "corruption_accuracy")
_DEFAULT_EPOCH_COUNT = 3
_TRAINING_IMAGE_COUNT = 12_000
_RADIUS_STEP_COUNT = 13
_BOOTSTRAP_RESAMPLE_COUNT = 2000
# Pairs of network and width. Models with an even index, which are half of all, have the main architecture.
_MAIN_ARCHITECTURE = ("cnn1", 64)
_OTHER_ARCHITECTURES = (("mlp", 32), ("mlp", 128), ("mlp", 512), ("cnn1", 16), ("cnn1", 256), ("cnn2", 128))
# Each value is drawn uniformly, so a repeated value is more likely.
_HYPERPARAMETER_SPACE: dict[str, tuple[Any, ...]] = {
    "optimizer": ("sgd", "adam", "muon"),
    "weight_decay": (0.0, 0.0, 0.01, 0.1),
    "dropout": (0.0, 0.0, 0.25, 0.5),
    "label_smoothing": (0.0, 0.0, 0.1),
    "shift": (0, 1, 2),
    "noise": (0.0, 0.0, 0.2, 0.5),
    "adversarial": (0.0, 0.0, 0.0, 0.05),
}


def _sample_settings(model_index: int) -> dict[str, Any]:
    """Returns the training settings of the model at `model_index`, which also seeds them."""
    rng = np.random.default_rng([model_index, 7])
    other_architecture = _OTHER_ARCHITECTURES[model_index // 2 % len(_OTHER_ARCHITECTURES)]
    network, width = other_architecture if model_index % 2 else _MAIN_ARCHITECTURE
    hyperparameters = {name: values[rng.integers(len(values))] for name, values in _HYPERPARAMETER_SPACE.items()}
    return {"network": network, "width": width, **hyperparameters, "seed": model_index}


def _train_and_evaluate(config: StudyConfig, dataset: str, settings: dict[str, Any]) -> RunResult:
    """Returns the table row of a model trained on `dataset` with `settings`: its indices, metrics and status."""
    row = {"dataset": get_dataset_label(dataset), **settings}
    fixed_settings: dict[str, Any] = {
        "epochs": config.epochs or _DEFAULT_EPOCH_COUNT,
        "limit": _TRAINING_IMAGE_COUNT,
        "precision": "float32",
        "adversarial_steps": 1,
    }
    try:
        model = tfrobust.train(dataset, **settings, **fixed_settings | config.train_options)
    except DivergenceError:
        return row | {"status": "diverged"}
    checks = ["coverage", "corruptions", "radius"]
    report = tfrobust.check(
        {"model": model}, dataset, checks=checks, radius_steps=_RADIUS_STEP_COUNT, **config.check_options
    )
    metrics = report.figures("model")
    row |= {key: metrics.get(key) for key in (*_INDICES, *_ROBUSTNESS_METRICS)}
    return row | {"status": get_study_status(report.models["model"])}


def compute_spearman(x: np.ndarray, y: np.ndarray) -> tuple[float, float, float]:
    """Returns Spearman's rank correlation of `x` and `y`, and the bounds of its 95% bootstrap confidence interval."""
    count = len(x)
    resamples = np.random.default_rng(0).integers(count, size=(_BOOTSTRAP_RESAMPLE_COUNT, count))
    indices = np.vstack([np.arange(count), resamples])
    x_ranks, y_ranks = (stats.rankdata(values[indices], axis=1) - (count + 1) / 2 for values in (x, y))
    norms = np.sqrt((x_ranks * x_ranks).sum(axis=1) * (y_ranks * y_ranks).sum(axis=1)).clip(1e-12)
    correlation, *resampled_correlations = (x_ranks * y_ranks).sum(axis=1) / norms
    low, high = np.quantile(resampled_correlations, [0.025, 0.975])
    return float(correlation), float(low), float(high)


def compute_correlations(models: pd.DataFrame) -> Iterator[dict[str, Any]]:
    """Yields the correlation of each index with each robustness metric, for each dataset and subset of `models`.

    An index for which lower is better is negated, so a positive correlation means that the index ranks correctly.
    """
    network, width = _MAIN_ARCHITECTURE
    for dataset, table in models.groupby("dataset", sort=False):
        subsets = {"all": table, "one architecture": table[(table["network"] == network) & (table["width"] == width)]}
        for (subset_name, subset), index, metric in itertools.product(subsets.items(), _INDICES, _ROBUSTNESS_METRICS):
            index_values, metric_values = subset[[index, metric]].dropna().to_numpy().T
            correlation, low, high = compute_spearman(METRICS[index].direction * index_values, metric_values)
            yield {
                "dataset": dataset,
                "among": subset_name,
                "index": index,
                "measured": metric,
                "models": len(index_values),
                "spearman": correlation,
                "low": low,
                "high": high,
            }


def _compute_costs() -> list[dict[str, Any]]:
    """Returns the number of model evaluations of each metric, for a check of 10,000 images in ten classes."""
    # One gradient for each of the 9 target classes, then the search steps in both norms.
    gradient_count = RADIUS_IMAGE_COUNT * (9 + 2 * _RADIUS_STEP_COUNT)
    costs = {
        **dict.fromkeys(_FORWARD_PASS_INDICES, (10_000, 0)),
        **dict.fromkeys(_MARGIN_INDICES, (0, RADIUS_IMAGE_COUNT)),
        **dict.fromkeys(_RADIUS_METRICS, (0, gradient_count)),
        "corruption_accuracy": (CORRUPTION_SAMPLE_COUNT, 0),
    }
    return [
        {"figure": metric, "forward": forward_count, "forward_and_backward": backward_count}
        for metric, (forward_count, backward_count) in costs.items()
    ]


def _create_correlation_claim(statement: str, correlations: pd.DataFrame) -> Claim:
    """Returns the claim that all `correlations` are significantly positive."""
    values = correlations["spearman"]
    is_significant = correlations["low"] > 0
    value_range = f"{values.min():+.2f} to {values.max():+.2f}"
    result = f"{value_range}; {is_significant.sum()} of {len(values)} intervals are above 0"
    return Claim(statement, "every confidence interval is above 0", result, is_significant.all())


def evaluate_claims(correlations: pd.DataFrame) -> list[Claim]:
    """Returns the claims of the study, evaluated on the `correlations` from `compute_correlations`."""
    coverage = correlations[correlations["index"] == "coverage_cv"]
    margins = correlations[correlations["index"].isin(_MARGIN_INDICES)]
    has_same_norm = margins["measured"] == margins["index"].str.replace("margin", "radius")
    rows_by_statement = {
        "A lower σ/μ means a more robust model, across architectures": coverage[coverage["among"] == "all"],
        "A lower σ/μ means a more robust model, within one architecture": coverage[coverage["among"] != "all"],
        "The input margin predicts the radius in the same norm (not the paper's claim)": margins[has_same_norm],
        "The input margin predicts corruption accuracy (not the paper's claim)": margins[
            margins["measured"] == "corruption_accuracy"
        ],
    }
    return [_create_correlation_claim(statement, rows) for statement, rows in rows_by_statement.items()]


@use_plot_style()
def _plot_correlations(correlations: pd.DataFrame) -> Plot:
    """Returns a forest plot of `correlations`, with a panel for each dataset and robustness metric."""
    datasets = correlations["dataset"].unique()
    labels = [f"low {METRICS[key].label}" if METRICS[key].direction < 0 else METRICS[key].label for key in _INDICES]
    plot, axes = create_plot(
        12, 3.2 * len(datasets) + 0.3, len(datasets), len(_ROBUSTNESS_METRICS), sharex=True, sharey=True
    )
    for axis, (dataset, metric) in zip(axes.flat, itertools.product(datasets, _ROBUSTNESS_METRICS), strict=True):
        axis.axvline(0, color="black", linewidth=0.8)
        panel = correlations[(correlations["dataset"] == dataset) & (correlations["measured"] == metric)]
        for offset, (subset_name, rows) in zip((-0.15, 0.15), panel.groupby("among"), strict=True):
            y = np.arange(len(rows)) + offset
            [markers] = axis.plot(rows["spearman"], y, "o", label=subset_name)
            axis.hlines(y, rows["low"], rows["high"], markers.get_color())
        axis.set(title=f"{dataset}: {METRICS[metric].label}", xlim=(-1.03, 1.03), ylim=(len(_INDICES) - 0.5, -0.5))
        axis.set_yticks(range(len(_INDICES)), labels)
    plot.supxlabel(
        "Spearman correlation with 95% confidence interval. Positive: the index ranks correctly", fontsize="medium"
    )
    plot.legend(*axis.get_legend_handles_labels(), loc="outside right upper", frameon=False)
    return plot


@use_plot_style()
def _plot_models(models: pd.DataFrame) -> Plot:
    """Returns scatter plots of robustness metrics against indices, with a row of panels for each dataset."""
    pairs = [("coverage_cv", "corruption_accuracy"), ("coverage_cv", "radius_linf"), ("margin_linf", "radius_linf")]
    groups = list(models.groupby("dataset", sort=False))
    plot, axes = create_plot(12, 3.3 * len(groups), len(groups), len(pairs))
    for axis, ((dataset, table), (x, y)) in zip(axes.flat, itertools.product(groups, pairs), strict=True):
        sns.scatterplot(table, x=x, y=y, hue="network", legend=axis is axes[0, -1], ax=axis)
        axis.set(title=dataset, xlabel=METRICS[x].label, ylabel=METRICS[y].label)
    return plot


def run_study(config: StudyConfig, output_directory: OutputDirectory, *, quiet: bool) -> StudyReport:
    """Computes the runs of `config` that `output_directory` does not contain yet, and analyzes all of them."""
    settings = {
        "epochs": config.epochs or _DEFAULT_EPOCH_COUNT,
        "train_images": config.train_options.get("limit", _TRAINING_IMAGE_COUNT),
    }
    datasets = (config.dataset, *config.others)
    tasks = {
        f"{get_dataset_label(dataset)}/{model_index}": functools.partial(
            _train_and_evaluate, config, dataset, _sample_settings(model_index)
        )
        for dataset, model_index in itertools.product(datasets, range(config.models))
    }
    cache = StudyCache(output_directory, settings, quiet=quiet)
    model_rows = list(cache.load_or_compute(tasks).values())
    models = pd.DataFrame(model_rows).query("status == 'ok'")
    correlation_rows = list(compute_correlations(models))
    correlations = pd.DataFrame(correlation_rows)
    context = {
        "datasets": list(map(get_dataset_label, datasets)),
        "model_count": config.models,
        "failed_count": len(model_rows) - len(models),
        "hyperparameters": list(_HYPERPARAMETER_SPACE),
        "corruption_draws": CORRUPTION_SAMPLE_COUNT,
        "radius_images": RADIUS_IMAGE_COUNT,
        "radius_steps": _RADIUS_STEP_COUNT,
    }
    return StudyReport(
        evaluate_claims(correlations),
        {"models": model_rows, "correlations": correlation_rows, "costs": _compute_costs()},
        {"correlations": _plot_correlations(correlations), "models": _plot_models(models)},
        settings | context | cache.describe_provenance(),
    )
