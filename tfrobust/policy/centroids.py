"""Centroids of in-distribution features. For privacy, each averages the features of at least 10 images."""

import numpy as np

from tfrobust.metrics.ood import normalize_rows

MIN_CLUSTER_SIZE = 10
_MIN_RETAINED_ENERGY = 0.99


def assign_clusters(embeddings: np.ndarray) -> np.ndarray:
    """Returns a cluster id `[N]` for each of at least 10 unit-length `embeddings` `[N,D]`.

    The unassigned embedding that is least similar to the others forms a cluster with its 9 nearest neighbors, and so
    on inward. Cluster 0 holds the last 10 to 19. This is microaggregation by maximum distance (Domingo-Ferrer and
    Torra 2005). Unlike k-means, it keeps a centroid near each atypical mode of the data, and those modes are what the
    distance threshold must accept.
    """
    similarities = embeddings @ embeddings.T
    cluster_ids = np.zeros(len(embeddings), int)
    similarity_sums = similarities.sum(axis=1)
    for cluster_id in range(1, len(embeddings) // MIN_CLUSTER_SIZE):
        unassigned = np.flatnonzero(cluster_ids == 0)
        outlier = unassigned[similarity_sums[unassigned].argmin()]
        members = unassigned[np.argsort(-similarities[outlier, unassigned], kind="stable")[:MIN_CLUSTER_SIZE]]
        cluster_ids[members] = cluster_id
        similarity_sums -= similarities[members].sum(axis=0)
    return cluster_ids


def compute_centroids(features: np.ndarray) -> np.ndarray:
    """Returns unit-length centroids `[M,D]` for one class's `features` `[N,D]`. M is 0 for fewer than 10 images.

    No image contributes to two centroids. All-zero and duplicate features are ignored, since averaging with them would
    not anonymize an image.

    >>> compute_centroids(np.eye(16)[:9]).shape
    (0, 16)
    >>> compute_centroids(np.eye(16))[:, :2].tolist()
    [[0.25, 0.25]]
    """
    embeddings = normalize_rows(np.asarray(features, np.float32), np)
    unique_indices = {row.tobytes(): index for index, row in enumerate(embeddings) if row.any()}
    embeddings = embeddings[list(unique_indices.values())]
    if len(embeddings) < MIN_CLUSTER_SIZE:
        return embeddings[:0]
    cluster_ids = assign_clusters(embeddings)
    return normalize_rows(
        np.stack([embeddings[cluster_ids == cluster_id].mean(axis=0) for cluster_id in np.unique(cluster_ids)]), np
    )


def compute_class_centroids(features: np.ndarray, labels: np.ndarray) -> dict[int, np.ndarray]:
    """Returns `compute_centroids` of `features` for each class in `labels` that has enough images."""
    centroids = {label: compute_centroids(features[labels == label]) for label in np.unique(labels).tolist()}
    return {label: class_centroids for label, class_centroids in centroids.items() if len(class_centroids)}


def compress_centroids(centroids: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Projects unit-length `centroids` `[M,D]` onto their R leading right singular vectors.

    R is the smallest rank at which every centroid retains 99% of its squared norm, so that no rare class is lost. On a
    small network with wide features, the distance to uncompressed centroids can cost half as much as the network.

    Returns:
        Unit-length coordinates `[M,R]` and the axes `[R,D]`, or `centroids` and None if the projection would not halve
        the cost of a distance.
    """
    axes = np.linalg.svd(centroids, full_matrices=False)[2]
    coordinates = centroids @ axes.T
    rank = 1 + int(np.searchsorted(np.cumsum(np.square(coordinates), axis=1).min(axis=0), _MIN_RETAINED_ENERGY))
    if 2 * rank * sum(centroids.shape) > centroids.size:
        return centroids, None
    return normalize_rows(coordinates[:, :rank], np), axes[:rank]


def sample_stratified(
    labels: np.ndarray, sort_keys: np.ndarray, fraction: float, max_fraction: float = 1.0
) -> np.ndarray:
    """Returns sorted indices of `fraction` of each class, raised to `MIN_CLUSTER_SIZE` where `max_fraction` allows.

    Args:
        labels: `[N]`.
        sort_keys: Random keys `[N]`. The lowest in each class are selected.
        fraction: Fraction of each class to select.
        max_fraction: Largest fraction of a class that may be selected to reach `MIN_CLUSTER_SIZE`.

    >>> sample_stratified(np.repeat([0, 1], [200, 12]), np.arange(212), 0.1).size
    30
    """
    class_sizes = np.bincount(labels)
    sorted_indices = np.lexsort((sort_keys, labels))
    quotas = np.maximum(class_sizes * fraction, np.minimum(MIN_CLUSTER_SIZE, class_sizes * max_fraction)).astype(int)
    rank_in_class = np.arange(len(labels)) - np.repeat(class_sizes.cumsum() - class_sizes, class_sizes)
    return np.sort(sorted_indices[rank_in_class < np.repeat(quotas, class_sizes)])
