import shutil

import numpy as np
import pytest

import tfrobust
from tests import kit
from tfrobust.backends.served_model import Signature, open_export

FORMAT1_DIRECTORY = kit.ROOT / "tests/fixtures/format1"


def test_format_1_class_names_and_reasons_come_from_record(tmp_path):
    shutil.copytree(FORMAT1_DIRECTORY / "export", tmp_path / "12")
    (tmp_path / "9").mkdir()
    served = open_export(tmp_path)
    expected = np.load(FORMAT1_DIRECTORY / "expected.npz")
    outputs = served.decide(tfrobust.load_data("sample:mnist")[0][1000:1032])
    assert open_export(tmp_path / "12/saved_model.pb").record == served.record
    assert served.geometry == ((28, 28, 1), "bilinear", "stretch")
    assert outputs["class_name"].tolist() == [str(label) for label in expected["export_label"]]
    assert ((outputs["reason"] == "") == expected["export_accept"]).all()
    assert ((outputs["reason"] == "unfamiliar") == (expected["export_distance"] > served.record.max_distance)).all()


@pytest.mark.parametrize(
    ("name", "message"),
    [("training/model.keras", "not an export"), ("training", "not an export"), ("none", "not exist")],
)
def test_non_export_is_rejected(name, message):
    with pytest.raises(tfrobust.InputError, match=message):
        open_export(FORMAT1_DIRECTORY / name)


def test_fixed_size_batch_is_padded_and_trimmed():
    signature = Signature(lambda images: {"value": images.reshape(4)}, (4, 1, 1, 1))
    assert signature(np.arange(6).reshape(6, 1, 1, 1))["value"].tolist() == [0, 1, 2, 3, 4, 5]
