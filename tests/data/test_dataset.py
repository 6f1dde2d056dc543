import pickle

import numpy as np
import pytest

from tests import kit
from tests.data.samples import IMAGES, LABELS, write_file, write_images
from tfrobust.core.preprocessing import Geometry
from tfrobust.data.loading import open_source


def read_test_split(source, data_range=None):
    return open_source(source, data_range).read("test")


def test_find_unique_merges_duplicates_with_equal_labels():
    indices, inverse = read_test_split((IMAGES[[5, 0, 5, 5, 0]], [1, 0, 1, 2, 0])).find_unique()
    assert indices.tolist() == [0, 1, 3]
    assert inverse.tolist() == [0, 1, 0, 2, 1]


def test_draw_indices_is_order_invariant():
    images, labels = kit.load_digits(count=200)
    order = np.argsort(labels)
    sample_indices = read_test_split((images, labels)).draw_indices(30, seed=1)
    assert (
        sorted(order[read_test_split((images[order], labels[order])).draw_indices(30, seed=1)])
        == sample_indices.tolist()
    )
    assert set(labels[sample_indices]) == set(range(10))
    assert set(sample_indices) != set(read_test_split((images, labels)).draw_indices(30, seed=2))


def test_sample_of_sorted_data_has_every_class():
    images, labels = kit.load_digits(count=120)
    assert set(read_test_split((images[np.argsort(labels)], np.sort(labels))).sample(10, 0).labels) == set(range(10))


def test_digest_depends_on_bytes_names_labels_and_range(tmp_path):
    changed = IMAGES.copy()
    changed[-1, -1, -1, -1] += 1
    digests = [
        read_test_split((IMAGES, LABELS)).compute_digest(),
        read_test_split((changed, LABELS)).compute_digest(),
        read_test_split((IMAGES, LABELS[::-1])).compute_digest(),
    ]
    digests += [
        read_test_split((IMAGES, LABELS), (0, 256)).compute_digest(),
        read_test_split((IMAGES, LABELS)).take(slice(11)).compute_digest(),
        read_test_split(write_images(tmp_path)).compute_digest(),
    ]
    digests.append(read_test_split(write_file(tmp_path / "dog/1.png", changed[-1]).parents[1]).compute_digest())
    digests.append(
        read_test_split((tmp_path / "dog/1.png").rename(tmp_path / "dog/1 .png").parents[1]).compute_digest()
    )
    assert len(set(digests)) == len(digests)
    assert read_test_split((IMAGES.copy(), LABELS)).compute_digest() == digests[0]


def test_digests_are_stable(tmp_path):
    """Checkpoints store these digests."""
    np.savez(tmp_path / "arrays.npz", x=IMAGES.transpose(0, 3, 1, 2), y=LABELS)
    assert read_test_split(tmp_path / "arrays.npz").compute_digest() == "7993c0500b0e88bfb617d9ee261e0639"
    write_file(tmp_path / "images/cat/0.ppm", b"P6 6 6 255 " + IMAGES[0].tobytes())
    assert read_test_split(tmp_path / "images").compute_digest() == "21ccb4e66b67ebe39df31376eca85739"


def test_picklable_view_contains_only_its_rows():
    images, labels = kit.load_digits(count=300)
    view = read_test_split((images, labels)).take(np.array([7, 3])).with_geometry(Geometry((28, 28, 3)))
    content = pickle.dumps(view.to_picklable())
    restored = pickle.loads(content)
    assert len(content) < 3 * images[0].nbytes
    assert restored.names == [7, 3]
    assert restored.compute_digest() == view.compute_digest()
    assert (restored.read() == images[[7, 3]]).all()
    assert (restored.ids == view.ids).all()
    assert (restored.labels == labels[[7, 3]]).all()


@pytest.mark.parametrize(
    ("size", "expected"),
    [((8, 8, 3), "0f882b2dc9784db1001d5265ba1a711f"), ((4, 5, 1), "2fd0f00e9cc5695ab52a051927fc4e6c")],
)
def test_fingerprint_matches_format_1(size, expected, tmp_path):
    assert read_test_split(write_images(tmp_path)).with_geometry(Geometry(size)).compute_fingerprint() == expected


def test_arrays_are_read_without_tensorflow():
    code = """if True:
        import sys
        from tfrobust.data.loading import open_source
        dataset = open_source("sample:mnist").read("test")
        print(dataset.read().shape, len(dataset.ids), "tensorflow" in sys.modules, "pandas" in sys.modules)"""
    assert kit.run_python(code).strip() == "(2000, 28, 28, 1) 2000 False False"


def test_iterate_chunks_partitions_in_order():
    chunks = list(read_test_split((IMAGES[:7], LABELS[:7])).iterate_chunks(3))
    assert [chunk.names for chunk in chunks] == [[0, 1, 2], [3, 4, 5], [6]]
    assert np.concatenate([chunk.y_true for chunk in chunks]).tolist() == LABELS[:7].tolist()


def test_draw_indices_is_unbiased_and_nested():
    labels = np.r_[np.zeros(400, int), np.arange(1, 101)]
    dataset = read_test_split((np.random.default_rng(0).random((500, 2, 2, 1), np.float32), labels))
    assert np.mean([labels[dataset.draw_indices(50, seed)] > 0 for seed in range(40)]) == pytest.approx(0.2, abs=0.02)
    assert set(dataset.draw_indices(50, 0)) < set(dataset.draw_indices(80, 0))


@pytest.mark.parametrize(
    ("count", "min_class_size", "expected"),
    [(100, 10, [86, 10, 4]), (24, 10, [10, 10, 4]), (23, 10, [21, 1, 1]), (100, 0, [97, 2, 1])],
)
def test_sample_draws_min_class_size_where_it_fits(count, min_class_size, expected):
    labels = np.repeat([0, 1, 2], [976, 20, 4])
    dataset = open_source((np.full((1000, 4, 4), 9, np.uint8), labels)).read("test")
    assert np.bincount(dataset.sample(count, 0, min_class_size).labels).tolist() == expected
