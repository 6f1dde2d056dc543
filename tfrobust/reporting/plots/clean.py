"""Plots of the metrics on clean test images: classes, neuron coverage, calibration and selective classification."""

import math

import numpy as np
import seaborn as sns

from tfrobust.evaluation.catalog import make_class_key
from tfrobust.reporting.plots.canvas import DARK_GRAY, LIGHT_GRAY, Plot, add_legend, create_plot, format_label
from tfrobust.reporting.plots.context import PlotContext

_MAX_RELIABILITY_DIAGRAM_COUNT = 8
_MAX_COLUMN_COUNT = 4


def plot_neuron_coverage(context: PlotContext) -> Plot | None:
    """Plots mean confidence against σ/μ, and each model's distribution of neuron coverage."""
    coverages = {
        name: coverage
        for name, coverage in context.collect_details("coverage").items()
        if "coverage_cv" in context.models[name].metrics
    }
    if not coverages:
        return None
    figure, [[scatter_axis, histogram_axis]] = create_plot(11, 3.8, column_count=2)
    for name in context.list_names_with_valid("coverage_cv"):
        context.draw_point(scatter_axis, name, "coverage_cv", "mean_confidence")
    for name, coverage in coverages.items():
        edges = np.array(coverage["histogram"]["edges"])
        counts = np.array(coverage["histogram"]["counts"])
        densities = counts / counts.sum() / np.diff(edges)
        histogram_axis.stairs(densities, edges, **{"linewidth": 1.5, **context.get_style(name)})
    for name in context.ranking.nakajima_order[:1]:
        metrics = context.models[name].metrics
        sns.scatterplot(
            x=[metrics["coverage_cv"].value],
            y=[metrics["mean_confidence"].value],
            s=320,
            facecolor="none",
            edgecolor=DARK_GRAY,
            linewidth=1.2,
            zorder=5,
            legend=False,
            ax=scatter_axis,
        )
    scatter_axis.margins(0.12)
    scatter_axis.set(title="Nakajima's rule selects the circled model", xlabel="σ/μ", ylabel="Mean confidence p̄")
    histogram_axis.set(
        title="Neuron coverage per image", xlabel="Fraction of active penultimate neurons", ylabel="Density"
    )
    return add_legend(figure, histogram_axis)


def plot_reliability(context: PlotContext) -> Plot | None:
    """Plots accuracy against confidence for the top-ranked models, before and after temperature scaling."""
    names = list(context.collect_details("reliability"))[:_MAX_RELIABILITY_DIAGRAM_COUNT]
    if not names:
        return None
    column_count = min(len(names), _MAX_COLUMN_COUNT)
    row_count = math.ceil(len(names) / column_count)
    figure, axes = create_plot(
        2.3 * column_count + 1.9, 2.6 * row_count + 0.2, row_count, column_count, sharex=True, sharey=True
    )
    for name, axis in zip(names, axes.flat, strict=False):
        details = context.models[name].details
        axis.plot([0, 1], [0, 1], color=LIGHT_GRAY, linestyle="--", linewidth=1)
        for source, label, color in (
            (details, "uncalibrated", "C0"),
            (details.get("temperature"), "temperature-scaled", "C1"),
        ):
            if source:
                bins = source["reliability"]
                sizes = 4 + 150 * np.sqrt(np.array(bins["count"]) / sum(bins["count"]))
                axis.scatter(bins["confidence"], bins["accuracy"], sizes, color, alpha=0.75, linewidths=0, label=label)
        axis.set(title=format_label(name, 22), xticks=[0, 0.5, 1], yticks=[0, 0.5, 1])
        axis.set(xlim=(-0.06, 1.08), ylim=(-0.06, 1.08))
    for axis in axes.flat[len(names) :]:
        axis.set_visible(False)
    figure.supxlabel("Confidence", fontsize="medium")
    figure.supylabel("Accuracy", fontsize="medium")
    return add_legend(figure, max(axes.flat, key=lambda axis: len(axis.collections)))


def plot_risk_coverage(context: PlotContext) -> Plot | None:
    """Plots the error rate of the accepted images against the acceptance rate."""
    if not (curves := context.collect_details("risk_coverage")):
        return None
    figure, [[axis]] = create_plot(8, 3.3)
    for name, curve in curves.items():
        axis.plot(curve["coverage"], curve["risk"], **context.get_style(name))
    axis.set(xlabel="Acceptance rate, most confident images first", ylabel="Error rate of accepted images")
    return add_legend(figure, axis)


def plot_class_curves(context: PlotContext) -> Plot | None:
    """Plots the precision-recall and ROC curves of each class that has them, and marks each model's argmax."""
    curves_by_model = context.collect_details("class_curves")
    class_names = list(dict.fromkeys(class_name for curves in curves_by_model.values() for class_name in curves))
    if not class_names:
        return None
    figure, axes = create_plot(10, 0.4 + 2.8 * len(class_names), len(class_names), 2)
    for class_name, (precision_axis, roc_axis) in zip(class_names, axes, strict=True):
        curves = {name: curves[class_name] for name, curves in curves_by_model.items() if class_name in curves}
        for name, curve in curves.items():
            style = context.get_style(name)
            precisions = [curve["precision"][0], *curve["precision"]]
            precision_axis.plot([0, *curve["recall"]], precisions, drawstyle="steps-pre", **style)
            roc_axis.plot(
                [0, *curve["false_positive_rate"], 1], [0, *curve["recall"], 1], drawstyle="steps-post", **style
            )
            metrics = context.models[name].metrics
            if precision := metrics.get(make_class_key(class_name, "precision")):
                recall = metrics[make_class_key(class_name, "recall")]
                precision_axis.plot(recall.value, precision.value, "o", **style | {"label": None})
        precision_axis.axhline(curve["prevalence"], color=LIGHT_GRAY, linestyle="--", linewidth=1)
        roc_axis.plot([0, 1], [0, 1], color=LIGHT_GRAY, linestyle="--", linewidth=1)
        limits = {"xlim": (-0.02, 1.02), "ylim": (-0.03, 1.03)}
        label = format_label(class_name)
        precision_axis.set(title=f"Precision-recall, class {label}", xlabel="Recall", ylabel="Precision", **limits)
        roc_axis.set(title=f"ROC, class {label}", xlabel="False positive rate", ylabel="Recall", **limits)
    return add_legend(figure, axes[0, 1])


PLOT_FUNCTIONS = {
    "class_curves": plot_class_curves,
    "nakajima": plot_neuron_coverage,
    "reliability": plot_reliability,
    "risk_coverage": plot_risk_coverage,
}
