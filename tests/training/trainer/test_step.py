"""XLA compilation of the training step, its fallback, and the deferred reading of its metrics."""

import keras
import pytest
import tensorflow as tf

import tfrobust
from tests import kit
from tests.training.assertions import assert_weights_equal
from tfrobust.training.trainer import step
from tfrobust.training.trainer.loop import TrainingLoop

IMAGES, LABELS = kit.load_digits("train", 100)
OPTIONS = {"network": "mlp", "width": 8, "epochs": 2, "precision": "float32", "quiet": True}
XLA_VARIANTS = [
    {"network": "cnn1", "layers": "sparse_vd", "head": "abstain", "class_weight": "balanced"},
    {"layers": "flipout", "head": "evidential", "dropout": 0.1, "adversarial": 0.05, "adversarial_steps": 2},
]


def train(**options):
    return tfrobust.train((IMAGES, LABELS), **OPTIONS | options)


@pytest.fixture
def compilations(monkeypatch):
    """The `jit_compile` argument with which each training step is compiled."""
    arguments = []
    compile_function = tf.function

    def record_compilation(function=None, **options):
        if isinstance(getattr(function, "__self__", None), step.TrainingStep):
            arguments.append(options.get("jit_compile", False))
        return compile_function(function, **options)

    monkeypatch.setattr(tf, "function", record_compilation)
    return arguments


def mock_device(monkeypatch, *, is_gpu):
    monkeypatch.setattr(step, "is_gpu", lambda device: is_gpu)


def test_xla_is_used_on_a_gpu_and_gives_the_same_weights(monkeypatch, compilations):
    options = {"head": "abstain", "class_weight": "3:4", "optimizer": "sgd"}
    mock_device(monkeypatch, is_gpu=False)
    expected_model = train(**options)
    mock_device(monkeypatch, is_gpu=True)
    model = train(**options)
    assert compilations == [False, True]
    for actual, expected in zip(model.get_weights(), expected_model.get_weights(), strict=True):
        assert actual == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("options", XLA_VARIANTS)
def test_xla_compiles_the_variants_in_float16(monkeypatch, compilations, options):
    mock_device(monkeypatch, is_gpu=True)
    first_loss, last_loss = train(precision="mixed_float16", **options).history.history["val_loss"]
    assert compilations == [True]
    assert last_loss < first_loss


@pytest.mark.parametrize(("supports_jit", "expected_compilations"), [(True, [True, False]), (False, [False])])
def test_model_without_xla_support_falls_back(monkeypatch, compilations, supports_jit, expected_compilations):
    class StringLayer(keras.layers.Layer):
        def build(self, input_shape):
            self.supports_jit = supports_jit

        def call(self, inputs, training=False):
            if not training:
                return inputs
            return inputs + 0 * tf.strings.to_number(tf.as_string(tf.reduce_max(inputs)))

    keras.utils.set_random_seed(0)
    layers = [StringLayer(), keras.layers.Flatten(), keras.layers.Dense(10)]
    options = {"model": keras.Sequential([keras.Input((28, 28, 1)), *layers]), "trust_inputs": True, "epochs": 1}
    mock_device(monkeypatch, is_gpu=True)
    model = tfrobust.train((IMAGES, LABELS), quiet=True, **options)
    assert compilations == expected_compilations
    mock_device(monkeypatch, is_gpu=False)
    assert_weights_equal(model.get_weights(), tfrobust.train((IMAGES, LABELS), quiet=True, **options).get_weights())


def test_metrics_are_read_in_groups_unless_a_callback_needs_each_batch(monkeypatch):
    group_sizes = []
    record_pending_steps = TrainingLoop._record_pending_steps

    def record_group_size(loop):
        group_sizes.append(len(loop._pending_metrics))
        record_pending_steps(loop)

    monkeypatch.setattr(TrainingLoop, "_record_pending_steps", record_group_size)
    options = {"batch_size": 1, "epochs": 1, "checkpoint_seconds": 1e6}
    model = train(callbacks=[keras.callbacks.EarlyStopping()], **options)
    assert [size for size in group_sizes if size] == [64, 31]

    batch_losses = []
    callback = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: batch_losses.append(logs["loss"]))
    expected_model = train(callbacks=[callback], **options)
    assert len(batch_losses) == 95
    assert model.history.history["loss"] == batch_losses[-1:]
    assert_weights_equal(model.get_weights(), expected_model.get_weights())


def test_divergence_is_reported_at_its_step_when_metrics_are_deferred():
    options = {"batch_size": 4, "optimizer": "sgd", "learning_rate": 1e20}
    finished_batches = []
    callback = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: finished_batches.append(batch))
    with pytest.raises(tfrobust.InputError, match="diverged"):
        train(callbacks=[callback], **options)
    with pytest.raises(tfrobust.InputError, match=f"at step {len(finished_batches) + 1} of 46"):
        train(**options)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["float32", "mixed_float16", "auto"])
@pytest.mark.parametrize("options", XLA_VARIANTS)
def test_gpu_step_is_compiled_with_xla(compilations, options, precision):
    first_loss, last_loss = train(precision=precision, **options).history.history["val_loss"]
    assert compilations == [True]
    assert last_loss < first_loss


@pytest.mark.gpu
def test_batches_are_prefetched_to_the_gpu(monkeypatch):
    devices = set()
    run_step = step.TrainingStep.__call__

    def record_devices(training_step, batch):
        devices.update(tf.DeviceSpec.from_string(tensor.backing_device).device_type for tensor in batch)
        return run_step(training_step, batch)

    monkeypatch.setattr(step.TrainingStep, "__call__", record_devices)
    train()
    assert devices == {"GPU"}
