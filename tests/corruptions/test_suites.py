import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from tfrobust.corruptions import SUITES, corrupt, draw_cells
from tfrobust.stats.image_random import ImageRandom


def create_image_random(image_count, seed=0):
    return ImageRandom(np.arange(image_count, dtype=np.uint64)).fork(seed)


@pytest.mark.parametrize(("suite", "kind"), [(suite, kind) for suite in SUITES for kind in SUITES[suite]])
def test_any_shape_works_and_result_is_batch_independent(suite, kind):
    for shape in [(1, 1, 1), (5, 9, 3), (40, 17, 4), (3, 300, 2), (70, 90, 1), (230, 240, 3)]:
        images = np.random.default_rng(0).random((2, *shape), np.float32)
        random = create_image_random(2)
        original = images.copy()
        with np.errstate(invalid="raise", divide="raise"):
            for severity in (1, 5):
                batch_result = corrupt(images, suite, kind, severity, random)
        single_result = corrupt(images[1:], suite, kind, 5, ImageRandom(random.keys[1:]))
        assert batch_result.shape == images.shape
        assert batch_result.dtype == np.uint8
        assert (batch_result[1:] == single_result).all()
        assert (images == original).all()


@given(st.integers(1, 21), st.integers(1, 105), st.integers(0, 9))
def test_cells_are_distinct_and_balanced_over_kinds_and_severities(kind_count, draw_count, seed):
    draw_count = min(draw_count, 5 * kind_count)
    cells = draw_cells(create_image_random(5, seed), kind_count, draw_count)
    assert (cells == draw_cells(create_image_random(5, seed), kind_count, 5 * kind_count)[:, :draw_count]).all()
    for row in cells:
        assert len(set(row)) == draw_count
        assert np.ptp(np.bincount(row // 5, minlength=kind_count)) <= 1
        assert np.ptp(np.bincount(row[: max(kind_count, 1)] % 5, minlength=5)) <= 1


def test_cells_are_uniform_in_every_draw():
    for cells in draw_cells(create_image_random(30_000), 15, 3).T:
        assert stats.chisquare(np.bincount(cells, minlength=75)).pvalue > 0.001


def test_sampled_accuracy_is_within_one_point_of_full_grid():
    generator = np.random.default_rng(0)
    correct = generator.normal(size=(10_000, 1)) + np.linspace(-2, 2, 60) + generator.normal(size=(10_000, 60)) > 0
    sampled = [
        np.take_along_axis(correct, draw_cells(create_image_random(10_000, seed), 12, 1), 1).mean()
        for seed in range(100)
    ]
    assert np.mean(np.abs(np.array(sampled) - correct.mean()) <= 0.01) >= 0.95
