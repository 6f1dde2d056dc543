"""`PlotContext`, which gives the plots of a report their data and a consistent color for each model."""

from typing import Any

from matplotlib.axes import Axes

from tfrobust.evaluation.analysis.records import Analysis
from tfrobust.reporting.plots.canvas import LIGHT_GRAY, PALETTE, format_label

_MAX_COLORED_MODEL_COUNT = 6


class PlotContext:
    """The models of `analysis`, as plots draw them.

    The top-ranked models and the one that Nakajima's rule selects get a color and a legend entry. The remainder are
    gray, so that a plot of 50 models stays readable.
    """

    def __init__(self, analysis: Analysis) -> None:
        self.ranking = analysis.ranking
        self.models = analysis.models
        self._names = analysis.model_names
        colored_names = dict.fromkeys([*self._names[:_MAX_COLORED_MODEL_COUNT], *self.ranking.nakajima_order[:1]])
        self._colors = dict(zip(colored_names, PALETTE, strict=False))

    def collect_details(self, key: str) -> dict[str, Any]:
        """Returns `details[key]` of each model that has it, by name, from best to worst."""
        return {name: self.models[name].details[key] for name in self._names if key in self.models[name].details}

    def list_names_with_valid(self, *keys: str) -> list[str]:
        """Returns the models that have all of the metrics `keys` without a caveat, from best to worst."""
        return [
            name
            for name in self._names
            if all(key in self.models[name].metrics and not self.models[name].get_caveat(key) for key in keys)
        ]

    def get_scale(self, name: str, key: str) -> float:
        """Returns the factor that converts the metric `key` of the model `name` to the smallest input size."""
        estimate = self.models[name].metrics.get(key)
        rescaled = self.models[name].rescaled_metrics.get(key)
        return rescaled.value / estimate.value if estimate and rescaled and estimate.value else 1.0

    def get_style(self, name: str) -> dict[str, Any]:
        """Returns the Matplotlib keyword arguments for the lines and points of the model `name`."""
        if name not in self._colors:
            return {"color": LIGHT_GRAY, "linewidth": 0.8, "zorder": 2}
        zorder = 3 + 1 / (1 + self._names.index(name))
        return {"color": self._colors[name], "label": format_label(name), "zorder": zorder}

    def draw_point(self, axis: Axes, name: str, x_key: str, y_key: str) -> None:
        """Draws the metrics `x_key` and `y_key` of the model `name` on `axis`, with their confidence intervals."""
        x = self.models[name].get_comparable_metric(x_key)
        y = self.models[name].get_comparable_metric(y_key)
        assert x
        assert y
        x_errors = [[x.value - x.low], [x.high - x.value]]
        y_errors = [[y.value - y.low], [y.high - y.value]]
        axis.errorbar(x.value, y.value, y_errors, x_errors, fmt="o", elinewidth=1, **self.get_style(name))
