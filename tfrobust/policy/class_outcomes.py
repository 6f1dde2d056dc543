"""Per-class outcomes of a policy, which an overall guarantee can hide."""

from collections.abc import Sequence

import numpy as np
from scipy import special

from tfrobust.core.export_record import ClassCounts
from tfrobust.core.policy import UNREACHABLE_THRESHOLD, Policy
from tfrobust.core.results import ValidityIssue
from tfrobust.policy.scores import DecisionScores
from tfrobust.policy.thresholds import ALPHA


def count_class_outcomes(
    scores: DecisionScores, is_accepted: np.ndarray, class_names: Sequence[str]
) -> list[ClassCounts]:
    """Returns the counts for each of `class_names`, given the mask `is_accepted` `[N]` over `scores`."""
    is_accepted_error = is_accepted & ~scores.is_correct
    columns = (
        scores.y_true,
        scores.y_true[is_accepted],
        scores.y_true[is_accepted_error],
        scores.y_pred[is_accepted],
        scores.y_pred[is_accepted_error],
    )
    counts = [np.bincount(column, minlength=len(class_names)).tolist() for column in columns]
    return [ClassCounts(*row) for row in zip(class_names, *counts, strict=True)]


def find_always_missed_classes(
    classes: Sequence[ClassCounts], policy: Policy, max_rates: float | Sequence[float]
) -> list[ValidityIssue]:
    """Returns an issue for each class that `policy` never predicts and whose miss rate exceeds `max_rates`.

    Every accepted image of such a class is misclassified by construction, so no significance test is needed.
    `max_rates` is a scalar, or `[K]` by class.
    """
    thresholds = np.broadcast_to(policy.min_confidence, len(classes))
    return [
        ValidityIssue(
            "weak_class",
            f"class {counts.name} has no per-class guarantee and is never predicted, so every accepted image of it "
            f"is misclassified ({counts.wrong:,} of its {counts.images:,} images)",
        )
        for counts, threshold, max_rate in zip(
            classes, thresholds, np.broadcast_to(max_rates, len(classes)), strict=True
        )
        if threshold >= UNREACHABLE_THRESHOLD and counts.wrong > max_rate * counts.images
    ]


def find_majority_error_classes(classes: Sequence[ClassCounts]) -> list[ValidityIssue]:
    """Returns an issue for each of `classes` whose recall or precision among accepted images is significantly below ½.

    With e errors among n images, the p-value is P(Binomial(n, ½) ≥ e). `ALPHA` is divided only among the tests whose n
    is large enough to reach significance (Tarone 1990), so that 1,000 classes of one image each do not hide a weak one.

    >>> [issue.reason for issue in find_majority_error_classes([ClassCounts("cat", 30, 25, 24, 1, 0)])]
    ['24 of the 25 accepted images of class cat are misclassified']
    """
    hypotheses = [
        *((row.wrong, row.accepted, f"accepted images of class {row.name} are misclassified") for row in classes),
        *((row.wrong_answers, row.answers, f"accepted predictions of {row.name} are incorrect") for row in classes),
    ]
    min_p_values = 0.5 ** np.array([count for _, count, _ in hypotheses], float)
    test_count = next(n for n in range(1, len(hypotheses) + 1) if np.count_nonzero(min_p_values <= ALPHA / n) <= n)
    return [
        ValidityIssue("weak_class", f"{error_count:,} of the {count:,} {description}")
        for error_count, count, description in hypotheses
        if error_count and special.bdtrc(error_count - 1, count, 0.5) <= ALPHA / test_count
    ]
