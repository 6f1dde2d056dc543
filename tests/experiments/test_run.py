import csv
import json
import shutil

import pytest

from tests import kit
from tfrobust.config.study import STUDIES

RESULTS_DIRECTORY = kit.ROOT / "results"


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


def render_published_study(cli, study, out, *flags):
    status, _, errors = cli(
        "reproduce", study, f"--flagfile={kit.ROOT}/flags/study_{study}.flags", f"--out={out}", *flags
    )
    assert status == 0, errors


@pytest.mark.parametrize("study", STUDIES)
def test_quick_study_runs_and_resumes(cli, study, tmp_path):
    command = ["reproduce", study, "--quick", f"--out={tmp_path}"]
    assert cli(*command)[0] == 0
    expected_files = read_files(tmp_path)
    optional_files = {"other_methods.csv"}
    assert expected_files.keys() - optional_files == read_files(RESULTS_DIRECTORY / study).keys() - optional_files

    content = json.loads((tmp_path / "numbers.json").read_text())
    removed_run, _ = content["runs"].popitem()
    (tmp_path / "numbers.json").write_text(json.dumps(content))
    status, _, errors = cli(*command)
    assert status == 0
    assert [line.split(": ")[1] for line in errors.splitlines()] == [removed_run]
    assert read_files(tmp_path) == expected_files

    status, _, errors = cli("reproduce", study, f"--out={tmp_path}")
    assert status == 1
    assert "another --out" in errors


@pytest.mark.parametrize("study", STUDIES)
def test_published_study_rerenders_to_the_same_text(cli, study, tmp_path):
    """Rendering in place also requires that the committed manifest lists every published file."""
    directory = shutil.copytree(RESULTS_DIRECTORY / study, tmp_path / study, ignore=shutil.ignore_patterns("runs"))
    render_published_study(cli, study, directory)
    for name, expected_content in read_files(RESULTS_DIRECTORY / study).items():
        if not name.endswith(".png"):
            assert (directory / name).read_bytes() == expected_content, name


def test_nakajima_page_names_the_device_and_credits_each_dataset(cli, tmp_path):
    content = json.loads((RESULTS_DIRECTORY / "nakajima/numbers.json").read_text())
    runs = {name: run for name, run in content["runs"].items() if name.endswith("/0") and run["dataset"] != "kmnist"}
    runs |= {
        name.replace("fashion_mnist", "kmnist"): run | {"dataset": "kmnist"}
        for name, run in runs.items()
        if run["dataset"] == "fashion_mnist"
    }
    runs = {name: run | {"device": "Example GPU"} for name, run in runs.items()}
    (tmp_path / "numbers.json").write_text(json.dumps({"format": 2, "settings": content["settings"], "runs": runs}))
    render_published_study(cli, "nakajima", tmp_path, "--others=fashion_mnist,kmnist", "--seeds=1")
    page = (tmp_path / "README.md").read_text()
    for expected_text in ("Measured on: Example GPU.", "- MNIST: Yann LeCun", "- Fashion-MNIST: Han Xiao", "by CODH"):
        assert expected_text in page
    assert "was not run" not in page
    assert "tfrobust 0.1" not in page


def test_table2_has_all_variants_of_the_paper():
    rows = csv.DictReader((RESULTS_DIRECTORY / "maeda/table2.csv").read_text().splitlines())
    assert sum(bool(row["paper_macro_f1"]) for row in rows) == 13
