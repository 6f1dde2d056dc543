"""The guarantees and the record of a finished export, on images that it was not calibrated on."""

import re

import numpy as np
import pytest
from scipy import stats

from tests import kit
from tests.exporting.exports import CLASS_NAMES, IMAGES, LABELS
from tfrobust.storage.export_record import read_export_record


def compute_excess_error_p_value(is_incorrect, max_error):
    return stats.binomtest(is_incorrect.sum(), len(is_incorrect), max_error, "greater").pvalue


def test_guarantees_hold_on_new_images(exported):
    _, record, serve = exported
    labels = LABELS[1200:]
    outputs = serve(IMAGES[1200:])
    is_accepted = outputs["accept"]
    is_incorrect = outputs["label"] != labels
    assert compute_excess_error_p_value(is_incorrect[is_accepted], 0.03) > 0.01
    assert compute_excess_error_p_value(is_incorrect, 0.03) < 0.01  # Without abstention the bound is violated.
    assert is_accepted.mean() == pytest.approx(record.accepted_share, abs=0.05)
    assert record.unknown_accepted == serve(kit.load_clothes())["accept"].mean()
    assert record.unknown_accepted < record.accepted_share - 0.25
    assert outputs["plausible"][np.arange(len(labels)), labels].mean() >= record.set_coverage_low
    assert record.set_coverage_low > 0.98


def test_record_is_stored_with_per_class_counts(exported):
    directory, record, _ = exported
    assert read_export_record(directory) == record
    assert [counts.name for counts in record.classes] == CLASS_NAMES
    assert sum(counts.accepted for counts in record.classes) == round(record.accepted_share * 960)
    counts = record.classes[5]
    rates = (counts.wrong / counts.images, counts.accepted / counts.images, counts.wrong / counts.accepted)
    expected_row = " +".join([f"five +{counts.images}", *(f"{rate:.1%}" for rate in rates)])
    assert re.search(expected_row, str(record))
