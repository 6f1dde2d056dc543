"""Norms, projections, and distances to the decision boundary of a linear model. Images are flattened to `[N,D]`."""

import math

import numpy as np

NORMS = {"l2": 2.0, "linf": math.inf}
_CHUNK_VALUE_COUNT = 2**17  # Fits in the CPU cache.
_MAX_NEWTON_STEP_COUNT = 8
_NEWTON_TOLERANCE = 5e-3


def compute_dot_products(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the inner products `[N]` of the corresponding rows of `first` and `second`, both `[N,D]`."""
    return (first[:, None] @ second[:, :, None])[:, 0, 0]


def compute_norms(vectors: np.ndarray, norm: float) -> np.ndarray:
    """Returns the norms `[N]` of `vectors` `[N,D]`, where `norm` is 2 or `math.inf`."""
    if norm == 2:
        return np.sqrt(compute_dot_products(vectors, vectors))
    return np.maximum(vectors.max(axis=1), -vectors.min(axis=1))


def normalize_rows(vectors: np.ndarray) -> np.ndarray:
    """Returns `vectors` `[N,D]` scaled to an L2 norm of 1. A row of zeros stays zero."""
    return vectors / np.maximum(compute_norms(vectors, 2), 1e-20)[:, None]


def clip_to_pixel_range(images: np.ndarray, perturbation: np.ndarray) -> np.ndarray:
    """Returns `perturbation` `[N,D]`, clipped so that `images + perturbation` is in [0, 1]."""
    perturbed = images + perturbation
    return np.subtract(perturbed.clip(0, 1, out=perturbed), images, out=perturbed)


def _compute_slack(images: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """Returns the distance from each pixel of `images` to its bound in the direction of `-gradient`."""
    slack = images - (gradient < 0)
    return np.abs(slack, out=slack)


def compute_input_margin(images: np.ndarray, margin: np.ndarray, gradient: np.ndarray, norm: float) -> np.ndarray:
    """Computes the first-order estimate of the radius: margin / ‖gradient‖, in the dual norm.

    Pixels that cannot move against the gradient, because they are at a bound, are excluded from the norm.

    Args:
        images: Flattened images `[N,D]`.
        margin: Logit margins `[N]`.
        gradient: Gradients `[N,D]` of `margin` with respect to `images`.
        norm: The norm of the radius: 2 or `math.inf`.

    Returns:
        The input margins `[N]`, infinite where the gradient is zero.

    Examples:
        >>> images, gradient = np.array([[0.5, 0.5, 0.0]]), np.array([[3.0, -4.0, 9.0]])
        >>> compute_input_margin(images, np.array([10.0]), gradient, 2).tolist()
        [2.0]

    References:
        Elsayed et al., "Large Margin Deep Networks for Classification", 2018.
    """
    magnitude = np.abs(gradient) * (_compute_slack(images, gradient) > 0)
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        dual_norm = compute_norms(magnitude, 2) if norm == 2 else magnitude.sum(axis=1)
        return np.nan_to_num(margin / dual_norm, nan=np.inf, posinf=np.inf)


def solve_linear_step(images: np.ndarray, gradient: np.ndarray, margin: np.ndarray, norm: float) -> np.ndarray:
    """Solves min ‖δ‖ subject to gradient · δ = −margin and 0 ≤ images + δ ≤ 1.

    The solution has |δ| = min(t · d, slack) for a scalar t, where d is |gradient| in L2 and 1 in L∞. The margin
    decrease is concave in t, so Newton's method converges from below.

    Args:
        images: Flattened images `[N,D]`.
        gradient: Gradients `[N,D]` of a linear function.
        margin: The required decrease `[N]` of that function, met to within 0.5% where it is feasible.
        norm: The norm to minimize: 2 or `math.inf`.

    Returns:
        The perturbations δ, `[N,D]`.

    Examples:
        >>> solve_linear_step(np.array([[0.5, 0.125]]), np.array([[1.0, 1.0]]), np.array([0.5]), math.inf).tolist()
        [[-0.375, -0.125]]
    """
    chunk_size = max(1, _CHUNK_VALUE_COUNT // images.shape[1])
    if len(images) > chunk_size:
        chunks = [slice(start, start + chunk_size) for start in range(0, len(images), chunk_size)]
        return np.concatenate([solve_linear_step(images[rows], gradient[rows], margin[rows], norm) for rows in chunks])
    magnitude = np.abs(gradient)
    slack = _compute_slack(images, gradient)
    direction = magnitude if norm == 2 else np.sign(magnitude)
    pixel_slopes = magnitude * direction
    step = np.zeros_like(images)
    scale = np.zeros(len(images), np.float32)
    for _ in range(_MAX_NEWTON_STEP_COUNT):
        residual = margin - compute_dot_products(magnitude, step)
        if not (is_active := residual > _NEWTON_TOLERANCE * margin).any():
            break
        slope = np.einsum("ij,ij->i", pixel_slopes, step < slack)
        scale += np.where(is_active & (slope > 1e-20), residual, 0) / np.maximum(slope, 1e-20)
        np.minimum(np.multiply(scale[:, None], direction, out=step), slack, out=step)
    return np.negative(np.copysign(step, gradient, out=step), out=step)
