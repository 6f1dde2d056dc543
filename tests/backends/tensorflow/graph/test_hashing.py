import pickle

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from tests import kit
from tests.backends.models import IMAGES, assert_close, open_test_model


def build_recurrent_model(activation="tanh", weight_delta=0.0):
    """Returns a recurrent model. Its layers, nodes and loop functions have new names on every call."""
    hidden_layers = [
        layers.Reshape((28, 28)),
        layers.SimpleRNN(6, activation=activation),
        layers.Dense(4, "relu", name="wide"),
    ]
    model = keras.Sequential([keras.Input((28, 28, 1)), *hidden_layers, layers.Dense(3)])
    weights = [np.random.default_rng(0).random(weight.shape) for weight in model.get_weights()]
    weights[1][0, 0] += weight_delta
    model.set_weights(weights)
    return model


def test_digest_ignores_names_but_not_loop_contents():
    digest, renamed_digest, *changed_digests = (
        open_test_model(model).info.digest
        for model in (
            build_recurrent_model(),
            build_recurrent_model(),
            build_recurrent_model("softsign"),
            build_recurrent_model(weight_delta=1e-6),
        )
    )
    assert digest == renamed_digest
    assert len({digest, *changed_digests}) == 3


def test_digest_and_pickled_model_are_portable_across_processes(tmp_path):
    (model := build_recurrent_model()).save(tmp_path / "m.keras")
    code = "import pickle, sys; from tests.backends.models import open_test_model\n"
    code += "pickle.dump(open_test_model(sys.argv[1] + '/m.keras'), open(sys.argv[1] + '/opened', 'wb'))"
    kit.run_python(code, tmp_path, cwd=kit.ROOT)
    unpickled_model = pickle.loads((tmp_path / "opened").read_bytes())
    assert unpickled_model.info.digest == open_test_model(model).info.digest
    assert_close(unpickled_model.compute_class_scores(IMAGES), model(IMAGES))


def test_digest_depends_on_options_and_weights_but_not_on_source(keras_model_path, trained_model, build_clone):
    option_sets = [{}, {"head": "sigmoid"}, {"layer": "conv"}, {"mc_dropout": True}]
    option_sets += [{"mc_dropout": True, "seed": 1}, {"mc_dropout": True, "sample_count": 3}]
    digests = [open_test_model(trained_model, **options).info.digest for options in option_sets]
    changed = build_clone()
    changed.layers[3].kernel.assign(changed.layers[3].kernel + np.eye(288, 32) * 1e-6)
    assert len({*digests, open_test_model(changed).info.digest}) == len(option_sets) + 1
    assert open_test_model(keras_model_path, seed=5).info.digest == digests[0]
    assert open_test_model(keras_model_path, mc_dropout=True).info.digest == digests[3]


def test_graph_with_python_op_has_no_digest(build_clone):
    def apply_numpy_function(x):
        return tf.ensure_shape(tf.numpy_function(np.sqrt, [x], tf.float32), x.shape)

    info = open_test_model(build_clone(keras, [layers.Lambda(apply_numpy_function, output_shape=(28, 28, 1))])).info
    assert info.digest is None
    assert "PyFunc" in info.no_gradient_reason
