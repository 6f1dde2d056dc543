"""Ranks models, and tests which of their differences are statistically significant."""

from collections.abc import Iterable

from tfrobust.evaluation.analysis.comparison import Comparison, has_results
from tfrobust.evaluation.analysis.records import Ranking
from tfrobust.evaluation.catalog import get_check_name
from tfrobust.stats.paired_comparison import compute_critical_score

TRADE_OFF_KEYS = ("accuracy", "radius_l2")


def drop_argmax_accuracy(keys: Iterable[str], ranking_key: str) -> list[str]:
    """Returns `keys`, without accuracy if `ranking_key` judges a fitted decision rule, which replaces the argmax."""
    return [key for key in keys if key != "accuracy" or get_check_name(ranking_key) != "expected_cost"]


def _compute_confidence_set(comparison: Comparison, names: list[str], key: str) -> list[str]:
    """Returns `names[0]` and the models that are not significantly worse on the metric `key`.

    This is a model confidence set (Hansen et al. 2011) with Tukey's range for the critical values, so each
    elimination lowers the critical value for the remaining models.
    """
    lead_scores = {name: comparison.compute_lead_score(names[0], name, key) for name in names}
    while True:
        critical_score = compute_critical_score(len(names))
        remaining_names = [name for name in names if lead_scores[name] <= critical_score]
        if len(remaining_names) == len(names):
            return names
        names = remaining_names


def _find_ties(comparison: Comparison, candidates: list[str], key: str) -> list[list[str]]:
    groups = []
    while len(candidates) > 1:
        groups.append(_compute_confidence_set(comparison, candidates, key))
        candidates = [name for name in candidates if name not in groups[-1]]
    return [group for group in groups if len(group) > 1]


def _find_better_model(comparison: Comparison, name: str, key: str) -> str | None:
    """Returns the best candidate that is significantly better than the model `name` on the metric `key`, if any."""
    candidates = comparison.list_candidates(key)
    if name not in candidates:
        return None
    for candidate in candidates[: candidates.index(name)]:
        if comparison.compute_lead_score(candidate, name, key) > compute_critical_score(len(candidates)):
            return candidate
    return None


def _compute_break_even(comparison: Comparison, robust_name: str, accurate_name: str) -> float | None:
    """Returns the fraction s of corrupted inputs at which (1 − s)·(clean loss) = s·(gain under corruption)."""
    clean = comparison.estimate_difference(robust_name, accurate_name, "accuracy")
    corrupted = comparison.estimate_difference(robust_name, accurate_name, "corruption_accuracy")
    if not clean or not corrupted or corrupted.estimate.value <= 0:
        return None
    return clean.estimate.value / (clean.estimate.value - corrupted.estimate.value)


def _sort_by_nakajima_rule(comparison: Comparison) -> list[str]:
    names_by_confidence = comparison.sort_by_metric(comparison.list_candidates("coverage_cv"), "mean_confidence")
    return comparison.sort_by_metric(names_by_confidence, "coverage_cv")


def rank_models(comparison: Comparison, key: str) -> Ranking:
    """Ranks the models of `comparison` by the metric `key`.

    The eligible models come first. The other trusted models follow, and then the untrusted ones, both by accuracy.
    """
    candidates = comparison.list_candidates(key)
    measured_names = [name for name, model in comparison.models.items() if has_results(model)]
    order = [
        *candidates,
        *comparison.sort_by_metric(comparison.valid_names, "accuracy"),
        *comparison.sort_by_metric(measured_names, "accuracy"),
    ]
    best_model = candidates[0] if candidates else None
    trade_offs = {}
    break_even = None
    if best_model is not None:
        for trade_off_key in drop_argmax_accuracy(TRADE_OFF_KEYS, key):
            if better_model := _find_better_model(comparison, best_model, trade_off_key):
                trade_offs[trade_off_key] = better_model
        if "accuracy" in trade_offs:
            break_even = _compute_break_even(comparison, best_model, trade_offs["accuracy"])
    return Ranking(
        metric_key=key,
        order=list(dict.fromkeys(order)),
        best_model=best_model,
        shared_values=comparison.estimate_on_shared_images(key),
        ties=_find_ties(comparison, candidates, key),
        trade_offs=trade_offs,
        break_even=break_even,
        nakajima_order=_sort_by_nakajima_rule(comparison),
    )
