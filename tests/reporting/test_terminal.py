"""The terminal output."""

import numpy as np

from tests.evaluation.analysis.synthetic import build_model_with_errors, run_clean_check

LABELS = np.arange(100) % 4


def test_table_has_headline_and_gated_metrics_unless_all_are_requested():
    models = {name: build_model_with_errors(LABELS, [row], 4) for row, name in enumerate("abcde")}
    default_report = run_clean_check(models, LABELS, require="nll<9")
    full_report = run_clean_check(models, LABELS, all_metrics=True)
    assert "NLL" in str(default_report)
    assert "Brier" not in str(default_report)
    assert str(full_report).count("Brier") == 2
    assert " ".join(default_report.models["a"]["description"].split()) in " ".join(str(default_report).split())
