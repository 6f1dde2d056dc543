"""Renders the plots of a report as PNG files, and reuses those whose inputs are unchanged."""

import contextlib
import hashlib
import json
from collections.abc import Iterable, Mapping

import tfrobust
from tfrobust.evaluation.analysis.records import Analysis
from tfrobust.storage.output_directory import OutputDirectory

# For each plot's file name, the keys of `ModelSummary.details` and of the metrics that it reads. None stands for the
# ranking metric.
PLOT_INPUTS = {
    "trade_off": (None, "accuracy", "radius_l2"),
    "class_curves": ("class_curves", "confusion"),
    "nakajima": ("coverage", "coverage_cv", "mean_confidence"),
    "reliability": ("reliability", "temperature"),
    "risk_coverage": ("risk_coverage",),
    "corruptions": ("corruptions",),
    "radius": ("radius", "radius_l2", "radius_linf"),
    "rotation": ("rotation",),
    "unknown": ("ood",),
}
_DIGEST_FILE = "plots.json"


def render_plots(analysis: Analysis, names: Iterable[str] = PLOT_INPUTS) -> dict[str, bytes]:
    """Returns the PNG file of each plot in `names` for which `analysis` has data."""
    # Matplotlib is slow to import, and is not needed when every plot is cached.
    from tfrobust.reporting.plots import canvas, clean, robustness
    from tfrobust.reporting.plots.context import PlotContext

    context = PlotContext(analysis)
    plot_functions = clean.PLOT_FUNCTIONS | robustness.PLOT_FUNCTIONS
    with canvas.use_plot_style():
        return {name: figure.to_png() for name in names if (figure := plot_functions[name](context))}


def _compute_digest(analysis: Analysis, plot_name: str, png: bytes) -> str:
    """Hashes all that the plot `plot_name` reads from `analysis`, together with its file `png`."""
    ranking = analysis.ranking
    keys = [key or ranking.metric_key for key in PLOT_INPUTS[plot_name]]
    model_inputs = {
        name: [
            model.class_names,
            *(
                [model.details.get(key), model.metrics.get(key), model.rescaled_metrics.get(key), model.get_caveat(key)]
                for key in keys
            ),
        ]
        for name, model in analysis.models.items()
    }
    inputs = [tfrobust.__version__, keys, ranking.order, ranking.nakajima_order[:1], model_inputs]
    return hashlib.sha256(json.dumps(inputs).encode() + png).hexdigest()


def render_plots_with_cache(analysis: Analysis, output_directory: OutputDirectory) -> dict[str, bytes]:
    """Returns `render_plots(analysis)`, reading from `output_directory` each plot that was drawn from the same data."""
    stored_digests = {}
    with contextlib.suppress(OSError, ValueError):
        stored_digests = dict(json.loads((output_directory.cache_directory / _DIGEST_FILE).read_bytes()))
    plots = {}
    stale_names = []
    for name in PLOT_INPUTS:
        path = output_directory.path / f"{name}.png"
        png = path.read_bytes() if path.is_file() else b""
        if stored_digests.get(name) != _compute_digest(analysis, name, png):
            stale_names.append(name)
        elif png:
            plots[name] = png
    return plots | render_plots(analysis, stale_names) if stale_names else plots


def save_plot_digests(analysis: Analysis, plots: Mapping[str, bytes], output_directory: OutputDirectory) -> None:
    """Records that `plots`, which have been written to `output_directory`, were drawn from `analysis`."""
    digests = {name: _compute_digest(analysis, name, plots.get(name, b"")) for name in PLOT_INPUTS}
    path = output_directory.cache_directory / _DIGEST_FILE
    path.unlink(missing_ok=True)  # Writing must not follow a symbolic link.
    path.write_text(json.dumps(digests))
