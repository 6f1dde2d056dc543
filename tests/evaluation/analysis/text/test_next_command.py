"""The command that follows a check exports the verdict's model, and runs as printed."""

import shlex

import numpy as np
import pytest

import tfrobust
from tests import kit
from tests.rare_class import build_threshold_model, make_rare_class_data
from tfrobust.config.model import ModelConfig
from tfrobust.evaluation.analysis.text.next_command import build_export_command
from tfrobust.models.specs import build_model_specs
from tfrobust.storage.export_record import read_export_record

MODELS = ["high_recall.keras", "low_recall.keras"]
OPTIONS = {"input_range": (0, 1), "checks": [], "rank_by": "accuracy", "quiet": True}


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """Holds test.npz and MODELS. The second model has the higher accuracy, and the lower recall of class 1."""
    monkeypatch.chdir(tmp_path)
    images, labels = make_rare_class_data(2000)
    np.savez("test.npz", x=images, y=labels)
    for path, threshold in zip(MODELS, (0.52, 0.57), strict=True):
        build_threshold_model(threshold).save(path)
    return tmp_path


def get_exported_models(report):
    arguments = shlex.split(report.data["next_command"] or "")[2:]
    return [argument for argument in arguments if not argument.startswith("--")]


def test_paths_are_quoted_and_the_model_keeps_its_own_flags():
    config = ModelConfig(
        input_range="0:1,-1:1",
        input_mean="/0.5,0.4,0.3",
        data_format=",channels_first",
        classes="a b,c",
        label_column="final diagnosis",
        trust_model=True,
    )
    spec = build_model_specs(["a.keras", "-it's $(x).keras"], config)[1]
    sources = {"dataset": "my data", "ood": ["x", "y,z"]}
    assert shlex.split(build_export_command(spec, 2, config.to_json(), sources)) == [
        *("tfrobust", "export", "./-it's $(x).keras", "--dataset=my data", "--input_range=-1:1"),
        *("--input_mean=0.5,0.4,0.3", "--data_format=channels_first", "--classes=a b,c", "--ood=x", "--ood=y,z"),
        *("--label_column=final diagnosis", "--trust_model", "--candidate_count=2", "--out=exported"),
    ]


def test_output_directory_is_new(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "exported").mkdir()
    [spec] = build_model_specs("./exported", ModelConfig())
    assert build_export_command(spec, 1, {}, {}).endswith("--out=exported_next")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["low_recall.keras"]),
        ({"rank_by": "worst_class_accuracy"}, ["high_recall.keras"]),
        ({"require": "class:1.accuracy>=0.75"}, ["high_recall.keras"]),
        ({"require": "accuracy>=0.999"}, []),
        ({"baseline": "low_recall"}, ["low_recall.keras"]),
        ({"baseline": "low_recall", "require": "class:1.accuracy>=0.75"}, []),
        ({"baseline": "high_recall", "require": "class:1.accuracy>=0.75"}, []),
    ],
)
def test_command_exports_only_the_selected_model(working_directory, options, expected):
    assert get_exported_models(tfrobust.check(MODELS, "test.npz", **OPTIONS | options)) == expected


@pytest.mark.parametrize(("model_count", "has_note"), [(1, False), (2, True)])
def test_candidate_count_is_explained_only_if_passed(working_directory, model_count, has_note):
    report = tfrobust.check(MODELS[:model_count], "test.npz", **OPTIONS)
    assert ("--candidate_count corrects the guarantee" in str(report)) == has_note


def test_no_worse_model_replaces_one_that_cannot_be_exported(working_directory):
    models = {"function": build_threshold_model(0.57).predict_on_batch, "file": MODELS[0]}
    report = tfrobust.check(models, "test.npz", **OPTIONS)
    assert report.recommended == "function"
    assert report.data["next_command"] is None


def test_tied_model_replaces_one_that_cannot_be_exported(working_directory):
    models = {"function": build_threshold_model(0.57).predict_on_batch, "file": MODELS[1]}
    assert get_exported_models(tfrobust.check(models, "test.npz", **OPTIONS)) == [MODELS[1]]


@pytest.mark.parametrize("ood", ["cats, dogs.npz", ["cats, dogs.npz", "noise.npz"]])
def test_command_runs_as_printed(trained_model_path, cli, ood, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("cats, dogs.npz", x=kit.load_clothes(20))
    np.savez("noise.npz", x=1 - kit.load_clothes(20))
    report = tfrobust.check(trained_model_path, "sample:mnist", ood=ood, checks=[], limit=100, quiet=True)
    status, _, errors = cli(*shlex.split(report.data["next_command"])[1:])
    assert status == 0, errors
    assert list(read_export_record(tmp_path / "exported").unknown_sets) == np.atleast_1d(ood).tolist()
