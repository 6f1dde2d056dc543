"""Renders a report as plain text for a terminal."""

import io
import itertools
import textwrap
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from tfrobust.core.errors import escape_control_characters
from tfrobust.evaluation.analysis.records import Analysis, ModelSummary
from tfrobust.evaluation.analysis.text.formatting import format_decimal, format_interval
from tfrobust.evaluation.catalog import get_metric
from tfrobust.reporting import content

_MAX_MODEL_COLUMN_COUNT = 3
_UNLIMITED_WIDTH = 1000
_TEXT_WRAPPER = textwrap.TextWrapper(110, subsequent_indent="  ", break_on_hyphens=False, break_long_words=False)


def _format_metric_cell(model: ModelSummary, key: str, *, with_interval: bool) -> str:
    if (estimate := model.get_comparable_metric(key)) is None:
        return "-"
    text = format_decimal(estimate.value)
    if caveat := model.get_caveat(key):
        return f"{text} ({caveat})"
    return f"{text} ({format_interval(estimate)})" if with_interval and estimate.low < estimate.high else text


def _format_change_cell(model: ModelSummary, key: str) -> str:
    change = model.changes.get(key)
    return f"{format_decimal(change.value)} ({format_interval(change)})" if change else ""


def _format_model_title(analysis: Analysis, name: str) -> str:
    tags = content.list_tags(analysis, name)
    return f"{name} ({', '.join(tags)})" if tags else name


def _build_model_rows(analysis: Analysis, keys: list[str]) -> list[list[str]]:
    """Returns a header, and a row for each model with the metrics `keys`. Only the first has an interval."""
    names = analysis.model_names
    rows = [["model", *(get_metric(key).label for key in keys)]]
    for name in names:
        cells = (_format_metric_cell(analysis.models[name], key, with_interval=key == keys[0]) for key in keys)
        rows.append([_format_model_title(analysis, name), *cells])
    if analysis.baseline is not None and keys:
        changes = (_format_change_cell(analysis.models[name], keys[0]) for name in names)
        for row, cell in zip(rows, ["change", *changes], strict=True):
            row.insert(2, cell)
    return rows


def _build_metric_rows(
    analysis: Analysis, names: Sequence[str], keys: list[str], *, include_all: bool
) -> list[list[str]]:
    """Returns a header, and a row for each metric in `keys` with a column for each model in `names`."""
    models = [analysis.models[name] for name in names]
    keys_with_change = {analysis.ranking.metric_key, "accuracy", *content.get_gated_keys(analysis)}
    rows = [["metric (95% confidence interval)", *(_format_model_title(analysis, name) for name in names)]]
    for key in keys:
        rows.append([get_metric(key).label, *(_format_metric_cell(model, key, with_interval=True) for model in models)])
        changes = [_format_change_cell(model, key) for model in models]
        if (include_all or key in keys_with_change) and any(changes):
            rows.append(["  change", *changes])
        if key == "ece":
            floors = (model.details.get("ece_if_calibrated") for model in models)
            rows.append(
                ["  if perfectly calibrated", *("-" if floor is None else format_decimal(floor) for floor in floors)]
            )
    if include_all:
        layers = [
            f"{model.facts['layer']}, {model.facts['width']} units" if model.facts["layer"] else "-" for model in models
        ]
        rows.append(["penultimate layer", *layers])
    return rows


def _format_table(rows: list[list[str]], header_width: int = _UNLIMITED_WIDTH) -> str:
    """Aligns `rows`, of which the first is the header and is wrapped at `header_width` characters."""
    header, *body = [[escape_control_characters(cell).replace("\n", " ") for cell in row] for row in rows]
    header = [textwrap.fill(cell, header_width, break_long_words=False) for cell in header]
    table = Table(*header, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for row in body:
        table.add_row(*row)
    output = io.StringIO()
    console = Console(
        file=output, width=_UNLIMITED_WIDTH, markup=False, emoji=False, color_system=None, force_jupyter=False
    )
    console.print(table)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def _format_metric_tables(analysis: Analysis) -> list[str]:
    """Returns tables with a column for each model, or one with a row for each if there are many and few metrics."""
    include_all = bool(analysis.provenance["settings"].get("all_metrics"))
    keys = content.list_metric_keys(analysis, include_all=include_all)
    if len(analysis.models) > _MAX_MODEL_COLUMN_COUNT and not include_all:
        return [_format_table(_build_model_rows(analysis, keys), header_width=10)]
    return [
        _format_table(_build_metric_rows(analysis, names, keys, include_all=include_all))
        for names in itertools.batched(analysis.model_names, _MAX_MODEL_COLUMN_COUNT, strict=False)
    ]


def _wrap_lines(lines: Iterable[str]) -> str:
    return "\n".join(_TEXT_WRAPPER.fill(escape_control_characters(line)) for line in lines)


def _format_section(title: str, items: Sequence[str]) -> str:
    return _wrap_lines([f"{title}:", *(f"- {item}" for item in items)]) if items else ""


def render_text(analysis: Analysis) -> str:
    """Renders the preprocessing, metrics, notes, verdict, weaknesses, σ/μ and next command of `analysis`."""
    blocks = [
        _wrap_lines(content.list_descriptions(analysis)),
        *_format_metric_tables(analysis),
        _wrap_lines([*content.list_notes(analysis), *content.list_cache_notes(analysis)]),
        _wrap_lines(analysis.verdict),
        _format_section(f"Weaknesses of {analysis.ranking.best_model}", analysis.weaknesses),
        _format_section(content.COVERAGE_TITLE, content.list_coverage_lines(analysis)),
    ]
    if analysis.next_command:
        command = escape_control_characters(analysis.next_command)
        blocks.append(f"Next: {command}\n{_wrap_lines(analysis.next_command_notes)}".strip())
    return "\n\n".join(filter(None, blocks))
