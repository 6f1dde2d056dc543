"""The datasets that the models of a run share."""

import numpy as np
import pytest

import tfrobust
from tfrobust.config.measurement import MeasurementConfig
from tfrobust.evaluation.data import EvaluationData

DATASET = np.random.default_rng(0).random((420, 2, 2, 1), np.float32), np.r_[np.zeros(400, int), np.arange(1, 21)]


def test_limit_that_oversamples_rare_classes_adds_note():
    assert "45 percentage points" in EvaluationData(MeasurementConfig(limit=40), DATASET).notes[0]  # 20/40 − 20/420
    assert not EvaluationData(MeasurementConfig(), DATASET).notes


def test_rotation_image_out_of_range_raises():
    with pytest.raises(tfrobust.InputError, match="from 0 to 419"):
        EvaluationData(MeasurementConfig(rotation_image=420), DATASET)
