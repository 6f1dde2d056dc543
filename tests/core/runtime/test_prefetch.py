import itertools
import threading

import pytest

from tfrobust.core.runtime.prefetch import prefetch_map


def test_results_are_in_input_order_when_they_complete_out_of_order():
    later_item_completed = threading.Event()

    def process_item(item):
        if item == 0:
            assert later_item_completed.wait(timeout=30)
        later_item_completed.set()
        return item

    assert list(prefetch_map(process_item, range(5), thread_count=2)) == [0, 1, 2, 3, 4]


def test_prefetching_is_bounded_by_thread_count():
    items = itertools.count()
    assert next(prefetch_map(str, items, thread_count=2)) == "0"
    assert next(items) == 3


def test_exception_is_raised_when_its_result_is_reached():
    results = prefetch_map(lambda item: 1 / item, [1, 0, 2])
    assert next(results) == 1
    with pytest.raises(ZeroDivisionError):
        next(results)
