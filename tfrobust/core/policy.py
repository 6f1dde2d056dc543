"""The thresholds that decide whether a model's prediction is accepted or the model abstains."""

import dataclasses
import enum
import math

import numpy as np

# A confidence threshold that rejects every input.
UNREACHABLE_THRESHOLD = 2.0


class AbstentionReason(enum.IntEnum):
    """The reason for an abstention. If several apply, the one with the highest value is reported."""

    ACCEPTED = 0
    LOW_CONFIDENCE = 1
    CLASS_NOT_PROMISED = 2
    HIGH_EXPECTED_COST = 3
    CONFLICTING_CLASSES = 4
    UNFAMILIAR = 5
    NOT_FINITE = 6
    PIXELS_OUT_OF_RANGE = 7
    WRONG_SIZE = 8
    UNREADABLE_FILE = 9

    @property
    def text(self) -> str:
        """The value of an export's `reason` output.

        >>> AbstentionReason.UNFAMILIAR.text, AbstentionReason.ACCEPTED.text
        ('unfamiliar', '')
        """
        return _REASON_TEXTS[self]


# Exported graphs and `monitor`'s files store these strings, so they are part of the public interface.
_REASON_TEXTS = {
    AbstentionReason.ACCEPTED: "",
    AbstentionReason.LOW_CONFIDENCE: "low_confidence",
    AbstentionReason.CLASS_NOT_PROMISED: "class_not_promised",
    AbstentionReason.HIGH_EXPECTED_COST: "high_expected_cost",
    AbstentionReason.CONFLICTING_CLASSES: "conflicting_classes",
    AbstentionReason.UNFAMILIAR: "unfamiliar",
    AbstentionReason.NOT_FINITE: "not_finite",
    AbstentionReason.PIXELS_OUT_OF_RANGE: "pixels_out_of_range",
    AbstentionReason.WRONG_SIZE: "wrong_size",
    AbstentionReason.UNREADABLE_FILE: "unreadable_file",
}


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class DecisionRule:
    """Maps class probabilities to a label or an abstention, in `policy.decision`. The default is the argmax.

    Attributes:
        class_biases: The biases b `[K]` that calibrate the probabilities p to softmax(ln p / temperature + b).
        costs: The cost `[K,K]` of each true class (row) and label (column). The label minimizes the expected cost.
            None is a cost of 1 for every error.
        abstain_cost: The rule abstains if the expected cost of the label exceeds this. None never does.
        min_log_odds: Thresholds `[K]` on the model's log odds, before temperature and biases, or infinity for a class
            without one. An input that reaches the threshold of a class is flagged, and gets that label. The rule
            abstains on an input that is flagged for several classes.
        requires_flag: Whether a class with a threshold is the label of flagged inputs only. It has no effect if every
            class has a threshold.
    """

    class_biases: np.ndarray | None = None
    costs: np.ndarray | None = None
    abstain_cost: float | None = None
    min_log_odds: np.ndarray | None = None
    requires_flag: bool = False


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Policy:
    """The parameters of `policy.decision.decide`. The defaults accept every finite output.

    Attributes:
        temperature: The divisor of the logits for probabilities and confidences.
        rule: Selects the label.
        min_confidence: The minimum confidence to accept: a scalar, or `[K]` by predicted class. It may be
            `UNREACHABLE_THRESHOLD`.
        centroids: The reference embeddings, as unit rows `[M,D]`. None disables the distance test.
        axes: An orthonormal basis `[R,D]`, if `centroids` holds coordinates `[M,R]` in that basis.
        max_distance: The maximum cosine distance to the nearest centroid to accept.
        min_log_probability: The minimum log probability of a class in the prediction set: a scalar, or `[K]` by class.
            None disables those sets.
    """

    temperature: float = 1.0
    rule: DecisionRule = DecisionRule()
    min_confidence: float | np.ndarray = 0.0
    centroids: np.ndarray | None = None
    axes: np.ndarray | None = None
    max_distance: float = math.inf
    min_log_probability: float | np.ndarray | None = None
