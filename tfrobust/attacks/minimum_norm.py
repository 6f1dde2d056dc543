"""The minimum-norm attack, which finds each image's L2 and L∞ radius with one of two methods.

The **boundary search** needs few gradients where the model is nearly linear. Each step estimates the nearest point of
the decision boundary from a moving average of the gradient, moves part of the way there, and rescales the perturbation
to where the latest gradient puts the boundary. It is similar to FAB (Croce and Hein 2020).

The **projected descent** handles high curvature. Adversarially trained models are flat near an image and steep further
out, so the gradient at the image is uninformative. Like DDN (Rony et al. 2019), it shrinks the norm bound while the
perturbation is adversarial and grows it otherwise. Unlike DDN, it starts beyond the boundary, in L∞, and the L2 descent
starts from that result.
"""

import dataclasses
import math
from typing import Self

import numpy as np

from tfrobust.attacks.context import AttackContext, GradientEvaluation, rank_classes
from tfrobust.attacks.linear import (
    NORMS,
    clip_to_pixel_range,
    compute_dot_products,
    compute_input_margin,
    compute_norms,
    normalize_rows,
    solve_linear_step,
)
from tfrobust.core.model import Model
from tfrobust.core.results import Table

_TARGET_COUNT = 3  # The boundary with the runner-up class is often not the nearest.
_MAX_CURVATURE = 0.85  # The boundary search fails where the gradient rotates by nearly 90 degrees.
_MIN_DECREASE_RATIO = 0.25  # Of the margin decrease that the gradients predict.
_MAX_LINEARIZATION_ERROR = 1.5
_FINAL_PROGRESS = 0.999

# The boundary search. Dictionaries are keyed by norm.
_OVERSHOOT = 0.002
_RADIUS_TOLERANCE = 0.01
_INITIAL_STEP_FRACTION = {2: 1.0, math.inf: 0.8}
_FINAL_STEP_FRACTION = 0.05
_SEARCH_MOMENTUM = {2: 0.4, math.inf: 0.6}
_SCALE_TOLERANCE = 0.15  # A step counts towards the step budget only if its `scale` is this close to 1.
_MAX_SEARCH_STEP_COUNT = 20
_MAX_VERIFICATION_COUNT = 8
_PIXEL_DISTANCE_PER_STEP = 0.003
_STEP_BUDGET_RANGE = (2, 8)

# The projected descent. Step sizes and the rates at which the norm bound changes are fractions of that bound.
_DESCENT_STEP_COUNT = {2: 40, math.inf: 20}
_INITIAL_STEP_SIZE = {2: 0.35, math.inf: 0.8}
_FINAL_STEP_SIZE = 0.02
_INITIAL_BOUND_RATE = {2: 0.15, math.inf: 0.1}
_FINAL_BOUND_RATE = 0.005
_DESCENT_MOMENTUM = 0.3
_MAX_INITIAL_BOUND = 0.4
_MAX_STREAK_LENGTH = 4  # The schedule pauses after this many consecutive steps without crossing the boundary.


@dataclasses.dataclass
class _SearchState:
    """The state of the attack on n images.

    Attributes:
        rows: Sorted indices `[n]` into the `AttackContext`.
        perturbation: The current perturbations, `[n,D]`.
        direction: The moving average of the normalized gradients, `[n,D]`.
        target: The target classes, `[n]`.
        estimated_radius: The norm at which the perturbation is expected to reach the boundary, `[n]`.
        margin_decrease: The decrease of the logit margin that the latest gradient predicts for `perturbation`, `[n]`.
        scale: The factor `[n]` that brought the latest step to the boundary. It is 1 for a linear model.
        curvature: The moving average `[n]` of 1 − cos(gradient, `direction`). It is 0 for a linear model.
    """

    rows: np.ndarray
    perturbation: np.ndarray
    direction: np.ndarray
    target: np.ndarray
    estimated_radius: np.ndarray
    margin_decrease: np.ndarray
    scale: np.ndarray
    curvature: np.ndarray

    @classmethod
    def from_gradient(
        cls, context: AttackContext, rows: np.ndarray, target: np.ndarray, evaluation: GradientEvaluation
    ) -> Self:
        """Starts at the nearest boundary point in L2, according to `evaluation` at the unperturbed images."""
        gradient = evaluation.gradient
        perturbation = solve_linear_step(context.images[rows], gradient, evaluation.margin + np.float32(1e-6), 2)
        return cls(
            rows=rows,
            perturbation=perturbation,
            direction=gradient,
            target=target,
            estimated_radius=compute_norms(perturbation, 2),
            margin_decrease=-compute_dot_products(gradient, perturbation) * evaluation.gradient_norm,
            scale=np.ones(len(rows), np.float32),
            curvature=np.full(len(rows), np.nan, np.float32),
        )

    def select(self, mask: np.ndarray) -> Self:
        """Returns a copy of the rows where `mask` is true."""
        return type(self)(*(values[mask] for values in vars(self).values()))

    def update(self, subset: Self) -> None:
        """Overwrites the rows of the images in `subset`."""
        indices = np.searchsorted(self.rows, subset.rows)
        for name, values in vars(self).items():
            values[indices] = getattr(subset, name)


