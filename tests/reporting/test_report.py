"""`Report`: its files, its page and its exit status."""

import errno
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import tfrobust
from tests import kit
from tests.evaluation.analysis.synthetic import build_model_with_errors, run_clean_check
from tests.numpy_model import build_digit_model

FAST_FLAGS = ["--dataset=sample:mnist", "--limit=300", "--input_range=0:1", "--checks=clean,coverage"]
LABELS = np.arange(100) % 4
OPTIONS = {
    "ood": "sample:fashion",
    "limit": 300,
    "trust_inputs": True,
    "require": "accuracy>=0.5",
    **kit.SMALL_SAMPLE_OPTIONS,
}


def build_model_with_failing_gradient():
    model = build_digit_model(2)
    model.compute_margin_gradient = lambda *arguments: 1 / 0
    return model


@pytest.fixture(scope="module")
def mixed_report(tmp_path_factory):
    """A report of working and broken models, and its output directory."""
    working_model = build_digit_model()
    directory = tmp_path_factory.mktemp("report")
    models = {
        "nan": working_model.replace(bias=np.full(10, np.nan)),
        "untrained": working_model.replace(weights=np.random.default_rng(0).normal(size=working_model.weights.shape)),
        "shuffled": working_model.replace(
            weights=np.roll(working_model.weights, 1, axis=1), bias=np.roll(working_model.bias, 1)
        ),
        "late": build_model_with_failing_gradient(),
        "one": working_model,
        "other": build_digit_model(1, is_exportable=True),
    }
    return tfrobust.check(models, "sample:mnist", directory, **OPTIONS), directory


def test_broken_models_are_reported_and_never_recommended(mixed_report):
    report, directory = mixed_report
    stored = kit.read_report(directory)
    verdict = " ".join(report.data["verdict"])
    assert list(stored["models"]) == ["nan", "untrained", "shuffled", "late", "one", "other"]
    assert stored["format"] == 2
    assert set(stored["ranking"][:2]) == {"one", "other"}
    assert set(stored["ranking"][2:]) == {"untrained", "shuffled"}
    assert stored["recommended"] == stored["ranking"][0]
    assert stored["models"]["nan"]["metrics"] == {}
    assert "at chance" in verdict
    assert "NaN or infinite outputs: nan" in verdict
    assert report.data["next_command"].startswith("tfrobust export MODEL_1.keras --dataset=sample:mnist ")
    assert list(report.failed) == ["nan", "late"]
    assert "division by zero" in verdict
    assert [line.split()[0] for line in report.failures] == ["nan", "untrained", "shuffled", "late"]


def test_page_is_self_contained_and_starts_with_the_verdict(mixed_report):
    report, directory = mixed_report
    page = (directory / "report.html").read_text()
    assert set(re.findall(r'(?:src|href)="(.{5})', page)) == {"data:"}
    assert page.count('class="plot"') == len(list(directory.glob("*.png"))) == 9
    texts = [report.data["verdict"][0][:12], "Lowest recall", "Worst corruption", "OOD false positive rate", "<table"]
    texts += ["tfrobust export", "some of your images", "<h2>Classes", "<img", "Confusion matrix", "Neuron coverage"]
    assert sorted(texts, key=page.index) == texts
    assert "not comparable" in page
    assert "upper bound" in page


def test_nakajimas_rule_has_its_own_section_after_the_verdict(mixed_report):
    report, directory = mixed_report
    assert "σ/μ" not in " ".join(report.data["verdict"])
    for text in (str(report), (directory / "summary.md").read_text(), (directory / "report.html").read_text()):
        introduction, _, section = text.partition("Neuron coverage (Nakajima")
        assert "σ/μ" not in introduction
        assert "which prefers the smallest σ/μ" in section


@pytest.mark.parametrize("options", [{"rank_by": "coverage_cv"}, {"require": "coverage_cv<9"}])
def test_first_table_has_coverage_cv_if_it_is_ranked_or_gated(options):
    report = tfrobust.check(build_digit_model(), kit.load_digits(), **kit.FAST_CHECK_OPTIONS, **options)
    assert re.search(r"^σ/μ +0\.\d+ \(", str(report), re.MULTILINE)


def test_notebook_gets_an_html_fragment():
    fragment = run_clean_check(build_model_with_errors(LABELS, [0], 4), LABELS)._repr_html_()
    assert "<html" not in fragment
    assert 'class="plot"' in fragment


