"""The layout of the confusion matrix."""

import numpy as np
import pytest

from tests.evaluation.analysis.synthetic import build_lookup_model, run_clean_check
from tfrobust.reporting.confusion_matrix import build_confusion_matrix


def test_rows_have_recall_and_precision():
    labels = np.repeat([0, 1, 2], [60, 30, 10])
    y_pred = np.repeat([0, 1], [45, 55])
    report = run_clean_check({"model": build_lookup_model(y_pred, 3)}, labels)
    rows = build_confusion_matrix(report.analysis.models["model"]).rows
    assert [row.recall.value for row in rows] == pytest.approx([45 / 60, 1, 0])
    assert [row.precision for row in rows] == [1, pytest.approx(30 / 55), None]


def test_matrix_of_many_classes_shows_the_most_confused():
    labels = np.arange(400) % 100
    y_pred = np.where(labels == 90, 70, labels)
    y_pred[:30] = 99
    report = run_clean_check({"model": build_lookup_model(y_pred, 100)}, labels)
    matrix = build_confusion_matrix(report.analysis.models["model"])
    assert len(matrix.rows) == 20
    assert matrix.omitted_count == 80
    assert matrix.column_names[:2] == ["90", "70"]
    assert matrix.rows[0].counts[:2] == [0, 4]
    assert [sum(row.counts) for row in matrix.rows] == [4] * 20
