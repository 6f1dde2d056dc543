import json

import h5py
import keras
import pytest

from tests.backends.tensorflow.loading import files
from tfrobust import InputError
from tfrobust.backends.tensorflow.loading.loader import load_tensorflow_model


@pytest.fixture
def model(tmp_path):
    """A kernel nearly fills a shard, so some layers have their weights in two."""
    model = files.build_classifier(
        keras, keras.Sequential([keras.layers.Dense(3, bias_initializer="uniform") for _ in range(14)])
    )
    (tmp_path / "cnn.json").write_text(model.to_json())
    model.save_weights(tmp_path / "cnn.weights.json", max_shard_size=385 / 2**30)
    return model


def test_load_shards_by_any_file_or_directory(model, tmp_path):
    for name in ("cnn.json", "cnn.weights.json", "cnn_00001.weights.h5", "."):
        files.assert_loads_as(tmp_path / name, model)
    assert load_tensorflow_model(tmp_path).files == (tmp_path / "cnn.json", *sorted(tmp_path.glob("*.h5")))


def test_missing_shard_is_reported(model, tmp_path):
    (tmp_path / "cnn_00001.weights.h5").unlink()
    with pytest.raises(InputError, match=r"shard cnn_00001\.weights\.h5, which is not in its directory"):
        load_tensorflow_model(tmp_path / "cnn.json")


def test_shards_cannot_reference_other_files(model, tmp_path):
    with h5py.File(tmp_path / "cnn_00000.weights.h5", "r+") as shard:
        shard["more"] = h5py.ExternalLink("cnn_00001.weights.h5", "/")
    with pytest.raises(InputError, match="stored in other files"):
        load_tensorflow_model(tmp_path)
    outside = f"../{tmp_path.name}/cnn_00001.weights.h5"
    (tmp_path / "cnn.weights.json").write_text(json.dumps({"weight_map": {"/vars": outside}}))
    with pytest.raises(InputError, match="not in its directory"):
        load_tensorflow_model(tmp_path)


def test_sharded_keras_hub_preset_is_reported(model, tmp_path):
    (tmp_path / "cnn.weights.json").rename(tmp_path / "model.weights.json")
    for name in ("task.json", "metadata.json"):
        (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match="preset has sharded weights"):
        load_tensorflow_model(tmp_path)
