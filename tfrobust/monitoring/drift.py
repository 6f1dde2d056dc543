"""Tests new inputs for drift from the images that an export was tested on."""

import itertools
from typing import cast

import numpy as np

from tfrobust.core.export_record import ExportRecord
from tfrobust.monitoring.class_drift import ClassHistograms
from tfrobust.monitoring.decisions import Decisions
from tfrobust.monitoring.drift_result import DriftResult, HistogramBin
from tfrobust.stats import drift

# Every batch is compared with the same reference images. If those happen to be atypical, the false alarm rate exceeds
# the significance level, so the level is half of the 5% that users should expect at most.
_SIGNIFICANCE_LEVEL = 0.025
_SCORE_BIN_COUNT = 5
# The default relative tolerance of a class is the change that `tolerance` allows a class with this frequency.
_NOMINAL_CLASS_FREQUENCY = 0.2


def _bin_scores(cuts: list[float], reference_cdf: np.ndarray, new_cdf: np.ndarray) -> list[HistogramBin]:
    """Returns bins of about equal reference mass, from two distribution functions that are evaluated at `cuts`."""
    quantiles = np.arange(1, _SCORE_BIN_COUNT) / _SCORE_BIN_COUNT
    edge_indices = np.unique(np.searchsorted(reference_cdf, quantiles).clip(max=len(cuts) - 2))
    edges = [f"{cuts[index]:.5g}" for index in edge_indices]
    names = [f"up to {edges[0]}", *(f"{low} to {high}" for low, high in itertools.pairwise(edges)), f"over {edges[-1]}"]
    fractions = (np.diff([0, *cdf[edge_indices], 1]).tolist() for cdf in (reference_cdf, new_cdf))
    return list(map(HistogramBin, names, *fractions))


def _compare_scores(
    score_name: str, reference: drift.Distribution, scores: np.ndarray, alpha: float, tolerance: float
) -> DriftResult:
    """Runs a Kolmogorov-Smirnov test of `scores` against `reference`."""
    cuts = reference["cuts"]
    reference_cdf = np.divide(reference["at_most"], reference["at_most"][-1])
    new_cdf = drift.compute_ecdf(scores, cuts)
    index = int(np.abs(new_cdf - reference_cdf).argmax())
    if new_cdf[index] > reference_cdf[index]:
        comparison = f"lower: at most {cuts[index]:.5g} for {new_cdf[index]:.0%}"
        reference_fraction = reference_cdf[index]
    else:
        comparison = f"higher: above {cuts[index]:.5g} for {1 - new_cdf[index]:.0%}"
        reference_fraction = 1 - reference_cdf[index]
    return DriftResult.from_test(
        drift.compare_score_distributions(reference, scores, alpha, tolerance),
        f"{score_name} is {comparison} of the images, against {reference_fraction:.0%} before.",
        _bin_scores(cuts, reference_cdf, new_cdf),
    )


def _compare_acceptance(record: ExportRecord, decisions: Decisions, alpha: float, tolerance: float) -> DriftResult:
    """Tests for a decrease in the acceptance rate of all inputs, including repeated and unreadable ones."""
    accepted_count = int(decisions.is_accepted.sum())
    input_count = len(decisions.is_accepted)
    reference_counts = (round(record.accepted_share * record.images), record.images)
    test = drift.compute_acceptance_drop(reference_counts, (accepted_count, input_count), alpha, tolerance)
    rates = HistogramBin("accepted", record.accepted_share, accepted_count / input_count)
    verb = "fallen" if test.distance else "changed"
    return DriftResult.from_test(
        test, f"The acceptance rate has {verb} from {rates.before:.1%} to {rates.now:.1%}.", [rates]
    )


def _compare_fault_rate(
    name: str, description: str, fault_count: int, input_count: int, tolerance: float
) -> DriftResult:
    """Tests the rate of inputs that the reference cannot contain. It is the distance, and `tolerance` is the limit."""
    rate = fault_count / input_count
    return DriftResult.from_test(
        drift.DriftTest(rate, tolerance),
        f"{fault_count:,} of {input_count:,} inputs {description}.",
        [HistogramBin(name, 0.0, rate)],
    )


def run_drift_tests(
    record: ExportRecord, decisions: Decisions, tolerance: float, class_tolerance: float | None = None
) -> dict[str, DriftResult]:
    """Runs the drift tests that apply, with one significance level divided among the statistical ones.

    Args:
        record: The export's record. Format 1 stores no distributions, so only its acceptance rate is compared.
        decisions: The export's outputs for the new inputs.
        tolerance: Fraction of the inputs that may change without an alarm.
        class_tolerance: Factor by which a class's frequency may change without an alarm. None is 1 + 5·`tolerance`.

    Returns:
        Results by name: some of "unusable", "repeats", "acceptance", "confidence", "distance", "classes" and
        "class_frequency".
    """
    reference = cast(drift.DriftReference | None, record.reference)
    alpha = _SIGNIFICANCE_LEVEL / (1 if not reference else 5 if reference["distance"] else 4)
    input_count = len(decisions.predicted)
    results = {}
    if unusable_count := int(np.sum(~decisions.is_scored)):
        results["unusable"] = _compare_fault_rate(
            "unusable", "could not be read or scored", unusable_count, input_count, tolerance
        )
    if decisions.duplicate_count:
        results["repeats"] = _compare_fault_rate(
            "repeated", "repeat an earlier image exactly", decisions.duplicate_count, input_count, tolerance
        )
    results["acceptance"] = _compare_acceptance(record, decisions, alpha, tolerance)
    if reference and len(indices := decisions.unique_indices):
        results["confidence"] = _compare_scores(
            "Confidence", reference["confidence"], decisions.confidence[indices], alpha, tolerance
        )
        if reference["distance"]:
            results["distance"] = _compare_scores(
                "The out-of-distribution distance", reference["distance"], decisions.distance[indices], alpha, tolerance
            )
        classes = ClassHistograms.from_predictions(
            reference["class_counts"], decisions.predicted[indices], decisions.class_names
        )
        results["classes"] = classes.compare_distributions(alpha, tolerance)
        results["class_frequency"] = classes.compare_frequencies(
            alpha, class_tolerance or 1 + tolerance / _NOMINAL_CLASS_FREQUENCY
        )
    return results
