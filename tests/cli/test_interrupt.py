import signal
import subprocess
import sys

import pytest

PROGRAM_HEADER = """
import hashlib, signal, sys, time
from tfrobust.cli import interrupt
signal.signal(signal.SIGINT, signal.default_int_handler)
interrupt._CLEANUP_TIMEOUT_SECONDS = 0.5
def wait_for_signal():
    print("ready", flush=True)
    for _ in range(600):  # A signal that arrives just before a sleep is handled only after it.
        time.sleep(0.1)
with interrupt.exit_on_interrupt():
"""
PROGRAM_BODIES = {
    "propagated": "interrupt._CLEANUP_TIMEOUT_SECONDS = 20\n    try: wait_for_signal()\n    finally: print('cleanup')",
    "wrapped": "try: wait_for_signal()\n    except BaseException: raise ValueError('bad file') from None",
    "suppressed": "try: wait_for_signal()\n    except BaseException: time.sleep(60)",
    "converted_to_success": "try: wait_for_signal()\n    except BaseException: sys.exit(0)",
    "during_native_call": "print('ready', flush=True); hashlib.pbkdf2_hmac('sha256', b'', b'', 10**9)",
    "during_import": "import slow_module",
}


@pytest.mark.parametrize("case", PROGRAM_BODIES)
def test_sigint_exits_with_status_130(case, tmp_path):
    (tmp_path / "slow_module.py").write_text("import __main__\n__main__.wait_for_signal()")
    (tmp_path / "program.py").write_text(f"{PROGRAM_HEADER}    {PROGRAM_BODIES[case]}\n")
    command = [sys.executable, tmp_path / "program.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            process.send_signal(signal.SIGINT)
            stdout, stderr = process.communicate(timeout=30)
        finally:
            process.kill()
    assert process.returncode == 130
    assert stderr.strip().startswith("Interrupted")
    assert "Traceback" not in stderr
    assert ("cleanup" in stdout) == (case == "propagated")
