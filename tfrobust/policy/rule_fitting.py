"""Fits the temperature and the `DecisionRule` of an export to its costs and its bounds on miss rates."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from tfrobust.core.heads import Head
from tfrobust.core.policy import DecisionRule, Policy
from tfrobust.policy.calibration import fit_serving_temperature
from tfrobust.policy.costs import fit_class_calibration
from tfrobust.policy.decision import compute_log_odds
from tfrobust.policy.miss_rate import fit_min_log_odds
from tfrobust.policy.scores import DecisionScores, apply_in_chunks
from tfrobust.policy.thresholds import ALPHA


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class RuleObjective:
    """What the decision rule of one model must achieve. The defaults select the argmax.

    Attributes:
        costs: The cost `[K,K]` of each true class (row) and label (column), or None.
        abstain_cost: The cost of an abstention, or None.
        max_miss_rates: The bound on the miss rate, by class index.
        alpha: The significance level of each of those bounds.
        bounds_error: Whether the error rate among accepted inputs is bounded too.
    """

    costs: np.ndarray | None = None
    abstain_cost: float | None = None
    max_miss_rates: Mapping[int, float] = dataclasses.field(default_factory=dict)
    alpha: float = ALPHA
    bounds_error: bool = False

    @property
    def has_costs(self) -> bool:
        """Whether the rule compares expected costs, and so needs class biases."""
        return self.costs is not None or self.abstain_cost is not None

    @property
    def favors_classes(self) -> bool:
        """Whether the rule trades the precision of some classes for their recall."""
        return self.costs is not None or bool(self.max_miss_rates)

    def fit_policy(self, head: Head, logits: np.ndarray, labels: np.ndarray, fitting_indices: np.ndarray) -> Policy:
        """Returns a policy with only a temperature and a rule.

        Args:
            head: Converts `logits` to probabilities.
            logits: `[S,N,K]`, for all calibration images. The log odds need no fitting, so every image counts toward
                the miss rates.
            labels: `[N]`.
            fitting_indices: The images that fit the temperature and the class biases.
        """
        fitting_logits, fitting_labels = logits[:, fitting_indices], labels[fitting_indices]
        if self.has_costs:
            log_probabilities = head.compute_log_probabilities(fitting_logits, np)
            temperature, class_biases = fit_class_calibration(log_probabilities, fitting_labels, self.costs)
        else:
            temperature, class_biases = fit_serving_temperature(head, fitting_logits, fitting_labels), None
        rule = DecisionRule(
            class_biases=class_biases,
            costs=self.costs,
            abstain_cost=self.abstain_cost,
            min_log_odds=self._fit_min_log_odds(head, logits, labels) if self.max_miss_rates else None,
            requires_flag=not (self.has_costs or self.bounds_error),
        )
        return Policy(temperature=temperature, rule=rule)

    def _fit_min_log_odds(self, head: Head, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        classes = list(self.max_miss_rates)
        table = apply_in_chunks(lambda chunk: {"log_odds": compute_log_odds(head, chunk, np)[:, classes]}, logits)
        thresholds = np.full(head.get_class_logits(logits).shape[2], np.inf, np.float32)
        for label, log_odds in zip(classes, table["log_odds"].T, strict=True):
            thresholds[label] = fit_min_log_odds(log_odds, labels == label, self.max_miss_rates[label], self.alpha)
        return thresholds

    def compute_mean_cost(self, scores: DecisionScores, is_accepted: np.ndarray) -> float:
        """Returns the mean cost of the images in `scores`. Without `abstain_cost`, it is that of the accepted ones."""
        costs = ~scores.is_correct if self.costs is None else self.costs[scores.y_true, scores.y_pred]
        if self.abstain_cost is None:
            return float(costs[is_accepted].mean())
        return float(np.where(is_accepted, costs, self.abstain_cost).mean())
