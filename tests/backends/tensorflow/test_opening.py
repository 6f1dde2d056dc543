"""Opening models in common formats, input shapes and input dtypes."""

import json
import shutil
import sys

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras import layers
from scipy import special

import tfrobust
from tests import kit
from tests.backends.models import (
    DIGITS,
    IMAGES,
    PHOTOS,
    assert_close,
    compute_gradient,
    get_open_error,
    open_test_model,
    predict_probabilities,
    save_function,
)


def assert_same_model(model, reference_outputs, max_value=1):
    logits, features = model.forward(IMAGES * max_value)
    assert_close(logits[0], reference_outputs.logits)
    assert_close(features, reference_outputs.features)
    assert_close(compute_gradient(model, IMAGES * max_value) * max_value, reference_outputs.gradient)


def rewrite_config(path, change, version):
    with h5py.File(path, "r+") as file:
        config = json.loads(file.attrs["model_config"])
        change(config)
        file.attrs["model_config"] = json.dumps(config)
        file.attrs["keras_version"] = version


def save_keras_2_0_model(build_clone, path):
    def as_layer_list(config):
        input_layer, *layer_configs = config["config"]["layers"]
        layer_configs[0]["config"]["batch_input_shape"] = input_layer["config"]["batch_input_shape"]
        config["config"] = [
            {"class_name": layer_config["class_name"], "config": layer_config["config"]}
            for layer_config in layer_configs
        ]

    build_clone(tf_keras).save(path)
    rewrite_config(path, as_layer_list, "2.0.8")


def save_module(build_clone, path, batch=None):
    module = tf.Module()
    module.model = build_clone(tf_keras)
    serve = tf.function(lambda x: {"p": module.model(x)}, [tf.TensorSpec([batch, 28, 28, 1])])
    tf.saved_model.save(module, str(path), serve)


def save_tf1_model(build_clone, path, resource=False):
    """Saves a model as Keras 2.2 did: with reference variables, and dropout conditional on the learning phase."""
    v1 = tf.compat.v1
    weights = build_clone().get_weights()

    def build(x):
        training = v1.placeholder_with_default(False, (), "keras_learning_phase")
        variables = [v1.Variable(weight, use_resource=resource) for weight in weights]
        pooled = tf.nn.max_pool2d(tf.nn.relu(tf.nn.conv2d(x, variables[0], 2, "VALID") + variables[1]), 2, 2, "VALID")
        with tf.name_scope("hidden"):
            hidden = tf.nn.relu(tf.reshape(pooled, [-1, len(weights[2])]) @ variables[2] + variables[3])
        return tf.nn.softmax(
            v1.cond(training, lambda: tf.nn.dropout(hidden, 0.2), lambda: hidden) @ variables[4] + variables[5]
        )

    kit.save_session_model(path, build)


def save_numbered_versions(build_clone, path):
    kit.build_small_cnn(keras).export(path / "9", verbose=False)
    build_clone().export(path / "10", verbose=False)


def save_renamed_hdf5(build_clone, path):
    build_clone(tf_keras).save(path.with_suffix(".h5"))
    shutil.move(path.with_suffix(".h5"), path)


def save_with_tf_activations(build_clone, path):
    model = build_clone()
    model.get_layer("hidden").activation = tf.nn.relu
    model.get_layer("scores").activation = tf.nn.softmax
    model.save(path)


SAVE_FUNCTIONS = {
    "unzipped": lambda build_clone, path: build_clone().save(path, zipped=False),
    "tf_activations.keras": save_with_tf_activations,
    "keras3.h5": lambda build_clone, path: build_clone().save(path),
    "keras2.h5": lambda build_clone, path: build_clone(tf_keras).save(path),
    "keras2.keras": lambda build_clone, path: build_clone(tf_keras).save(path),
    "keras2_0.h5": save_keras_2_0_model,
    "hdf5_named.keras": save_renamed_hdf5,
    "keras2_saved_model": lambda build_clone, path: build_clone(tf_keras).save(str(path)),
    "keras3_export": lambda build_clone, path: build_clone().export(path, verbose=False),
    "raw_saved_model": save_module,
    "fixed_batch_saved_model": lambda build_clone, path: save_module(build_clone, path, batch=1),
    "tensorflow_1": save_tf1_model,
    "tensorflow_1_resources": lambda build_clone, path: save_tf1_model(build_clone, path, resource=True),
    "xla": lambda build_clone, path: save_function(path, (model := build_clone()).__call__, model, jit_compile=True),
    "versions": save_numbered_versions,
    "no_channel.keras": lambda build_clone, path: build_clone(keras, [layers.Reshape((28, 28, 1))], (28, 28)).save(
        path
    ),
    "flat.keras": lambda build_clone, path: build_clone(keras, [layers.Reshape((28, 28, 1))], (784,)).save(path),
    "channels_first.keras": lambda build_clone, path: build_clone(keras, [layers.Permute((2, 3, 1))], (1, 28, 28)).save(
        path
    ),
    "batch_1.keras": lambda build_clone, path: build_clone(batch_size=1).save(path),
    "augmented.keras": lambda build_clone, path: build_clone(
        keras, [layers.RandomRotation(0.5), layers.RandomFlip()]
    ).save(path),
}


