"""`AttackContext`: evaluates a model on perturbed images, and records the smallest adversarial perturbations."""

from typing import NamedTuple

import numpy as np

from tfrobust.attacks.linear import NORMS, compute_norms
from tfrobust.core.model import Model
from tfrobust.core.results import Table


def rank_classes(scores: np.ndarray, count: int) -> np.ndarray:
    """Returns the `count` classes `[N,count]` with the highest `scores` `[N,K]`, in descending order of score.

    Examples:
        >>> rank_classes(np.array([[1.0, 5.0, 3.0]]), 2).tolist()
        [[1, 2]]
    """
    return np.argsort(-scores, axis=1, kind="stable")[:, :count]


def is_adversarial(scores: np.ndarray, predicted_classes: np.ndarray) -> np.ndarray:
    """Returns whether each row of `scores` `[N,K]` is finite and has an argmax other than `predicted_classes` `[N]`."""
    return (scores.argmax(axis=1) != predicted_classes) & np.isfinite(scores).all(axis=1)


class GradientEvaluation(NamedTuple):
    """The logit margin, score[predicted class] − score[target class], and its gradient at n perturbed images.

    Both are divided by the gradient's norm, so that they do not depend on the scale of the logits.

    Attributes:
        is_adversarial: Whether the perturbation changed the predicted class, `[n]`.
        best_target: The highest-scoring class other than the unperturbed image's predicted class, `[n]`.
        margin: The logit margin divided by `gradient_norm`, `[n]`.
        gradient: The gradient divided by `gradient_norm`, `[n,D]`.
        gradient_norm: The L2 norm of the gradient, or 1 where the gradient is zero, `[n]`.
    """

    is_adversarial: np.ndarray
    best_target: np.ndarray
    margin: np.ndarray
    gradient: np.ndarray
    gradient_norm: np.ndarray


class AttackContext:
    """A model and a batch of images under attack.

    Gradient-based attacks call the model only through this class, so every recorded radius is the norm of a
    perturbation that was evaluated and found adversarial. The argument `rows` of its methods may repeat an index.

    Attributes:
        images: The flattened images, `[N,D]`.
        scores: Their class scores, `[N,K]`.
        predicted_classes: The argmax of `scores`, `[N]`.
        radii: For each norm, the smallest norm `[N]` of an adversarial perturbation so far, or infinity.
        gradient_counts: The number of gradient evaluations of each image, `[N]`.
    """

    def __init__(self, model: Model, images: np.ndarray, scores: np.ndarray) -> None:
        """Initializes the context for `images` `[N,H,W,C]`, whose class scores under `model` are `scores`."""
        self._model = model
        self._image_shape = images.shape[1:]
        self.images = images.reshape(len(images), -1)
        self.scores = scores
        self.predicted_classes = rank_classes(scores, 1)[:, 0]
        self.radii = {norm: np.full(len(images), np.inf) for norm in NORMS.values()}
        self.gradient_counts = np.zeros(len(images), int)

    def evaluate(
        self, rows: np.ndarray, perturbation: np.ndarray, target: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Runs a forward pass on perturbed images.

        Args:
            rows: Indices `[n]` into `images`.
            perturbation: Perturbations `[n,D]` that keep those images in the pixel range.
            target: Target classes `[n]`. The default is the highest-scoring other class.

        Returns:
            Whether each perturbation is adversarial, and the logit margin over `target`.
        """
        scores = self._model.compute_class_scores(self._perturb(rows, perturbation))
        margin = self._compute_margin(rows, scores, self._find_best_target(rows, scores) if target is None else target)
        return self._update_radii(rows, perturbation, scores), margin

    def evaluate_gradient(self, rows: np.ndarray, perturbation: np.ndarray, target: np.ndarray) -> GradientEvaluation:
        """Evaluates the logit margin and its gradient on perturbed images.

        Args:
            rows: Indices `[n]` into `images`.
            perturbation: Perturbations `[n,D]` that keep those images in the pixel range.
            target: Target classes `[n]`.

        Returns:
            The normalized margins and gradients.
        """
        images = self._perturb(rows, perturbation)
        scores, gradient = self._model.compute_margin_gradient(images, self.predicted_classes[rows], target)
        self._update_radii(rows, perturbation, scores)
        return self.record_gradient(rows, target, scores, gradient)

    def record_gradient(
        self, rows: np.ndarray, target: np.ndarray, scores: np.ndarray, gradient: np.ndarray
    ) -> GradientEvaluation:
        """Counts and normalizes a result of `Model.margin_gradient`. Non-finite gradient entries become 0.

        Args:
            rows: Indices `[n]` into `images`.
            target: The target classes `[n]` of that call.
            scores: The class scores `[n,K]` that it returned.
            gradient: The gradients `[n,H,W,C]` that it returned.

        Returns:
            The normalized margins and gradients.
        """
        np.add.at(self.gradient_counts, rows, 1)
        gradient = gradient.reshape(len(rows), -1)
        with np.errstate(over="ignore", invalid="ignore"):
            if not np.isfinite(gradient_norm := compute_norms(gradient, 2)).all():
                gradient = np.nan_to_num(gradient, posinf=0, neginf=0)
                gradient_norm = compute_norms(gradient.astype(np.float64), 2).astype(np.float32)
            gradient_norm = np.where(gradient_norm > 0, gradient_norm, 1)
            margin = (self._compute_margin(rows, scores, target) / gradient_norm).clip(-1e9, 1e9).astype(np.float32)
        return GradientEvaluation(
            is_adversarial=is_adversarial(scores, self.predicted_classes[rows]),
            best_target=self._find_best_target(rows, scores),
            margin=margin,
            gradient=gradient / gradient_norm[:, None],
            gradient_norm=gradient_norm,
        )

    def to_table(self) -> Table:
        """Returns `radii` as the columns `radius_l2` and `radius_linf`, and `gradient_counts` as `gradients`."""
        radii = {f"radius_{name}": self.radii[norm] for name, norm in NORMS.items()}
        return radii | {"gradients": self.gradient_counts}

    def _perturb(self, rows: np.ndarray, perturbation: np.ndarray) -> np.ndarray:
        return (self.images[rows] + perturbation).reshape(-1, *self._image_shape)

    def _update_radii(self, rows: np.ndarray, perturbation: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Lowers `radii` where `scores` show that `perturbation` is adversarial, and returns that mask."""
        if (mask := is_adversarial(scores, self.predicted_classes[rows])).any():
            for norm, radii in self.radii.items():
                np.minimum.at(radii, rows[mask], compute_norms(perturbation, norm)[mask])
        return mask

    def _find_best_target(self, rows: np.ndarray, scores: np.ndarray) -> np.ndarray:
        is_predicted = np.arange(scores.shape[1]) == self.predicted_classes[rows, None]
        return np.where(is_predicted, -np.inf, scores).argmax(axis=1)

    def _compute_margin(self, rows: np.ndarray, scores: np.ndarray, target: np.ndarray) -> np.ndarray:
        indices = np.arange(len(rows))
        with np.errstate(invalid="ignore"):
            margin = scores[indices, self.predicted_classes[rows]] - scores[indices, target]
            return np.nan_to_num(margin, posinf=0, neginf=0)
