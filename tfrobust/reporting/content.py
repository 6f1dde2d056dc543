"""The text and table columns that the terminal output, the Markdown summary and the HTML page have in common."""

import collections
from collections.abc import Iterable, Mapping

from tfrobust.core.errors import format_list
from tfrobust.evaluation.analysis.records import Analysis, has_equal_metrics
from tfrobust.evaluation.analysis.text.formatting import format_decimal
from tfrobust.evaluation.analysis.text.verdict import format_model_names
from tfrobust.evaluation.catalog import METRICS

COVERAGE_TITLE = "Neuron coverage (Nakajima's rule)"
_MAX_NAMED_MODEL_COUNT = 3
_MAX_COVERAGE_VALUE_COUNT = 8
_STATUS_TAGS = {"weak_class": "weak class", "training_data": "training leakage", "not_finite": "NaN outputs"}


def list_tags(analysis: Analysis, name: str) -> list[str]:
    """Returns short labels for the model `name`: "baseline" if it is, and its status unless that is "ok"."""
    status = analysis.models[name].status
    tags = ["baseline"] if name == analysis.baseline else []
    return tags if status == "ok" else [*tags, _STATUS_TAGS.get(status, status.replace("_", " "))]


def get_gated_keys(analysis: Analysis) -> set[str]:
    """Returns the keys of the metrics that a requirement in `analysis` bounds."""
    return {result.metric_key for result in analysis.requirement_results}


def list_metric_keys(analysis: Analysis, *, include_all: bool = False) -> list[str]:
    """Returns the measured metrics for the overview table, starting with the ranking metric.

    Unless `include_all` is true, the others are the headline metrics and those that the user asked for.
    """
    requested_keys = get_gated_keys(analysis)
    if analysis.provenance["settings"].get("epsilon") is not None:
        requested_keys.add("robust_accuracy")
    keys = [key for key, metric in METRICS.items() if include_all or metric.is_headline or key in requested_keys]
    keys += sorted(requested_keys - METRICS.keys())
    if not include_all and has_equal_metrics(analysis.models.values(), "accuracy", "balanced_accuracy"):
        keys = [key for key in keys if key != "balanced_accuracy" or key in requested_keys]
    return [
        key
        for key in dict.fromkeys([analysis.ranking.metric_key, *keys])
        if any(key in model.metrics for model in analysis.models.values())
    ]


def _group_names_by_line(lines_by_model: Mapping[str, Iterable[str]]) -> dict[str, list[str]]:
    names_by_line = collections.defaultdict(list)
    for name, lines in lines_by_model.items():
        for line in lines:
            names_by_line[line].append(name)
    return names_by_line


def _merge_lines(lines_by_model: Mapping[str, Iterable[str]]) -> list[str]:
    """Returns each distinct line once, prefixed with the models that it applies to unless that is all of them."""
    return [
        line if len(names) == len(lines_by_model) else f"{format_model_names(names)}: {line}"
        for line, names in _group_names_by_line(lines_by_model).items()
    ]


def list_descriptions(analysis: Analysis) -> list[str]:
    """Returns lines on how the inputs of each model in `analysis` were preprocessed, and its outputs interpreted."""
    descriptions = {
        name: [model.description + (f"; run on {device}" if (device := model.facts.get("device")) else "")]
        for name, model in analysis.models.items()
        if model.description
    }
    return [
        f"All {len(names)} models: {description}"
        if len(names) == len(analysis.models) > _MAX_NAMED_MODEL_COUNT
        else f"{format_model_names(names)}: {description}"
        for description, names in _group_names_by_line(descriptions).items()
    ]


def list_notes(analysis: Analysis) -> list[str]:
    """Returns the notes in `analysis` on the data and the models, and the reasons why selected checks were skipped."""
    selected_checks = analysis.provenance["checks"]
    lines_by_model = {}
    for name, model in analysis.models.items():
        skip_reasons = model.skip_reasons if model.metrics else {}
        skip_lines = [
            f"Skipped {check}: {reason}." for check, reason in skip_reasons.items() if check in selected_checks
        ]
        lines_by_model[name] = [*model.notes, *skip_lines]
    return [*analysis.notes, *_merge_lines(lines_by_model)]


def list_cache_notes(analysis: Analysis) -> list[str]:
    """Returns lines on which results in `analysis` came from the result cache."""
    lines_by_model: dict[str, list[str]] = {name: [] for name in analysis.models}
    for name, model in analysis.models.items():
        if model.reused_checks:
            lines_by_model[name].append(f"Reused the cached results of {', '.join(model.reused_checks)}.")
        if model.reused_row_count:
            lines_by_model[name].append(f"Reused {model.reused_row_count:,} cached per-image results.")
    return _merge_lines(lines_by_model)


def list_coverage_lines(analysis: Analysis) -> list[str]:
    """Returns each model's σ/μ in the order of Nakajima's rule, and how that compares with the ranking."""
    values = []
    for name in dict.fromkeys([*analysis.ranking.nakajima_order, *analysis.model_names]):
        model = analysis.models[name]
        if estimate := model.metrics.get("coverage_cv"):
            caveat = model.get_caveat("coverage_cv") or (None if model.status == "ok" else "not trusted")
            values.append(f"{name} {format_decimal(estimate.value)}{f' ({caveat})' if caveat else ''}")
    if not values:
        return []
    return [f"σ/μ (lower is better): {format_list(values, _MAX_COVERAGE_VALUE_COUNT)}.", *analysis.nakajima_comparison]


def list_failures(analysis: Analysis) -> list[str]:
    """Returns a line for each requirement in `analysis` that a model does not meet."""
    return [
        f"{result.model_name} fails {result.requirement} ({result.description})"
        for result in analysis.unmet_requirements
    ]
