import numpy as np

from tfrobust.storage.result_cache import ResultCache

TABLE = {"id": np.arange(3, dtype=np.uint64), "odd name/x": np.array(["a", "b", "c"])}


def test_entry_loads_only_with_its_name_and_key(tmp_path):
    ResultCache(tmp_path / "cache", tmp_path / "first_run").save("a-b", "key", TABLE, {"note": [1]})
    cache = ResultCache(tmp_path / "cache", tmp_path / "second_run")
    table, content = cache.load("a-b", "key")
    assert content == {"note": [1]}
    np.testing.assert_equal(table, TABLE)
    assert cache.load("a-b", "other") is None
    assert cache.load("a-c", "key") is None


def test_truncated_file_is_a_cache_miss(tmp_path):
    cache = ResultCache(tmp_path, tmp_path / "temporary")
    cache.save("truncated", "key", TABLE)
    (tmp_path / "truncated.npz").write_bytes((tmp_path / "truncated.npz").read_bytes()[:200])
    assert cache.load("truncated", "key") is None


def test_pickled_file_is_a_cache_miss(tmp_path):
    np.savez(tmp_path / "pickled.npz", __header__=np.array([{}]))
    assert ResultCache(tmp_path, tmp_path / "temporary").load("pickled", "key") is None
