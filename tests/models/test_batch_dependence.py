import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tests import kit
from tests.backends.models import save_function
from tests.backends.onnx_files import save_onnx
from tests.numpy_model import NumpyModel
from tfrobust.core.errors import InputError
from tfrobust.data.loading import open_source
from tfrobust.models.batch_dependence import require_batch_independence
from tfrobust.models.preprocessed import PreprocessedModel

IMAGES, LABELS = kit.load_digits(count=64)
KERNEL = np.random.default_rng(0).normal(0, 0.2, (784, 10)).astype(np.float32)


def compute_logits(images):
    return images.reshape(len(images), -1) @ KERNEL


def check_model(model):
    return kit.check_model(model, (IMAGES, LABELS), checks="clean", trust_inputs=True)


def build_stateful_function():
    state = np.zeros(10)

    def run_model(images):
        logits = compute_logits(images) + state
        state[:] = compute_logits(images)[-1]
        return logits

    return run_model


def divide_by_batch_deviation(images):
    with np.errstate(all="ignore"):
        return compute_logits(images) / compute_logits(images).std(axis=0)


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda images: compute_logits(images - images.mean(axis=0)), id="composition"),
        pytest.param(lambda images: compute_logits(images / images.max()), id="maximum"),
        pytest.param(lambda images: compute_logits(images)[::-1], id="order"),
        pytest.param(lambda images: compute_logits(images) / len(images), id="size"),
        pytest.param(lambda images: 20 * compute_logits(images - 0.3 * images.mean(axis=0)), id="saturated"),
        pytest.param(lambda images: compute_logits(images) + 0.06 * (len(images) == 1) * np.eye(10)[0], id="slight"),
        pytest.param(divide_by_batch_deviation, id="not_finite_unbatched"),
        pytest.param(build_stateful_function(), id="state"),
    ],
)
def test_batch_dependent_function_raises_despite_trust_inputs(function):
    with pytest.raises(InputError, match="depends on its batch"):
        check_model(function)


def test_change_below_the_limit_passes():
    # A logit that moves by d moves a probability by at most d / 4.
    entry = check_model(lambda images: compute_logits(images) + 0.039 * (len(images) == 1) * np.eye(10)[0])
    assert entry["notes"] == check_model(compute_logits)["notes"]


@pytest.mark.parametrize("seed", range(5))
def test_sampled_function_passes_with_a_note(seed):
    rng = np.random.default_rng(seed)
    entry = check_model(lambda images: compute_logits(images * (rng.random(images.shape) > 0.2)))
    assert "vary by more than 0.01 between calls" in " ".join(entry["notes"])


def test_rounding_that_differs_by_batch_size_passes():
    def run_model(images):
        """Adds partial sums in bfloat16, in a number of blocks that depends on the batch size, as kernels do."""
        products = (images.reshape(len(images), -1, 1) * KERNEL).reshape(
            len(images), 7 if len(images) > 1 else 16, -1, 10
        )
        partial_sums = products.sum(axis=2).astype(tf.bfloat16.as_numpy_dtype)
        return 4 * partial_sums.cumsum(axis=1)[:, -1].astype(np.float32)

    assert "sampling or rounding" in " ".join(check_model(run_model)["notes"])


def test_function_that_requires_two_rows_passes():
    entry = check_model(lambda images: compute_logits(images).squeeze()[:, :10])
    assert kit.get_metric_values(entry)["accuracy"] == np.mean(compute_logits(IMAGES).argmax(axis=1) == LABELS)


class TrainingModeNormalization(layers.BatchNormalization):
    def call(self, inputs, training=None):
        return super().call(inputs, training=True)


def test_keras_error_names_the_layer():
    body = [layers.Flatten(), layers.Dense(10), TrainingModeNormalization(name="training_normalization")]
    with pytest.raises(InputError, match="'training_normalization' takes a mean over the batch axis"):
        check_model(keras.Sequential([keras.Input((28, 28, 1)), *body]))


def test_fixed_batch_saved_model_raises(tmp_path):
    def run_model(images):
        return tf.reshape(images - tf.reduce_mean(images, axis=0), [4, -1]) @ KERNEL

    with pytest.raises(InputError, match="mean over the batch axis"):
        check_model(save_function(tmp_path, run_model, spec=tf.TensorSpec([4, 28, 28, 1])))


@pytest.mark.parametrize("batch_size", ["N", 16])
def test_onnx_error_names_batch_normalization(batch_size, tmp_path):
    body = """flat = Flatten(images) product = MatMul(flat, kernel)
        logits, mean, variance = BatchNormalization<training_mode = 1>(product, ones, zeros, zeros, ones)"""
    weights = {"kernel": KERNEL, "ones": np.ones(10, np.float32), "zeros": np.zeros(10, np.float32)}
    with pytest.raises(InputError, match="BatchNormalization node 'logits' is in training mode"):
        check_model(save_onnx(tmp_path / "model.onnx", f"{batch_size},28,28,1", body, **weights))


def test_ordinary_model_passes_on_eight_image_evaluations():
    model = NumpyModel(KERNEL)
    require_batch_independence(PreprocessedModel(model), open_source((IMAGES, LABELS)).read("test"))
    assert model.forward_image_count == 8
