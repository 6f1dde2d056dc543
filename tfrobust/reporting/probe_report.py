"""Writes the report of `CoverageProbe`: neuron coverage, confidence and accuracy by epoch."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import seaborn as sns
from matplotlib.ticker import MaxNLocator

from tfrobust.reporting.plots.canvas import Plot, create_plot, use_plot_style
from tfrobust.storage.files import write_csv

History = Sequence[Mapping[str, float]]
PROBE_FILES = ("probe.csv", "probe.png")
# For each panel's title, the legend label of each key of the logs.
_PANELS = {
    "σ/μ": {"coverage_cv": "σ/μ"},
    "Fraction of neurons": {"coverage_mean": "active (μ)", "never_firing": "never active"},
    "On held-out images": {"mean_confidence": "mean confidence (p̄)", "probe_accuracy": "accuracy"},
}


def _add_epoch_numbers(history: History) -> list[dict[str, float]]:
    return [{"epoch": epoch, **logs} for epoch, logs in enumerate(history, 1)]


@use_plot_style()
def plot_probe(history: History) -> Plot:
    """Plots σ/μ, the fraction of active neurons, confidence and accuracy from `history`, the logs of each epoch."""
    rows = _add_epoch_numbers(history)
    figure, [axes] = create_plot(10, 3, column_count=len(_PANELS))
    for axis, (title, curves) in zip(axes, _PANELS.items(), strict=True):
        for key, label in curves.items():
            if points := {row["epoch"]: row[key] for row in rows if key in row}:
                sns.lineplot(x=list(points), y=list(points.values()), marker="o", label=label, errorbar=None, ax=axis)
        axis.set(title=title, xlabel="Epoch")
        axis.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure


def write_probe_report(directory: Path, history: History) -> None:
    """Writes `history` to `directory` as `probe.csv`, with a row for each epoch, and its plot as `probe.png`."""
    write_csv(directory / "probe.csv", _add_epoch_numbers(history))
    (directory / "probe.png").write_bytes(plot_probe(history).to_png())
