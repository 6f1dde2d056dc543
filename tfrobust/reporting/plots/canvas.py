"""The figure type and style of all plots. pyplot is not used, so a notebook's global plot state is unaffected."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from typing import Any

import matplotlib as mpl
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from tfrobust.core.errors import escape_control_characters

PALETTE = sns.color_palette("colorblind")
LIGHT_GRAY = "#b8bec6"
DARK_GRAY = "#333333"
_DPI = 110


@contextlib.contextmanager
def use_plot_style() -> Iterator[None]:
    """Applies the shared style within the context. Mathtext is disabled, so that `$` in a name is drawn literally."""
    rc_parameters: Any = {
        **sns.axes_style("whitegrid"),
        **sns.plotting_context("notebook", font_scale=0.85),
        "text.parse_math": False,
        "font.family": "DejaVu Sans",
        "grid.color": "#e6e8eb",
        "axes.prop_cycle": cycler(color=PALETTE),
    }
    with mpl.rc_context(rc_parameters), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


class Plot(Figure):
    """A Matplotlib figure that a notebook displays without pyplot."""

    def to_png(self) -> bytes:
        """Returns the figure as a PNG file."""
        buffer = io.BytesIO()
        with use_plot_style():
            if layout_engine := self.get_layout_engine():  # With an engine set, `savefig` draws everything twice.
                layout_engine.execute(self)
                self.set_layout_engine(None)
            self.savefig(buffer, format="png", dpi=_DPI, metadata={"Software": None})
        return buffer.getvalue()

    _repr_png_ = to_png


def create_plot(
    width: float, height: float, row_count: int = 1, column_count: int = 1, **options: Any
) -> tuple[Plot, Any]:
    """Returns a figure of `width` by `height` inches, and its axes `[rows, columns]`.

    Call it within `use_plot_style()`. `options` are passed to `Figure.subplots`.
    """
    figure = Plot(figsize=(width, height), dpi=_DPI, layout="constrained")
    return figure, figure.subplots(row_count, column_count, squeeze=False, **options)


def add_legend(figure: Plot, axis: Axes) -> Plot:
    """Adds the legend of `axis` outside the upper right of `figure`, and returns `figure`."""
    handles, labels = axis.get_legend_handles_labels()
    if handles:
        figure.legend(handles, labels, loc="outside right upper", frameon=False)
    return figure


def format_label(name: str, max_length: int = 28) -> str:
    """Returns `name` on one line, elided to `max_length` characters.

    A leading underscore gets a space before it, because Matplotlib omits such labels from legends.
    """
    name = escape_control_characters(name).replace("\n", " ")
    if len(name) > max_length:
        prefix_length = max_length // 3
        name = f"{name[:prefix_length]}…{name[-(max_length - prefix_length - 1) :]}"
    return f" {name}" if name.startswith("_") else name
