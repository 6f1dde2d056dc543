import errno
import io
import os
import zipfile
from pathlib import Path

import h5py
import keras
import pytest
import tensorflow as tf
import tf_keras

from tests.backends.tensorflow.loading import files
from tfrobust.backends.tensorflow.loading.loader import load_tensorflow_model
from tfrobust.core.errors import MachineError


@pytest.mark.parametrize(
    "rename_group",
    [lambda name: name.replace("/", "\\"), lambda name: name.replace("layers", "_layer_checkpoint_dependencies")],
)
def test_load_keras2_archive_with_legacy_group_names(rename_group, tmp_path):
    inner = tf_keras.Sequential([tf_keras.Input((4, 4, 3)), tf_keras.layers.Dense(3)])
    (model := files.build_classifier(tf_keras, inner)).save(path := tmp_path / "m.keras")
    renamed = io.BytesIO()
    with zipfile.ZipFile(path) as archive:
        original = io.BytesIO(archive.read("model.weights.h5"))
    with h5py.File(original) as old, h5py.File(renamed, "w") as new:
        old.copy("vars", new)
        for name in ("layers/dense", "layers/sequential/layers/dense"):
            old.copy(f"{name}/vars", new.create_group(rename_group(name)))
    files.replace_member(path, "model.weights.h5", renamed.getvalue())
    files.assert_loads_as(path, model)


@pytest.mark.parametrize("name", ["m.keras", "unzipped"])
def test_trusted_layer_loads_its_assets(name, tmp_path):
    lookup = keras.layers.IntegerLookup()
    lookup.adapt([7, 7, 9])
    keras.Sequential([keras.Input((1,), dtype="int64"), lookup]).save(tmp_path / name, zipped=name != "unzipped")
    assert load_tensorflow_model(tmp_path / name, trusted=True).model.layers[0].get_vocabulary() == [-1, 7, 9]


@pytest.mark.parametrize("file_name", ["3.keras", "2.h5"])
def test_loading_does_not_modify_the_file(file_name, tmp_path):
    files.build_classifier(files.get_library(file_name)).save(path := tmp_path / file_name)
    original_bytes = path.read_bytes()
    load_tensorflow_model(path)
    assert path.read_bytes() == original_bytes
    assert list(tmp_path.iterdir()) == [path]


def create_failing_function(error):
    def fail(*args, **kwargs):
        raise error

    return fail


@pytest.mark.parametrize(
    ("file_name", "owner", "writer"), [("3.keras", zipfile.ZipFile, "writestr"), ("2.h5", Path, "write_bytes")]
)
def test_full_temporary_directory_is_a_resource_error(file_name, owner, writer, tmp_path, monkeypatch):
    files.build_classifier(files.get_library(file_name)).save(tmp_path / file_name)
    monkeypatch.setattr(owner, writer, create_failing_function(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))))
    with pytest.raises(MachineError, match=r"temporary directory .* is full"):
        load_tensorflow_model(tmp_path / file_name)


@pytest.mark.parametrize("error", [MemoryError(), tf.errors.ResourceExhaustedError(None, None, "OOM")])
def test_out_of_memory_is_a_resource_error(error, tmp_path, monkeypatch):
    files.build_classifier(keras).save(tmp_path / "m.keras")
    monkeypatch.setattr(keras.layers.Dense, "add_weight", create_failing_function(error))
    with pytest.raises(MachineError, match="Out of memory"):
        load_tensorflow_model(tmp_path / "m.keras")
