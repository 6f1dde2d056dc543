"""The temperature check: calibration after temperature scaling, fitted on neither the scored nor training images."""

import math
from typing import NamedTuple

import numpy as np

from tfrobust.core.errors import CheckSkippedError
from tfrobust.core.results import LOWER_IS_BETTER, CheckResult, Metric, Table, estimate_metrics
from tfrobust.evaluation.check import Check
from tfrobust.evaluation.context import EvaluationContext
from tfrobust.evaluation.fit_folds import FitSource, select_fit_folds
from tfrobust.metrics import calibration
from tfrobust.metrics.predictions import Predictions
from tfrobust.policy.calibration import fit_model_temperature

_METRICS = {
    "ece_calibrated": Metric(
        "calibrated ECE", LOWER_IS_BETTER, ("confidence", "correct"), calibration.ECE, is_fraction=True
    ),
    "nll_calibrated": Metric("calibrated NLL", LOWER_IS_BETTER, ("nll", "confidence"), calibration.NLL),
    "brier_calibrated": Metric("calibrated Brier score", LOWER_IS_BETTER, ("brier",), calibration.BRIER_SCORE),
}


class TemperatureFit(NamedTuple):
    """The `temperatures` `[N]` of the test images, fitted on `fit_count` images from `source`."""

    temperatures: np.ndarray
    source: FitSource
    fit_count: int

    @property
    def geometric_mean(self) -> float:
        """The single temperature, or the geometric mean of the two cross-fitted ones."""
        return math.sqrt(self.temperatures.min() * self.temperatures.max())


def fit_temperatures(context: EvaluationContext) -> TemperatureFit:
    """Fits on `--validation`, or else on the model's held-out images, or else by cross-fitting on the test images.

    Raises:
        CheckSkippedError: If the head has no temperature, or none of those sources is usable.
    """
    head = context.model.head
    if head.fit_loss is None:
        raise CheckSkippedError(f"temperature scaling does not apply to the {head.name} head")
    source, folds = select_fit_folds(context)
    temperatures = np.empty(len(context.test))
    for fold in folds:
        temperatures[fold.scored_rows] = fit_model_temperature(head, fold.logits, fold.labels)
    return TemperatureFit(temperatures, source, sum(len(fold.labels) for fold in folds))


def run(context: EvaluationContext) -> Table:
    """Returns each test image's temperature with its source, and its confidence and losses after scaling."""
    fit = fit_temperatures(context)
    test = context.test
    scaled = Predictions.from_logits(context.model.head, context.outputs.logits, test.y_true, fit.temperatures[:, None])
    return {
        "id": test.ids,
        "temperature": fit.temperatures,
        "fit_source": np.full(len(test), fit.source),
        "fit_count": np.full(len(test), fit.fit_count),
        "confidence": scaled.confidence,
        "correct": scaled.is_correct,
        "nll": scaled.nll,
        "brier": scaled.brier,
    }


def summarize(table: Table, context: EvaluationContext) -> CheckResult:
    """Computes ECE, NLL, the Brier score and the reliability curve from the `table` of `run`."""
    fit = TemperatureFit(table["temperature"], FitSource(table["fit_source"][0]), int(table["fit_count"][0]))
    active_bound = next((bound for bound in calibration.TEMPERATURE_BOUNDS if bound in fit.temperatures), None)
    notes = []
    if active_bound is not None:
        notes.append(f"The temperature is at its bound of {active_bound:g}, so the calibrated metrics are unreliable.")
    if context.data.validation and fit.source is not FitSource.VALIDATION:
        notes.append("The validation images are test or training images, so the temperature was not fitted on them.")
    details = {
        "value": fit.geometric_mean,
        "fitted_on": fit.source.describe(fit.fit_count),
        "at_bound": active_bound is not None,
        "ece_if_calibrated": calibration.compute_ece_floor(table["confidence"]),
        "reliability": calibration.compute_reliability_curve(table["confidence"], table["correct"]),
    }
    result_table = {name: table[name] for name in ("id", "confidence", "correct", "nll", "brier")}
    return CheckResult(result_table, estimate_metrics(_METRICS, table), {"temperature": details}, notes=tuple(notes))


CHECK = Check(
    name="temperature",
    version=1,
    metrics=_METRICS,
    run=run,
    summarize=summarize,
    dependencies=("validation", "held_out"),
)
