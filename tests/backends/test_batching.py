import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfrobust.backends.batching import Batcher, get_memory_budget

GIB = 2**30


class Doubler:
    """Doubles its rows, and raises `error` for a batch of more than `capacity` rows."""

    def __init__(self, capacity=np.inf, error=MemoryError):
        self.capacity = capacity
        self.error = error
        self.batch_sizes = []

    def __call__(self, rows):
        self.batch_sizes.append(len(rows))
        if len(rows) > self.capacity:
            raise self.error
        return {"double": rows * 2}


@pytest.mark.parametrize(
    ("row_count", "options", "expected"),
    [
        (7, {"batch_size": 64, "fixed_size": 3}, [3, 3, 3]),
        (7, {"batch_size": 3}, [3, 3, 1]),
        (22, {"batch_size": 16, "is_padded": True}, [16, 4, 1, 1]),
        (15, {"batch_size": 16, "is_padded": True}, [16]),
        (20, {"batch_size": 65_536, "is_padded": True}, [16, 16]),
    ],
)
def test_batches_have_only_allowed_sizes(row_count, options, expected):
    function = Doubler()
    Batcher(**options).run(function, np.arange(row_count))
    assert function.batch_sizes == expected


@given(st.integers(1, 300), st.integers(1, 2000), st.integers(1, 100), st.booleans())
def test_every_row_is_computed_once_at_any_capacity(row_count, batch_size, capacity, is_padded):
    outputs = Batcher(batch_size, is_padded=is_padded).run(Doubler(capacity), np.arange(row_count))
    assert outputs["double"].tolist() == list(range(0, 2 * row_count, 2))


def test_halved_batch_size_is_kept_for_later_calls():
    function = Doubler(capacity=5)
    batcher = Batcher(1024)
    batcher.run(function, np.arange(16))
    batcher.run(function, np.arange(8))
    assert function.batch_sizes == [16, 8, 4, 4, 4, 4, 4, 4]


@pytest.mark.parametrize(
    ("fixed_size", "error", "expected"), [(None, MemoryError, [4, 2, 1]), (4, MemoryError, [4]), (None, KeyError, [4])]
)
def test_error_is_raised_if_no_smaller_batch_can_help(fixed_size, error, expected):
    function = Doubler(capacity=0, error=error)
    with pytest.raises(error):
        Batcher(4, fixed_size).run(function, np.arange(4))
    assert function.batch_sizes == expected


@pytest.mark.parametrize(("free_bytes", "expected"), [(None, 16), (0, 1), (GIB, 8), (15 * GIB, 32), (80 * GIB, 32)])
def test_forward_batch_size_follows_free_memory(free_bytes, expected):
    assert get_memory_budget((224, 224, 3), free_bytes).fit_forward_batch(112 * 112 * 64 * 4) == expected


@pytest.mark.parametrize(("side_length", "expected"), [(28, 1024), (96, 256), (512, 8), (4096, 1)])
def test_gpu_batch_is_limited_by_its_size_on_the_host(side_length, expected):
    assert get_memory_budget((side_length, side_length, 3), 80 * GIB).fit_forward_batch(1) == expected
