"""Training images in the test set: from a model's record, from a training split, and for exports."""

import shutil

import numpy as np
import pytest

import tfrobust
from tests import kit
from tests.numpy_model import build_digit_model
from tfrobust.core.training_record import TrainingRecord
from tfrobust.data.loading import open_source
from tfrobust.models.leakage import find_training_images
from tfrobust.storage.migrations import TRAINED_IDS_PATH

FORMAT_2 = kit.ROOT / "tests/fixtures/format2"
TEST_SET = kit.load_digits(count=400)
IMAGES, LABELS = TEST_SET
IS_CORRECT = build_digit_model().compute_class_scores(IMAGES).argmax(1) == LABELS
SAMPLE_TRAINING_SET = tfrobust.load_data("sample:mnist", "train")


def build_trained_model(rows, *, is_fine_tuned=False):
    """Returns a model whose record lists `rows` of the test set as its training images."""
    ids = open_source(IMAGES[rows]).read("unknown").ids
    record = TrainingRecord("", "", [], [], ids, held_out_ids=ids[:0] if is_fine_tuned else None)
    return build_digit_model(training=record)


def add_training_split(rows):
    return (IMAGES[rows], LABELS[rows]), TEST_SET


def run_check(models, dataset=TEST_SET, **options):
    return tfrobust.check(models, dataset, **kit.FAST_CHECK_OPTIONS, **options)


@pytest.mark.parametrize(
    ("model", "dataset"),
    [
        pytest.param(build_trained_model(slice(37)), TEST_SET, id="training_record"),
        pytest.param(build_digit_model(), add_training_split(slice(37)), id="training_split"),
    ],
)
def test_leaked_images_are_excluded_and_counted(model, dataset):
    report = run_check({"model": model}, dataset)
    assert report.figures("model")["accuracy"] == pytest.approx(IS_CORRECT[37:].mean())
    assert report.recommended == "model"
    assert "37" in str(report)


def test_mostly_leaked_test_set_invalidates_model():
    report = run_check({"model": build_trained_model(np.arange(1, 380))}, require="accuracy>=0.5")
    assert report.recommended is None
    assert report.failures
    assert "379 of the 400" in str(report)
    assert "trained on" in report.models["model"]["skipped"]["temperature"]


def test_ensemble_excludes_training_images_of_every_member():
    models = {"a": build_trained_model(slice(40)), "b": build_trained_model(slice(30, 90)), "c": build_digit_model()}
    report = run_check(models, add_training_split(slice(-50, None)), ensemble=True)
    assert report.models["ensemble"]["left_out"] == 140
    assert report.figures("ensemble")["accuracy"] == pytest.approx(IS_CORRECT[90:-50].mean())


@pytest.mark.parametrize("held_out_rows", [[], [3, 5]])
def test_record_without_ids_identifies_training_images_by_row(held_out_rows):
    source = open_source(TEST_SET)
    dataset = source.read("test")
    info = build_digit_model(training=TrainingRecord("", dataset.compute_fingerprint(), held_out_rows, [])).info
    assert np.flatnonzero(~find_training_images(info, dataset, source)).tolist() == held_out_rows


def test_model_fine_tuned_from_external_model_also_excludes_training_split():
    model = build_trained_model(slice(20), is_fine_tuned=True)
    report = run_check({"model": model}, add_training_split(slice(-30, None)))
    assert report.figures("model")["accuracy"] == pytest.approx(IS_CORRECT[20:-30].mean())


def test_base_model_is_not_recommended_on_fine_tuning_images():
    report = run_check({"fine_tuned": build_trained_model(slice(380), is_fine_tuned=True), "base": build_digit_model()})
    assert report.recommended is None
    assert "used to tune another" in " ".join(str(report).split())


def test_leakage_of_one_model_does_not_invalidate_unrelated_model():
    report = run_check({"leaked": build_trained_model(slice(380)), "unrelated": build_digit_model()})
    assert report.recommended == "unrelated"


@pytest.fixture
def training_split(tmp_path):
    np.savez(tmp_path / "train.npz", x=IMAGES, y=LABELS)
    return tmp_path / "train.npz"


@pytest.mark.parametrize(
    ("model", "options", "status"),
    [
        (build_digit_model(), {}, "training_data"),
        (build_trained_model(slice(20), is_fine_tuned=True), {}, "training_data"),
        (build_trained_model(slice(20)), {}, "ok"),
        (build_digit_model(), {"trust_inputs": True}, "ok"),
        (build_trained_model(slice(380)), {"trust_inputs": True}, "training_data"),
    ],
)
def test_check_on_training_split(training_split, model, options, status):
    report = run_check({"model": model}, training_split, require="accuracy>=0.5", **options)
    assert report.models["model"]["status"] == status
    assert bool(report.failures) == (status != "ok")


def test_export_on_training_split_requires_trust_inputs(training_split, keras_model_path, tmp_path):
    with pytest.raises(tfrobust.InputError, match=r"is a training split.*trust_inputs"):
        tfrobust.export(keras_model_path, training_split, tmp_path / "out", max_error=0.2, quiet=True)
    record = tfrobust.export(
        keras_model_path, training_split, tmp_path / "out", max_error=0.2, trust_inputs=True, quiet=True
    )
    assert record.images == 320


def test_temperature_is_not_fitted_on_training_split(training_split):
    entry = kit.check_model(build_digit_model(), kit.load_digits("train", 100), validation=training_split)
    assert "half of the test images" in entry["temperature"]["fitted_on"]


@pytest.fixture(scope="module")
def export_directory(tmp_path_factory):
    """An export that overwrote one of format 2, which holds training image hashes."""
    directory = shutil.copytree(FORMAT_2 / "export", tmp_path_factory.mktemp("overwritten") / "export")
    assert (directory / TRAINED_IDS_PATH).exists()
    tfrobust.export(FORMAT_2 / "training", TEST_SET, directory, max_error=0.5, overwrite=True, quiet=True)
    return directory


def test_export_holds_no_training_hashes(export_directory):
    hashes = np.fromfile(FORMAT_2 / "export" / TRAINED_IDS_PATH, "<u8")[:20]
    content = b"".join(path.read_bytes() for path in export_directory.rglob("*") if path.is_file())
    assert not (export_directory / TRAINED_IDS_PATH).exists()
    assert not [value for value in hashes if value.tobytes() in content]


@pytest.mark.parametrize(
    ("other_models", "dataset", "excluded_count", "has_note"),
    [
        ({}, SAMPLE_TRAINING_SET, 0, True),
        ({"other": build_digit_model()}, SAMPLE_TRAINING_SET, 0, True),
        ({"source": FORMAT_2 / "training"}, SAMPLE_TRAINING_SET, 1900, False),
        ({}, add_training_split(slice(30)), 30, False),
    ],
)
def test_check_of_export_excludes_training_images_or_adds_note(
    export_directory, other_models, dataset, excluded_count, has_note
):
    entry = tfrobust.check({"export": export_directory} | other_models, dataset, checks=[], quiet=True).models["export"]
    assert entry["left_out"] == excluded_count
    assert any("cannot exclude" in note for note in entry["notes"]) == has_note
