import shutil

import keras
import pytest

import tfrobust
from tests.backends.tensorflow.loading import files
from tfrobust.backends.tensorflow.loading.loader import import_objects, load_tensorflow_model


@pytest.mark.parametrize("name", ["m.keras", "m.h5"])
@pytest.mark.parametrize(("loss", "head"), [(tfrobust.losses.Sigmoid(), "sigmoid"), ("mse", None)])
def test_head_is_inferred_from_tfrobust_loss(loss, head, name, tmp_path):
    model = files.build_classifier(keras)
    model.compile("sgd", loss)
    model.save(tmp_path / name)
    assert load_tensorflow_model(tmp_path / name).loss_head == head


@pytest.mark.parametrize("name", ["", "config.json", "model.weights.h5"])
def test_load_unzipped_model_by_directory_or_file(name, tmp_path):
    (model := files.build_classifier(keras)).save(tmp_path / "m", zipped=False)
    files.assert_loads_as(tmp_path / "m" / name, model)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.h5", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("m.keras", b"\n<!DOCTYPE html>", "a web page"),
        ("m.keras", b"PK\x03\x04", "truncated"),
        ("m.h5", b"\x89HDF\r\n\x1a\n", "truncated"),
        ("m.keras", b"", "empty"),
        ("m.pkl", b"\x80\x04.", r"not a \.keras"),
        ("m.index", b"\0", "checkpoint"),
        ("model.json", b'{"modelTopology": {"class_name": "Sequential", "config": {}}}', r"TensorFlow\.js"),
        ("saved_model.pb", b"\xff", "not a readable SavedModel"),
    ],
)
def test_unsupported_file_error_identifies_the_format(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(tfrobust.InputError, match=message):
        load_tensorflow_model(tmp_path / name)


def test_enclosing_directory_or_archive_error_suggests_the_model_path(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/keras_model.h5").touch()
    for path in (tmp_path / "run", shutil.make_archive(tmp_path / "run", "zip", tmp_path / "run")):
        with pytest.raises(tfrobust.InputError, match=r"(such as|Extract it, and pass) \S*keras_model\.h5"):
            load_tensorflow_model(path)


def test_import_rejects_a_different_file_with_the_same_module_name(tmp_path):
    for run in "ab":
        (tmp_path / run).mkdir()
        (tmp_path / run / "duplicate_layers.py").write_text(f"def run():\n    return '{run}'\n")
    for _ in range(2):
        assert import_objects([str(tmp_path / "a/duplicate_layers.py")]).imported["run"]() == "a"
    with pytest.raises(tfrobust.InputError, match="Rename your file"):
        import_objects([str(tmp_path / "b/duplicate_layers.py")])
