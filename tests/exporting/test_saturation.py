"""Logits so large that float32 probabilities round to 0 and 1."""

import keras
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import tfrobust
from tests.exporting.exports import load_signatures
from tfrobust.core.heads import HEADS
from tfrobust.policy.calibration import fit_model_temperature, fit_serving_temperature

LABELS = np.arange(1500) % 9
IMAGES = np.random.default_rng(0).normal(0.35, 0.1, (1500, 9)) + 0.3 * np.eye(9)[LABELS]
IMAGES = IMAGES.clip(0, 1).astype(np.float32).reshape(-1, 3, 3, 1)


def export_scaled_model(scale, directory, **settings):
    """Exports a model whose logits are the pixels times `scale`, and returns its record and outputs for `IMAGES`."""
    model = keras.Sequential([keras.Input((3, 3, 1)), keras.layers.Flatten(), keras.layers.Dense(9, use_bias=False)])
    model.set_weights([scale * np.eye(9)])
    settings = {"input_range": (0, 1), "max_error": 0.05, "set_coverage": 0.99, "quiet": True} | settings
    record = tfrobust.export(model, (IMAGES, LABELS), directory, **settings)
    if settings.get("format") == "tflite":
        return record, Interpreter(str(directory / "model.tflite")).get_signature_runner()(images=IMAGES)
    return record, load_signatures(directory)(IMAGES)


@pytest.mark.parametrize("export_format", ["saved_model", "tflite"])
def test_decisions_do_not_depend_on_logit_scale(export_format, tmp_path):
    _, expected = export_scaled_model(30, tmp_path / "small", format=export_format)
    _, outputs = export_scaled_model(30 * 255, tmp_path / "large", format=export_format)
    assert 0.5 < expected["accept"].mean() < 1
    assert np.mean(outputs["accept"] != expected["accept"]) < 0.002
    assert np.mean(outputs["plausible"] != expected["plausible"]) < 0.002


@pytest.mark.parametrize("export_format", ["saved_model", "tflite"])
def test_prediction_sets_with_underflowing_probabilities(export_format, tmp_path, monkeypatch):
    """At a temperature of 1, as for a head without one, the threshold is far below the smallest float32."""
    monkeypatch.setattr("tfrobust.policy.rule_fitting.fit_serving_temperature", lambda *arguments: 1.0)
    record, outputs = export_scaled_model(30 * 255, tmp_path, format=export_format, max_error=0.3)
    logits = 30 * 255 * IMAGES.reshape(-1, 9).astype(np.float64)
    expected = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True) >= record.class_min_log_probability
    assert record.min_log_probability < -200
    assert np.mean(outputs["plausible"] != expected) < 0.001
    assert 0.99 <= outputs["plausible"][np.arange(1500), LABELS].mean() < 1
    assert outputs["plausible"].sum(axis=1).mean() < 3


@pytest.mark.parametrize("scale", [1, 255, 1e6])
def test_temperature_scales_with_the_logits(scale):
    """Three of four are correct at a margin of 2, so the optimum has 2 / T = ln 3."""
    logits = scale * np.array([[[2.0, 0.0]] * 4])
    assert fit_model_temperature(HEADS["softmax"], logits, np.array([0, 0, 0, 1])) == pytest.approx(
        scale * 2 / np.log(3), rel=1e-4
    )


@pytest.mark.parametrize(("margin", "expected"), [(5, 1), (1000, 128)])
def test_serving_temperature_without_misclassifications(margin, expected):
    """A confidence of 0.9999 is a margin of 9.2, which lies between 1000 / 128 and 1000 / 64."""
    logits = np.array([[[margin, 0.0], [0.0, 2 * margin]]])
    assert fit_serving_temperature(HEADS["softmax"], logits, np.array([0, 1])) == expected
