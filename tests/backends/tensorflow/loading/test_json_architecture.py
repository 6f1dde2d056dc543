import keras
import pytest
import tf_keras

from tests.backends.tensorflow.loading import files
from tfrobust import InputError
from tfrobust.backends.tensorflow.loading.loader import load_tensorflow_model


def save_pair(directory, architecture, weights, library=keras, body=None):
    model = files.build_classifier(library, body or library.applications.resnet50.preprocess_input)
    (directory / architecture).write_text(model.to_json())
    model.save_weights(directory / weights)
    return model


@pytest.mark.parametrize(
    ("library", "weights"), [(keras, "cnn.weights.h5"), (tf_keras, "best-07.hdf5"), (tf_keras, "cnn.weights.h5")]
)
def test_load_pair_by_either_file_or_directory(library, weights, tmp_path):
    model = save_pair(tmp_path, "cnn.json", weights, library)
    (tmp_path / "class_indices.json").write_text('{"0": "cat"}')
    for name in ("cnn.json", weights, "."):
        files.assert_loads_as(tmp_path / name, model)
    loaded = load_tensorflow_model(tmp_path / weights)
    assert loaded.files == (tmp_path / "cnn.json", tmp_path / weights)
    assert weights in loaded.notes[0]


def test_pairs_in_one_directory_are_matched_by_name(tmp_path):
    models = {name: save_pair(tmp_path, f"{name}.json", f"{name}_Weights.h5", tf_keras) for name in ("a", "ab")}
    for name, model in models.items():
        files.assert_loads_as(tmp_path / f"{name}.json", model)
        files.assert_loads_as(tmp_path / f"{name}_Weights.h5", model)


def test_ambiguous_pairs_are_rejected(tmp_path):
    save_pair(tmp_path, "cnn.json", "first.weights.h5").save_weights(tmp_path / "second.weights.h5")
    with pytest.raises(InputError, match=r"Several weights files.*first.*second"):
        load_tensorflow_model(tmp_path / "cnn.json")
    (tmp_path / "other.json").write_bytes((tmp_path / "cnn.json").read_bytes())
    with pytest.raises(InputError, match="several architectures"):
        load_tensorflow_model(tmp_path / "first.weights.h5")
    with pytest.raises(InputError, match="only an architecture"):
        load_tensorflow_model(tmp_path / "other.json")


def test_mismatched_weights_error_names_both_files(tmp_path):
    save_pair(tmp_path, "cnn.json", "cnn.weights.h5")
    files.build_classifier(keras, keras.layers.Conv2D(2, 1)).save_weights(tmp_path / "cnn.weights.h5")
    with pytest.raises(InputError, match=r"cnn\.weights\.h5 contains the weights of cnn\.json"):
        load_tensorflow_model(tmp_path / "cnn.json")


def test_architecture_is_checked_against_allowlist(tmp_path):
    save_pair(tmp_path, "cnn.json", "cnn.h5", tf_keras, tf_keras.layers.Lambda(lambda x: x))
    with pytest.raises(InputError, match="Lambda layer"):
        load_tensorflow_model(tmp_path / "cnn.json")
