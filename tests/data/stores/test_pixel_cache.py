import numpy as np

from tfrobust.data.stores.pixel_cache import PixelCache


def test_cache_respects_max_bytes():
    cache = PixelCache(row_count=3, max_bytes=250)
    for row in range(3):
        cache.put(row, "view", np.full((10, 10), row, np.uint8))
    assert cache.get(1, "view").tolist() == [[1] * 10] * 10
    assert cache.get(2, "view") is None
    assert cache.get(0, "other") is None
