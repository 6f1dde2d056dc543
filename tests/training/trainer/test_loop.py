"""Tests the training loop with standard Keras callbacks."""

import csv
import warnings

import keras
import numpy as np
import pytest
from scipy import special

import tfrobust
from tests import kit
from tests.training.assertions import assert_weights_equal
from tfrobust.config.train import TrainConfig
from tfrobust.core.training_record import get_attached_record
from tfrobust.training.model_building.networks import build_network

IMAGES, LABELS = kit.load_digits("train")


def train_with_callbacks(*callbacks, **options):
    options = {"network": "mlp", "epochs": 3, "quiet": True} | options
    with warnings.catch_warnings(action="error", category=UserWarning):  # Keras only warns if `val_loss` is missing.
        return tfrobust.train((IMAGES, LABELS), callbacks=callbacks, **options)


def test_validation_metrics_are_logged_and_model_checkpoints_load(tmp_path):
    model = train_with_callbacks(
        keras.callbacks.ModelCheckpoint(tmp_path / "best.keras", save_best_only=True),
        keras.callbacks.ModelCheckpoint(tmp_path / "last.weights.h5", save_weights_only=True),
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.TerminateOnNaN(),
        precision="mixed_bfloat16",
    )
    validation_indices = get_attached_record(model).held_out
    images = IMAGES[validation_indices]
    labels = LABELS[validation_indices]
    logits = model(images).numpy()
    log_probabilities = special.log_softmax(logits, axis=1)
    *_, last_row = csv.DictReader((tmp_path / "log.csv").read_text().splitlines())
    assert float(last_row["val_loss"]) == pytest.approx(-log_probabilities[np.arange(15), labels].mean(), rel=1e-4)
    assert float(last_row["val_accuracy"]) == np.mean(logits.argmax(1) == labels)

    with warnings.catch_warnings(action="error", category=UserWarning):
        best_model = keras.models.load_model(tmp_path / "best.keras")
    assert type(best_model.optimizer) is keras.optimizers.Adam
    assert best_model.optimizer.iterations == 15
    assert best_model(images).numpy() == pytest.approx(logits, abs=1e-5)
    model.load_weights(tmp_path / "last.weights.h5")
    assert model(images).numpy() == pytest.approx(logits, abs=1e-5)
    report = tfrobust.check({"model": tmp_path / "best.keras"}, kit.load_digits(), **kit.FAST_CHECK_OPTIONS)
    assert report.figures("model")["accuracy"] > 0.3


def test_early_stopping_monitors_the_probe_and_restores_weights():
    early_stopping = keras.callbacks.EarlyStopping(
        "coverage_cv", mode="min", min_delta=10, patience=1, restore_best_weights=True
    )
    model = train_with_callbacks(early_stopping, keras.callbacks.EarlyStopping(patience=9), epochs=9)
    assert model.history.epoch == [0, 1]
    assert_weights_equal(model.get_weights(), early_stopping.best_weights)


def test_reduce_lr_on_plateau_lowers_the_peak_learning_rate():
    model = train_with_callbacks(keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=0, min_delta=100))
    assert model.history.history["learning_rate"] == pytest.approx([3e-3, 3e-3, 1.5e-3])


def test_learning_rate_scheduler_replaces_the_default_schedule():
    """With one batch per epoch, SGD applies the first gradient, and then only its decaying momentum."""
    initial_model = build_network(TrainConfig(network="mlp"), "softmax", (28, 28, 1), 10, 285)
    scheduler = keras.callbacks.LearningRateScheduler(lambda epoch: 0.0 if epoch else 0.5)
    model = train_with_callbacks(scheduler, optimizer="sgd", batch_size=285, shift=0, precision="float32")
    training_indices = np.setdiff1d(np.arange(300), get_attached_record(model).held_out)
    probabilities = special.softmax(initial_model(IMAGES[training_indices]), axis=1)
    bias_gradient = (probabilities - np.eye(10)[LABELS[training_indices]]).mean(0)
    assert model.history.history["learning_rate"] == [0.5, 0, 0]
    assert model.layers[-1].bias.numpy() == pytest.approx(-0.5 * bias_gradient * (1 + 0.9 + 0.81), abs=1e-5)
