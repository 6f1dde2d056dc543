"""Files of format 2 open, resume and serve."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import tfrobust
from tests import kit
from tests.training.callbacks import Interrupt

FIXTURES = kit.ROOT / "tests/fixtures/format2"
EXPECTED = np.load(FIXTURES / "expected.npz")
ALL_IMAGES, ALL_LABELS = tfrobust.load_data("sample:mnist")
IMAGES = ALL_IMAGES[1000:1032]
LABELS = ALL_LABELS[1000:1032]
TRAINING_SETTINGS = {"epochs": 3, "limit": 2000, "precision": "float32", "quiet": True}


def copy_fixture(name, directory):
    return shutil.copytree(FIXTURES / name, directory / name)


def assert_outputs_unchanged(outputs, prefix):
    assert len(outputs) == 10
    for name, values in outputs.items():
        values = np.asarray(values)
        expected = EXPECTED[f"{prefix}_{name}"]
        if expected.dtype.kind == "f":
            assert values == pytest.approx(expected, abs=1e-4), name
        else:
            assert values.tolist() == expected.tolist(), name


@pytest.mark.parametrize("name", ["training", "export", "export_tflite"])
def test_model_opens_without_flags(name):
    metrics = tfrobust.check({"model": FIXTURES / name}, (IMAGES, LABELS), **kit.FAST_CHECK_OPTIONS).figures("model")
    log_probabilities = tf.nn.log_softmax(EXPECTED["logits"]).numpy()
    assert metrics["nll"] == pytest.approx(-log_probabilities[np.arange(32), LABELS].mean(), rel=1e-4)


def test_model_keeps_its_held_out_images():
    entry = tfrobust.check(
        {"model": FIXTURES / "training"}, "sample:mnist", limit=100, **kit.FAST_CHECK_OPTIONS
    ).models["model"]
    assert entry["temperature"]["fitted_on"].startswith("100 ")


@pytest.mark.parametrize("name", ["training", "export", "export_tflite"])
def test_model_keeps_its_training_image_ids(name):
    images, labels = tfrobust.load_data("sample:mnist", "train")
    entry = tfrobust.check({"model": FIXTURES / name}, (images, labels), **kit.FAST_CHECK_OPTIONS).models["model"]
    assert entry["left_out"] == 1900


def test_saved_model_export_serves():
    serve = tf.saved_model.load(str(FIXTURES / "export")).signatures["serving_default"]
    assert_outputs_unchanged(serve(images=tf.constant(IMAGES)), "export")


def test_tflite_export_serves():
    serve = Interpreter(str(FIXTURES / "export_tflite/model.tflite")).get_signature_runner()
    assert_outputs_unchanged(serve(images=IMAGES), "export_tflite")


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("unfinished", {"network": "mlp", "width": 8, "head": "evidential", "noise": 0.1}),
        (
            "unfinished_tuning",
            {"model": FIXTURES / "base.keras", "input_range": (0, 1), "augment": "photo", "flip": False},
        ),
    ],
)
def test_checkpoint_resumes_to_the_same_weights(name, settings, tmp_path):
    # 50 of 117 steps are done, so a run that restarted would be interrupted.
    callbacks = [Interrupt(80)]
    directory = copy_fixture(name, tmp_path)
    model = tfrobust.train("sample:mnist", directory, callbacks=callbacks, **settings, **TRAINING_SETTINGS)
    assert model(IMAGES).numpy() == pytest.approx(EXPECTED[f"{name}_outputs"], abs=2e-2)


def test_flagfile_repeats_the_training(cli, tmp_path):
    status, _, errors = cli("train", f"--flagfile={FIXTURES / 'training/train.flags'}", f"--out={tmp_path}")
    assert status == 0, errors
    metrics = tfrobust.check({"model": tmp_path}, (IMAGES, LABELS), **kit.FAST_CHECK_OPTIONS).figures("model")
    log_probabilities = tf.nn.log_softmax(EXPECTED["logits"]).numpy()
    assert metrics["nll"] == pytest.approx(-log_probabilities[np.arange(32), LABELS].mean(), rel=0.02)


def test_report_opens_and_renders(tmp_path):
    stored = json.loads((FIXTURES / "report/report.json").read_text())
    report = tfrobust.Report.load(FIXTURES / "report")
    assert report.ranking == stored["ranking"]
    assert len(report.failures) == 2
    for name, entry in stored["models"].items():
        assert {key: report.models[name][key] for key in entry} == entry
    assert report.images().groupby("model")["correct"].mean().to_dict() == pytest.approx(
        {name: entry["metrics"]["accuracy"]["value"] for name, entry in stored["models"].items()}
    )
    report.write(tmp_path)
    assert stored["verdict"][0] in (tmp_path / "report.html").read_text()
    assert stored["verdict"][1].split(".")[0] in str(report)


def test_check_reruns_in_a_directory_with_a_result_cache(tmp_path):
    directory = copy_fixture("report", tmp_path)
    stored = json.loads((directory / "report.json").read_text())["models"]["training"]["metrics"]
    report = tfrobust.check(FIXTURES / "training", "sample:mnist", directory, limit=120, **kit.FAST_CHECK_OPTIONS)
    for key in ("accuracy", "nll", "coverage_cv"):
        assert report.figures("training")[key] == pytest.approx(stored[key]["value"], rel=1e-4)
    assert list(kit.read_report(directory)["models"]) == ["training"]


@pytest.mark.parametrize("name", ["export", "export_tflite"])
def test_monitor_repeats_its_stored_result(name, tmp_path):
    directory = copy_fixture("monitoring", tmp_path)
    stored = json.loads((directory / "monitor.json").read_text())
    stored_rows = pd.read_csv(directory / "images.csv")
    tfrobust.monitor(FIXTURES / name, (ALL_IMAGES[1000:1200], ALL_LABELS[1000:1200]), directory, quiet=True)
    current = json.loads((directory / "monitor.json").read_text())
    assert current.keys() >= stored.keys()
    for key in ("shifted", "count", "distinct", "accepted_share", "accepted_share_before", "refused"):
        assert current[key] == stored[key], key
    for key in ("status", "accepted", "wrong"):
        assert current["promise"][key] == stored["promise"][key], key
    assert current["tests"]["classes"]["distance"] == pytest.approx(stored["tests"]["classes"]["distance"])
    columns = ["predicted", "accept", "label", "correct"]
    assert pd.read_csv(directory / "images.csv")[columns].equals(stored_rows[columns])