def test_without_thumbnails_no_file_holds_an_image(mixed_report, tmp_path):
    shutil.copytree(mixed_report[1], tmp_path, dirs_exist_ok=True)
    tfrobust.check({"one": build_digit_model()}, "sample:mnist", tmp_path, thumbnails=False, **OPTIONS)
    files = [path for path in tmp_path.rglob("*") if path.is_file() and path.name != "report.html"]
    assert not [path for path in files if b"iVBORw0KGgo" in path.read_bytes()]
    page = (tmp_path / "report.html").read_text()
    assert page.count("<img") == page.count('class="plot"')
    assert "some of your images" not in page


def test_loaded_report_equals_the_original(mixed_report):
    report, directory = mixed_report
    loaded = tfrobust.Report.load(directory)
    frame = loaded.to_frame()
    assert loaded == report
    assert str(loaded) == str(report)
    assert list(frame.index) == list(report.models)
    assert frame.loc["one", "accuracy_low"] == report.models["one"]["metrics"]["accuracy"]["low"]


def test_loading_a_newer_format_raises(tmp_path):
    (tmp_path / "report.json").write_text('{"format": 3}')
    with pytest.raises(tfrobust.InputError, match="newer tfrobust"):
        tfrobust.Report.load(tmp_path)


def test_only_untrained_models_leave_no_recommendation():
    report = tfrobust.check(build_digit_model(weights=np.zeros((64, 10))), kit.load_digits(), **kit.FAST_CHECK_OPTIONS)
    assert report.recommended is None
    assert report.data["verdict"][0] == "No model can be recommended."


def test_equal_file_names_get_distinct_names(keras_model_path, tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        shutil.copy(keras_model_path, tmp_path / name / "model.keras")
    paths = [tmp_path / "a/model.keras", tmp_path / "b/model.keras", keras_model_path, keras_model_path]
    report = tfrobust.check(paths, kit.load_digits(), input_range=(0, 1), **kit.FAST_CHECK_OPTIONS)
    assert list(report.models) == ["a/model", "b/model", "external", "external (2)"]
    assert report.ties == [report.ranking]
    assert "tie" in report.data["verdict"][0]


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--require=accuracy>=0.8, ece<=0.5"], 0, ""),
        (["--require=accuracy.low>=0.999", "--require=ece<=0.5"], 3, "external fails accuracy.low>=0.999"),
        (["--require=ood_auroc>=0"], 3, "not measured"),
        (["--require=acuracy>=0.5"], 1, "Did you mean 'accuracy'"),
        (["--require=accuracy"], 1, "quoted so that the shell"),
        (["--require="], 1, "empty"),
        (["--rank_by=radius_l2"], 1, "needs radius"),
    ],
)
def test_gate_exit_status(cli, keras_model_path, tmp_path, flags, status, message):
    actual_status, _, errors = cli("check", keras_model_path, *FAST_FLAGS, f"--out={tmp_path}", *flags)
    assert actual_status == status
    assert message in errors
    assert (tmp_path / "report.json").exists() == (status != 1)


@pytest.mark.parametrize(
    ("failure", "status"), [(OSError(errno.ENOSPC, "No space left on device"), 1), (KeyboardInterrupt(), 130)]
)
def test_write_failure_leaves_the_earlier_report_intact(
    cli, mixed_report, keras_model_path, tmp_path, monkeypatch, failure, status
):
    shutil.copytree(mixed_report[1], tmp_path, dirs_exist_ok=True)
    original_files = {path.name: path.read_bytes() for path in tmp_path.glob("[!.]*")}

    def raise_failure(*arguments):
        raise failure

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", raise_failure)
        assert cli("check", keras_model_path, *FAST_FLAGS, f"--out={tmp_path}")[0] == status
    assert {path.name: path.read_bytes() for path in tmp_path.glob("[!.]*")} == original_files
    assert cli("check", keras_model_path, *FAST_FLAGS, f"--out={tmp_path}")[0] == 0
    assert not (tmp_path / "radius.png").exists()


def test_model_checked_on_its_training_images_fails_the_gate(cli, trained_model_path, tmp_path):
    x, y = kit.load_digits("train", 300)
    np.savez(tmp_path / "leaked.npz", x=x, y=y)
    status, output, errors = cli(
        "check", trained_model_path, f"--dataset={tmp_path}/leaked.npz", "--checks=clean", "--require=accuracy>0.5"
    )
    assert status == 3
    assert "training data" in errors
    assert "No model can be recommended" in output
