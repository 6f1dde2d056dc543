"""Ranks the variants of the study on photos, evaluates its claims and draws its plots."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import seaborn as sns
from scipy import stats

from tfrobust.experiments.indices import compute_spearman
from tfrobust.experiments.study_cache import RunResult
from tfrobust.experiments.study_report import Claim
from tfrobust.reporting.plots.canvas import Plot, create_plot, use_plot_style

# The runs of each variant by name, one for each seed.
type VariantRuns = Mapping[str, Sequence[RunResult]]

_Z_95 = 1.96


class RankingMetric(NamedTuple):
    """A metric by which the variants are ranked.

    Attributes:
        goal: What the metric measures.
        label: The short name of the metric.
        direction: 1 if higher is better, and −1 if lower is better.
    """

    goal: str
    label: str
    direction: int


RANKING_METRICS = {
    "ece": RankingMetric("Calibration on clean images", "ECE, clean", -1),
    "corrupted_ece": RankingMetric("Calibration on corrupted images", "ECE, corrupted", -1),
    "aurc": RankingMetric("Abstention", "AURC", -1),
    "unknown_auroc": RankingMetric("OOD detection", "OOD AUROC", 1),
}


class Ranking(NamedTuple):
    """The `best` variant by a `metric`, its `value`, and the variants `tied` with it (no significant difference)."""

    metric: RankingMetric
    best: str
    value: float
    tied: list[str]


def _get_values_by_seed(runs: Sequence[RunResult], key: str) -> np.ndarray:
    return np.array([run["metrics"][key] for run in runs], float)


def compute_mean_difference(runs: VariantRuns, first: str, second: str, key: str) -> tuple[float, float]:
    """Returns the mean of the metric `key` for variant `first` minus that for `second`, and its standard error.

    The variance is that of the difference over the bootstrap resamples of the test images, which are the same for all
    runs, plus the variances of the two means over seeds.
    """
    values = [_get_values_by_seed(runs[name], key) for name in (first, second)]
    resampled_means = [np.mean([run["resampled"][key] for run in runs[name]], axis=0) for name in (first, second)]
    seed_variance = sum(by_seed.var(ddof=1) / len(by_seed) for by_seed in values if len(by_seed) > 1)
    variance = np.var(resampled_means[0] - resampled_means[1], ddof=1) + seed_variance
    return float(values[0].mean() - values[1].mean()), float(np.sqrt(variance))


def rank_variants(runs: VariantRuns) -> list[Ranking]:
    """Returns a ranking of `runs` for each of `RANKING_METRICS`. Ties use a Bonferroni-corrected level of 0.05."""
    critical_value = stats.norm.isf(0.025 / (len(runs) - 1))
    rankings = []
    for key, metric in RANKING_METRICS.items():
        means = {name: float(_get_values_by_seed(seed_runs, key).mean()) for name, seed_runs in runs.items()}
        best, *runners_up = sorted(means, key=lambda name: -metric.direction * means[name])
        differences = {name: compute_mean_difference(runs, best, name, key) for name in runners_up}
        tied = [name for name, (difference, error) in differences.items() if abs(difference) <= critical_value * error]
        rankings.append(Ranking(metric, best, means[best], tied))
    return rankings


def build_variant_table(runs: VariantRuns) -> list[dict[str, Any]]:
    """Returns a row for each variant in `runs`, with its means over seeds. A metric that does not apply is None."""
    return [
        {"variant": name}
        | {
            key: None if value is None else float(_get_values_by_seed(seed_runs, key).mean())
            for key, value in seed_runs[0]["metrics"].items()
        }
        for name, seed_runs in runs.items()
    ]


def _create_comparison_claim(
    runs: VariantRuns, statement: str, pairs: Sequence[tuple[str, str]], key: str, sign: int
) -> Claim:
    """Returns the claim that the difference in the metric `key` is significant and has `sign` for all `pairs`."""
    differences = [compute_mean_difference(runs, first, second, key) for first, second in pairs]
    comparisons = ", ".join(f"`{first}` − `{second}`" for first, second in pairs)
    return Claim(
        statement,
        f"{RANKING_METRICS[key].label}: {comparisons}; {'above' if sign > 0 else 'below'} 0",
        ", ".join(f"{difference:+.4f} ± {_Z_95 * error:.4f}" for difference, error in differences),
        all(sign * difference > _Z_95 * error for difference, error in differences),
    )


def _create_coverage_claim(statement: str, models: pd.DataFrame, robustness: pd.Series) -> Claim:
    """Returns the claim that the σ/μ of `models` has a significant negative rank correlation with `robustness`."""
    correlation, low, high = compute_spearman(-models["coverage_cv"].to_numpy(), robustness.to_numpy())
    criterion = f"Spearman correlation over {len(models)} hidden layers; its confidence interval is above 0"
    return Claim(statement, criterion, f"{correlation:+.2f} ({low:+.2f} to {high:+.2f})", low > 0)


def evaluate_claims(runs: VariantRuns, hidden_layer_runs: Sequence[RunResult]) -> list[Claim]:
    """Returns the claims of both papers, evaluated on the `runs` of the heads and on `hidden_layer_runs`."""
    heads = ("softmax", "sigmoid")
    smoothed_pairs = [(f"{head}_smoothed", head) for head in heads]
    sparse_pairs = [(f"sparse_vd_{head}", head) for head in heads]
    comparisons = [
        ("Label smoothing increases the ECE", smoothed_pairs, "ece", 1),
        ("Sparse variational dropout improves calibration", sparse_pairs, "ece", -1),
        ("Sparse variational dropout improves calibration on corrupted images", sparse_pairs, "corrupted_ece", -1),
        ("The evidential head improves OOD detection", [("evidential", "softmax")], "unknown_auroc", 1),
        ("The abstaining head improves abstention", [("abstain", "softmax")], "aurc", -1),
    ]
    models = pd.DataFrame(hidden_layer_runs)
    accuracy_ratio = models["corrupted_accuracy"] / models["accuracy"]
    return [
        *(_create_comparison_claim(runs, *comparison) for comparison in comparisons),
        _create_coverage_claim("A lower σ/μ means a higher corruption accuracy", models, models["corrupted_accuracy"]),
        _create_coverage_claim(
            "A lower σ/μ means a higher ratio of corruption to clean accuracy", models, accuracy_ratio
        ),
    ]


def _plot_variant_metrics(runs: VariantRuns) -> Plot:
    table = pd.DataFrame([{"variant": name, **run["metrics"]} for name, seed_runs in runs.items() for run in seed_runs])
    plot, [axes] = create_plot(12, 3.6, column_count=len(RANKING_METRICS), sharey=True)
    for axis, (key, metric) in zip(axes, RANKING_METRICS.items(), strict=True):
        sns.scatterplot(table, x=key, y="variant", alpha=0.7, ax=axis)
        axis.set(xlabel=f"{metric.label} ({'higher' if metric.direction > 0 else 'lower'} is better)", ylabel="")
        axis.locator_params(axis="x", nbins=4)
    return plot


def _plot_coverage_index(hidden_layer_runs: Sequence[RunResult]) -> Plot:
    plot, [[axis]] = create_plot(7, 4)
    models = pd.DataFrame(hidden_layer_runs).astype({"width": str}).rename(columns={"regulariser": "regularizer"})
    sns.scatterplot(models, x="coverage_cv", y="corrupted_accuracy", hue="width", style="regularizer", s=60, ax=axis)
    axis.set(xlabel="σ/μ of the hidden layer", ylabel="Corruption accuracy")
    sns.move_legend(axis, "upper left", bbox_to_anchor=(1, 1), frameon=False)
    return plot


@use_plot_style()
def create_plots(runs: VariantRuns, hidden_layer_runs: Sequence[RunResult]) -> dict[str, Plot]:
    """Returns the plots of the `runs` of the heads and of `hidden_layer_runs` by file stem."""
    return {"heads": _plot_variant_metrics(runs), "index": _plot_coverage_index(hidden_layer_runs)}
