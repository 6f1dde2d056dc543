"""How often --max_miss_rate holds, and how many images it flags beside MAPIE's binary risk control."""

import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from mapie.risk_control import BinaryClassificationController
from scipy import special

from benchmarks.fixtures import BenchmarkFixtures
from tfrobust.core.class_values import ClassValues
from tfrobust.core.heads import HEADS
from tfrobust.policy.decision import decide
from tfrobust.policy.guarantee import FITTING_FRACTION, CalibrationScores, Guarantee, fit_thresholds
from tfrobust.policy.rule_fitting import RuleObjective
from tfrobust.policy.scores import DecisionScores

_TRIAL_COUNT = 200
_MAX_MISS_RATE = 0.05
_MAX_ERRORS = (0.02, 0.1)
_HEAD = HEADS["softmax"]
# The default grid of probabilities is too coarse near 0, and the default correction is weaker for a monotone risk.
_TUNED_MAPIE_OPTIONS = {
    "list_predict_params": special.expit(np.linspace(-20, 5, 1000)),
    "fwer_method": "fixed_sequence",
}


def _run_export(
    logits: np.ndarray, labels: np.ndarray, label: int, indices: np.ndarray, max_error: float | None
) -> tuple[bool, float] | None:
    """Calibrates on the rows `indices` of `logits` `[N,K]`, with a bound on the miss rate of `label`.

    Returns:
        Whether every bound holds on all N images, and the fraction of the other classes' images that are flagged.
        None if `export` would stop.
    """
    guarantee = Guarantee(max_error=max_error, max_miss_rate=ClassValues(((str(label), _MAX_MISS_RATE),)))
    objective = RuleObjective(
        max_miss_rates={label: _MAX_MISS_RATE}, alpha=guarantee.alpha_per_guarantee, bounds_error=max_error is not None
    )
    fitting_count = int(len(indices) * FITTING_FRACTION)
    policy = objective.fit_policy(_HEAD, logits[None, indices], labels[indices], np.arange(fitting_count))
    decisions = decide(policy, _HEAD, logits[None], None, np)
    scores = DecisionScores.from_decisions(decisions, decisions["reason"] == 0, labels)
    fitting, testing = map(scores.take, np.split(indices, [fitting_count]))
    thresholds = fit_thresholds(guarantee, CalibrationScores(fitting, testing, logits.shape[1], has_distance=False))
    if thresholds is None:
        return None
    is_accepted = scores.is_accepted_by(thresholds)
    is_error = is_accepted & ~scores.is_correct
    holds = is_error[labels == label].mean() <= _MAX_MISS_RATE and is_error[is_accepted].mean() <= (max_error or 1)
    return holds, (~is_accepted | (scores.y_pred == label))[labels != label].mean()


def _run_mapie(
    probabilities: np.ndarray, is_positive: np.ndarray, indices: np.ndarray, **options: object
) -> tuple[bool, float]:
    """Returns the results of `_run_export` for MAPIE. If it finds no threshold, every image counts as flagged."""
    controller = BinaryClassificationController(
        lambda values: np.column_stack([1 - values, values]), "recall", 1 - _MAX_MISS_RATE, 0.95, "fpr", **options
    )
    with warnings.catch_warnings(action="ignore"):
        controller.calibrate(probabilities[indices], is_positive[indices].astype(int))
    is_flagged = probabilities >= (controller.best_predict_param or 0)
    return (~is_flagged[is_positive]).mean() <= _MAX_MISS_RATE, is_flagged[~is_positive].mean()


def _format_outcomes(outcomes: list[tuple[bool, float] | None]) -> str:
    results = np.array([outcome for outcome in outcomes if outcome])
    if not len(results):
        return "stops in every trial"
    return f"holds in {results[:, 0].sum():.0f} of {len(results)}, and flags {results[:, 1].mean():.1%}"


def run_benchmark(fixtures: BenchmarkFixtures) -> Iterator[str]:
    """Yields the results for each of `--rare_class_logits`.

    A trial draws as many images as the file has, with replacement. The file is thus the population, whose rates are
    known exactly.
    """
    for argument in fixtures.rare_class_logits:
        path, _, class_name = argument.rpartition(":")
        with np.load(path) as arrays:
            logits, labels, label = arrays["logits"], arrays["labels"], arrays["classes"].tolist().index(class_name)
        samples = np.random.default_rng(0).integers(len(labels), size=(_TRIAL_COUNT, len(labels)))
        is_positive = labels == label
        probabilities = special.softmax(logits.astype(np.float64), axis=1)[:, label]
        yield f"{Path(path).stem}, {is_positive.sum():,} of {len(labels):,} images are {class_name}:"
        outcomes = [_run_export(logits, labels, label, indices, None) for indices in samples]
        yield f"  --max_miss_rate={class_name}:{_MAX_MISS_RATE} {_format_outcomes(outcomes)}"
        for name, options in {"default": {}, "tuned": _TUNED_MAPIE_OPTIONS}.items():
            rivals = [_run_mapie(probabilities, is_positive, indices, **options) for indices in samples]
            fewer_count = sum(bool(ours and rival[1] < ours[1]) for ours, rival in zip(outcomes, rivals, strict=True))
            yield f"  MAPIE, {name}, {_format_outcomes([*rivals])}; fewer than the export in {fewer_count} trials"
        for max_error in _MAX_ERRORS:
            joint_outcomes = [_run_export(logits, labels, label, indices, max_error) for indices in samples]
            yield f"  with --max_error={max_error} it {_format_outcomes(joint_outcomes)}"
