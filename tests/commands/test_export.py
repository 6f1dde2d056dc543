"""End-to-end tests of `export`: infeasible guarantees, model selection and the output directory."""

import shutil
import threading

import keras
import numpy as np
import pytest

import tfrobust
from tests import kit
from tests.exporting.exports import IMAGES, LABELS, build_linear_model, load_signatures
from tfrobust.commands.export import FILES
from tfrobust.storage.export_record import read_export_record
from tfrobust.storage.output_directory import lock_output_directory

# At a significance level of 2.5%, an error rate of 1% takes ⌈ln 0.025 / ln 0.99⌉ = 368 test images, or 4/5 of 460.
TWO_MODEL_SAMPLE_SIZE_MESSAGE = "needs at least 460"


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (
            (IMAGES[:300], LABELS[:300]),
            {},
            "a model with no errors needs at least 374.*Feasible guarantees: max_error=0.0",
        ),
        ((IMAGES[:30], LABELS[:30]), {}, "30 distinct calibration images are too few"),
        ((IMAGES[:600], np.roll(LABELS[:600], 1)), {"allow_weak_classes": True}, "at chance"),
        (
            (IMAGES[:900], np.r_[LABELS[:800], LABELS[:100]]),
            {},
            r"No confidence threshold satisfies.*max_error=0\.\d+, accepting",
        ),
        (
            (np.tile(IMAGES[:100], (8, 1, 1, 1)), np.tile(LABELS[:100], 8)),
            {},
            "100 distinct.*700 images are duplicates",
        ),
        ((IMAGES, LABELS), {"max_unknown_accepted": 0.05}, "needs out-of-distribution images"),
        (
            (IMAGES, LABELS),
            {"max_unknown_accepted": 0.01, "ood": kit.load_clothes()},
            "needs at least 368 images in each OOD",
        ),
        (
            (IMAGES[:200], LABELS[:200]),
            {"max_error": 0.2, "set_coverage": 0.999},
            "needs at least 999 calibration images",
        ),
        ((IMAGES, LABELS), {"quantize": True}, "tflite"),
    ],
)
def test_infeasible_guarantee_raises_and_writes_nothing(keras_model_path, tmp_path, dataset, options, message):
    with pytest.raises(tfrobust.InputError, match=message):
        tfrobust.export(keras_model_path, dataset, tmp_path / "out", quiet=True, **options)
    assert not (tmp_path / "out").exists()


def test_model_without_graph_raises(tmp_path):
    with pytest.raises(tfrobust.InputError, match=r"no TensorFlow graph.*Pass the Keras model"):
        tfrobust.export(lambda images: images.reshape(len(images), -1)[:, 300:310], (IMAGES, LABELS), tmp_path)


def test_model_with_highest_acceptance_rate_is_selected(keras_model_path, tmp_path):
    nan_model = build_linear_model()
    nan_model.set_weights([weights * np.nan for weights in nan_model.get_weights()])
    models = {
        "linear": build_linear_model(),
        "nan": nan_model,
        "cnn": keras_model_path,
        "missing_class": build_linear_model(IMAGES[LABELS != 9], LABELS[LABELS != 9]),
    }
    record = tfrobust.export(models, (IMAGES[:1000], LABELS[:1000]), tmp_path, max_error=0.1, quiet=True)
    assert record.model == "cnn"
    assert record.compared["cnn"] == record.accepted_share
    assert 0 < record.compared["linear"] < record.accepted_share
    assert record.compared["nan"] is None
    assert record.compared["missing_class"] is None
    assert "Rejected missing_class" in str(record)
    assert (
        load_signatures(tmp_path)(IMAGES[:50])["label"]
        == keras.models.load_model(keras_model_path)(IMAGES[:50]).numpy().argmax(1)
    ).all()


