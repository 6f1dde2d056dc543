"""Files of format 1 open, resume and serve."""

import json
import shutil

import numpy as np
import pytest
import tensorflow as tf

import tfrobust
from tests import kit

FIXTURES = kit.ROOT / "tests/fixtures/format1"
EXPECTED = np.load(FIXTURES / "expected.npz")
IMAGES, LABELS = (array[1000:1032] for array in tfrobust.load_data("sample:mnist"))


@pytest.mark.parametrize("name", ["training", "export"])
def test_model_opens_without_flags(name):
    metrics = tfrobust.check({"model": FIXTURES / name}, (IMAGES, LABELS), **kit.FAST_CHECK_OPTIONS).figures("model")
    log_probabilities = tf.nn.log_softmax(EXPECTED["logits"]).numpy()
    assert metrics["nll"] == pytest.approx(-log_probabilities[np.arange(32), LABELS].mean(), rel=1e-4)


def test_model_keeps_its_held_out_images():
    report = tfrobust.check({"model": FIXTURES / "training"}, "sample:mnist", limit=100, **kit.FAST_CHECK_OPTIONS)
    assert report.models["model"]["temperature"]["fitted_on"].startswith("100 images held out")


def test_export_serves():
    outputs = tf.saved_model.load(str(FIXTURES / "export")).signatures["serving_default"](tf.constant(IMAGES))
    for key in ("label", "accept", "confidence", "distance"):
        assert outputs[key].numpy() == pytest.approx(EXPECTED[f"export_{key}"], abs=1e-4)


def test_checkpoint_resumes_to_the_same_weights(tmp_path):
    shutil.copytree(FIXTURES / "unfinished", tmp_path / "run")
    settings = {"network": "mlp", "width": 8, "epochs": 3, "limit": 2000, "precision": "float32"}
    model = tfrobust.train("sample:mnist", tmp_path / "run", adversarial=0.05, noise=0.1, quiet=True, **settings)
    assert model(IMAGES).numpy() == pytest.approx(EXPECTED["resumed_logits"], abs=2e-2)


def test_report_opens_and_renders(tmp_path):
    stored = json.loads((FIXTURES / "report/report.json").read_text())
    report = tfrobust.Report.load(FIXTURES / "report")
    assert report.ranking == stored["ranking"]
    assert len(report.failures) == 2
    for name, entry in stored["models"].items():
        assert report.models[name]["metrics"] == entry["metrics"]
    report.write(tmp_path)
    assert stored["verdict"][-1] in (tmp_path / "report.html").read_text()
    assert stored["verdict"][-1] in str(report)
