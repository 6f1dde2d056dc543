"""Renders `summary.md`, the verdict as Markdown for a CI job to post."""

import re
from collections.abc import Iterable

from tfrobust.core.errors import escape_control_characters
from tfrobust.evaluation.analysis.records import Analysis, ModelSummary
from tfrobust.evaluation.analysis.text.formatting import format_change, format_count, format_metric
from tfrobust.evaluation.catalog import get_metric
from tfrobust.reporting import content

_MAX_ROW_COUNT = 60
# An underscore within a word is not markup, so it needs no escape.
_MARKUP_PATTERN = re.compile(r"[\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_])|^[#+=-]")


def _escape(text: str) -> str:
    """Returns `text` on one line, escaped so that Markdown shows it literally and it mentions no user."""
    return _MARKUP_PATTERN.sub(r"\\\g<0>", escape_control_characters(text).replace("\n", " ")).replace("@", "@\u2060")


def _create_fence(text: str, min_length: int) -> str:
    """Returns at least `min_length` backticks, and more than any run of them in `text`."""
    return "`" * max(min_length, *(len(run) + 1 for run in re.findall("`*", text)))


def _format_inline_code(text: str) -> str:
    text = escape_control_characters(text).replace("\n", " ").replace("|", "\\|")
    fence = _create_fence(text, 1)
    return f"{fence}{text}{fence}"


def _format_table(header: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows[:_MAX_ROW_COUNT])]
    if len(rows) > _MAX_ROW_COUNT:
        lines.append(f"\n{len(rows) - _MAX_ROW_COUNT:,} more rows are in report.html.")
    return "\n".join(lines)


def _format_bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {_escape(line)}" for line in lines)


def _format_metric_cell(model: ModelSummary, key: str) -> str:
    if (estimate := model.get_comparable_metric(key)) is None:
        return "–"
    text = format_metric(estimate.value, key)
    if caveat := model.get_caveat(key):
        return f"{text} ({caveat})"
    return f"{text} ({format_change(model.changes[key].value, key)})" if key in model.changes else text


def _format_metric_table(analysis: Analysis) -> str:
    keys = content.list_metric_keys(analysis)
    rows = []
    for name in analysis.model_names:
        title = "".join([_escape(name), *(f" ({tag})" for tag in content.list_tags(analysis, name))])
        rows.append([title, *(_format_metric_cell(analysis.models[name], key) for key in keys)])
    return _format_table(["Model", *(_escape(get_metric(key).label) for key in keys)], rows)


def _format_requirement_table(analysis: Analysis) -> str:
    rows = [
        [
            "pass" if result.is_met else "**FAIL**",
            _escape(result.model_name),
            _format_inline_code(result.requirement),
            _escape(result.description),
        ]
        for result in sorted(analysis.requirement_results, key=lambda result: result.is_met)
    ]
    return _format_table(["Result", "Model", "Requirement", "Value"], rows)


def render_markdown(analysis: Analysis) -> str:
    """Renders the verdict, gate, main metrics, weaknesses and next command of `analysis`, without any image."""
    provenance = analysis.provenance
    blocks = [f"## {_escape(analysis.verdict[0])}", _format_bullets(analysis.verdict[1:])]
    if analysis.requirement_results:
        outcome = "not met" if analysis.unmet_requirements else "met"
        blocks += [f"### Requirements: {outcome}", _format_requirement_table(analysis)]
    blocks += [
        f"### Metrics on {format_count(provenance['images'], 'image')} of {_escape(provenance['dataset'])}",
        _format_metric_table(analysis),
    ]
    if analysis.baseline is not None:
        blocks.append(f"Changes in parentheses are from the baseline, {_escape(analysis.baseline)}.")
    if analysis.weaknesses and analysis.ranking.best_model:
        blocks += [f"### Weaknesses of {_escape(analysis.ranking.best_model)}", _format_bullets(analysis.weaknesses)]
    if coverage_lines := content.list_coverage_lines(analysis):
        blocks += [f"### {content.COVERAGE_TITLE}", _format_bullets(coverage_lines)]
    if notes := [*content.list_descriptions(analysis), *content.list_notes(analysis)]:
        blocks += ["### Notes", _format_bullets(notes[:_MAX_ROW_COUNT])]
    if command := analysis.next_command:
        fence = _create_fence(command, 3)
        blocks += [
            "### Next",
            f"{fence}sh\n{escape_control_characters(command)}\n{fence}",
            _escape(" ".join(analysis.next_command_notes)),
        ]
    return "\n\n".join(filter(None, blocks)) + "\n"
