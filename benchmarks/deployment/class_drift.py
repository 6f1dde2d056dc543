"""The alarm rates of `monitor` on simulated scores, when the frequency of one class changes. Nothing is timed.

Confidence and distance are independent of the predicted class, so only the tests of the classes can see the change.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from benchmarks.fixtures import BenchmarkFixtures
from tfrobust.config.monitor import MonitorConfig
from tfrobust.core.export_record import ExportRecord
from tfrobust.core.policy import AbstentionReason
from tfrobust.monitoring.decisions import Decisions
from tfrobust.monitoring.drift import run_drift_tests
from tfrobust.stats.drift import build_drift_reference

_MIN_CONFIDENCE = 0.7


class Scenario(NamedTuple):
    """Class 0 has `frequency` in the reference, and `ratio` times that in the batch. The others share the rest."""

    class_count: int
    frequency: float
    ratio: float
    reference_size: int
    batch_size: int


# Each scenario, with its number of trials.
SCENARIOS = {
    Scenario(2, 0.06, 1, 2000, 500): 2000,
    Scenario(10, 0.1, 1, 2000, 500): 2000,
    Scenario(1000, 0.001, 1, 5000, 5000): 100,
    Scenario(2, 0.06, 1.2, 100_000, 100_000): 100,
    Scenario(2, 0.06, 0, 2000, 500): 300,
    Scenario(2, 0.06, 2, 2000, 500): 300,
    Scenario(2, 0.02, 0, 2000, 500): 300,
    Scenario(2, 0.02, 3, 2000, 500): 300,
    Scenario(2, 0.01, 0, 2000, 5000): 300,
    Scenario(2, 0.01, 3, 2000, 5000): 300,
}


def _draw_decisions(rng: np.random.Generator, class_count: int, frequency: float, image_count: int) -> Decisions:
    predicted = np.where(rng.random(image_count) < frequency, 0, rng.integers(1, class_count, image_count))
    confidence = rng.beta(8, 1, image_count)
    return Decisions(
        ids=np.arange(image_count, dtype=np.uint64),
        predicted=predicted,
        confidence=confidence,
        distance=rng.beta(2, 20, image_count),
        reason=np.where(confidence >= _MIN_CONFIDENCE, AbstentionReason.ACCEPTED, AbstentionReason.LOW_CONFIDENCE),
        read_errors={},
        class_names=list(map(str, range(class_count))),
    )


def _create_record(held_out: Decisions) -> ExportRecord:
    return ExportRecord(
        head="softmax",
        layer="features",
        no_features=None,
        always_positive=False,
        temperature=1.0,
        min_confidence=_MIN_CONFIDENCE,
        max_distance=1.0,
        max_error=0.05,
        accepted_share=float(held_out.is_accepted.mean()),
        accepted_error=0.0,
        images=len(held_out.ids),
        class_names=held_out.class_names,
        reference=build_drift_reference(
            held_out.confidence, held_out.distance, held_out.predicted, held_out.is_accepted
        ),
    )


def count_alarms(scenario: Scenario, trial_count: int) -> int:
    """Returns the number of seeded trials in which any test alarms. Each draws a new reference and a new batch."""
    rng = np.random.default_rng(0)
    alarm_count = 0
    for _ in range(trial_count):
        held_out = _draw_decisions(rng, scenario.class_count, scenario.frequency, scenario.reference_size)
        batch = _draw_decisions(rng, scenario.class_count, scenario.frequency * scenario.ratio, scenario.batch_size)
        tests = run_drift_tests(_create_record(held_out), batch, MonitorConfig.tolerance)
        alarm_count += any(test.shifted for test in tests.values())
    return alarm_count


def run_benchmark(fixtures: BenchmarkFixtures) -> Iterator[str]:
    """Yields the alarm rate of each scenario."""
    for scenario, trial_count in SCENARIOS.items():
        alarm_count = count_alarms(scenario, trial_count)
        yield f"{scenario}: alarms in {alarm_count} of {trial_count} trials ({alarm_count / trial_count:.1%})"
