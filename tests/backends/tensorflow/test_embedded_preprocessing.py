import keras
import numpy as np
import pytest
from keras import layers

from tests.backends.models import PHOTOS, assert_close, get_open_error, open_test_model
from tfrobust.core.preprocessing import Preprocessing
from tfrobust.data.images.resizing import resize

IMAGES = np.random.default_rng(0).uniform(0.3, 0.7, (3, 30, 50, 3)).astype(np.float32)


def build_classifier(*leading_layers):
    body = [layers.Conv2D(4, 3, activation="relu"), layers.GlobalMaxPooling2D(), layers.Dense(3)]
    return keras.Sequential([keras.Input((None, None, 3)), *leading_layers, *body])


def predict_with_embedded_preprocessing(model):
    embedded = model.info.preprocessing
    return model.compute_class_scores(embedded.normalize(resize(IMAGES, embedded.to_geometry(model.info.shape))))


@pytest.mark.parametrize(
    ("options", "method", "fit"),
    [
        ({}, "bilinear", "stretch"),
        ({"interpolation": "nearest", "crop_to_aspect_ratio": True}, "nearest", "crop"),
        ({"pad_to_aspect_ratio": True}, "bilinear", "pad"),
    ],
)
def test_leading_resizing_layer_is_detected(options, method, fit):
    keras_model = build_classifier(keras.Sequential([layers.Rescaling(2.0), layers.Resizing(12, 10, **options)]))
    model = open_test_model(keras_model, PHOTOS)
    assert model.info.preprocessing == Preprocessing(size=(12, 10), resize=method, fit=fit)
    assert_close(predict_with_embedded_preprocessing(model), keras_model(IMAGES))


@pytest.mark.parametrize(
    "create_layers",
    [lambda: [layers.Resizing(8, 8, antialias=True)], lambda: [layers.Conv2D(3, 1), layers.Resizing(8, 8)]],
)
def test_irreproducible_resizing_layer_requires_image_size(create_layers):
    assert "--image_size" in get_open_error(build_classifier(*create_layers()), PHOTOS)


class ImageConverter(layers.Layer):
    """The attributes and arithmetic of keras-hub's class of this name."""

    def __init__(self, scale, offset, **options):
        super().__init__()
        self.resizing = layers.Resizing(12, 12, crop_to_aspect_ratio=True, **options)
        self.image_size = (12, 12)
        self.scale = scale
        self.offset = offset

    def call(self, x):
        return self.resizing(x) * np.float32(self.scale) + np.float32(self.offset)


class ImageClassifierPreprocessor(layers.Layer):
    def __init__(self, image_converter):
        super().__init__()
        self.image_converter = image_converter


def build_hub_classifier(converter):
    network = build_classifier()
    model = keras.Model(network.inputs[0], network.outputs[0])
    model.preprocessor = ImageClassifierPreprocessor(converter)
    return model


def test_keras_hub_preprocessor_is_reproduced():
    converter = ImageConverter([0.017, 0.02, 0.03], [-2.1, -2.0, -1.8], interpolation="bicubic")
    keras_model = build_hub_classifier(converter)
    assert_close(
        predict_with_embedded_preprocessing(open_test_model(keras_model, PHOTOS)), keras_model(converter(IMAGES * 255))
    )


def test_antialiasing_preprocessor_requires_resize_method():
    keras_model = build_hub_classifier(ImageConverter(1 / 255, 0, antialias=True))
    assert "antialiasing" in get_open_error(keras_model, PHOTOS)
    embedded = open_test_model(keras_model, PHOTOS, {"resize": "area"}).info.preprocessing
    assert embedded.size == (12, 12)
    assert embedded.fit == "crop"
    assert embedded.std == (255,)


def test_keras_hub_converter_with_custom_call_is_rejected():
    class Swapping(ImageConverter):
        def call(self, x):
            return super().call(x)[..., ::-1]

    assert "Swapping has custom preprocessing" in get_open_error(build_hub_classifier(Swapping(1, 0)), PHOTOS)
