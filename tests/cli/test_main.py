import subprocess
import sys

import pytest

from tests import kit
from tfrobust.cli.commands import COMMANDS


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("", "Usage"),
        ("chek", "Did you mean 'check'"),
        ("train --dataset=sample:mnist", "Missing --out"),
        ("train --dataset=sample:mnist --out=x --epoch=3", "Did you mean '--epochs'"),
        ("train --dataset=sample:mnist --out=x --epochs=three", "--epochs=three: expected an integer"),
        ("train --dataset=sample:mnist --out=x --strategy=multi_worker", "TF_CONFIG"),
        ("train --dataset=sample:mnist --out=regular_file/x", "not a writable directory"),
        ("check --dataset=sample:mnist", "Missing MODEL"),
        ("check a b --dataset=sample:mnist --input_range=0:1,0:1,0:1", "3 values for 2"),
        ("check a --dataset=sample:mnist --input_range=255", "--input_range=255: expected MIN:MAX"),
        ("monitor a b --dataset=sample:mnist --out=x", "Unexpected argument 'b'"),
        ("monitor a --dataset=sample:mnist --nothumbnail", "Did you mean '--nothumbnails'"),
        ("export a --dataset=sample:mnist --out --overwrite", "--out has no value"),
        ("--quiet check a", "Expected a command as the first argument"),
        ("reproduce meada --out=x", "Did you mean 'maeda'"),
    ],
)
def test_usage_error_exits_with_status_1(cli, command_line, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "regular_file").touch()
    exit_status, _, stderr = cli(*command_line.split())
    assert exit_status == 1
    assert message in stderr
    assert not (tmp_path / "x").exists()


@pytest.mark.parametrize("name", COMMANDS)
def test_help_lists_only_flags_of_command(cli, name):
    exit_status, stdout, _ = cli(name, "--help")
    assert exit_status == 0
    assert f"Usage: tfrobust {name}" in stdout
    assert "--flagfile" in stdout
    assert ("--network" in stdout) == (name == "train")


def test_overview_does_not_import_numpy():
    code = """import sys; from tfrobust.cli.main import run_command_line
run_command_line(['--help']); print('numpy' in sys.modules)"""
    assert kit.run_python(code).endswith("False\n")


def test_command_help_imports_neither_tensorflow_nor_scipy():
    code = """import sys; from tfrobust.cli.main import run_command_line as run
from tfrobust.cli.commands import COMMANDS
print([run([name, '--help']) for name in COMMANDS], {'tensorflow', 'keras', 'scipy'} & sys.modules.keys())"""
    assert kit.run_python(code).endswith("set()\n")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_write_error_on_stdout_is_reported():
    with open("/dev/full", "w") as full_device:
        command = [sys.executable, "-m", "tfrobust", "-h"]
        process = subprocess.run(command, stdout=full_device, stderr=subprocess.PIPE, text=True)
    assert process.returncode == 1
    assert process.stderr.startswith("Error: Cannot write to standard output")
    assert process.stderr.count("\n") == 1


def test_demo_writes_report_and_export(cli, tmp_path):
    exit_status, stdout, _ = cli("demo", f"--out={tmp_path}")
    report = kit.read_report(tmp_path)
    assert exit_status == 0
    assert str(tmp_path / "report.html") in stdout
    assert (tmp_path / "export/saved_model.pb").exists()
    assert len(report["ranking"]) == 3
    assert report["models"][report["recommended"]]["metrics"]["accuracy"]["value"] >= 0.95
