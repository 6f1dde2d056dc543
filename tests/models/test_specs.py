import json
import shutil

import pytest

from tests import kit
from tfrobust.core.model import ModelSpec
from tfrobust.models.specs import read_stored_data_range
from tfrobust.storage.export_record import EXPORT_RECORD_PATH


@pytest.mark.parametrize("subdirectory", ["", "3"], ids=["version_parent", "version"])
def test_data_range_is_read_from_export(subdirectory, tmp_path):
    record_path = shutil.copytree(kit.ROOT / "tests/fixtures/format1/export", tmp_path / "3") / EXPORT_RECORD_PATH
    record_path.write_text(json.dumps(json.loads(record_path.read_text()) | {"data_range": [0, 4095]}))
    assert read_stored_data_range([ModelSpec(source=tmp_path / subdirectory)]) == (0, 4095)
