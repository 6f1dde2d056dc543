import collections
import pickle

import numpy as np
import pytest

from tests.data.samples import IMAGES, write_file, write_images
from tfrobust.core.preprocessing import Geometry
from tfrobust.data.images import decoding
from tfrobust.data.loading import open_source
from tfrobust.data.stores import encoded_store

GEOMETRIES = [Geometry((16, 16, 3)), Geometry((12, 20, 1), "bicubic", "crop")]


@pytest.fixture
def large_images(tmp_path, monkeypatch):
    """A directory of files that count as large, and do not fit in the cache at full size."""
    monkeypatch.setattr(encoded_store, "_MAX_SMALL_IMAGE_BYTES", 1000)
    monkeypatch.setattr(encoded_store, "_LARGE_IMAGE_CACHE_FRACTION", 0)
    monkeypatch.setattr(encoded_store, "_TASK_PIXEL_COUNT", 1)
    rng = np.random.default_rng(0)
    for row in range(6):
        write_file(tmp_path / f"{row % 2}/{row}.jpg", rng.integers(256, size=(90 + row, 120, 3), dtype=np.uint8))
    return tmp_path


@pytest.fixture
def decode_counts(monkeypatch):
    counts = collections.Counter()
    original_decode = decoding.decode
    monkeypatch.setattr(
        decoding, "decode", lambda image, content: counts.update([content]) or original_decode(image, content)
    )
    return counts


def read_all_views(dataset):
    views = [
        np.concatenate([images for _, images in dataset.with_geometry(geometry).iterate_batches(2)])
        for geometry in GEOMETRIES
    ]
    return [*views, *dataset.read_unresized(slice(None), 10), dataset.ids]


def test_large_file_is_decoded_once_for_all_registered_views(large_images, decode_counts):
    dataset = open_source(large_images).read("test")
    dataset.register_sizes(GEOMETRIES, [10])
    read_all_views(dataset)
    read_all_views(dataset.take(np.array([3, 1])))
    assert list(decode_counts.values()) == [1] * 6


def test_small_file_is_decoded_once_without_registered_views(tmp_path, decode_counts):
    read_all_views(open_source(write_images(tmp_path)).read("test"))
    assert list(decode_counts.values()) == [1] * 12


def test_results_are_independent_of_caching(large_images, monkeypatch):
    registered_dataset = open_source(large_images).read("test")
    registered_dataset.register_sizes(GEOMETRIES, [10])
    results = [
        read_all_views(registered_dataset),
        read_all_views(registered_dataset),
        read_all_views(open_source(large_images).read("test")),
    ]
    results += [read_all_views(open_source(large_images, keep_decoded=False).read("test"))]
    results += [read_all_views(pickle.loads(pickle.dumps(registered_dataset.to_picklable())))]
    for name, value in (
        ("MAX_CACHE_BYTES", 9000),
        ("MAX_CACHE_BYTES", 10**9),
        ("_LARGE_IMAGE_CACHE_FRACTION", 1),
        ("_MAX_SMALL_IMAGE_BYTES", 10**9),
    ):
        monkeypatch.setattr(encoded_store, name, value)
        results.append(read_all_views(open_source(large_images).read("test")))
    assert all(
        np.array_equal(actual, expected)
        for result in results
        for actual, expected in zip(result, results[0], strict=True)
    )


def test_headers_digest_and_cached_ids_need_no_decoding(large_images, decode_counts):
    dataset = open_source(large_images).read("test")
    dataset.set_cached_ids(np.arange(6, dtype=np.uint64))
    assert dataset.stored_shape is None
    assert dataset.take(slice(1)).stored_shape == (90, 120, 3)
    assert dataset.channels == 3
    assert len(dataset.compute_digest()) == 32
    assert dataset.take(slice(4, 6)).ids.tolist() == [4, 5]
    assert not decode_counts


def test_single_pass_skips_unreadable_files_and_caches_nothing(tmp_path, decode_counts):
    write_images(tmp_path, "{row:02}.png")
    write_file(tmp_path / "00.png", "")
    write_file(tmp_path / "07.png", "no image")
    dataset = open_source(tmp_path, labeled=False, keep_decoded=False).read("unknown")
    batches = list(dataset.iterate_readable_batches(5))
    readable = np.concatenate([batch.indices for batch in batches])
    assert [list(batch.unreadable) for batch in batches] == [[0], [7], []]
    assert np.concatenate([batch.images for batch in batches]) == pytest.approx(np.delete(IMAGES, [0, 7], 0) / 255)
    previous_count = decode_counts.total()
    assert len(dataset.take(readable).ids) == 10
    assert decode_counts.total() == previous_count
    dataset.read(slice(1, 2))
    assert decode_counts.total() == previous_count + 1
