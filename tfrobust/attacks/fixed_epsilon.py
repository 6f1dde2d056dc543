"""The fixed-ε attack: targeted projected gradient descent in L∞, on images that survived the minimum-norm attack.

A minimum-norm attack follows one target class to one local optimum, so alone it overstates the robust accuracy. This
attack tries several targets and random restarts. It drops each (image, target) pair as soon as its logit margin is too
large for further runs to remove, so most gradients are spent on the few images that may still flip.
"""

import math
from collections.abc import Sequence

import numpy as np

from tfrobust.attacks.context import AttackContext, rank_classes
from tfrobust.core.model import Model
from tfrobust.core.results import Table

_TARGET_COUNT = 9
_MOMENTUM = 0.3
_REFINEMENT_STEP_COUNT = 10
_RESTART_STEP_COUNT = 25
_REFINED_TARGET_COUNT = 2
# A pair is refined, or restarted, if its remaining margin is under this fraction of its margin decrease so far.
_REFINEMENT_TOLERANCE = 0.2
_RESTART_TOLERANCE = 0.05
_NONLINEAR_RESTART_TOLERANCE = 0.25
# A pair is restarted again if its remaining margin is under this multiple of the deviation between restarts.
_DEVIATION_MULTIPLE = 4.0
# An image's restart limit is this multiple of its deviation divided by its clean margin, within the range.
_RESTARTS_PER_DEVIATION = 300
_RESTART_COUNT_RANGE = (5, 30)
_MAX_GRADIENT_COUNT = 2500
_CHUNK_VALUE_COUNT = 2**22


