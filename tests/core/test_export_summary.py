import dataclasses
import re

from tests import kit
from tfrobust.core.export_record import ClassCounts
from tfrobust.storage.export_record import read_export_record

RECORD = read_export_record(kit.ROOT / "tests/fixtures/format1/export")


def test_summary_states_acceptance_rate_and_guarantee():
    assert "accepts 28.5% of 480 held-out images, with an error rate of 5.11%" in str(RECORD)
    assert "the error rate among accepted inputs is at most 10.00%" in str(RECORD)


def test_class_table_columns():
    counts = ClassCounts("cat", images=200, accepted=100, wrong=4, answers=120, wrong_answers=24)
    header, row = str(dataclasses.replace(RECORD, classes=[counts])).splitlines()[-2:]
    assert dict(zip(re.split(r"  +", header), row.split(), strict=True)) == {
        "Class": "cat",
        "Images": "200",
        "Acceptance rate": "50.0%",
        "Miss rate": "2.0%",
        "Error among accepted": "4.0%",
        "Predictions": "120",
        "False discovery rate": "20.0%",
    }


def test_long_class_table_is_truncated_to_the_highest_miss_rates():
    classes = [ClassCounts(f"c{index}", 10, 10, 9 * (index == 777), 10, 0) for index in range(1000)]
    lines = str(dataclasses.replace(RECORD, classes=classes)).splitlines()
    assert len(lines) < 30
    assert lines[5].split() == ["c777", "10", "90.0%", "100.0%", "90.0%", "10", "0.0%"]


def test_summary_leads_with_the_highest_miss_rate():
    """Class `ok` has more misses and a higher error rate among its accepted images, but the lower miss rate."""
    classes = [ClassCounts("ok", 1000, 100, 60, 94, 54), ClassCounts("defect", 139, 139, 54, 145, 60)]
    lines = str(dataclasses.replace(RECORD, classes=classes)).splitlines()
    assert lines[1].startswith("The highest miss rate is 38.8%, for class defect: 54 of its 139 images")
    assert [line.split()[0] for line in lines[-2:]] == ["defect", "ok"]
