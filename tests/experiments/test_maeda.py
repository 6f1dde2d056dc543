"""Evaluates the claims on synthetic results with known verdicts."""

import keras
import numpy as np
import pytest

import tfrobust
from tfrobust.config.study import StudyConfig
from tfrobust.experiments import maeda
from tfrobust.experiments.maeda import evaluate_figure_claims, evaluate_table_claims

BASE_VARIANTS = ["cnn_softmax", "cnn_sigmoid", "vdcnn_softmax", "vdcnn_sigmoid"]
ANGLES = np.arange(0, 361, 10)
JAGGED_CURVE = np.where(ANGLES % 90 == 40, 0.5, 1.0)
SMOOTH_CURVE = 0.8 + 0.1 * np.cos(np.radians(ANGLES))


def list_failed_indices(claims):
    return [index for index, claim in enumerate(claims) if not claim.holds]


def make_row(f1, ece):
    return {"macro_f1": f1, "macro_f1_high": f1 + 0.001, "ece": ece, "ece_low": ece - 0.001, "paper_ece": 0.004}


def make_run(confidence, calibrated_confidence=None, max_ood_confidence=0.99):
    return {
        "rotation": {"angles": ANGLES, "confidence": confidence, "confidence_calibrated": calibrated_confidence},
        "unknown": {"surest": [{"confidences": [0.01, max_ood_confidence]}], "mean_confidence": 0.5},
    }


@pytest.mark.parametrize(
    ("overrides", "expected_failures"),
    [
        ({}, []),
        ({"vdcnn_sigmoid_smoothed": make_row(0.992, 0.05)}, [0]),
        ({"evidential": make_row(0.9945, 0.02)}, [1]),
        ({"cnn_sigmoid": make_row(0.995, 0.006)}, [2]),
        ({"cnn_softmax_smoothed": make_row(0.995, 0.003)}, [3]),
    ],
)
def test_table_claims(overrides, expected_failures):
    rows = {name: make_row(0.995, 0.004) for name in BASE_VARIANTS}
    rows |= {f"{name}_smoothed": make_row(0.995, 0.05) for name in BASE_VARIANTS}
    rows["evidential"] = make_row(0.96, 0.02)
    assert list_failed_indices(evaluate_table_claims(rows | overrides)) == expected_failures


@pytest.mark.parametrize(
    ("overrides", "expected_failures"),
    [
        ({}, []),
        ({"cnn_softmax": make_run(JAGGED_CURVE, SMOOTH_CURVE, max_ood_confidence=0.8)}, [0]),
        ({"cnn_sigmoid": make_run(JAGGED_CURVE - 0.2, SMOOTH_CURVE)}, [1]),
        ({"vdcnn_softmax": make_run(JAGGED_CURVE, JAGGED_CURVE**2)}, [2]),
        ({"cnn_softmax_smoothed": make_run(JAGGED_CURVE**2)}, [3]),
        ({"evidential": make_run(SMOOTH_CURVE)}, [4]),
    ],
)
def test_figure_claims(overrides, expected_failures):
    runs = {name: make_run(JAGGED_CURVE, SMOOTH_CURVE) for name in BASE_VARIANTS}
    runs |= {f"{name}_smoothed": make_run(SMOOTH_CURVE) for name in BASE_VARIANTS}
    runs["evidential"] = make_run(np.where((ANGLES + 30) % 180 <= 60, 0.9, 0.1))
    assert list_failed_indices(evaluate_figure_claims(runs | overrides)) == expected_failures


def test_existing_model_with_other_settings_is_retrained(tmp_path):
    tfrobust.train("sample:mnist", tmp_path, network="mlp", width=7, limit=100, epochs=1, quiet=True)
    maeda._train_and_evaluate(StudyConfig(quick=True), tmp_path, {"network": "mlp", "epochs": 1}, "sample:fashion")
    assert keras.models.load_model(tmp_path / "model.keras").get_layer("dense1").units == 128
