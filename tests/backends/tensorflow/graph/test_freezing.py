import numpy as np
import tensorflow as tf

from tests.backends.models import IMAGES, assert_close
from tfrobust.backends.tensorflow.graph.freezing import freeze, freeze_function


def test_freeze_separates_weights_and_maps_all_variables():
    large = tf.Variable(np.arange(1000, dtype=np.float32))
    small = tf.Variable(3.0)
    traced = tf.function(lambda x: {"y": large * x + small}).get_concrete_function(tf.TensorSpec([], name="images"))
    graph, variables = freeze(traced)
    [(name, weight)] = graph.weights.items()
    assert variables[f"{name}:0"] is large
    assert len(variables) == 2
    assert graph.definition.ByteSize() < weight.nbytes
    small.assign(5.0)
    [result] = tf.function(lambda x: graph.build([graph.outputs["y"]], {"images:0": x}))(tf.constant(2.0))
    assert_close(result, 2 * np.arange(1000) + 3)


def test_freeze_function_preserves_outputs(trained_model):
    assert_close(freeze_function(trained_model, (28, 28, 1))(IMAGES), trained_model(IMAGES))