def compute_input_margins(model: Model, images: np.ndarray, top_classes: np.ndarray | None = None) -> Table:
    """Computes the first-order estimates of the radii, with one gradient for each image.

    Args:
        model: The model to attack.
        images: float32 images `[N,H,W,C]`.
        top_classes: As in `search_radii`.

    Returns:
        The columns `margin_l2` and `margin_linf`, infinite where the gradient is zero.
    """
    return _build_margin_table(*_initialize_context(model, images, top_classes))


def search_radii(
    model: Model, images: np.ndarray, step_count: int | None = None, top_classes: np.ndarray | None = None
) -> Table:
    """Searches for min ‖δ‖ subject to argmax f(x + δ) ≠ argmax f(x) and 0 ≤ x + δ ≤ 1, in L2 and in L∞.

    The loss is the logit margin, so neither a saturated softmax nor a temperature affects the result. An image's
    result does not depend on the other images.

    Args:
        model: The model f.
        images: float32 images `[N,H,W,C]`.
        step_count: The number of gradient steps for each norm, after at most 6 gradients that select the target class.
            If None, each image is searched until convergence.
        top_classes: An estimate `[N,2]` of each image's two highest-scoring classes. It saves a forward pass where it
            is correct, and never changes the result.

    Returns:
        Columns `[N]`:

        - `radius_l2`, `radius_linf`: the smallest norms of an adversarial perturbation, or infinity.
        - `margin_l2`, `margin_linf`: as in `compute_input_margins`.
        - `predicted`: the predicted class.
        - `has_gradient`: whether the gradient at the image is nonzero.
        - `contradicted`: whether the first step decreased the logit margin far less than the gradients predict.
        - `nonlinear`: whether the gradient is zero or contradicted, the image needed the projected descent, or the L∞
          radius and input margin differ by more than a factor of 1.5.
        - `gradients`: the number of gradient evaluations.

    References:
        Croce and Hein, "Minimally Distorted Adversarial Examples with a Fast Adaptive Boundary Attack", 2020.
        Rony et al., "Decoupling Direction and Norm for Efficient Gradient-Based L2 Adversarial Attacks and
        Defenses", 2019.
    """
    context, evaluation = _initialize_context(model, images, top_classes)
    table = _build_margin_table(context, evaluation)
    ranked_classes = rank_classes(context.scores, 1 + _TARGET_COUNT)
    has_gradient = compute_norms(evaluation.gradient, 2) > 0
    state = _SearchState.from_gradient(context, np.arange(len(images)), ranked_classes[:, 1], evaluation)
    state = state.select(has_gradient)
    table["contradicted"] = np.zeros(len(images), bool)
    table["contradicted"][has_gradient] = _take_first_step(context, state)

    needs_descent = state.curvature > _MAX_CURVATURE
    if not needs_descent.all():
        subset = state.select(~needs_descent)
        _select_targets(context, subset, ranked_classes)
        has_converged = _search_boundary(context, subset, step_count)
        state.update(subset)
        if step_count is None:
            needs_descent[~needs_descent] = ~has_converged
    if needs_descent.any():
        _run_descent(context, state.select(needs_descent), step_count)
    table |= context.to_table()
    smaller, larger = np.sort([table["radius_linf"], table["margin_linf"]], axis=0)
    table["nonlinear"] = table["contradicted"] | ~has_gradient | (larger > _MAX_LINEARIZATION_ERROR * smaller)
    table["nonlinear"][has_gradient] |= needs_descent
    return table | {"predicted": context.predicted_classes, "has_gradient": has_gradient}


