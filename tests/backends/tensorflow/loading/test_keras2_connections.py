import pytest
import tf_keras

from tests.backends.tensorflow.loading import files
from tfrobust import InputError
from tfrobust.backends.tensorflow.loading.loader import load_tensorflow_model


@pytest.mark.parametrize("source", [["flat", 1, 0, {}], ["flat", "first", 0, {}], ["last", 0, 0, {}]])
def test_unconnected_layer_raises_instead_of_hanging(source, tmp_path):
    images = tf_keras.Input((4, 4, 3))
    scores = tf_keras.layers.Dense(2, name="last")(tf_keras.layers.Flatten(name="flat")(images))
    tf_keras.Model(images, scores).save(path := tmp_path / "m.h5")
    config = files.read_config(path)
    config["config"]["layers"][2]["inbound_nodes"] = [[source]]
    files.write_config(path, config)
    with pytest.raises(InputError, match="input of its layer last"):
        load_tensorflow_model(path)


def test_load_shared_layers_and_models(tmp_path):
    layers = tf_keras.layers
    shared = layers.Dense(3)
    inner = tf_keras.Sequential([tf_keras.Input((4, 4, 3)), layers.Dense(3)])
    attention = layers.MultiHeadAttention(1, 2)
    model = files.build_classifier(tf_keras, lambda x: attention(shared(inner(x)), value=shared(inner(shared(x)))))
    model.save(tmp_path / "m.h5")
    files.assert_loads_as(tmp_path / "m.h5", model)


@pytest.mark.parametrize("file_name", ["2.h5", "2.keras"])
@pytest.mark.parametrize(
    ("create_layer", "node_index"),
    [
        (lambda: files.build_classifier(tf_keras), 0),
        (lambda: tf_keras.Sequential([tf_keras.Input((4, 4, 3)), tf_keras.layers.Dense(3)]), 0),
        (lambda: tf_keras.layers.Dense(3), 1),
    ],
)
def test_off_by_one_node_index_is_rejected(create_layer, node_index, file_name, tmp_path):
    files.build_classifier(tf_keras, create_layer()).save(path := tmp_path / file_name)
    config = files.read_config(path)
    flatten = config["config"]["layers"][2]
    assert flatten["inbound_nodes"][0][0][1] == 1 - node_index
    flatten["inbound_nodes"][0][0][1] = node_index
    files.write_config(path, config)
    with pytest.raises(InputError, match=f"input of its layer {flatten['name']}\\."):
        load_tensorflow_model(path)