@pytest.mark.parametrize("name", SAVE_FUNCTIONS)
def test_all_formats_and_input_shapes_match_reference(name, build_clone, reference_outputs, tmp_path):
    SAVE_FUNCTIONS[name](build_clone, tmp_path / name)
    model = open_test_model(tmp_path / name)
    assert_same_model(model, reference_outputs)
    assert model.info.shape == (28, 28, 1)
    assert model.info.class_count == 10
    assert model.info.features == ("hidden", 32, False)
    assert not model.info.notes
    assert not model.info.no_gradient_reason
    assert not model.info.rounds_values


def test_tensorflow_model_is_exportable(trained_model):
    assert open_test_model(trained_model).info.is_exportable


def test_size_equals_weight_bytes(keras_model_path, trained_model):
    parameters = trained_model.count_params()
    assert open_test_model(keras_model_path).info.size_bytes == 4 * parameters
    info = open_test_model(trained_model).info
    assert info.size_bytes == 4 * parameters
    assert info.facts == {"format": "Keras 3", "parameters": parameters}


@pytest.mark.parametrize("name", ["model.keras", "model.h5", "saved_model"])
def test_size_excludes_optimizer_state(name, build_clone, tmp_path):
    model = build_clone(tf_keras)
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.train_on_batch(IMAGES, np.zeros(len(IMAGES)))
    model.save(str(tmp_path / name))
    assert open_test_model(tmp_path / name).info.size_bytes == 4 * model.count_params()


def test_tf1_input_dependent_conditional_is_rejected(tmp_path):
    def build(x):
        return tf.compat.v1.cond(tf.reduce_max(x) > 1, lambda: x[:, 0, :10, 0] / 255, lambda: x[:, 0, :10, 0])

    kit.save_session_model(tmp_path / "m", build)
    assert "condition with no default" in get_open_error(tmp_path / "m")


@pytest.mark.parametrize(("dtype", "max_value", "embedded_range"), [("uint8", 255, (0, 255)), ("float16", 1, None)])
def test_uint8_and_float16_inputs(dtype, max_value, embedded_range, build_clone, reference_outputs):
    model = open_test_model(build_clone(keras, [layers.Rescaling(1 / max_value)], dtype=dtype))
    assert_same_model(model, reference_outputs, max_value)
    assert model.info.preprocessing.range == embedded_range
    assert not model.info.rounds_values


@pytest.mark.parametrize("name", ["fixed_batch_saved_model", "keras2.h5"])
def test_export_matches_its_source_model(name, build_clone, reference_outputs, tmp_path):
    SAVE_FUNCTIONS[name](build_clone, tmp_path / name)
    tfrobust.export(tmp_path / name, kit.load_digits(), tmp_path / "out", max_error=0.3, input_range=(0, 1), quiet=True)
    model = open_test_model(tmp_path / "out")
    assert_same_model(model, reference_outputs)
    assert model.info.export.max_error == 0.3
    assert model.info.preprocessing.range == (0, 1)


def test_keras2_depthwise_convolution_with_groups(tmp_path):
    hidden_layers = [
        tf_keras.layers.DepthwiseConv2D(3, input_shape=(28, 28, 1), activation="relu"),
        tf_keras.layers.Flatten(),
    ]
    model = tf_keras.Sequential([*hidden_layers, tf_keras.layers.Dense(10)])
    model.save(tmp_path / "old.h5")
    rewrite_config(
        tmp_path / "old.h5", lambda config: config["config"]["layers"][1]["config"].update(groups=1), "2.4.0"
    )
    logits, features = open_test_model(tmp_path / "old.h5").forward(IMAGES)
    assert_close(logits[0], model(IMAGES))
    assert_close(features, hidden_layers[1](hidden_layers[0](IMAGES)))


