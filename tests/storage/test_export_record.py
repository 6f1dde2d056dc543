import dataclasses
import shutil

import numpy as np
import pytest

from tests import kit
from tfrobust.core.errors import InputError
from tfrobust.core.export_record import ClassCounts
from tfrobust.core.preprocessing import Preprocessing
from tfrobust.storage.export_record import EXPORT_RECORD_PATH, read_export_record, write_export_record
from tfrobust.storage.migrations import TRAINED_IDS_PATH

FORMAT1_RECORD = read_export_record(kit.ROOT / "tests/fixtures/format1/export")


def test_format1_record_has_defaults_for_absent_keys():
    assert FORMAT1_RECORD.images == 480
    assert FORMAT1_RECORD.max_error == 0.1
    assert FORMAT1_RECORD.reference is None
    assert FORMAT1_RECORD.trained_ids is None
    assert FORMAT1_RECORD.preprocessing == Preprocessing(range=(0, 1))


def test_tflite_file_embeds_its_record_without_training_ids(tmp_path):
    record = dataclasses.replace(
        FORMAT1_RECORD,
        preprocessing=Preprocessing(size=(8, 6), fit="crop", range=(0, 1)),
        data_range=(0, 4095),
        classes=[ClassCounts("猫", 5, 4, 3, 2, 1)],
        trained_ids=np.array([2**64 - 1, 7], np.uint64),
    )
    directory = tmp_path / "out"
    directory.mkdir()
    (directory / "model.tflite").write_bytes(b"....TFL3")
    write_export_record(directory, record)
    shutil.copy(directory / "model.tflite", tmp_path)
    assert not (directory / TRAINED_IDS_PATH).exists()
    for path in (directory, directory / "model.tflite", tmp_path / "model.tflite"):
        assert read_export_record(path) == record
        assert read_export_record(path).trained_ids is None


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ('{"format": 4}', "newer tfrobust"),
        ('{"format": 2', "is corrupt"),
        ('{"format": 3}', "is corrupt"),
        ('{"format": 3, "max_eror": 0.1}', "is corrupt: Unexpected keys: max_eror"),
    ],
)
def test_newer_or_corrupt_record_raises(tmp_path, content, expected_message):
    (tmp_path / EXPORT_RECORD_PATH).parent.mkdir()
    (tmp_path / EXPORT_RECORD_PATH).write_text(content)
    with pytest.raises(InputError, match=expected_message):
        read_export_record(tmp_path)
