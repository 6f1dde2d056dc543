import dataclasses

import numpy as np
import pytest

from tests import kit
from tfrobust.core.hashing import compute_digest


@dataclasses.dataclass
class Config:
    size: int
    ignored: object = dataclasses.field(default=None, compare=False)


def test_distinct_values_have_distinct_digests():
    zeros = np.zeros(10_000)
    values = [1, 1.5, "1", None, (1,), ((1,),), {"a": 1}, {"a": 2}, Config(1), Config(2)]
    values += [zeros, zeros.reshape(2, -1), zeros.astype(np.int64), np.where(np.arange(10_000) == 5000, 1e-30, 0)]
    values += [kit.load_digits, kit.load_clothes]
    assert len(set(map(compute_digest, values))) == len(values)


def test_field_excluded_from_comparison_is_ignored():
    assert compute_digest(Config(1, object())) == compute_digest(Config(1))


def test_digest_is_equal_in_another_process():
    code = "from tfrobust.core.hashing import compute_digest; print(compute_digest({'a': (1, 2.0)}, compute_digest))"
    assert kit.run_python(code).strip() == compute_digest({"a": (1, 2.0)}, compute_digest)


@pytest.mark.parametrize("value", [object(), lambda: 1])
def test_unsupported_type_raises(value):
    with pytest.raises(TypeError, match="no deterministic digest"):
        compute_digest(value)
