"""The files of `check` and `export` reveal neither absolute paths nor, with `--nothumbnails`, images."""

import json
import shlex
import shutil
import sys

import keras
import numpy as np
import pandas as pd
import pytest

import tfrobust
from tests import kit
from tests.numpy_model import build_digit_model

PRIVATE_NAME = "patient_4711"
IMAGES, LABELS = kit.load_digits(count=150)


@pytest.fixture(scope="module")
def inputs(keras_model_path, tmp_path_factory):
    """A directory of models and data, whose path has `PRIVATE_NAME` and characters that need quoting."""
    directory = tmp_path_factory.mktemp("inputs") / f"{PRIVATE_NAME}'s (study)"
    image_paths = sorted(kit.write_class_directories(directory / "scans/images", IMAGES, LABELS).rglob("*.png"))
    table = pd.DataFrame({"file": image_paths, "digit": [path.parent.name for path in image_paths]})
    table.to_csv(directory / "scans/absolute.csv", index=False)
    table["file"] = [path.relative_to(directory / "scans") for path in image_paths]
    table.to_csv(directory / "scans/table.csv", index=False)
    for name in ("first", "second"):
        (directory / name).mkdir()
        np.savez(directory / name / "ood.npz", x=kit.load_clothes(20))
    np.savez(
        directory / "validation.npz", x_test=IMAGES[:50], y_test=LABELS[:50], x_train=IMAGES[50:], y_train=LABELS[50:]
    )
    (directory / "classes.txt").write_text("\n".join("0123456789"))
    (directory / "custom_layers_of_study.py").write_text("")
    shutil.copy(keras_model_path, directory / "model.keras")
    model = keras.models.load_model(keras_model_path)
    model.export(str(directory / "saved_model"), verbose=False)
    model.set_weights([weight * np.nan for weight in model.get_weights()])
    model.save(directory / "nan.keras")
    return directory


def get_settings(directory):
    return {
        "ood": [directory / "first/ood.npz", directory / "second/ood.npz"],
        "classes": directory / "classes.txt",
        "imports": [directory / "custom_layers_of_study.py"],
        "label_column": "digit",
        "input_range": (0, 1),
        "quiet": True,
    }


def find_leaks(directory):
    """Returns the names of the files in `directory` that contain the path of the inputs, interpreter or package."""
    files = [path for path in directory.rglob("*") if path.is_file()]
    assert files
    private_texts = [PRIVATE_NAME, sys.prefix + "/", str(kit.ROOT) + "/"]
    return [path.name for path in files if any(text.encode() in path.read_bytes() for text in private_texts)]


def test_check_writes_no_absolute_path(inputs, tmp_path):
    def fail_on_batches(images):
        if len(images) > 100:
            raise ValueError(f"cannot open {inputs}/weights.bin in {__file__}")
        return build_digit_model().compute_class_scores(images)

    models = [inputs / "model.keras", fail_on_batches]
    settings = get_settings(inputs) | {"checks": "clean,ood", "validation": inputs / "validation.npz"}
    report = tfrobust.check(models, inputs / "scans/table.csv", tmp_path, baseline=inputs / "nan.keras", **settings)
    assert find_leaks(tmp_path) == []
    assert list(report.models["model"]["ood"]["sets"]) == ["first/ood", "second/ood"]
    assert str(inputs / "model.keras") in shlex.split(report.data["next_command"])
    assert "Replace each ... with its directory" in (tmp_path / "summary.md").read_text()


def test_stored_command_is_relative_to_the_working_directory(inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(inputs)
    tfrobust.check(inputs / "model.keras", inputs / "scans/table.csv", tmp_path, checks=[], **get_settings(inputs))
    arguments = shlex.split(kit.read_report(tmp_path)["next_command"])
    assert arguments[2:4] == ["./model.keras", "--dataset=./scans/table.csv"]
    assert find_leaks(tmp_path) == []


def test_absolute_image_paths_of_a_table_are_in_no_page(inputs, tmp_path):
    report = tfrobust.check(build_digit_model(), inputs / "scans/absolute.csv", tmp_path, checks=[], quiet=True)
    assert report.models[report.ranking[0]]["mistakes"]["count"] > 0
    assert set(find_leaks(tmp_path)) <= {"images.csv"}


@pytest.mark.parametrize(("model", "export_format"), [("saved_model", "saved_model"), ("model.keras", "tflite")])
def test_export_writes_no_absolute_path(inputs, model, export_format, tmp_path):
    models = [inputs / model, inputs / "nan.keras"]
    settings = get_settings(inputs) | {"format": export_format, "max_error": 0.3}
    record = tfrobust.export(models, inputs / "scans/table.csv", tmp_path, **settings)
    assert find_leaks(tmp_path) == []
    assert "Rejected .../nan.keras" in str(record)
    assert "digit" in str(record)
    assert json.loads((tmp_path / "assets.extra/tfrobust.json").read_text())["format"] == 3


def test_nothumbnails_clears_results_of_checks_that_do_not_run(tmp_path):
    def count_thumbnails():
        paths = [path for path in tmp_path.rglob("*") if path.is_file() and path.suffix != ".html"]
        return sum(path.read_bytes().count(b"iVBORw0KGgo") for path in paths)

    tfrobust.check(
        build_digit_model(), (IMAGES, LABELS), tmp_path, ood=kit.load_clothes(20), checks="rotation,ood", quiet=True
    )
    assert count_thumbnails() > 0
    tfrobust.check(build_digit_model(), (IMAGES, LABELS), tmp_path, checks=[], thumbnails=False, quiet=True)
    assert count_thumbnails() == 0
    assert not (tmp_path / "rotation.png").exists()
    assert not (tmp_path / "unknown.png").exists()
