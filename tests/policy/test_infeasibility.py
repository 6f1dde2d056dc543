import re

import numpy as np

from tests.policy.simulated import simulate_calibration_scores
from tfrobust.policy.guarantee import Guarantee, fit_thresholds
from tfrobust.policy.infeasibility import explain_infeasibility


def test_suggestions_are_feasible_at_reported_acceptance_rate():
    scores = simulate_calibration_scores(
        np.random.default_rng(0), 10_000, lambda confidence, _: 0.02 + 0.6 * (1 - confidence) ** 2
    )
    suggestions = re.findall(
        r"--max_error=([\d.]+), accepting ([\d.]+%)", explain_infeasibility(Guarantee(max_error=0.01), scores)
    )
    assert len(suggestions) == 2
    assert float(suggestions[1][1][:-1]) >= 50
    for max_error, acceptance_rate in suggestions:
        policy = fit_thresholds(Guarantee(max_error=float(max_error)), scores)
        assert f"{np.mean(scores.testing.confidence >= policy.min_confidence):.1%}" == acceptance_rate


def test_message_reports_too_few_images():
    message = explain_infeasibility(
        Guarantee(max_error=0.01), simulate_calibration_scores(np.random.default_rng(0), 300, lambda *_: 0)
    )
    assert "a model with no errors needs at least 374" in message
    assert "--max_error=0.015, accepting 100.0%" in message
