"""`monitor` and `check` on exports whose labels come from a decision rule, and which have no `max_error`."""

import json

import numpy as np
import pytest
import tensorflow as tf

import tfrobust
from tests.monitoring.defects import export_defect_model, make_dataset

IMAGES, LABELS = make_dataset(1, 1500)
# These labels make every tenth image a defect, most of which look good, so only labels can show the change.
CHANGED_LABELS = np.where(np.arange(len(LABELS)) % 10, LABELS, 1)


@pytest.fixture(scope="module")
def miss_rate_export(tmp_path_factory):
    return export_defect_model(tmp_path_factory.mktemp("misses"), max_miss_rate="defect:0.1")


@pytest.fixture(scope="module")
def is_accepted_as_ok(miss_rate_export):
    outputs = tf.saved_model.load(str(miss_rate_export)).signatures["serving_default"](tf.constant(IMAGES))
    return outputs["accept"].numpy() & (outputs["label"].numpy() == 0)


def test_monitor_counts_the_misses_of_the_served_labels(miss_rate_export, is_accepted_as_ok):
    report = tfrobust.monitor(miss_rate_export, (IMAGES, LABELS), quiet=True)
    [result] = report.promise.miss_rates
    assert not report.alarm
    assert result.image_count == LABELS.sum()
    assert result.miss_count == is_accepted_as_ok[LABELS == 1].sum()
    assert "errors" not in str(report)


def test_broken_miss_rate_leads_the_verdict_and_exits_with_status_3(miss_rate_export, cli, tmp_path):
    np.savez(tmp_path / "new.npz", x=IMAGES, y=CHANGED_LABELS)
    status, output, _ = cli("monitor", miss_rate_export, f"--dataset={tmp_path}/new.npz", f"--out={tmp_path}/out")
    summary = json.loads((tmp_path / "out/monitor.json").read_text())
    assert status == 3
    assert output.startswith("The guarantee of a miss rate of at most 10.00% for class defect is broken")
    assert summary["shifted"] is False
    assert summary["promise"]["status"] == "broken"
    assert summary["promise"]["max_error"] is None
    assert [(item["name"], item["status"]) for item in summary["promise"]["miss_rates"]] == [("defect", "broken")]


@pytest.mark.parametrize(("labels", "is_broken"), [(LABELS, False), (CHANGED_LABELS, True)], ids=["same", "changed"])
def test_check_notes_and_gates_the_miss_rate(miss_rate_export, is_accepted_as_ok, tmp_path, labels, is_broken):
    report = tfrobust.check(
        {"served": miss_rate_export},
        (IMAGES, labels),
        tmp_path,
        checks=["clean"],
        require=["broken_guarantees<1", "class:defect.miss_rate.low<0.1"],
        allow_weak_classes=True,
        quiet=True,
    )
    expected = is_accepted_as_ok[labels == 1].mean()
    assert report.figures("served")["class:defect.miss_rate"] == pytest.approx(expected)
    assert report.figures("served")["broken_guarantees"] == is_broken
    assert len(report.failures) == 2 * is_broken
    assert any("for class defect is broken" in note for note in report.models["served"]["notes"]) == is_broken
    assert "miss rate of at most 10.00%" in (tmp_path / "report.html").read_text()


def test_export_with_only_costs_has_recalls_but_no_guarantee(tmp_path):
    directory = export_defect_model(tmp_path, costs="defect:20")
    report = tfrobust.monitor(directory, (IMAGES, LABELS), quiet=True)
    assert report.promise is None
    assert not report.alarm
    assert {item.name for item in report.classes} == {"ok", "defect"}
    assert "guarantee" not in str(report)
