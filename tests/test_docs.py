"""Runs the commands and snippets of the README, the manual and the notebook, and checks their links."""

import re
import shlex
import shutil

import keras
import nbclient
import nbformat
import numpy as np
import pytest

import tfrobust
from tests import kit
from tfrobust.cli import flags
from tfrobust.cli.commands import COMMANDS
from tfrobust.evaluation.catalog import METRICS

PAGES = [
    kit.ROOT / "README.md",
    *sorted(kit.ROOT.glob("docs/*.md")),
    *sorted(kit.ROOT.glob("results/*/README.md")),
]
LINKING_PAGES = [*PAGES, kit.ROOT / "CHANGELOG.md", kit.ROOT / "CONTRIBUTING.md"]


def parametrize_pages(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(kit.ROOT)))


def run_command_line(cli, line):
    """Runs a `tfrobust` command. The demo, which has its own test, and commands for full data sets are only parsed."""
    arguments = shlex.split(line, comments=True)
    if arguments[:1] != ["tfrobust"]:
        return
    if "--flagfile" in line or arguments[1] == "demo":
        flags.parse_command_line(arguments[1], COMMANDS[arguments[1]], arguments[2:])
    else:
        status, _, errors = cli(*arguments[1:])
        assert status == (3 if line.endswith("# exit status 3") else 0), errors


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@parametrize_pages(PAGES)
def test_commands_and_snippets_run(page, cli, keras_model_path, trained_model_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(kit.ROOT / "flags", "flags")
    for name, path in {"small": keras_model_path, "wide": trained_model_path, "model": keras_model_path}.items():
        shutil.copy(path, f"{name}.keras")
    x_test, y_test = kit.load_digits(count=500)
    x_train, y_train = kit.load_digits("train", 600)
    np.savez("test.npz", x=np.rint(x_test * 255).astype(np.uint8), y=y_test)
    if page == kit.ROOT / "README.md":
        kit.write_class_directories(tmp_path / "photos/test", x_test, y_test)
        kit.write_class_directories(tmp_path / "photos/train", x_train, y_train)
        kit.write_class_directories(tmp_path, x_test[:100], ["incoming"] * 100)
    namespace = {
        "model": keras.models.load_model(keras_model_path),
        "x_test": x_test,
        "y_test": y_test,
        "x_other": kit.load_clothes(),
        "x_train": x_train[:500],
        "y_train": y_train[:500],
        "x_validation": x_train[500:],
        "y_validation": y_train[500:],
    }
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL):
        if language == "python":
            exec(code, namespace)
        for line in code.splitlines() if language == "sh" else ():
            run_command_line(cli, line)


@parametrize_pages(LINKING_PAGES)
def test_links_resolve(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            assert anchor in list_anchors(target), path


@parametrize_pages(PAGES)
def test_documented_flags_exist(page, cli):
    help_text = "".join(cli(command, "--help")[1] for command in COMMANDS) + "--help "
    flag_names = [name.replace("-", "_") for name in re.findall(r"`--(\w[\w-]*)", page.read_text())]
    assert [name for name in flag_names if f"--{name} " not in help_text] == []


def test_command_reference_lists_every_metric():
    reference = (kit.ROOT / "docs/reference.md").read_text()
    assert [key for key in METRICS if f"`{key}`" not in reference] == []


def test_api_reference_lists_every_public_name():
    reference = (kit.ROOT / "docs/api.md").read_text()
    assert [name for name in tfrobust.__all__ if f"`{name}" not in reference] == []


def test_architecture_page_names_existing_files():
    paths = re.findall(r"`(\w+/[\w/]+\.py)`", (kit.ROOT / "docs/architecture.md").read_text())
    assert [path for path in paths if not (kit.ROOT / "tfrobust" / path).exists()] == ["evaluation/checks/mirror.py"]


def test_notebook_runs(tmp_path):
    notebook = nbformat.read(kit.ROOT / "notebooks/tfrobust.ipynb", 4)
    for cell in notebook.cells:
        cell.source = cell.source.replace("EPOCHS = 4", "EPOCHS = 2")
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert {"text/html", "image/png"} <= {mime_type for output in outputs for mime_type in output.get("data", ())}
    assert (tmp_path / "served/saved_model.pb").exists()
