import dataclasses

import numpy as np
import pytest

from tests.monitoring.samples import FORMAT1_FIXTURES, NEW_IMAGES
from tfrobust.commands.monitor import monitor
from tfrobust.core.policy import AbstentionReason
from tfrobust.monitoring.decisions import Decisions
from tfrobust.monitoring.drift import run_drift_tests
from tfrobust.storage.export_record import read_export_record

RECORD = dataclasses.replace(read_export_record(FORMAT1_FIXTURES / "export"), accepted_share=0.95, images=2000)


def get_alarms(*, rejected_count=0, repeat_count=0, unreadable_count=0, count=500):
    ids = np.minimum(np.arange(count), count - 1 - repeat_count).astype(np.uint64)
    predicted = np.where(np.arange(count) < unreadable_count, -1, 0)
    reason = np.where(
        np.arange(count) < rejected_count + unreadable_count, AbstentionReason.UNFAMILIAR, AbstentionReason.ACCEPTED
    )
    decisions = Decisions(ids, predicted, np.ones(count), np.zeros(count), reason, {}, ["a", "b"])
    return [name for name, test in run_drift_tests(RECORD, decisions, tolerance=0.05).items() if test.shifted]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, []),
        ({"rejected_count": 45}, []),
        ({"rejected_count": 75}, ["acceptance"]),
        ({"repeat_count": 25}, []),
        ({"repeat_count": 26}, ["repeats"]),
        ({"unreadable_count": 25}, []),
        ({"unreadable_count": 26}, ["unusable"]),
        ({"rejected_count": 45, "unreadable_count": 25}, ["acceptance"]),
    ],
)
def test_rates_alarm_above_the_tolerance(arguments, expected):
    assert get_alarms(**arguments) == expected


@pytest.mark.parametrize("blank_count", [70, 100])
def test_blank_frames_alarm(export_directory, blank_count):
    report = monitor(
        export_directory,
        np.concatenate([NEW_IMAGES[blank_count:100], np.zeros_like(NEW_IMAGES[:blank_count])]),
        quiet=True,
    )
    assert report.alarm
    assert report.tests["repeats"].distance == pytest.approx((blank_count - 1) / 100)


def test_repeated_frames_alarm_with_an_export_of_format_1():
    assert monitor(FORMAT1_FIXTURES / "export", NEW_IMAGES[:1].repeat(20, axis=0), quiet=True).shifted


def test_only_unreadable_files_alarm(export_directory, cli, tmp_path):
    for index in range(20):
        (tmp_path / f"{index}.jpg").touch()
    status, output, _ = cli("monitor", export_directory, f"--dataset={tmp_path}", f"--out={tmp_path}/out")
    assert status == 3
    assert "20 of 20 inputs could not be read" in output
    assert (tmp_path / "out/images.csv").read_text().count("unreadable_file") == 20
