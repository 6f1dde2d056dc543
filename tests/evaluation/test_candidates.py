from pathlib import Path

import pytest

from tfrobust.evaluation.candidates import resolve_baseline

OLD_PATH = Path("models/old.keras")
NEW_PATH = Path("models/new.keras")


@pytest.mark.parametrize(
    ("models", "baseline", "expected_names", "expected_baseline"),
    [
        pytest.param([NEW_PATH], OLD_PATH, ["new", "old"], "old", id="appended"),
        pytest.param([OLD_PATH, NEW_PATH], f"./{OLD_PATH}", ["old", "new"], "old", id="by_path"),
        pytest.param({"v1": OLD_PATH, "v2": NEW_PATH}, "v1", ["v1", "v2"], "v1", id="by_name"),
    ],
)
def test_resolve_baseline(models, baseline, expected_names, expected_baseline):
    sources, baseline_name = resolve_baseline(models, baseline)
    assert list(sources) == expected_names
    assert baseline_name == expected_baseline