@pytest.mark.parametrize("style", ["batch", "single", "base64"])
def test_saved_model_with_encoded_input(style, trained_model, reference_outputs, tmp_path):
    def decode(file):
        file = tf.io.decode_base64(file) if style == "base64" else file
        return tf.image.resize(tf.io.decode_jpeg(file, 1), (28, 28)) / 255

    def serve(files):
        if style == "single":
            return trained_model(decode(files)[None])[0]
        return trained_model(tf.map_fn(decode, files, fn_output_signature=tf.float32))

    save_function(tmp_path, serve, trained_model, tf.TensorSpec([] if style == "single" else [None], tf.string))
    model = open_test_model(tmp_path)
    assert_close(predict_probabilities(model, IMAGES * 255), special.softmax(reference_outputs.logits, axis=1))
    assert_close(model.forward(IMAGES * 255)[1], reference_outputs.features)
    assert model.info.preprocessing.range == (0, 255)
    assert "encoded files" in model.info.no_gradient_reason
    assert open_test_model(tmp_path, PHOTOS).info.shape == (28, 28, 3)


def test_dynamic_size_is_not_inferred_from_images_of_mixed_sizes():
    model = keras.Sequential([keras.Input((None, None, 3)), layers.GlobalAveragePooling2D(), layers.Dense(2)])
    assert "--image_size" in get_open_error(model, PHOTOS)
    assert open_test_model(model, PHOTOS, {"size": (6, 8)}).info.shape == (6, 8, 3)
    assert open_test_model(model, DIGITS).info.shape == (28, 28, 3)


def test_keras2_layer_with_tensor_dependent_branch(build_clone, reference_outputs):
    class ToUnitRange(tf_keras.layers.Layer):
        def call(self, x):
            if tf.reduce_max(x) > 2:
                x = x / 255
            return x

    assert_same_model(open_test_model(build_clone(tf_keras, [ToUnitRange()])), reference_outputs, 255)


def test_several_inputs_and_outputs(build_clone, reference_outputs):
    images = keras.Input((28, 28, 1), name="images")
    extra_input = keras.Input((3,), name="extra")
    scores = build_clone()(images)
    two_output_model = keras.Model(images, {"digit": scores, "ink": layers.GlobalAveragePooling2D()(images)})
    assert "digit, ink. Pass --output=NAME to select the class scores" in get_open_error(two_output_model)
    assert_same_model(open_test_model(two_output_model, output="digit"), reference_outputs)
    assert "2 inputs" in get_open_error(keras.Model([images, extra_input], scores + layers.Dense(10)(extra_input)))
    assert "not a score for each class" in get_open_error(keras.Model(images, layers.Conv2D(2, 3)(images)))


def test_opening_does_not_modify_the_source_model(build_clone):
    def get_state():
        return (
            model.to_json(),
            [variable.numpy().tolist() for variable in model.variables],
            model(IMAGES).numpy().tolist(),
        )

    model = build_clone()
    original_state = get_state()
    compute_gradient(open_test_model(model, mc_dropout=True))
    assert get_state() == original_state


def test_all_invalid_files_are_reported_together(cli, keras_model_path, build_clone, tmp_path):
    build_clone().save_weights(tmp_path / "only.weights.h5")
    build_clone().save(tmp_path / "whole.h5")
    (tmp_path / "lfs.h5").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n")
    (tmp_path / "cut.keras").write_bytes(keras_model_path.read_bytes()[:5000])
    (tmp_path / "cut.h5").write_bytes((tmp_path / "whole.h5").read_bytes()[:5000])
    (tmp_path / "model.pkl").write_bytes(b"\x80\x04.")
    causes = {
        "only.weights.h5": "only weights",
        "lfs.h5": "git lfs pull",
        "cut.keras": "truncated",
        "cut.h5": "truncated",
    }
    causes["model.pkl"] = "not a .keras"
    paths = [tmp_path / name for name in causes]
    status, _, errors = cli(
        "check", keras_model_path, *paths, "--dataset=sample:mnist", "--input_range=0:1", f"--out={tmp_path}/r"
    )
    assert status == 1
    assert not (tmp_path / "r").exists()
    for message, (name, cause) in zip(errors.split("\n\n"), causes.items(), strict=True):
        assert name in message
        assert cause in message


@pytest.mark.parametrize(("library", "suffix"), [("keras", ".keras"), ("keras", ".h5"), ("tf_keras", ".h5")])
def test_custom_layer_loads_after_import(library, suffix, build_clone, reference_outputs, tmp_path, monkeypatch):
    name = f"custom_{library}_{suffix[1:]}"
    source = tmp_path / f"{name}.py"
    source.write_text(
        f"import {library}\nclass Same({library}.layers.Layer):\n    def call(self, x):\n        return x * 1\n"
    )
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        build_clone(sys.modules[library], [__import__(name).Same()]).save(tmp_path / f"m{suffix}")
    del sys.modules[name]
    message = get_open_error(tmp_path / f"m{suffix}")
    assert "Same" in message
    assert "--import" in message
    assert_same_model(open_test_model(tmp_path / f"m{suffix}", imports=(str(source),)), reference_outputs)
