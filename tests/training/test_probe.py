import csv

import keras
import numpy as np
import pytest

import tfrobust
from tests import kit


def test_probe_logs_metrics_in_keras_fit(tmp_path):
    images, labels = kit.load_digits()
    model = kit.build_small_cnn(keras)
    model.compile("adam", "sparse_categorical_crossentropy")
    callbacks = [
        tfrobust.CoverageProbe(images, labels, out=tmp_path),
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.EarlyStopping("coverage_cv", mode="min", min_delta=10, patience=1),
    ]
    logs = model.fit(*kit.load_digits("train", 600), epochs=9, callbacks=callbacks, verbose=0).history
    is_active = keras.Model(model.inputs, model.get_layer("hidden").output)([images]).numpy() > 0
    coverage = is_active.mean(1)
    probabilities = model(images).numpy()
    expected = {
        "coverage_mean": coverage.mean(),
        "coverage_std": coverage.std(),
        "coverage_cv": coverage.std() / coverage.mean(),
        "never_firing": 1 - is_active.any(0).mean(),
        "mean_confidence": probabilities.max(1).mean(),
        "probe_accuracy": (probabilities.argmax(1) == labels).mean(),
    }
    assert len(logs["loss"]) == 2
    assert {key: logs[key][-1] for key in expected} == pytest.approx(expected, abs=1e-3)
    for file_name in ("log.csv", "probe.csv"):
        rows = list(csv.DictReader((tmp_path / file_name).read_text().splitlines()))
        assert float(rows[-1]["coverage_cv"]) == pytest.approx(expected["coverage_cv"], abs=1e-3)


def test_probe_tracks_a_lazily_built_model_with_batch_normalization():
    training_images, training_labels = kit.load_digits("train", 300, np.uint8)
    probe_images, _ = kit.load_digits(dtype=np.uint8)
    hidden_layers = [keras.layers.Flatten(), keras.layers.BatchNormalization(), keras.layers.Dense(16, "relu")]
    model = keras.Sequential([*hidden_layers, keras.layers.Dense(10, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy")
    callbacks = [tfrobust.CoverageProbe(probe_images)]
    logs = model.fit(
        training_images.astype(np.float32), training_labels, epochs=2, callbacks=callbacks, verbose=0
    ).history
    expected = np.mean(keras.Sequential(hidden_layers)(probe_images.astype(np.float32)) > 0)
    assert logs["coverage_mean"][-1] == pytest.approx(expected, abs=1e-3)
    assert "probe_accuracy" not in logs


def test_probe_raises_before_training_if_it_would_overwrite_a_user_file(tmp_path):
    (tmp_path / "probe.csv").write_text("user data")
    model = kit.build_small_cnn(keras)
    model.compile("adam", "sparse_categorical_crossentropy")
    with pytest.raises(tfrobust.InputError, match=r"probe\.csv"):
        model.fit(*kit.load_digits(), callbacks=[tfrobust.CoverageProbe(kit.load_digits(), out=tmp_path)], verbose=0)
    assert (tmp_path / "probe.csv").read_text() == "user data"
    assert model.optimizer.iterations == 0
