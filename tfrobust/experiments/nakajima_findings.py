"""Evaluates Nakajima's claims on means over seeds, and draws the plots. Each table has one row per training run."""

from collections.abc import Iterator

import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes

from tfrobust.experiments.faults import FAULTS
from tfrobust.experiments.study_report import Claim
from tfrobust.reporting.plots.canvas import PALETTE, Plot, create_plot, use_plot_style

_TRAINER_COLORS = dict(zip(("sound", *FAULTS, "keras"), PALETTE, strict=False))
_AXIS_LABELS = {
    "accuracy": "Accuracy",
    "coverage_mean": "μ",
    "coverage_cv": "σ/μ",
    "mean_confidence": "Mean confidence p̄",
}
_ACCURACY_TOLERANCE = 0.01
_NO_RESULT = "no successful runs to compare"


def _format_values(values: pd.Series, format_spec: str = ".3f") -> str:
    return ", ".join(format(value, format_spec) for value in values)


def _get_confidence_columns(table: pd.DataFrame) -> dict[float, str]:
    """Returns the name of the mean confidence column of `table` for each standard deviation of the noise."""
    columns = [column for column in table if column.startswith("confidence_at_")]
    return {0.0: "mean_confidence"} | {float(column.rpartition("_")[2]): column for column in columns}


def _list_faults(table: pd.DataFrame) -> list[str]:
    return [fault for fault in FAULTS if fault in set(table["trainer"])]


def _create_trend_claim(statement: str, values: pd.Series, sign: int) -> Claim:
    """Returns the claim that `values`, indexed by width, strictly increase (`sign` 1) or decrease (`sign` −1)."""
    return Claim(statement, "at each step in width", _format_values(values), (sign * values.diff().dropna() > 0).all())


def _create_difference_claim(statement: str, criterion: str, differences: pd.Series, sign: int) -> Claim:
    """Returns the claim that all available `differences` have the given `sign`. It does not hold if there are none."""
    differences = differences.dropna()
    holds = not differences.empty and (sign * differences > 0).all()
    return Claim(statement, criterion, _format_values(differences, "+.3f") or _NO_RESULT, holds)


def _evaluate_preliminary_claims(table: pd.DataFrame) -> Iterator[Claim]:
    """Yields the claims about networks with one hidden layer."""
    *_, max_noise_column = _get_confidence_columns(table).values()
    table = table.assign(confidence_drop=table["mean_confidence"] - table[max_noise_column])
    means = table.groupby(["trainer", "width"]).mean(numeric_only=True)
    baseline = means.loc["sound"]
    yield _create_trend_claim("Accuracy increases with width under fault-free training", baseline["accuracy"], 1)
    yield _create_trend_claim("μ decreases with width under fault-free training", baseline["coverage_mean"], -1)
    yield _create_trend_claim("σ/μ decreases with width under fault-free training", baseline["coverage_cv"], -1)
    for fault in _list_faults(table):
        faulty = means.loc[fault]
        differences = (faulty - baseline).dropna()
        yield Claim(
            f"Accuracy is about equal with a fault ({fault})",
            f"within {_ACCURACY_TOLERANCE} of fault-free training at each width",
            _format_values(differences["accuracy"], "+.3f"),
            (differences["accuracy"].abs() <= _ACCURACY_TOLERANCE).all(),
        )
        yield _create_difference_claim(
            f"μ is lower with a fault ({fault})", "at each width", differences["coverage_mean"], -1
        )
        yield _create_trend_claim(f"σ/μ increases with width under a fault ({fault})", faulty["coverage_cv"], 1)
        yield _create_difference_claim(
            f"Confidence drops more under noise with a fault ({fault})",
            "at the strongest noise, at each width",
            differences["confidence_drop"],
            1,
        )


def _evaluate_application_claims(table: pd.DataFrame, dataset: str) -> Iterator[Claim]:
    """Yields the claims about CNNs, evaluated on the rows of `table` for `dataset`."""
    levels = ["trainer", "optimizer", "network"]
    # A combination whose runs all failed on this dataset becomes a row of NaN.
    combinations = pd.MultiIndex.from_product([sorted(set(table[level])) for level in levels], names=levels)
    means = table[table["dataset"] == dataset].groupby(levels).mean(numeric_only=True).reindex(combinations)
    for fault in _list_faults(table):
        differences = means.loc[fault] - means.loc["sound"]
        statement = f"On {dataset}, a CNN has a higher σ/μ with a fault ({fault})"
        yield _create_difference_claim(statement, "for each optimizer and CNN", differences["coverage_cv"], 1)
    fault_free = means.loc[["sound", "keras"]]
    differences = fault_free.xs("adam", level="optimizer") - fault_free.xs("sgd", level="optimizer")
    for metric, label in (("accuracy", "accuracy"), ("coverage_cv", "σ/μ")):
        statement = f"On {dataset}, Adam gives a higher {label} than SGD"
        criterion = "for each CNN, with `sound` and with `keras`"
        yield _create_difference_claim(statement, criterion, differences[metric], 1)
    difference = means.loc["keras"].mean() - means.loc["sound"].mean()
    yield Claim(
        f"On {dataset}, Keras's `fit` has the better trade-off on average",
        "a lower mean σ/μ than `sound`, and no lower p̄",
        f"σ/μ {difference['coverage_cv']:+.3f}, p̄ {difference['mean_confidence']:+.3f}",
        difference["coverage_cv"] < 0 <= difference["mean_confidence"],
    )