def attack_at_epsilon(
    model: Model,
    images: np.ndarray,
    epsilon: float,
    generators: Sequence[np.random.Generator],
    *,
    is_nonlinear: bool,
) -> Table:
    """Searches for a δ with ‖δ‖∞ ≤ ε and 0 ≤ x + δ ≤ 1 that changes the predicted class of each image x.

    A run of T steps minimizes the logit margin m = f(x + δ)[predicted] − f(x + δ)[target]:

        v ← 0.3·v + ∇m / ‖∇m‖₂
        δ ← clip(δ − ε·(1 + cos(π·t/T))·sign(v))

    Each of the 9 highest-scoring other classes gets a run of one step from δ = 0. The promising ones get a run of 10
    steps from δ = 0, and then runs of 25 steps from random vertices of the ε-ball. An image's result does not
    depend on the other images.

    Args:
        model: The model f.
        images: float32 images `[N,H,W,C]`.
        epsilon: The bound ε.
        generators: A random number generator for each image.
        is_nonlinear: Whether the gradients at the images are known to be uninformative. If so, every target gets the
            10 steps, and every image at least one random restart.

    Returns:
        The columns `radius_l2` and `radius_linf`, which are the norms of an adversarial δ or infinity, and `gradients`,
        the number of gradient evaluations.

    References:
        Croce and Hein, "Reliable Evaluation of Adversarial Robustness with an Ensemble of Diverse Parameter-Free
        Attacks", 2020.
    """
    context = AttackContext(model, images, model.compute_class_scores(images))
    targets = rank_classes(context.scores, 1 + _TARGET_COUNT)[:, 1:]
    clean_margins = context.scores.max(axis=1, keepdims=True) - np.take_along_axis(context.scores, targets, axis=1)
    min_margins = clean_margins.astype(np.float64)
    # Rounded down, so that the norm of a float32 perturbation never exceeds `epsilon`.
    bound = np.float32(epsilon) if float(np.float32(epsilon)) <= epsilon else np.nextafter(np.float32(epsilon), 0)
    chunk_size = max(1, _CHUNK_VALUE_COUNT // context.images.shape[1])

    def attack_pairs(mask: np.ndarray, step_count: int, *, is_restart: bool = False) -> np.ndarray:
        """Runs the pairs in `mask` `[N,T]`, and returns each result minus the pair's previous minimum, or NaN."""
        is_active = np.isinf(context.radii[math.inf]) & (context.gradient_counts < _MAX_GRADIENT_COUNT)
        pairs = np.argwhere(mask & is_active[:, None])
        differences = np.full(mask.shape, np.nan)
        for start in range(0, len(pairs), chunk_size):
            rows, columns = pairs[start : start + chunk_size].T
            perturbation = np.zeros_like(context.images[rows])
            for index, row in enumerate(rows if is_restart else ()):
                perturbation[index] = 2 * generators[row].integers(2, size=perturbation.shape[1], dtype=np.int8) - 1
            margins = _minimize_margin(context, rows, targets[rows, columns], perturbation, bound, step_count)
            differences[rows, columns] = margins - min_margins[rows, columns]
            min_margins[rows, columns] = np.minimum(min_margins[rows, columns], margins)
        return differences

    def is_within(tolerance: float) -> np.ndarray:
        return min_margins < tolerance * (clean_margins - min_margins)

    def is_among_best(count: int) -> np.ndarray:
        return min_margins.argsort(axis=1, kind="stable").argsort(axis=1) < count

    all_pairs = np.ones(targets.shape, bool)
    attack_pairs(all_pairs, 1)
    if is_nonlinear:
        attack_pairs(all_pairs, _REFINEMENT_STEP_COUNT)
        mask = is_among_best(1) | is_within(_NONLINEAR_RESTART_TOLERANCE)
    else:
        attack_pairs(is_among_best(_REFINED_TARGET_COUNT) | is_within(_REFINEMENT_TOLERANCE), _REFINEMENT_STEP_COUNT)
        mask = is_within(_RESTART_TOLERANCE)

    squared_sums = np.zeros(len(images))
    run_counts = np.zeros(len(images))
    for restart_count in range(1, _RESTART_COUNT_RANGE[1] + 1):
        differences = attack_pairs(mask, _RESTART_STEP_COUNT, is_restart=True)
        squared_sums += np.nansum(np.square(differences), axis=1)
        run_counts += np.isfinite(differences).sum(axis=1)
        deviations = np.sqrt(squared_sums / np.maximum(run_counts, 1))
        limits = _RESTARTS_PER_DEVIATION * deviations / np.maximum(clean_margins[:, 0], 1e-30)
        remaining_fractions = (1 - restart_count / limits.clip(*_RESTART_COUNT_RANGE)).clip(0)
        mask = min_margins < (_DEVIATION_MULTIPLE * deviations * remaining_fractions)[:, None]
    return context.to_table()


def _minimize_margin(
    context: AttackContext,
    rows: np.ndarray,
    targets: np.ndarray,
    perturbation: np.ndarray,
    bound: np.float32,
    step_count: int,
) -> np.ndarray:
    """Runs `step_count` steps from `perturbation`, and returns each run's lowest margin. A run stops on success."""
    low = np.maximum(-context.images[rows], -bound)
    high = np.minimum(1 - context.images[rows], bound)
    perturbation = perturbation.clip(low, high)
    velocity = np.zeros_like(perturbation)
    min_margins = np.full(len(rows), np.inf)
    active = np.arange(len(rows))
    for step in range(step_count):
        evaluation = context.evaluate_gradient(rows[active], perturbation, targets[active])
        min_margins[active] = np.minimum(min_margins[active], evaluation.margin * evaluation.gradient_norm)
        velocity *= _MOMENTUM
        velocity += evaluation.gradient
        perturbation -= bound * (1 + math.cos(math.pi * step / step_count)) * np.sign(velocity)
        np.minimum(np.maximum(perturbation, low, out=perturbation), high, out=perturbation)
        if evaluation.is_adversarial.all():
            return min_margins
        if evaluation.is_adversarial.any():
            arrays = (active, perturbation, velocity, low, high)
            active, perturbation, velocity, low, high = (array[~evaluation.is_adversarial] for array in arrays)
    _, margins = context.evaluate(rows[active], perturbation, targets[active])
    min_margins[active] = np.minimum(min_margins[active], margins)
    return min_margins
