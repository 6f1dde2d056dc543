"""`--precision=mixed_float16`: its selection, loss scaling, numerical safety and resuming."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfrobust
from tests import kit
from tests.training.assertions import assert_weights_equal
from tests.training.callbacks import Interrupt
from tfrobust.config.train import TrainConfig
from tfrobust.layers import SparseDense
from tfrobust.training import preparation
from tfrobust.training.model_building.networks import build_network
from tfrobust.training.model_building.specification import ModelSpecification, TrainingModel
from tfrobust.training.trainer.adversarial import normalize_logit_gradients, run_fgsm
from tfrobust.training.trainer.loss_scaling import LossScale

DATA = kit.load_digits("train", 100)
OPTIONS = {"network": "mlp", "width": 16, "epochs": 2, "batch_size": 16, "precision": "mixed_float16", "quiet": True}


@pytest.mark.parametrize(
    ("capabilities", "model", "expected_precision"),
    [
        ([(7, 5)], None, "mixed_float16"),
        ([(8, 0)], None, "mixed_bfloat16"),
        ([(9, 0), (7, 0)], None, "mixed_float16"),
        ([(6, 0)], None, "float32"),
        ([(7, 5)], "base.keras", "float32"),
    ],
)
def test_auto_precision_follows_the_compute_capability(monkeypatch, capabilities, model, expected_precision):
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda device_type: capabilities)
    monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda gpu: {"compute_capability": gpu})
    assert preparation.resolve_precision(TrainConfig(model=model)).precision == expected_precision


@pytest.mark.parametrize(
    "options",
    [
        {"network": "cnn1", "layers": "sparse_vd", "head": "evidential", "epochs": 1},
        {"layers": "flipout", "head": "abstain", "kl_weight": 1},
        {"head": "sigmoid", "adversarial": 0.05, "adversarial_steps": 2},
    ],
)
def test_losses_match_float32(options):
    history = tfrobust.train(DATA, **OPTIONS | options).history.history
    expected_history = tfrobust.train(DATA, **OPTIONS | options | {"precision": "float32"}).history.history
    assert history["loss"] == pytest.approx(expected_history["loss"], rel=0.01)
    assert history["val_loss"] == pytest.approx(expected_history["val_loss"], rel=0.01)


def test_logits_can_exceed_the_range_of_float16():
    config = TrainConfig(network="mlp", precision="mixed_float16")
    model = build_network(config, "softmax", (4, 4, 1), 2, 10)
    model.layers[-1].bias.assign([1e5, 0])
    training_model = TrainingModel(ModelSpecification(model), config)
    with training_model.configure_for_tracing(10):
        logits = training_model.compute_logits(tf.zeros((1, 4, 4, 1)), training=True)
        assert training_model.model.get_layer("dense1").compute_dtype == "float16"
    assert logits.numpy().tolist() == [[1e5, 0]]


def test_sparse_layer_has_finite_gradients_for_zero_and_large_inputs():
    layer = SparseDense(3, train_size=1, dtype="mixed_float16")
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.cast(layer(tf.constant([[0.0, 0], [300, 1]]), training=True), tf.float32))
    assert all(np.isfinite(gradient).all() for gradient in tape.gradient(loss, layer.trainable_variables))


def test_attack_perturbs_a_confident_prediction():
    def compute_loss(images):
        logits = tf.cast(tf.cast(images, tf.float16) @ np.float16([[-25, 25]]), tf.float32)
        return tf.nn.sparse_softmax_cross_entropy_with_logits([1], normalize_logit_gradients(logits))

    assert run_fgsm(compute_loss, tf.constant([[0.5]]), 0.25).numpy().item() == 0.25


def test_scaled_gradient_does_not_underflow():
    variable = tf.Variable(1.0)
    with tf.GradientTape() as tape:
        loss = 2.0**-30 * tf.cast(tf.cast(variable, tf.float16), tf.float32)
    assert LossScale().compute_gradients(tape, loss, [variable]) == [2.0**-30]


def test_scale_halves_on_overflow_and_doubles_after_500_finite_steps():
    loss_scale = LossScale()
    update_count = tf.Variable(0.0)

    def apply_gradients():
        update_count.assign_add(1)

    @tf.function(autograph=False)
    def run_step(gradient):
        return loss_scale.apply_if_finite(tf.distribute.get_strategy(), [gradient, None], apply_gradients, lambda: None)

    scales = []
    for gradient in [1.0, np.inf, np.nan, *[1.0] * 500]:
        run_step(tf.constant(gradient))
        scales.append(loss_scale.variables[0].numpy())
    assert scales == [4096, 2048, *[1024] * 500, 2048]
    assert update_count == 501


def test_gradients_that_are_never_finite_end_the_run():
    class SquareRootOfZero(keras.layers.Layer):
        def call(self, inputs):
            return inputs + tf.sqrt(0 * inputs)

    layers = [keras.layers.Flatten(), keras.layers.Dense(4), SquareRootOfZero(), keras.layers.Dense(10)]
    model = keras.Sequential([keras.Input((28, 28, 1)), *layers])
    with pytest.raises(tfrobust.InputError, match=r'(?s)diverged.*precision="float32"'):
        tfrobust.train(DATA, model=model, trust_inputs=True, precision="mixed_float16", batch_size=8, quiet=True)


def test_resumed_run_keeps_its_loss_scale_and_precision(monkeypatch, tmp_path):
    options = OPTIONS | {"class_weight": "3:1e5", "checkpoint_seconds": 0}
    with pytest.raises(KeyboardInterrupt):
        tfrobust.train(DATA, tmp_path, callbacks=[Interrupt(6)], **options)
    with np.load(tmp_path / "checkpoint.npz") as archive:
        assert archive[f"arr_{len(archive.files) - 3}"] < 4096
    monkeypatch.setattr(preparation, "detect_fastest_precision", lambda: "float32")
    saving_callback = keras.callbacks.ModelCheckpoint(tmp_path / "last.keras")
    options["precision"] = "auto"
    model = tfrobust.train(DATA, tmp_path, callbacks=[Interrupt(5), saving_callback], **options)
    expected_model = tfrobust.train(DATA, **options | {"precision": "mixed_float16"})
    assert_weights_equal(model.get_weights(), expected_model.get_weights())
    assert keras.models.load_model(tmp_path / "last.keras").optimizer.iterations == 10
