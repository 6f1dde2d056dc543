import json
import os

import keras
import numpy as np
import pytest
from keras import layers

from tests import kit
from tests.backends.models import assert_close, compute_gradient, open_test_model
from tfrobust.backends.inputs import DataInfo
from tfrobust.backends.tensorflow.graph.freezing import freeze_function
from tfrobust.backends.tensorflow.live_model import open_live_model

IMAGES = np.random.default_rng(0).random((4, 8, 8, 3), np.float32)


@pytest.mark.parametrize("onednn", ["0", "1"])
def test_grouped_and_channels_first_models_match_xla(onednn):
    code = "from tests.backends.tensorflow.graph.lowering_cases import print_errors; print_errors()"
    output = kit.run_python(code, cwd=kit.ROOT, env=os.environ | {"TF_ENABLE_ONEDNN_OPTS": onednn})
    errors = json.loads(output.splitlines()[-1])
    assert len(errors) == 8
    assert {name: results for name, results in errors.items() if not np.max([*results.values()]) < 1e-4} == {}


def test_float16_average_of_many_pixels_is_accurate():
    pooling = layers.GlobalAveragePooling2D(dtype="mixed_float16")
    model = keras.Sequential([keras.Input((300, 300, 3)), pooling, layers.Dense(2)])
    images = np.random.default_rng(0).random((2, 300, 300, 3), np.float32)
    expected = images.mean(axis=(1, 2), dtype=float) @ model.get_weights()[0]
    assert_close(open_test_model(model, DataInfo((300, 300), 3)).compute_class_scores(images), expected, 0.01)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_reduced_precision_grouped_convolution_has_the_float32_gradient(policy):
    def build_model(dtype):
        body = [layers.Conv2D(6, 3, groups=3, dtype=dtype), layers.Conv2D(4, 3, groups=2, dtype=dtype)]
        return keras.Sequential([keras.Input((8, 8, 3)), *body, layers.Flatten(), layers.Dense(2)])

    reference = build_model("float32")
    model = build_model(policy)
    model.set_weights(reference.get_weights())
    actual, expected = (
        compute_gradient(open_test_model(source, DataInfo((8, 8), 3)), IMAGES) for source in (model, reference)
    )
    assert_close(actual, expected, 0.05)


def test_live_and_frozen_forms_of_a_channels_first_model():
    convolution = layers.Conv2D(6, 3, groups=3, data_format="channels_first")
    model = keras.Sequential([keras.Input((3, 8, 8)), convolution, layers.Flatten(), layers.Dense(2)])
    live_model = open_live_model(model, DataInfo((8, 8), 3))
    model.set_weights([weight + 0.1 for weight in model.get_weights()])
    planes = IMAGES.transpose(0, 3, 1, 2)
    assert_close(live_model.compute_class_scores(IMAGES), model(planes))
    assert_close(freeze_function(model, (3, 8, 8))(planes), model(planes))
