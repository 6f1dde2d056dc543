"""The corruptions check on data with a rare class."""

import numpy as np
import pytest

import tfrobust
from tests.numpy_model import NumpyModel, run_check
from tfrobust.evaluation.checks.corruptions import CHECK

LABELS = (np.arange(1000) < 60).astype(int)
KINDS = ["brightness", "contrast"]


def make_dataset():
    """Returns images in which class 1 has a bright patch."""
    images = np.random.default_rng(0).normal(0.35, 0.01, (1000, 8, 8, 1)).astype(np.float32)
    images[LABELS == 1, :2, :2] += 0.4
    return images, LABELS


def build_model():
    """Returns a model that compares the patch with the mean intensity, so that only low contrast hides it."""
    weights = np.full((8, 8), -1 / 64)
    weights[:2, :2] += 1 / 4
    return NumpyModel(np.column_stack([np.zeros(64), 30 * weights.ravel()]), [0, -5], shape=(8, 8, 1))


def measure(**settings):
    return run_check(
        CHECK, build_model(), make_dataset(), corruption_kinds=KINDS, corruption_suite="common", **settings
    )


@pytest.fixture(scope="module")
def full_grid():
    return measure(full_grid=True)


@pytest.mark.parametrize(("draw_count", "expected_draws"), [(200, 50), (1000, 240), (2000, 480)])
def test_rare_class_gets_about_a_quarter_of_the_draws(draw_count, expected_draws):
    table = measure(corruption_draws=draw_count).table
    assert table["draw_count"][table["label"] == 1].sum() == expected_draws


@pytest.mark.parametrize("settings", [{"corruption_draws": 200}, {"corruption_draws": 1000}, {"limit": 50}])
def test_oversampling_is_weighted_back(full_grid, settings):
    result = measure(**settings)
    details = result.details["corruptions"]
    is_correct = full_grid.table["correct"]
    is_contrast = full_grid.table["cell"] >= 5
    recall = is_correct[LABELS == 1].mean()
    assert result.estimates["corruption_accuracy"].value == pytest.approx(is_correct.mean(), abs=0.01)
    assert result.estimates["balanced_corruption_accuracy"].value == pytest.approx((1 + recall) / 2, abs=0.06)
    assert details["by_kind"]["contrast"]["accuracy"]["value"] == pytest.approx(
        is_correct[is_contrast].mean(), abs=0.02
    )
    assert sum(summary["images"] for summary in details["by_severity"]) == details["draws"]


def test_weaknesses_name_the_corruption_that_costs_a_class_most():
    options = {"classes": "ok,defect", "checks": "corruptions", "corruption_draws": 1000, "trust_inputs": True}
    report = tfrobust.check(
        {"model": build_model()},
        make_dataset(),
        corruption_kinds=KINDS,
        corruption_suite="common",
        quiet=True,
        **options,
    )
    expected_recall = report.images().query("label == 'defect'").corruption_accuracy.mean()
    assert "loss of recall under corruption: class defect under contrast" in " ".join(report.data["weaknesses"])
    assert report.figures("model")["class:defect.corruption_recall"] == pytest.approx(expected_recall)