def _initialize_context(
    model: Model, images: np.ndarray, top_classes: np.ndarray | None
) -> tuple[AttackContext, GradientEvaluation]:
    """Returns the context, and the gradient evaluation at `images` with the runner-up class as the target."""
    if top_classes is None:
        top_classes = rank_classes(model.compute_class_scores(images), 2)
    scores, gradient = model.compute_margin_gradient(images, *top_classes.T)
    actual_classes = rank_classes(scores, 2)
    if (is_mismatch := (actual_classes != top_classes).any(axis=1)).any():
        gradient[is_mismatch] = model.compute_margin_gradient(images[is_mismatch], *actual_classes[is_mismatch].T)[1]
    context = AttackContext(model, images, scores)
    return context, context.record_gradient(np.arange(len(images)), actual_classes[:, 1], scores, gradient)


def _build_margin_table(context: AttackContext, evaluation: GradientEvaluation) -> Table:
    return {
        f"margin_{name}": compute_input_margin(context.images, evaluation.margin, evaluation.gradient, norm)
        for name, norm in NORMS.items()
    }


def _anneal(initial: float, final: float, progress: np.ndarray) -> np.ndarray:
    """Returns the cosine schedule from `initial` to `final`, at `progress` from 0 to 1."""
    return final + (initial - final) * ((1 + np.cos(np.pi * progress)) / 2)


def _take_first_step(context: AttackContext, state: _SearchState) -> np.ndarray:
    """Advances `state`. Returns whether the margin decreased far less than the gradients at both ends predict."""
    if not len(state.rows):
        return np.zeros(0, bool)
    perturbation = state.perturbation
    initial_prediction = state.margin_decrease
    scores = context.scores[state.rows]
    initial_margin = scores.max(axis=1) - scores[np.arange(len(scores)), state.target]
    evaluation = _take_boundary_step(context, state, 2, np.ones(len(state.rows)))
    final_prediction = -compute_dot_products(evaluation.gradient, perturbation) * evaluation.gradient_norm
    predicted_decrease = np.minimum(initial_prediction, final_prediction)
    actual_decrease = initial_margin - evaluation.margin * evaluation.gradient_norm
    return (predicted_decrease > 0) & (actual_decrease < _MIN_DECREASE_RATIO * predicted_decrease)


def _select_targets(context: AttackContext, state: _SearchState, ranked_classes: np.ndarray) -> None:
    """Switches `state` to another of `ranked_classes` where that has a smaller estimated radius after one step.

    A class is tried if its logit margin is under 1.4 times the runner-up's, or up to 2 times for a distant boundary.
    """
    margins = context.scores.max(axis=1, keepdims=True) - np.take_along_axis(context.scores, ranked_classes, axis=1)
    max_margins = margins[state.rows, 1] * (1.2 + 0.1 * _compute_step_budget(context, state))
    for rank in range(2, ranked_classes.shape[1]):
        is_candidate = (margins[state.rows, rank] < max_margins) & (state.target != ranked_classes[state.rows, rank])
        if not len(rows := state.rows[is_candidate]):
            continue
        target = ranked_classes[rows, rank]
        evaluation = context.evaluate_gradient(rows, np.zeros_like(context.images[rows]), target)
        candidate = _SearchState.from_gradient(context, rows, target, evaluation)
        max_radius = (state.estimated_radius * (1 + state.curvature))[is_candidate]
        candidate = candidate.select((candidate.estimated_radius < max_radius) & (candidate.estimated_radius > 0))
        _take_first_step(context, candidate)
        current_radius = state.estimated_radius[np.searchsorted(state.rows, candidate.rows)]
        state.update(candidate.select(candidate.estimated_radius < current_radius))


def _search_boundary(context: AttackContext, state: _SearchState, step_count: int | None) -> np.ndarray:
    """Runs the boundary search in L2, and from its result in L∞. Returns whether both converged."""
    has_converged = _refine_perturbation(context, state, 2, step_count)
    _verify_perturbation(context, state, 2)
    state.perturbation = _estimate_nearest_point(context.images[state.rows], state, math.inf)
    has_converged &= _refine_perturbation(context, state, math.inf, step_count)
    _verify_perturbation(context, state, math.inf)
    return has_converged & np.isfinite(context.radii[2][state.rows])


