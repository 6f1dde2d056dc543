"""The served check against an export's own signature."""

import numpy as np
import pytest
import tensorflow as tf

import tfrobust
from tests import kit

FORMAT_1_EXPORT = kit.ROOT / "tests/fixtures/format1/export"
IMAGES, LABELS = kit.load_digits()
OPTIONS = {"checks": ["clean", "coverage", "served"], "input_range": None}


def test_format_1_export_is_measured_with_stored_thresholds():
    model = tf.saved_model.load(str(FORMAT_1_EXPORT))
    outputs = model.signatures["serving_default"](tf.constant(IMAGES))
    ood_outputs = model.signatures["serving_default"](tf.constant(kit.load_clothes()))
    is_accepted = outputs["accept"].numpy()
    is_incorrect = outputs["label"].numpy() != LABELS
    entry = kit.check_model(FORMAT_1_EXPORT, ood=kit.load_clothes(), **OPTIONS | {"checks": ["clean", "ood", "served"]})
    expected = {
        "accuracy": 1 - is_incorrect.mean(),
        "accepted_share": is_accepted.mean(),
        "accepted_error": is_incorrect[is_accepted].mean(),
        "unknown_accepted": ood_outputs["accept"].numpy().mean(),
    }
    assert {key: kit.get_metric_values(entry)[key] for key in expected} == pytest.approx(expected)
    assert sum(entry["served"]["refused"].values()) == np.sum(~is_accepted)


def test_violated_guarantee_is_reported():
    noisy_labels = np.where(np.arange(len(LABELS)) % 2, LABELS, np.roll(LABELS, 1))
    entry = kit.check_model(FORMAT_1_EXPORT, (IMAGES, noisy_labels), **OPTIONS)
    assert any("guarantee of at most 10.00% errors is broken" in note for note in entry["notes"])
    assert kit.get_metric_values(entry)["broken_guarantees"] == 1


def test_export_matches_source_model_and_new_threshold_invalidates_cache(keras_model_path, tmp_path):
    calibration_data = kit.load_digits(count=1200)
    test_data = kit.load_digits(dtype=np.uint8)
    acceptance_rates = []
    for max_error in (0.03, 0.5):
        tfrobust.export(
            keras_model_path, calibration_data, tmp_path / "served", max_error=max_error, overwrite=True, quiet=True
        )
        entry = kit.check_model(tmp_path / "served", test_data, out=tmp_path / "report", **OPTIONS)
        acceptance_rates.append(kit.get_metric_values(entry)["accepted_share"])
    expected = kit.get_metric_values(kit.check_model(keras_model_path, test_data))
    assert {key: kit.get_metric_values(entry)[key] for key in expected} == pytest.approx(expected, abs=1e-4)
    assert "coverage_cv" in expected
    assert "accepted_share" not in expected
    assert entry["facts"]["layer"] == "hidden"
    assert acceptance_rates[0] < acceptance_rates[1]
