import keras
from keras import layers

from tests.backends.models import DIGITS, IMAGES, assert_close
from tfrobust.backends.tensorflow.live_model import open_live_model


def test_live_model_tracks_all_weights():
    body = [layers.Conv2D(4, 5, strides=3), layers.BatchNormalization(), layers.ReLU(), layers.Flatten()]
    model = keras.Sequential([keras.Input((28, 28, 1)), *body, layers.Dense(10)])
    live_model = open_live_model(model, DIGITS)
    for _ in range(2):
        assert_close(live_model.forward(IMAGES)[0][0], model(IMAGES))
        model.set_weights([weight * 1.5 + 0.01 for weight in model.get_weights()])
    assert live_model.info.digest is None
    assert live_model.info.features.width == 256