def _estimate_nearest_point(images: np.ndarray, state: _SearchState, norm: float) -> np.ndarray:
    """Returns the smallest perturbation with the same projection onto `-state.direction` as `state.perturbation`.

    Where that projection is not positive, `state.perturbation` is returned.
    """
    projection = -compute_dot_products(state.direction, state.perturbation)
    perturbation = solve_linear_step(images, state.direction, np.maximum(projection, 0), norm)
    perturbation[projection <= 0] = state.perturbation[projection <= 0]
    return perturbation


def _take_boundary_step(
    context: AttackContext, state: _SearchState, norm: float, step_fraction: np.ndarray
) -> GradientEvaluation:
    """Moves `state` by `step_fraction` towards the nearest boundary point. Returns the evaluation before the step."""
    images = context.images[state.rows]
    evaluation = context.evaluate_gradient(state.rows, state.perturbation, state.target)
    gradient = evaluation.gradient
    cosine = compute_dot_products(gradient, state.direction) / np.maximum(compute_norms(state.direction, 2), 1e-20)
    state.curvature = np.where(np.isnan(state.curvature), 1 - cosine, (state.curvature + (1 - cosine)) / 2).clip(0)
    state.direction = _SEARCH_MOMENTUM[norm] * state.direction + (1 - _SEARCH_MOMENTUM[norm]) * gradient

    step = _estimate_nearest_point(images, state, norm) - state.perturbation
    perturbation = state.perturbation + step_fraction.astype(np.float32)[:, None] * step
    decrease = np.maximum(-compute_dot_products(gradient, perturbation), 1e-20)
    required_decrease = evaluation.margin - compute_dot_products(gradient, state.perturbation)
    state.scale = (required_decrease / decrease * (1 + _OVERSHOOT)).clip(0.3, 2)
    state.estimated_radius = compute_norms(perturbation, norm) * state.scale
    state.margin_decrease = decrease * state.scale * evaluation.gradient_norm
    state.perturbation = clip_to_pixel_range(images, state.scale[:, None] * perturbation)
    state.target = evaluation.best_target
    return evaluation


def _compute_step_budget(context: AttackContext, state: _SearchState) -> np.ndarray:
    """Returns the maximum number of steps to schedule. Curvature matters more the further each pixel has to move."""
    pixel_distance = state.estimated_radius / math.sqrt(context.images.shape[1])
    return (pixel_distance / _PIXEL_DISTANCE_PER_STEP).clip(*_STEP_BUDGET_RANGE)


def _refine_perturbation(
    context: AttackContext, state: _SearchState, norm: float, step_count: int | None
) -> np.ndarray:
    """Takes `step_count` boundary steps of decreasing size or, for None, a number that grows with the curvature.

    Returns:
        Whether each image's schedule completed within the step limit.
    """
    progress = np.zeros(len(state.rows))
    step_budget = _compute_step_budget(context, state)
    for _ in range(step_count or _MAX_SEARCH_STEP_COUNT):
        if not (is_active := progress < _FINAL_PROGRESS).any():
            break
        active = state if is_active.all() else state.select(is_active)
        step_fraction = _anneal(_INITIAL_STEP_FRACTION[norm], _FINAL_STEP_FRACTION, progress[is_active])
        _take_boundary_step(context, active, norm, step_fraction)
        schedule_length = ((4 + step_budget[is_active] ** 2) * active.curvature).clip(1, step_budget[is_active])
        is_near_boundary = np.abs(active.scale - 1) < _SCALE_TOLERANCE
        progress[is_active] += 1 / step_count if step_count else is_near_boundary / schedule_length
        if active is not state:
            state.update(active)
    return progress >= _FINAL_PROGRESS