def evaluate_claims(preliminary: pd.DataFrame, application: pd.DataFrame) -> list[Claim]:
    """Returns the claims about the `preliminary` experiment, then those about each dataset in `application`."""
    claims = list(_evaluate_preliminary_claims(preliminary))
    for dataset in application["dataset"].unique():
        claims += _evaluate_application_claims(application, dataset)
    return claims


def _move_legend_outside(axis: Axes) -> None:
    sns.move_legend(axis, "upper left", bbox_to_anchor=(1, 1), frameon=False)


def _draw_scatter(table: pd.DataFrame, x: str, y: str, marker: str, axis: Axes, *, legend: bool = True) -> None:
    """Draws column `y` of `table` against column `x`, with a color by trainer and a marker by the column `marker`."""
    sns.scatterplot(table, x=x, y=y, hue="trainer", style=marker, palette=_TRAINER_COLORS, s=60, legend=legend, ax=axis)
    axis.set(xlabel=_AXIS_LABELS[x], ylabel=_AXIS_LABELS[y])
    if legend:
        _move_legend_outside(axis)


def _draw_lines(table: pd.DataFrame, x: str, y: str, axis: Axes, *, legend: bool = True) -> None:
    """Draws each trainer's mean of column `y` against column `x`, with a band from the minimum to the maximum."""
    options = {"hue": "trainer", "palette": _TRAINER_COLORS, "marker": "o", "errorbar": ("pi", 100)}
    sns.lineplot(table, x=x, y=y, **options, legend=legend, ax=axis)
    if legend:
        _move_legend_outside(axis)


def _plot_accuracy_by_width(table: pd.DataFrame) -> Plot:
    widths = sorted(table["width"].unique())
    plot, [[axis]] = create_plot(7, 4)
    _draw_lines(table, "width", "accuracy", axis)
    axis.set_xscale("log", base=2)
    axis.set_xticks(widths, widths)
    axis.set(xlabel="Hidden units", ylabel="Accuracy")
    return plot


def _plot_metric_pair(table: pd.DataFrame, x: str, y: str) -> Plot:
    plot, [[axis]] = create_plot(7, 4)
    _draw_scatter(table, x, y, "width", axis)
    return plot


def _plot_confidence_by_noise(table: pd.DataFrame) -> Plot:
    widths = sorted(table["width"].unique())
    columns = _get_confidence_columns(table)
    long_table = pd.concat(
        [table.assign(noise_std=std, confidence=table[column]) for std, column in columns.items()], ignore_index=True
    )
    plot, [axes] = create_plot(12, 3.6, column_count=len(widths), sharey=True)
    for width, axis in zip(widths, axes, strict=True):
        rows = long_table[long_table["width"] == width]
        _draw_lines(rows, "noise_std", "confidence", axis, legend=width == widths[-1])
        axis.set(
            title=f"{width} hidden units", xlabel="Noise standard deviation", ylabel=_AXIS_LABELS["mean_confidence"]
        )
    return plot


def _plot_application(table: pd.DataFrame) -> Plot:
    """Plots mean confidence against σ/μ, with a row of panels for each dataset and a column for each network."""
    panels = list(table.groupby(["dataset", "network"]))
    row_count = table["dataset"].nunique()
    plot, axes = create_plot(12, 4.2 * row_count, row_count, -(-len(panels) // row_count))
    for index, (labels, rows) in enumerate(panels):
        axis = axes.flat[index]
        _draw_scatter(rows, "coverage_cv", "mean_confidence", "optimizer", axis, legend=index == len(panels) - 1)
        axis.set_title(", ".join(labels))
    return plot


@use_plot_style()
def create_plots(preliminary: pd.DataFrame, application: pd.DataFrame) -> dict[str, Plot]:
    """Returns the plots of the `preliminary` and `application` experiments by file stem."""
    return {
        "figure3": _plot_accuracy_by_width(preliminary),
        "figure4": _plot_metric_pair(preliminary, "mean_confidence", "coverage_mean"),
        "figure5": _plot_metric_pair(preliminary, "coverage_cv", "accuracy"),
        "noise": _plot_confidence_by_noise(preliminary),
        "figure6": _plot_application(application),
    }
