"""Tests in new processes that tfrobust emits no extra logs and changes no global flags."""

import subprocess
import sys

from tests import kit


def test_failed_command_prints_only_the_error(tmp_path):
    command = [sys.executable, "-m", "tfrobust", "check", tmp_path / "missing.keras", "--dataset=sample:mnist"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 1
    assert process.stderr == f"Error: {tmp_path}/missing.keras does not exist. Check the path.\n"


def test_import_defines_no_flags_and_ignores_jupyter_arguments():
    code = """
import importlib, sys, tensorflow, keras
from absl import flags
initial_flags = set(flags.FLAGS)
import tfrobust
importlib.reload(tfrobust)
for name in tfrobust.__all__:
    getattr(tfrobust, name)
assert set(flags.FLAGS) == initial_flags
assert "tfrobust.cli.main" not in sys.modules
"""
    kit.run_python(code, "-f", "kernel.json")
