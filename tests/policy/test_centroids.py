import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from tfrobust.core.policy import Policy
from tfrobust.policy.centroids import assign_clusters, compress_centroids, compute_centroids, sample_stratified
from tfrobust.policy.decision import compute_centroid_distance


@given(st.integers(10, 150), st.integers(0, 100))
def test_clusters_have_at_least_ten_members(image_count, seed):
    rows = np.random.default_rng(seed).standard_cauchy((image_count, 4))
    assert np.unique(assign_clusters(rows), return_counts=True)[1].min() >= 10


def test_centroids_partition_images_into_at_least_ten():
    """Each image has its own feature axis, so a centroid's support shows its members."""
    features = np.c_[np.eye(90), 5 * np.random.default_rng(0).random((90, 2))]
    members = compute_centroids(features)[:, :90] > 0
    assert len(members) > 1
    assert members.sum(axis=1).min() >= 10
    assert (members.sum(axis=0) == 1).all()


def test_centroids_cover_each_mode():
    features = np.repeat(np.eye(8)[:2], 40, axis=0) + 0.01 * np.random.default_rng(0).random((80, 8))
    assert compute_centroids(features)[:, :2].max(axis=0) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("degenerate_features", [np.zeros((30, 8)), np.tile(np.eye(8)[1], (30, 1))])
def test_zero_and_duplicate_features_are_not_counted(degenerate_features):
    assert not len(compute_centroids(np.r_[np.eye(8)[:1], degenerate_features]))


def test_compression_preserves_distances_and_isolated_centroid():
    generator = np.random.default_rng(0)
    centroids = np.r_[
        generator.random((199, 5)) @ generator.standard_normal((5, 300)), generator.standard_normal((1, 300))
    ]
    centroids /= np.linalg.norm(centroids, axis=1, keepdims=True)
    coordinates, axes = compress_centroids(centroids)
    features = 3 * centroids[-20:] + 0.05 * generator.standard_normal((20, 300))
    distances = compute_centroid_distance(Policy(centroids=coordinates, axes=axes), features, np)
    assert len(axes) == 6
    assert distances == pytest.approx(cdist(features, centroids, "cosine").min(axis=1))


def test_full_rank_centroids_are_not_compressed():
    assert compress_centroids(np.eye(20))[1] is None


def test_stratified_sample_raises_rare_classes_to_min_cluster_size():
    labels = np.repeat([0, 1, 2], [100, 16, 9])
    indices = sample_stratified(labels, np.random.default_rng(0).random(125), 0.5, 2 / 3)
    assert np.bincount(labels[indices]).tolist() == [50, 10, 6]
