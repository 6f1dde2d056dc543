"""Keras files that would execute code are rejected, and ordinary ones are loaded."""

import json
import sys

import keras
import pytest
import tensorflow as tf
import tf_keras

from tests import kit
from tests.backends.tensorflow.loading import files
from tfrobust import InputError
from tfrobust.backends.tensorflow.loading.loader import load_tensorflow_model


def test_fuzzed_configs_cause_no_disallowed_import_call_or_write(tmp_path):
    code = "import runpy; runpy.run_module('tests.backends.tensorflow.loading.config_fuzzer', run_name='__main__')"
    results = json.loads(kit.run_python(code, tmp_path, cwd=kit.ROOT).splitlines()[-1])
    assert results["violations"] == []
    assert not (tmp_path / "marker").exists()
    assert results["opened"] > 100
    assert results["rejected"] > 1000
    assert {"canary", "open", "import"} <= {event.split()[0] for event in results["control"]}


@pytest.mark.parametrize("file_name", files.FILE_NAMES)
def test_lambda_layer_requires_trust(file_name, tmp_path):
    library = files.get_library(file_name)
    marker = tmp_path / "ran"
    touch = eval(f"lambda x: (open({str(marker)!r}, 'w').close(), x)[1]")
    files.build_classifier(library, library.layers.Lambda(touch, output_shape=(4, 4, 3))).save(tmp_path / file_name)
    marker.unlink(missing_ok=True)
    with pytest.raises(InputError, match=r"Lambda layer.*trust_model"):
        load_tensorflow_model(tmp_path / file_name)
    assert not marker.exists()
    load_tensorflow_model(tmp_path / file_name, trusted=True).model(files.IMAGES)
    assert marker.exists()


def test_foreign_function_is_rejected_despite_registered_name(tmp_path):
    path = tmp_path / "m.keras"
    marker = tmp_path / "ran"
    files.build_classifier(tf_keras, tf_keras.layers.Activation("relu")).save(path)
    config = files.read_config(path)
    layer = config["config"]["layers"][1]
    function = {"class_name": "function", "module": "os", "config": "mkdir", "registered_name": "softmax_v2"}
    layer["config"]["activation"] = function
    layer["inbound_nodes"] = [[["_CONSTANT_VALUE", -1, str(marker), {}]]]
    files.write_config(path, config)
    with pytest.raises(InputError, match=r"a call of os\.mkdir.*trust_model"):
        load_tensorflow_model(path)
    assert not marker.exists()


@pytest.mark.parametrize("file_name", ["3.keras", "2.keras"])
def test_nested_compile_config_is_not_loaded(file_name, tmp_path, monkeypatch):
    library = files.get_library(file_name)
    model = files.build_classifier(library, library.Sequential([library.Input((4, 4, 3)), library.layers.Dense(3)]))
    model.save(tmp_path / file_name)
    (tmp_path / "external_loss.py").write_text("def loss(): ...")
    monkeypatch.syspath_prepend(tmp_path)
    config = files.read_config(tmp_path / file_name)
    loss = {"class_name": "function", "module": "external_loss", "config": "loss", "registered_name": "loss"}
    config["config"]["layers"][1]["compile_config"] = config["compile_config"] = {"loss": loss}
    files.write_config(tmp_path / file_name, config)
    files.assert_loads_as(tmp_path / file_name, model)
    assert "external_loss" not in sys.modules


@pytest.mark.parametrize(
    ("class_name", "layer_config", "message"),
    [
        ("TFOpLambda", {"function": "io.write_file"}, r"tf\.io\.write_file"),
        ("TFOpLambda", {"function": "nn.RNNCellDropoutWrapper"}, "RNNCellDropoutWrapper"),
        ("TensorFlowOpLayer", {"node_def": {"op": "Abort"}}, "Abort"),
        ("TensorFlowOpLayer", {"node_def": "\x12\x05Abort"}, "encoded"),
        ("ClassMethod", {"cls_symbol": "io", "method_name": "write_file"}, "ClassMethod"),
        ("DenseFeatures", {}, "DenseFeatures"),
        ("Activation", {"activation": "deserialize"}, "deserialize"),
        ("Sequential", {"layers": ["StringLookup"]}, "by name alone"),
    ],
)
def test_keras2_layers_with_disallowed_callables_are_rejected(class_name, layer_config, message, tmp_path):
    files.build_classifier(tf_keras, tf_keras.layers.ReLU()).save(path := tmp_path / "m.h5")
    config = files.read_config(path)
    config["config"]["layers"][1] |= {"class_name": class_name, "config": layer_config}
    files.write_config(path, config)
    with pytest.raises(InputError, match=f"{message}.*trust_model"):
        load_tensorflow_model(path)


