"""Invariants of all checks and metrics in the catalog."""

import dataclasses
import re
import shutil

import numpy as np
import pytest

from tests import kit
from tests.numpy_model import build_digit_model, build_evaluation_context
from tfrobust.config.measurement import MeasurementConfig
from tfrobust.core.results import HIGHER_IS_BETTER, Metric, estimate_metrics, take_rows
from tfrobust.evaluation.catalog import CHECKS, METRICS

CHECKS_FOR_ANY_MODEL = [name for name in CHECKS if name != "served"]


def build_small_context():
    dataset = kit.load_digits(count=40)
    return build_evaluation_context(
        build_digit_model(), dataset, ood=kit.load_clothes(9), corruption_draws=120, costs="3:5"
    )


@pytest.mark.parametrize("name", CHECKS)
def test_declared_settings_exist(name):
    assert set(CHECKS[name].settings) <= {field.name for field in dataclasses.fields(MeasurementConfig)}


def test_metric_keys_are_unique():
    assert len(METRICS) == sum(len(check.metrics) for check in CHECKS.values())


def test_metric_with_columns_requires_estimator():
    with pytest.raises(ValueError, match="both `columns` and an `estimator`"):
        Metric("accuracy", HIGHER_IS_BETTER, ("correct",))


@pytest.mark.parametrize("name", CHECKS_FOR_ANY_MODEL)
def test_check_reads_only_settings_in_its_cache_key(name):
    context = build_small_context()
    settings = context.settings
    accessed_names = set()
    context.outputs  # noqa: B018 (the shared forward pass has its own cache key)

    class RecordingSettings:
        def __getattr__(self, setting_name):
            accessed_names.add(setting_name)
            return getattr(settings, setting_name)

    vars(context)["settings"] = RecordingSettings()
    CHECKS[name].summarize(CHECKS[name].run(context), context)
    assert accessed_names <= {"seed", "threshold", *CHECKS[name].settings}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", [name for name in CHECKS_FOR_ANY_MODEL if name != "cost"])
def test_estimators_accept_any_subset_of_rows(name):
    check = CHECKS[name]
    context = build_small_context()
    result = check.summarize(check.run(context), context)
    assert estimate_metrics(check.metrics, result.table) == result.estimates
    assert estimate_metrics(check.metrics, take_rows(result.table, slice(0))) == {}
    for rows in (slice(1), slice(2), slice(None, None, 3)):
        estimates = estimate_metrics(check.metrics, take_rows(result.table, rows))
        assert np.isfinite(list(estimates.values())).all()


def test_documented_example_check_runs(tmp_path):
    """Installs the example of docs/architecture.md in a copy of the package."""
    shutil.copytree(kit.ROOT / "tfrobust", tmp_path / "tfrobust", ignore=shutil.ignore_patterns("__pycache__"))
    [source] = re.findall(r"```python\n(.*?)```", (kit.ROOT / "docs/architecture.md").read_text(), re.DOTALL)
    (tmp_path / "tfrobust/evaluation/checks/mirror.py").write_text(source)
    catalog_path = tmp_path / "tfrobust/evaluation/catalog.py"
    catalog = catalog_path.read_text().replace(
        "CHECKS = {", "from tfrobust.evaluation.checks import mirror\nCHECKS = {"
    )
    catalog_path.write_text(catalog.replace(" cost.CHECK,", " cost.CHECK, mirror.CHECK,"))
    code = f"""
import sys, tfrobust
sys.path.append({str(kit.ROOT)!r})
from tests import kit, numpy_model
models = {{"a": numpy_model.build_digit_model(0), "b": numpy_model.build_digit_model(1)}}
options = {{"checks": "mirror", "rank_by": "mirror_accuracy", "require": "mirror_accuracy>0.9"}}
report = tfrobust.check(models, kit.load_digits(), **options)
assert len(report.failures) == 2
assert "mirrored" in str(report)
assert "tensorflow" not in sys.modules
print(report.figures("a")["mirror_accuracy"])
"""
    images, labels = kit.load_digits()
    expected = np.mean(build_digit_model().compute_class_scores(images[:, :, ::-1]).argmax(1) == labels)
    assert float(kit.run_python(code, cwd=tmp_path)) == pytest.approx(expected)


def test_metrics_reporting_and_cli_import_without_tensorflow():
    kit.run_python("""
import importlib, pkgutil, sys
for package in ("tfrobust.metrics", "tfrobust.stats", "tfrobust.reporting", "tfrobust.cli"):
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
        importlib.import_module(f"{package}.{module.name}")
assert "tfrobust.reporting.html" in sys.modules
assert not {"tensorflow", "keras"} & set(sys.modules)
""")
