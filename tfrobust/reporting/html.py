"""Renders a report as one self-contained HTML page."""

import base64
from collections.abc import Mapping

from tfrobust.data.images.thumbnails import remove_thumbnails
from tfrobust.evaluation.analysis.decision_rule import describe_decision_rule
from tfrobust.evaluation.analysis.records import Analysis
from tfrobust.evaluation.analysis.text import formatting
from tfrobust.evaluation.catalog import METRICS, get_metric
from tfrobust.reporting import class_table, confusion_matrix, content
from tfrobust.reporting.report_schema import ESTIMATE_SCHEMA
from tfrobust.reporting.template_engine import create_environment

_ENVIRONMENT = create_environment(
    format_change=formatting.format_change,
    format_count=formatting.format_count,
    format_decimal=formatting.format_decimal,
    format_interval=formatting.format_interval,
    format_metric=formatting.format_metric,
    format_percent=formatting.format_percent,
    to_estimate=ESTIMATE_SCHEMA.decode,
)


def render_html(analysis: Analysis, plots: Mapping[str, bytes], *, is_standalone: bool) -> str:
    """Renders `analysis` as HTML.

    Args:
        analysis: The results to render.
        plots: PNG files by plot name. The section of a missing plot is omitted.
        is_standalone: If true, the result is a whole document, and otherwise a fragment for a notebook.
    """
    details = [model.details for model in analysis.models.values()]
    return _ENVIRONMENT.get_template("report.html.jinja").render(
        is_standalone=is_standalone,
        analysis=analysis,
        models=analysis.models,
        ranking=analysis.ranking,
        names=analysis.model_names,
        metrics=METRICS,
        get_metric=get_metric,
        class_table=class_table,
        describe_decision_rule=describe_decision_rule,
        content=content,
        confusion_matrix=confusion_matrix,
        has_thumbnails=bool(analysis.thumbnails) or remove_thumbnails(details) != details,
        plots={name: base64.b64encode(png).decode() for name, png in plots.items()},
    )
