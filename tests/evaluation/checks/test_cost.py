import itertools
import time

import pytest

from tests.numpy_model import build_digit_model, run_check
from tfrobust.evaluation.checks.cost import CHECK


def test_latency_in_milliseconds_and_size_in_megabytes(monkeypatch):
    monkeypatch.setattr(time, "perf_counter", itertools.count(0, 0.004).__next__)
    estimates = run_check(CHECK, build_digit_model(size_bytes=2_500_000)).estimates
    assert estimates["latency_ms"].value == pytest.approx(4)
    assert estimates["size_mb"] == (2.5, 2.5, 2.5)
