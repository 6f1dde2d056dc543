"""The allowlist contains the layers of ordinary models, and nothing that takes code or a path."""

import inspect
import sys

import keras
import numpy as np
import pytest
import tf_keras

from tests.backends.tensorflow.loading import files
from tfrobust import InputError
from tfrobust.backends.tensorflow.loading import keras_allowlist
from tfrobust.backends.tensorflow.loading.loader import load_tensorflow_model

DENIED_LAYERS = {
    keras: {"TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer"},
    tf_keras: {"DenseFeatures"},
}


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_all_public_layers_are_allowed_except_denied_ones(library):
    public = {name for name, value in vars(library.layers).items() if inspect.isclass(value)}
    missing = public - set(keras_allowlist.get_keras_classes(library))
    assert missing == DENIED_LAYERS[library] | {"Lambda", "StringLookup", "IntegerLookup", "TextVectorization"}


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_loading_and_saving_functions_are_not_allowed(library):
    functions = set(keras_allowlist.get_keras_functions(library))
    assert "relu" in functions
    assert not functions & {"get", "deserialize", "get_file", "load_model", "ResNet50"}


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_load_unexported_keras_application_layers(suffix, tmp_path):
    from keras.src.applications import convnext, inception_resnet_v2

    def apply_layers(images):
        scaled = convnext.StochasticDepth(0.1)(convnext.LayerScale(0.5, 3)(images))
        return inception_resnet_v2.CustomScaleLayer(0.3)([images, scaled])

    model = files.build_classifier(keras, apply_layers)
    model.save(tmp_path / f"m{suffix}")
    files.assert_loads_as(tmp_path / f"m{suffix}", model)


def test_load_keras_application(tmp_path):
    """MobileNetV3 has operations between its layers."""
    model = keras.applications.MobileNetV3Small((32, 32, 3), alpha=0.35, weights=None, classes=3)
    model.save(tmp_path / "m.h5")
    loaded = load_tensorflow_model(tmp_path / "m.h5").model
    assert [type(operation) for operation in loaded.operations] == [type(operation) for operation in model.operations]
    assert all(map(np.array_equal, loaded.get_weights(), model.get_weights()))


@pytest.mark.parametrize("trusted", [False, True])
def test_missing_keras_hub_error_has_install_command(trusted, tmp_path, monkeypatch):
    files.build_classifier(keras).save(path := tmp_path / "m.keras")
    hub = {"module": "keras_hub.src.models.vit.vit_image_classifier", "class_name": "ViTImageClassifier"}
    files.write_config(path, files.read_config(path) | hub)
    monkeypatch.setitem(sys.modules, "keras_hub", None)
    keras_allowlist.get_hub_classes.cache_clear()
    with pytest.raises(InputError, match=r"pip install 'tfrobust\[hub\]'"):
        load_tensorflow_model(path, trusted=trusted)


@pytest.fixture(scope="module")
def hub_classifier():
    import keras_hub as hub

    backbone = hub.models.ResNetBackbone([64], [3], [64], [2], [1], "basic_block")
    converter = hub.layers.ResNetImageConverter(image_size=(8, 8), scale=0.5, offset=-1)
    preprocessor = hub.models.ResNetImageClassifierPreprocessor(converter)
    return hub.models.ResNetImageClassifier(backbone, 3, preprocessor)


@pytest.mark.parametrize("name", ["m.keras", "preset", "preset/task.json"])
def test_load_keras_hub_classifier_with_preprocessor(name, hub_classifier, tmp_path):
    hub_classifier.save(tmp_path / "m.keras")
    hub_classifier.save_to_preset(str(tmp_path / "preset"))
    loaded = load_tensorflow_model(tmp_path / name).model
    expected = hub_classifier(hub_classifier.preprocessor(files.IMAGES))
    np.testing.assert_allclose(loaded(loaded.preprocessor(files.IMAGES)), expected, rtol=1e-5)


def test_keras_hub_tokenizer_is_rejected(hub_classifier, tmp_path):
    """keras-hub registers it with Keras, and it reads the file that its config names."""
    hub_classifier.save(path := tmp_path / "m.keras")
    config = files.read_config(path)
    name = "WordPieceTokenizer"
    config["config"]["preprocessor"] |= {"class_name": name, "registered_name": f"keras_hub>{name}"}
    files.write_config(path, config)
    with pytest.raises(InputError, match=f"{name}.*trust_model"):
        load_tensorflow_model(path)


def test_backbones_of_all_keras_hub_classifiers_are_allowed(hub_classifier):
    allowlist = keras_allowlist.get_hub_classes()
    families = [name.removesuffix("ImageClassifier") for name in allowlist if name.endswith("ImageClassifier")]
    assert len(families) > 10
    assert all(f"{family}Backbone" in allowlist for family in families if family)
