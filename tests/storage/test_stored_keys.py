"""Pins every stored key. A failure here means that a format changed, which needs a new number and a migration."""

import dataclasses
import json
import zipfile

import numpy as np
import pytest

from tfrobust.core.export_record import ClassCounts, ExportRecord
from tfrobust.core.policy import AbstentionReason
from tfrobust.core.preprocessing import Preprocessing
from tfrobust.core.training_record import TrainingRecord
from tfrobust.experiments.study_cache import STUDY_SCHEMA, StudyCache
from tfrobust.stats.drift import build_drift_reference
from tfrobust.storage import export_record, training_record
from tfrobust.storage.manifest import MANIFEST_ENTRY_SCHEMA
from tfrobust.storage.output_directory import lock_output_directory
from tfrobust.storage.schema import PREPROCESSING_SCHEMA
from tfrobust.training.trainer.checkpoints import HEADER_SCHEMA, Checkpoint, TrainingProgress

# Within a record every value is distinct, so that swapping two keys also fails.
PREPROCESSING = Preprocessing(
    size=(8, 6),
    resize="area",
    fit="crop",
    range=(0, 255),
    mean=(0.5,),
    std=(0.25,),
    channel_order="bgr",
    data_format="flat",
)
STORED_PREPROCESSING = {
    "size": [8, 6],
    "resize": "area",
    "fit": "crop",
    "range": [0, 255],
    "mean": [0.5],
    "std": [0.25],
    "channel_order": "bgr",
    "data_format": "flat",
}


@pytest.mark.parametrize(
    ("schema", "transient_attributes"),
    [
        (PREPROCESSING_SCHEMA, set()),
        (training_record.TRAINING_RECORD_SCHEMA, set()),
        (export_record.CLASS_COUNTS_SCHEMA, set()),
        (export_record.EXPORT_RECORD_SCHEMA, {"trained_ids", "path"}),
        (HEADER_SCHEMA, {"values", "has_learning_rate"}),
        (MANIFEST_ENTRY_SCHEMA, set()),
        (STUDY_SCHEMA, set()),
    ],
)
def test_schema_covers_every_attribute(schema, transient_attributes):
    attributes = {field.name for field in dataclasses.fields(schema.record_type)}
    assert {field.attribute for field in schema.fields} == attributes - transient_attributes


def test_training_record(tmp_path):
    record = TrainingRecord(
        dataset="scans",
        fingerprint="f00d",
        held_out=[3, 5],
        class_names=["cat"],
        trained_ids=np.array([1], np.uint64),
        held_out_ids=np.array([2**64 - 1], np.uint64),
        preprocessing=PREPROCESSING,
        data_range=(0, 4095),
        augmented_kinds=("fog",),
    )
    training_record.write_training_record(tmp_path / "model.keras", record)
    with zipfile.ZipFile(tmp_path / "model.keras") as archive:
        assert json.loads(archive.read("tfrobust.json")) == {
            "format": 2,
            "dataset": "scans",
            "fingerprint": "f00d",
            "held_out": [3, 5],
            "class_names": ["cat"],
            "trained_ids": "AQAAAAAAAAA=",
            "held_out_ids": "//////////8=",
            "preprocessing": STORED_PREPROCESSING,
            "data_range": [0, 4095],
            "augmented_kinds": ["fog"],
        }
        np.testing.assert_equal(vars(training_record.read_training_record(archive)), vars(record))


