"""Gradient-free attacks that bisect one path from each image."""

from collections.abc import Callable

import numpy as np

from tfrobust.attacks.context import is_adversarial
from tfrobust.attacks.linear import NORMS, compute_norms
from tfrobust.core.model import Model
from tfrobust.core.results import Table

# Maps row indices `[n]` and a fraction of each row's path `[n]` to a value for each row.
PathFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]

_MIN_LOG2_FRACTION = -8.0
_BISECTION_COUNT = 7


def bisect_paths(is_adversarial_at: PathFunction, path_count: int) -> np.ndarray:
    """Finds the smallest adversarial fraction of each path, to within 4.4%.

    Evaluates the end of the path, and then bisects the logarithm of the fraction between 1/256 and 1.

    Args:
        is_adversarial_at: Returns whether each of the given points is adversarial.
        path_count: The number of paths.

    Returns:
        The fractions `[path_count]`, infinite where the end of the path is not adversarial.

    Examples:
        >>> bisect_paths(lambda rows, fractions: fractions >= np.array([0.25, 2.0])[rows], 2).tolist()
        [0.25, inf]
    """
    rows = np.flatnonzero(is_adversarial_at(np.arange(path_count), np.ones(path_count, np.float32)))
    low = np.full(len(rows), _MIN_LOG2_FRACTION, np.float32)
    high = np.zeros(len(rows), np.float32)
    for _ in range(_BISECTION_COUNT if len(rows) else 0):
        middle = (low + high) / 2
        mask = is_adversarial_at(rows, np.exp2(middle))
        low = np.where(mask, low, middle)
        high = np.where(mask, middle, high)
    fractions = np.full(path_count, np.inf)
    fractions[rows] = np.exp2(high)
    return fractions


def search_paths(model: Model, images: np.ndarray, predicted_classes: np.ndarray, interpolate: PathFunction) -> Table:
    """Searches one path from each image for the nearest adversarial example.

    Args:
        model: The model to attack.
        images: The starts of the paths, `[N,H,W,C]`.
        predicted_classes: The model's predictions `[N]` for `images`.
        interpolate: Returns the images `[n,H,W,C]` at the given points.

    Returns:
        The columns `fraction`, `radius_l2` and `radius_linf`, infinite where the end of the path is not adversarial.
    """

    def is_adversarial_at(rows: np.ndarray, fractions: np.ndarray) -> np.ndarray:
        return is_adversarial(model.compute_class_scores(interpolate(rows, fractions)), predicted_classes[rows])

    fractions = bisect_paths(is_adversarial_at, len(images))
    perturbed = interpolate(np.arange(len(images)), np.minimum(fractions, 1).astype(np.float32))
    perturbation = (perturbed - images).reshape(len(images), -1)
    return {"fraction": fractions} | {
        f"radius_{name}": np.where(fractions <= 1, compute_norms(perturbation, norm), np.inf)
        for name, norm in NORMS.items()
    }


def search_segments(model: Model, images: np.ndarray, endpoints: np.ndarray, endpoint_classes: np.ndarray) -> Table:
    """Searches the line segment from each image to an image of another class, which must cross a decision boundary.

    Args:
        model: The model to attack.
        images: The starts of the segments, `[N,H,W,C]`.
        endpoints: Candidate ends `[M,H,W,C]`. Each image uses the first whose predicted class differs from its own.
        endpoint_classes: The model's predictions `[M]` for `endpoints`.

    Returns:
        The columns of `search_paths`.
    """
    predicted_classes = model.compute_class_scores(images).argmax(axis=1)
    directions = endpoints[(endpoint_classes != predicted_classes[:, None]).argmax(axis=1)] - images

    def interpolate(rows: np.ndarray, fractions: np.ndarray) -> np.ndarray:
        return images[rows] + fractions[:, None, None, None] * directions[rows]

    return search_paths(model, images, predicted_classes, interpolate)
