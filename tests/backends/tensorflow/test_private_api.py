import re

import keras
import pytest

from tests import kit
from tfrobust.backends.tensorflow import private_api
from tfrobust.core.errors import as_input_error


def test_missing_private_name_is_not_an_input_error():
    layer = keras.layers.Dropout(0.5)
    assert private_api.get_seed_generators(layer) == [layer.seed_generator]
    del vars(layer)["_seed_generators"]
    with pytest.raises(private_api.PrivateApiError, match=r"Dropout._seed_generators.*Keras 3"), as_input_error("x"):
        private_api.get_seed_generators(layer)


def test_no_other_file_imports_a_private_module():
    pattern = re.compile(r"^\s*(from|import) (tensorflow\.(python|core)|(tf_)?keras\.src)", re.MULTILINE)
    assert [path.name for path in (kit.ROOT / "tfrobust").rglob("*.py") if pattern.search(path.read_text())] == []
