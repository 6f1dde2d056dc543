import keras
import numpy as np
import pytest
from keras import layers

import tfrobust
from tests import kit
from tests.backends.models import assert_close, open_test_model
from tests.backends.onnx_files import save_linear_onnx, save_onnx
from tfrobust.backends.inputs import DataInfo
from tfrobust.backends.layout import resolve_layout
from tfrobust.core.errors import InputError

GENERATOR = np.random.default_rng(0)


def flatten_planes(images):
    return images.transpose(0, 3, 1, 2).reshape(len(images), -1)


@pytest.mark.parametrize(
    ("dimensions", "data_format", "shape", "is_planar"),
    [
        ((None, None, 1), None, (6, 8, 1), False),
        ((None, None, 3), None, (6, 8, 3), False),
        ((3, None, None), None, (6, 8, 3), True),
        ((3, 20, 30), None, (20, 30, 3), True),
        ((3, 4, 4), None, (4, 4, 3), True),
        ((1, 4, 4), None, (4, 4, 1), True),
        ((2, 2, 1), None, (2, 2, 1), False),
        ((None, None), None, (6, 8, 1), False),
        ((28, 28), None, (28, 28, 1), False),
        ((28, 28), "channels_first", (28, 28, 1), False),
        *(
            (dimensions, None, (28, 28, 1), False)
            for dimensions in [(784,), (784, 1), (1, 784), (784, 1, 1), (1, 1, 784)]
        ),
        ((1, 784, 1), None, (28, 28, 1), False),
        ((784, 1), "channels_last", (784, 1, 1), False),
        ((None,), None, (6, 8, 3), False),
        ((None, 1), None, (6, 8, 3), False),
        ((144,), None, (6, 8, 3), False),
        ((3072,), None, (32, 32, 3), False),
        ((3072,), "channels_first", (32, 32, 3), True),
        ((3072, 1), "channels_first", (32, 32, 3), True),
        ((1024, 3), None, (32, 32, 3), False),
        ((3, 1024), None, (32, 32, 3), True),
        ((3, 3, 3), "channels_first", (3, 3, 3), True),
        ((3, 32, 3), "channels_last", (3, 32, 3), False),
        ((None, None, None), "channels_first", (6, 8, 3), True),
    ],
)
def test_input_tensor_has_the_declared_shape_and_value_order(dimensions, data_format, shape, is_planar):
    layout = resolve_layout((None, *dimensions), (6, 8), 3, data_format)
    assert layout.shape == shape
    images = GENERATOR.random((2, *shape))
    inputs = layout.convert(images, np)
    assert [dimension or length for dimension, length in zip(dimensions, inputs.shape[1:], strict=True)] == list(
        inputs.shape[1:]
    )
    np.testing.assert_array_equal(inputs.ravel(), (flatten_planes(images) if is_planar else images).ravel())


@pytest.mark.parametrize("shape", [(16, 1, 1), (3, 32, 3), (1, 100, 3)])
def test_input_with_the_exact_shape_of_the_images_is_unambiguous(shape):
    assert resolve_layout((None, *shape), shape[:2], shape[2]).data_format == "channels_last"


@pytest.mark.parametrize("dimensions", [(3, 3, 3), (3, 32, 3), (1, 28, 3), (None, None, None), (600, 1)])
def test_ambiguous_input_names_the_flag(dimensions):
    with pytest.raises(InputError, match="ambiguous") as error_info:
        resolve_layout((None, *dimensions), (6, 8), 3)
    assert "--data_format=channels_last" in error_info.value.message


def test_data_format_that_contradicts_the_input_shape_is_rejected():
    with pytest.raises(InputError, match="does not fit"):
        resolve_layout((None, 28, 28, 1), (28, 28), 1, "channels_first")


@pytest.mark.parametrize("declared_shape", [(None,), (None, 10), (None, 8, 32, 32, 3), (None, 9, 9, 9)])
def test_non_image_input_is_rejected(declared_shape):
    with pytest.raises(InputError, match="which is not a batch of images"):
        resolve_layout(declared_shape, (6, 8), 3)


def test_column_vector_input_takes_flattened_image_files(tmp_path):
    labels = np.arange(40) % 2
    images = GENERATOR.random((40, 4, 4, 1)) / 5
    images[np.arange(40), :, 3 * labels] += 0.8
    path = save_linear_onnx(tmp_path / "model.onnx", "1,16,1", [[1, 0], [0, 0], [0, 0], [0, 1]] * 4)
    entry = kit.check_model(
        path, kit.write_class_directories(tmp_path / "images", images, np.array(["a", "b"])[labels])
    )
    assert kit.get_metric_values(entry)["accuracy"] == 1
    assert "images of 4×4×1, not resized; input layout flat (from the input shape)" in entry["description"]


@pytest.mark.parametrize(("input_shape", "size"), [("N,3,3,3", 3), ("N,108", 6)])
def test_planar_model_stops_until_its_data_format_is_passed(input_shape, size, tmp_path):
    images = GENERATOR.random((200, size, size, 3), np.float32)
    kernel = GENERATOR.normal(size=(images[0].size, 4))
    kernel -= kernel.mean(axis=0)
    dataset = images, (flatten_planes(images) @ kernel).argmax(axis=1)
    path = save_linear_onnx(tmp_path / "model.onnx", input_shape, kernel)
    with pytest.raises(InputError, match='data_format="channels_first"'):
        kit.check_model(path, dataset)
    assert kit.get_metric_values(kit.check_model(path, dataset, data_format="channels_first"))["accuracy"] == 1


@pytest.mark.parametrize("first_node", ["Identity(images)", "Transpose<perm = [0, 3, 1, 2]>(images)"])
def test_onnx_convolution_resolves_a_fully_dynamic_input(first_node, tmp_path):
    kernel = GENERATOR.normal(size=(4, 3, 1, 1)).astype(np.float32)
    body = f"planes = {first_node} maps = Conv(planes, kernel) means = GlobalAveragePool(maps) logits = Flatten(means)"
    model = open_test_model(save_onnx(tmp_path / "model.onnx", "N,A,B,C", body, kernel=kernel), DataInfo((6, 8), 3))
    images = GENERATOR.random((5, 6, 8, 3), np.float32)
    assert_close(model.compute_class_scores(images), images.mean(axis=(1, 2)) @ kernel[:, :, 0, 0].T)


def test_keras_layer_resolves_an_ambiguous_input():
    pooling = layers.GlobalAveragePooling2D(data_format="channels_first")
    model = keras.Sequential([keras.Input((3, 3, 3)), layers.Rescaling(2), pooling, layers.Dense(2)])
    images = GENERATOR.random((5, 3, 3, 3), np.float32)
    assert_close(
        open_test_model(model, DataInfo((3, 3), 3)).compute_class_scores(images), model(images.transpose(0, 3, 1, 2))
    )


def test_export_of_an_ambiguous_model_reopens_without_the_flag(tmp_path):
    model = keras.Sequential([keras.Input((3, 3, 3)), layers.Flatten(), layers.Dense(2)])
    images = GENERATOR.random((200, 3, 3, 3), np.float32)
    kernel = GENERATOR.normal(size=27)
    model.set_weights([np.outer(kernel - kernel.mean(), [1, -1]), np.zeros(2)])
    logits = model(images.transpose(0, 3, 1, 2)).numpy()
    options = {"input_range": (0, 1), "data_format": "channels_first", "max_error": 0.2, "quiet": True}
    tfrobust.export(model, (images, logits.argmax(axis=1)), tmp_path, **options)
    assert_close(open_test_model(tmp_path, DataInfo((3, 3), 3)).compute_class_scores(images), logits)