def test_model_without_record_is_not_calibrated_on_training_images_of_another(
    keras_model_path, trained_model_path, tmp_path
):
    with pytest.raises(tfrobust.InputError, match=rf"{keras_model_path.name}: .*excluded as leakage"):
        tfrobust.export(
            [trained_model_path, keras_model_path], kit.load_digits("train"), tmp_path, max_error=0.2, quiet=True
        )


def test_significance_level_is_divided_among_models(keras_model_path, tmp_path):
    with pytest.raises(tfrobust.InputError, match=f"(?s)None of the 2 models.*{TWO_MODEL_SAMPLE_SIZE_MESSAGE}"):
        tfrobust.export([keras_model_path, build_linear_model()], (IMAGES[:400], LABELS[:400]), tmp_path, quiet=True)


def test_significance_level_is_divided_by_candidate_count(keras_model_path, tmp_path):
    with pytest.raises(tfrobust.InputError, match=TWO_MODEL_SAMPLE_SIZE_MESSAGE):
        tfrobust.export(keras_model_path, (IMAGES[:400], LABELS[:400]), tmp_path, candidate_count=2, quiet=True)


def test_overwrite_does_not_replace_user_files(keras_model_path, tmp_path):
    (tmp_path / "assets").mkdir()
    (tmp_path / "assets/labels.txt").write_text("user data")
    with pytest.raises(tfrobust.InputError, match="did not write"):
        tfrobust.export(keras_model_path, (IMAGES, LABELS), tmp_path, overwrite=True)


def test_overwrite_does_not_replace_source_model(tmp_path):
    original_directory = kit.ROOT / "tests/fixtures/format2/export"
    directory = shutil.copytree(original_directory, tmp_path / "model")
    with pytest.raises(tfrobust.InputError, match="would replace it"):
        tfrobust.export(directory, (IMAGES, LABELS), directory, overwrite=True)
    assert (directory / "saved_model.pb").read_bytes() == (original_directory / "saved_model.pb").read_bytes()


def test_directory_locked_by_another_thread_raises(keras_model_path, tmp_path):
    lock_acquired = threading.Event()
    test_finished = threading.Event()

    def hold_lock():
        with lock_output_directory(tmp_path, "export", FILES):
            lock_acquired.set()
            test_finished.wait(60)

    threading.Thread(target=hold_lock).start()
    try:
        assert lock_acquired.wait(60)
        with pytest.raises(tfrobust.InputError, match="Another run"):
            tfrobust.export(keras_model_path, (IMAGES, LABELS), tmp_path)
    finally:
        test_finished.set()


def test_command_prints_guarantees_and_requires_overwrite_flag(cli, trained_model_path, tmp_path):
    command_line = ["export", trained_model_path, "--dataset=sample:mnist", f"--out={tmp_path}", "--max_error=0.02"]
    exit_status, stdout, _ = cli(*command_line, "--ood=sample:fashion", "--max_unknown_accepted=0.05")
    assert exit_status == 0
    assert "It accepts" in stdout
    assert "only inputs like this data" in stdout
    assert "at most 5.00% of out-of-distribution inputs" in stdout
    assert read_export_record(tmp_path).unknown_accepted < 0.05
    assert read_export_record(tmp_path).trained_ids is None
    exit_status, _, stderr = cli(*command_line)
    assert exit_status == 1
    assert "--overwrite" in stderr
    assert cli(*command_line, "--overwrite", "--format=tflite")[0] == 0
    assert (tmp_path / "model.tflite").exists()
    assert not (tmp_path / "saved_model.pb").exists()


def test_command_prints_dataset_notes(keras_model_path, cli, tmp_path):
    np.savez(
        tmp_path / "data.npz", x_train=IMAGES[:50], y_train=LABELS[:50], x_val=IMAGES[50:200], y_val=LABELS[50:200]
    )
    arguments = [f"--dataset={tmp_path / 'data.npz'}", f"--out={tmp_path / 'out'}", "--max-error=30%"]
    _, stdout, _ = cli("export", keras_model_path, *arguments)
    assert "data.npz has no test split" in stdout
