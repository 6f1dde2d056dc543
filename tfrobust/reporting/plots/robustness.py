"""Plots of measured robustness: trade-offs, corruptions, adversarial radius, rotation and OOD inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import seaborn as sns
from matplotlib.axes import Axes

from tfrobust.data.images.thumbnails import from_thumbnail
from tfrobust.evaluation.analysis.ranking import TRADE_OFF_KEYS
from tfrobust.evaluation.analysis.records import has_equal_metrics
from tfrobust.evaluation.catalog import get_metric
from tfrobust.metrics.validity import get_class_name
from tfrobust.reporting.plots.canvas import Plot, add_legend, create_plot, format_label
from tfrobust.reporting.plots.context import PlotContext

_MAX_HEATMAP_ROW_COUNT = 10
_MAX_GALLERY_MODEL_COUNT = 3
_MAX_GALLERY_COUNT = 4
_FRACTION_LIMITS = (0, 1.03)


def plot_trade_offs(context: PlotContext) -> Plot | None:
    """Plots the ranking metric against clean accuracy and against the L2 radius."""
    y_key = context.ranking.metric_key
    names_by_key = {key: context.list_names_with_valid(y_key, key) for key in TRADE_OFF_KEYS if key != y_key}
    x_keys = [
        key
        for key, names in names_by_key.items()
        if len(names) > 1 and not has_equal_metrics([context.models[name] for name in names], key, y_key)
    ]
    if not x_keys:
        return None
    figure, [axes] = create_plot(2 + 4.5 * len(x_keys), 3.6, column_count=len(x_keys), sharey=True)
    for x_key, axis in zip(x_keys, axes, strict=True):
        for name in names_by_key[x_key]:
            context.draw_point(axis, name, x_key, y_key)
        axis.set_xlabel("clean accuracy" if x_key == "accuracy" else get_metric(x_key).label)
    axes[0].set_ylabel(format_label(get_metric(y_key).label, 40))
    return add_legend(figure, axes[0])


def _get_accuracy(summary: Mapping[str, Any] | None) -> float:
    """Returns the accuracy in the `summary` of a corruption or severity, or NaN if no image was drawn for it."""
    return summary["accuracy"]["value"] if summary and summary["images"] else np.nan


def _draw_corruption_heatmap(axis: Axes, summaries: Mapping[str, Mapping[str, Any]]) -> None:
    """Draws the accuracies in `summaries`, which are keyed by model name and then by corruption."""
    kinds = list(dict.fromkeys(kind for model_summaries in summaries.values() for kind in model_summaries))
    sns.heatmap(
        [[_get_accuracy(model_summaries.get(kind)) for kind in kinds] for model_summaries in summaries.values()],
        xticklabels=[kind.replace("_", "\n") for kind in kinds],
        yticklabels=list(map(format_label, summaries)),
        vmin=0,
        vmax=1,
        cmap="crest",
        annot=True,
        fmt=".0%",
        cbar=False,
        linewidths=1,
        ax=axis,
    )
    axis.tick_params(labelrotation=0, labelsize="small")
    axis.set_title("Accuracy by corruption")


def plot_corruptions(context: PlotContext) -> Plot | None:
    """Plots accuracy by corruption for the top-ranked models, and accuracy, confidence and ECE by severity."""
    if not (details := context.collect_details("corruptions")):
        return None
    heatmap_names = list(details)[:_MAX_HEATMAP_ROW_COUNT]
    heatmap_height = 0.5 + 0.3 * len(heatmap_names)
    figure = Plot(figsize=(11, 3.3 + heatmap_height), layout="constrained")
    top, bottom = figure.subfigures(2, height_ratios=[heatmap_height + 0.4, 2.9], squeeze=False)[:, 0]
    _draw_corruption_heatmap(top.subplots(), {name: details[name]["by_kind"] for name in heatmap_names})
    axes = bottom.subplots(1, 3)
    for name, corruptions in details.items():
        summaries = corruptions["by_severity"]
        severities = range(1, len(summaries) + 1)
        points = [(_get_accuracy(summary), summary["confidence"], summary.get("ece")) for summary in summaries]
        for axis, values in zip(axes, np.array(points, float).T, strict=True):
            axis.plot(severities, values, marker=".", **context.get_style(name))
    for axis, title in zip(axes, ("Accuracy", "Mean confidence", "ECE"), strict=True):
        axis.set(title=title, xlabel="Severity", xticks=severities)
    axes[1].sharey(axes[0])
    axes[0].autoscale()
    axes[2].set_visible(any(summary.get("ece") is not None for summary in summaries))
    bottom.legend(*axes[0].get_legend_handles_labels(), loc="outside right upper", frameon=False)
    return figure


def plot_robust_accuracy(context: PlotContext) -> Plot | None:
    """Plots robust accuracy against the L2 and L∞ norms of the perturbation."""
    if not (details := context.collect_details("radius")):
        return None
    figure, [axes] = create_plot(11, 3.3, column_count=2, sharey=True)
    for axis, (norm, norm_label) in zip(axes, {"l2": "L2", "linf": "L∞"}.items(), strict=True):
        for name, radius in details.items():
            curve = radius["accuracy_by_size"][norm]
            norms = np.multiply(curve["size"], context.get_scale(name, f"radius_{norm}"))
            axis.plot(norms, curve["accuracy"], **context.get_style(name))
        axis.set(xlabel=f"{norm_label} norm of the perturbation (pixel range 0 to 1)", ylim=_FRACTION_LIMITS)
    axes[0].set_ylabel("Robust accuracy")
    return add_legend(figure, axes[0])


def _draw_rotated_images(axis: Axes, thumbnails: Sequence[str]) -> None:
    """Draws `thumbnails`, which are evenly spaced from 0 to 360 degrees, each at its angle."""
    step = 360 / (len(thumbnails) - 1)
    if all(thumbnails):
        axis.imshow(np.hstack(list(map(from_thumbnail, thumbnails))), extent=(-step / 2, 360 + step / 2, 0, step))
    axis.set(yticks=[], xticks=range(0, 361, 90), xlabel="Angle in degrees")
    axis.grid(False)
    axis.set_anchor("N")


def plot_rotation(context: PlotContext) -> Plot | None:
    """Plots confidence by angle for one image, and mean confidence and accuracy by angle for a sample of images."""
    if not (details := context.collect_details("rotation")):
        return None
    figure, [[example_axis, confidence_axis], [image_axis, accuracy_axis]] = create_plot(
        11, 4.4, 2, 2, sharex=True, height_ratios=[2, 1]
    )
    for name, rotation in details.items():
        example = rotation["image"]
        mean = rotation["mean"]
        example_axis.plot(example["angles"], example["confidence"], **context.get_style(name))
        confidence_axis.plot(mean["angles"], mean["confidence"], **context.get_style(name))
        accuracy_axis.plot(mean["angles"], mean["accuracy"], **context.get_style(name))
    _draw_rotated_images(image_axis, example["strip"])
    class_name = format_label(get_class_name(context.models[name].class_names, example["label"]))
    example_axis.set(
        title=f"Test image {example['index']}, class {class_name}", ylabel="Confidence", ylim=_FRACTION_LIMITS
    )
    confidence_axis.set(title=f"Mean over {mean['images']} images", ylabel="Confidence", ylim=_FRACTION_LIMITS)
    accuracy_axis.set(xlabel="Angle in degrees", ylabel="Accuracy", ylim=_FRACTION_LIMITS)
    return add_legend(figure, example_axis)


def draw_gallery(
    image_axis: Axes, bar_axis: Axes, examples: Sequence[Mapping[str, Any]], color: Any, class_names: Sequence[str] = ()
) -> None:
    """Draws each image above a bar chart of a model's class confidences.

    All examples share two axes, which is far faster to draw than two axes for each.

    Args:
        image_axis: The axis for the images.
        bar_axis: The axis below it, for the bars.
        examples: Each has a thumbnail or None as `image`, output indices as `classes`, and their `confidences`.
        color: Color of the bars.
        class_names: Names of the model's outputs, if it has any.
    """
    for column, example in enumerate(examples):
        if example["image"]:
            image_axis.imshow(from_thumbnail(example["image"]), extent=(column + 0.1, column + 0.9, 0, 0.8))
        confidences = example["confidences"]
        x_values = column + 0.1 + 0.8 * (np.arange(len(confidences)) + 0.5) / len(confidences)
        bar_axis.vlines(x_values, 0, np.maximum(confidences, 0.015), color=color, linewidth=5)
        predicted = example["classes"][int(np.argmax(confidences))]
        prefix = (
            f"{format_label(get_class_name(class_names, predicted), 16)}\n" if class_names else f"class {predicted}: "
        )
        bar_axis.text(column + 0.5, -0.08, f"{prefix}{max(confidences):.3f}", ha="center", va="top", size="small")
    image_axis.set(xlim=(0, max(len(examples), 8)), ylim=(0, 0.8))
    image_axis.set_axis_off()
    bar_axis.set(xlim=image_axis.get_xlim(), ylim=(0, 1.05), xticks=[], yticks=[0, 1])


def plot_ood_examples(context: PlotContext) -> Plot | None:
    """Plots the out-of-distribution images on which the top-ranked models are most confident."""
    galleries = [
        (name, dataset_name, summary["surest"])
        for name, ood in list(context.collect_details("ood").items())[:_MAX_GALLERY_MODEL_COUNT]
        for dataset_name, summary in ood["sets"].items()
    ][:_MAX_GALLERY_COUNT]
    if not galleries:
        return None
    figure, axes = create_plot(10, 2.35 * len(galleries), 2 * len(galleries), height_ratios=[1.5, 1] * len(galleries))
    for (name, dataset_name, examples), (image_axis, bar_axis) in zip(galleries, axes.reshape(-1, 2), strict=True):
        draw_gallery(image_axis, bar_axis, examples, context.get_style(name)["color"], context.models[name].class_names)
        image_axis.set_title(f"{format_label(name)} on {format_label(dataset_name, 50)}", loc="left")
    return figure


PLOT_FUNCTIONS = {
    "trade_off": plot_trade_offs,
    "corruptions": plot_corruptions,
    "radius": plot_robust_accuracy,
    "rotation": plot_rotation,
    "unknown": plot_ood_examples,
}