def test_export_record(tmp_path):
    record = ExportRecord(
        head="sigmoid",
        layer="dense",
        no_features="no layer",
        always_positive=True,
        temperature=1.5,
        min_confidence=0.9,
        max_distance=0.2,
        max_error=0.01,
        accepted_share=0.8,
        accepted_error=0.005,
        images=500,
        class_names=["cat"],
        preprocessing=PREPROCESSING,
        data_range=(0, 4095),
        model="cnn",
        compared={"mlp": None},
        class_min_confidence=[0.9, None],
        classes=[ClassCounts(name="cat", images=9, accepted=8, wrong=1, answers=10, wrong_answers=3, covered=7)],
        max_miss_rate={"cat": 0.05},
        min_log_odds={"cat": -2.5},
        flagged_share=0.4,
        class_min_log_probability=[-3.0],
        costs=[[0, 1, 2], [20, 0, 20], [3, 3, 3]],
        class_biases=[0.5, -0.5],
        abstain_cost=0.3,
        expected_cost=0.2,
        unknown_accepted=0.03,
        unknown_sets={"noise": 0.04},
        max_unknown_accepted=0.05,
        set_coverage=0.95,
        set_coverage_low=0.94,
        min_probability=0.1,
        min_log_probability=-2.3,
        mean_set_size=1.2,
        notes=["A note."],
        reference=build_drift_reference(
            np.array([0.5, 0.7]), np.array([0.1, 0.3]), np.array([0, 0]), np.array([True, False])
        ),
        source_digest="d1",
    )
    export_record.write_export_record(tmp_path, record)
    assert json.loads((tmp_path / "assets.extra/tfrobust.json").read_text()) == {
        "format": 3,
        "head": "sigmoid",
        "layer": "dense",
        "no_features": "no layer",
        "always_positive": True,
        "temperature": 1.5,
        "min_confidence": 0.9,
        "max_distance": 0.2,
        "max_error": 0.01,
        "accepted_share": 0.8,
        "accepted_error": 0.005,
        "images": 500,
        "class_names": ["cat"],
        "preprocessing": STORED_PREPROCESSING,
        "data_range": [0, 4095],
        "model": "cnn",
        "compared": {"mlp": None},
        "class_min_confidence": [0.9, None],
        "classes": [
            {"name": "cat", "images": 9, "accepted": 8, "wrong": 1, "answers": 10, "wrong_answers": 3, "covered": 7}
        ],
        "max_miss_rate": {"cat": 0.05},
        "min_log_odds": {"cat": -2.5},
        "flagged_share": 0.4,
        "class_min_log_probability": [-3.0],
        "costs": [[0, 1, 2], 20, [3, 3, 3]],
        "class_biases": [0.5, -0.5],
        "abstain_cost": 0.3,
        "expected_cost": 0.2,
        "unknown_accepted": 0.03,
        "unknown_sets": {"noise": 0.04},
        "max_unknown_accepted": 0.05,
        "set_coverage": 0.95,
        "set_coverage_low": 0.94,
        "min_probability": 0.1,
        "min_log_probability": -2.3,
        "mean_set_size": 1.2,
        "notes": ["A note."],
        "reference": {
            "images": 2,
            "accepted": 1,
            "class_counts": [2],
            "confidence": {"cuts": [0.6, 1.0], "at_most": [1, 2]},
            "distance": {"cuts": [0.2, 1.0], "at_most": [1, 2]},
        },
        "source_digest": "d1",
    }
    assert export_record.read_export_record(tmp_path) == record


def test_checkpoint(tmp_path):
    progress = TrainingProgress(7, [1.5, 0.5], [{"loss": 2.0}])
    with lock_output_directory(tmp_path, "train", []) as output_directory:
        Checkpoint({"seed": 1}, {"kl_weight": 0.1}, progress, [np.ones(2)]).write(output_directory)
    with np.load(tmp_path / "checkpoint.npz") as archive:
        assert sorted(archive.files) == ["arr_0", "header"]
        assert json.loads(archive["header"].item()) == {
            "format": 3,
            "identity": {"seed": 1},
            "defaults": {"kl_weight": 0.1},
            "progress": {"step": 7, "sums": [1.5, 0.5], "history": [{"loss": 2.0}]},
        }


def test_manifest(tmp_path):
    with lock_output_directory(tmp_path, "check", []) as output_directory, output_directory.stage_files() as staging:
        (staging / "report.json").write_text("abc")
    sha256_of_abc = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"
    assert json.loads((tmp_path / ".tfrobust/manifest.json").read_text()) == {
        "format": 2,
        "files": {"report.json": {"command": "check", "hashes": [sha256_of_abc]}},
    }


def test_study_results(tmp_path):
    (tmp_path / "numbers.json").write_text('{"format": 1, "settings": {"epochs": 2}, "runs": {"a": {"ece": 0.1}}}')
    with lock_output_directory(tmp_path, "reproduce", []) as output_directory:
        StudyCache(output_directory, {"epochs": 2}, quiet=True).load_or_compute({"b": lambda: {"ece": 0.2}})
    assert json.loads((tmp_path / "numbers.json").read_text()) == {
        "format": 2,
        "settings": {"epochs": 2},
        "runs": {"a": {"ece": 0.1}, "b": {"ece": 0.2}},
        "format_1_runs": ["a"],
    }


def test_abstention_reasons():
    assert {reason.value: reason.text for reason in AbstentionReason} == {
        0: "",
        1: "low_confidence",
        2: "class_not_promised",
        3: "high_expected_cost",
        4: "conflicting_classes",
        5: "unfamiliar",
        6: "not_finite",
        7: "pixels_out_of_range",
        8: "wrong_size",
        9: "unreadable_file",
    }