def _verify_perturbation(context: AttackContext, state: _SearchState, norm: float) -> None:
    """Rescales `state.perturbation` until it is just adversarial, unless an equally small radius is already known."""
    norms = compute_norms(state.perturbation, norm)
    scales = np.ones(len(state.rows), np.float32)
    for attempt in range(_MAX_VERIFICATION_COUNT):
        can_improve = norms * scales < context.radii[norm][state.rows] * (1 - _RADIUS_TOLERANCE)
        if not len(indices := np.flatnonzero((norms > 0) & can_improve)):
            break
        rows = state.rows[indices]
        scale = scales[indices]
        perturbation = clip_to_pixel_range(context.images[rows], scale[:, None] * state.perturbation[indices])
        is_adversarial, margin = context.evaluate(rows, perturbation)
        residual = margin / np.maximum(state.margin_decrease[indices].astype(np.float64), 1e-30)
        step = np.where(is_adversarial, 0.8 * residual + _OVERSHOOT, (1.2 * residual + _OVERSHOOT) * 2**attempt)
        scales[indices] = np.clip(scale + step, 0.7 * scale, 2 * scale)


def _run_descent(context: AttackContext, state: _SearchState, step_count: int | None) -> None:
    """Runs the projected descent in L∞ and then in L2, for `step_count` steps each or, for None, until convergence."""
    bound = np.minimum(context.radii[math.inf][state.rows], 2 * compute_norms(state.perturbation, math.inf))
    bound = np.minimum(bound, _MAX_INITIAL_BOUND).astype(np.float32)
    state.perturbation = clip_to_pixel_range(context.images[state.rows], bound[:, None] * np.sign(state.perturbation))
    for norm in (math.inf, 2):
        _minimize_norm(context, state, norm, step_count)


def _minimize_norm(context: AttackContext, state: _SearchState, norm: float, step_count: int | None) -> None:
    """Runs the projected descent in one `norm`."""
    bounds = compute_norms(state.perturbation, norm)
    progress = np.zeros(len(state.rows), np.float32)
    streak_lengths = np.zeros(len(state.rows), int)
    was_adversarial = np.zeros(len(state.rows), bool)
    state.direction[:] = 0
    for _ in range(step_count or 2 * _DESCENT_STEP_COUNT[norm]):
        if not len(active := np.flatnonzero(progress < _FINAL_PROGRESS)):
            break
        images = context.images[state.rows[active]]
        perturbation = state.perturbation[active]
        evaluation = context.evaluate_gradient(state.rows[active], perturbation, state.target[active])
        has_slack = np.abs(images + perturbation - (evaluation.gradient < 0)) > 1e-6
        gradient = normalize_rows(evaluation.gradient * has_slack)
        direction = _DESCENT_MOMENTUM * state.direction[active] + (1 - _DESCENT_MOMENTUM) * gradient

        rate = _anneal(_INITIAL_BOUND_RATE[norm], _FINAL_BOUND_RATE, progress[active])
        factor = np.where(evaluation.is_adversarial, 1 - rate, 1 + rate)
        bounds[active] = np.minimum(bounds[active] * factor, math.sqrt(images.shape[1]))
        step_size = bounds[active] * _anneal(_INITIAL_STEP_SIZE[norm], _FINAL_STEP_SIZE, progress[active])
        perturbation -= step_size[:, None] * (normalize_rows(direction) if norm == 2 else np.sign(direction))
        state.perturbation[active] = _project_to_bound(images, perturbation, bounds[active], norm)
        state.direction[active] = direction
        state.target[active] = evaluation.best_target

        has_crossed = evaluation.is_adversarial != was_adversarial[active]
        streak_lengths[active] = np.where(has_crossed, 1, streak_lengths[active] + 1)
        was_adversarial[active] = evaluation.is_adversarial
        is_near_boundary = streak_lengths[active] <= _MAX_STREAK_LENGTH
        progress[active] += 1 / step_count if step_count else is_near_boundary / _DESCENT_STEP_COUNT[norm]


def _project_to_bound(images: np.ndarray, perturbation: np.ndarray, bounds: np.ndarray, norm: float) -> np.ndarray:
    """Projects `perturbation` onto the L∞ ball or the L2 sphere of radius `bounds`, and into the pixel range."""
    if norm == math.inf:
        return clip_to_pixel_range(images, perturbation.clip(-bounds[:, None], bounds[:, None]))
    perturbation = clip_to_pixel_range(images, perturbation)
    scale = bounds / np.maximum(compute_norms(perturbation, 2), 1e-20)
    return clip_to_pixel_range(images, perturbation * scale[:, None])