def test_load_tensorflow_op_layer(tmp_path):
    model = files.build_classifier(tf_keras, tf_keras.layers.ReLU(name="tf_op_layer_relu"))
    model.save(path := tmp_path / "m.h5")
    config = files.read_config(path)
    node = {"name": "relu", "op": "Relu", "input": ["x"], "attr": {"T": {"type": "DT_FLOAT"}}}
    layer_config = {"name": "relu", "trainable": True, "node_def": node, "constants": {}}
    config["config"]["layers"][1] |= {"class_name": "TensorFlowOpLayer", "config": layer_config}
    files.write_config(path, config)
    files.assert_loads_as(path, model)


def build_diverse_model(library):
    """Returns a model with ambiguous class names (`Add`, `Identity`), multi-axis ops, wrappers, tf.nn activations."""
    layers = library.layers
    mean = keras.ops.mean if library is keras else tf.reduce_mean
    inner = library.Sequential([library.Input((4, 4, 3)), layers.RandomFlip(), layers.BatchNormalization()])

    def apply_layers(images):
        x = layers.Add()([inner(images), layers.Identity()(images)]) + mean(images, axis=[1, 2], keepdims=True)
        x = layers.Conv2D(3, 1, activation=tf.nn.leaky_relu, kernel_regularizer="l2", kernel_constraint="max_norm")(x)
        x = layers.Dense(3, layers.LeakyReLU(0.1), kernel_initializer="identity")(
            library.activations.relu(x - 0.2, 0.5)
        )
        return layers.TimeDistributed(layers.Dense(2, tf.nn.softmax))(x[:, 1:, ::2])

    return files.build_classifier(library, apply_layers)


@pytest.mark.parametrize("file_name", files.FILE_NAMES)
def test_load_ordinary_layers_and_operations(file_name, tmp_path):
    model = build_diverse_model(files.get_library(file_name))
    model.save(tmp_path / file_name)
    files.assert_loads_as(tmp_path / file_name, model)


@pytest.mark.parametrize("file_name", ["3.keras", "3.h5", "2.h5"])
@pytest.mark.parametrize("family", ["mobilenet_v2", "resnet50"])
def test_load_model_with_preprocess_input(family, file_name, tmp_path):
    library = files.get_library(file_name)
    model = files.build_classifier(library, getattr(library.applications, family).preprocess_input)
    model.save(tmp_path / file_name)
    files.assert_loads_as(tmp_path / file_name, model)


def test_functions_are_resolved_by_namespace(tmp_path):
    functions = (keras.ops.gelu, keras.activations.gelu, keras.applications.densenet.preprocess_input)
    model = files.build_classifier(
        keras, keras.Sequential([keras.layers.Activation(function) for function in functions])
    )
    model.save(tmp_path / "m.keras")
    loaded = load_tensorflow_model(tmp_path / "m.keras").model
    assert tuple(layer.activation for layer in loaded.layers[1].layers) == functions


@pytest.mark.parametrize("file_name", files.FILE_NAMES)
def test_custom_layers_and_functions_load_after_import(file_name, tmp_path, monkeypatch):
    """The layer has the name of one of Keras's operations."""
    library = files.get_library(file_name)
    name = f"custom_{file_name.replace('.', '_')}"
    (source := tmp_path / f"{name}.py").write_text(
        f"from {library.__name__} import layers\nfrom keras.layers import Dense, Lambda\n"
        "def halve(x): return x / 2\n"
        "class Stack(layers.Layer):\n    def call(self, x): return x * 3\n"
    )
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        custom_module = __import__(name)
    model = files.build_classifier(
        library, lambda images: library.layers.Activation(custom_module.halve)(custom_module.Stack()(images))
    )
    model.save(tmp_path / file_name)
    del sys.modules[name]
    with pytest.raises(InputError, match=r"Stack.*import"):
        load_tensorflow_model(tmp_path / file_name)
    files.assert_loads_as(tmp_path / file_name, model, imports=[str(source)])


@pytest.mark.parametrize("file_name", files.FILE_NAMES)
def test_registered_objects_need_no_import(file_name, tmp_path):
    library = files.get_library(file_name)
    register = library.saving.register_keras_serializable("registered")

    @register
    class Double(library.layers.Layer):
        def call(self, x):
            return x * 2

    @register
    def triple(x):
        return x * 3

    model = files.build_classifier(library, lambda images: library.layers.Activation(triple)(Double()(images)))
    model.save(tmp_path / file_name)
    files.assert_loads_as(tmp_path / file_name, model)


def test_library_registered_class_is_not_user_defined(tmp_path):
    """TensorFlow Probability registers layers with Keras 2 that unpickle their config."""
    import tensorflow_probability as tfp

    assert tfp.layers.IndependentNormal is tf_keras.saving.get_registered_object("IndependentNormal")
    files.build_classifier(tf_keras, tf_keras.layers.ReLU()).save(path := tmp_path / "m.h5")
    config = files.read_config(path)
    config["config"]["layers"][1]["class_name"] = "IndependentNormal"
    files.write_config(path, config)
    with pytest.raises(InputError, match="custom class or function IndependentNormal"):
        load_tensorflow_model(path)
