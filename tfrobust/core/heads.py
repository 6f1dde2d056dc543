"""Classifier heads, which define how logits map to probabilities, confidences and uncertainties.

Each formula takes an array namespace `xp`: `numpy` in evaluation, or a module with the same functions in a loss or an
exported graph. A head is thus defined once. The class axis is the last one. In shapes, S is the number of Monte Carlo
samples, N the number of images and K the number of classes.
"""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

# A function of `(logits, xp)`.
Formula = Callable[[Any, Any], Any]
_MAX_EXPONENT = 10.0


def log_softmax(logits: Any, xp: Any) -> Any:
    """Returns z − ln Σ exp(z) over the last axis of the `logits` z, without overflow.

    >>> import numpy as np
    >>> np.exp(log_softmax(np.log([1.0, 3.0]) + 1000, np)).round(6).tolist()
    [0.25, 0.75]
    """
    shifted = logits - xp.max(logits, axis=-1, keepdims=True)
    return shifted - xp.log(xp.sum(xp.exp(shifted), axis=-1, keepdims=True))


def _log_sigmoid(logits: Any, xp: Any) -> Any:
    return -xp.logaddexp(xp.zeros_like(logits), -logits)


def _compute_bounded_exp(logits: Any, xp: Any) -> Any:
    """Returns exp(z) for `logits` z up to 10 and its tangent above, which neither overflows nor saturates."""
    clipped = xp.minimum(logits, _MAX_EXPONENT)
    return xp.exp(clipped) * (1 + (logits - clipped))


EVIDENCE: dict[str, Formula] = {
    "exp": _compute_bounded_exp,
    "softplus": lambda logits, xp: xp.logaddexp(logits, xp.zeros_like(logits)),
    "relu": lambda logits, xp: xp.maximum(logits, 0.0),
}


@dataclasses.dataclass(frozen=True)
class Head:
    """The formulas that map a model's logits to probabilities, confidences and uncertainties.

    Attributes:
        name: The value of `--head`, which a trained model also stores.
        log_weights: Computes the unnormalized log probabilities of the K classes.
        confidences: Computes the confidence in each class. The confidences need not sum to 1.
        uncertainties: The head's own out-of-distribution scores by name. Higher means more uncertain.
        extra_logit_count: The number of logits that follow those of the K classes.
        fit_loss: The loss that temperature scaling minimizes. It maps logits `[S,N,K]`, one-hot labels and `xp` to
            losses `[S,N]`. None if temperature scaling does not apply to the head.
    """

    name: str
    log_weights: Formula
    confidences: Formula
    uncertainties: Mapping[str, Formula] = dataclasses.field(default_factory=dict)
    extra_logit_count: int = 0
    fit_loss: Callable[[Any, Any, Any], Any] | None = None

    def get_class_logits(self, logits: Any) -> Any:
        """Returns `logits` without the head's extra logits."""
        return logits[..., : logits.shape[-1] - self.extra_logit_count]

    def compute_log_probabilities(self, logits: Any, xp: Any) -> Any:
        """Returns the log `[N,K]` of the mean distribution over the samples of `logits` `[S,N,K]`."""
        log_probabilities = log_softmax(self.log_weights(logits, xp), xp)
        if logits.shape[0] == 1:
            return log_probabilities[0]
        maximum = xp.max(log_probabilities, axis=0)
        return maximum + xp.log(xp.mean(xp.exp(log_probabilities - maximum), axis=0))

    def compute_class_scores(self, logits: Any, xp: Any) -> Any:
        """Returns scores `[N,K]` whose argmax is the prediction for `logits` `[S,N,K]`.

        For a single sample the scores are the logits, because saturated probabilities can tie.
        """
        return self.get_class_logits(logits[0]) if logits.shape[0] == 1 else self.compute_log_probabilities(logits, xp)

    def compute_mean_confidences(self, logits: Any, xp: Any) -> Any:
        """Returns the mean confidences `[N,K]` over the samples of `logits` `[S,N,K]`."""
        return xp.mean(self.confidences(logits, xp), axis=0)


def get_evidential_head_name(evidence: str) -> str:
    """Returns the name of the evidential head that uses `evidence`, a key of `EVIDENCE`."""
    return "evidential" if evidence == "exp" else f"evidential_{evidence}"


def _create_evidential_head(evidence: str) -> Head:
    """Returns the head of Sensoy et al. (2018) that uses `evidence`, a key of `EVIDENCE`.

    For evidence e, the Dirichlet parameters are α = e + 1 and the Dirichlet strength is Σα. The confidence is the
    belief e/Σα, and the uncertainty is K/Σα.
    """
    compute_evidence = EVIDENCE[evidence]

    def compute_strength(logits: Any, xp: Any) -> Any:
        return xp.sum(compute_evidence(logits, xp) + 1, axis=-1, keepdims=True)

    def compute_uncertainty(logits: Any, xp: Any) -> Any:
        return logits.shape[-1] / compute_strength(logits, xp)[..., 0]

    return Head(
        get_evidential_head_name(evidence),
        log_weights=lambda logits, xp: xp.log1p(compute_evidence(logits, xp)),
        confidences=lambda logits, xp: compute_evidence(logits, xp) / compute_strength(logits, xp),
        uncertainties={"evidential_uncertainty": compute_uncertainty},
    )


HEADS = {
    head.name: head
    for head in (
        Head(
            "softmax",
            log_weights=lambda logits, xp: logits,
            confidences=lambda logits, xp: xp.exp(log_softmax(logits, xp)),
            fit_loss=lambda logits, one_hot, xp: -xp.sum(one_hot * log_softmax(logits, xp), axis=-1),
        ),
        Head(
            "sigmoid",
            log_weights=_log_sigmoid,
            confidences=lambda logits, xp: xp.exp(_log_sigmoid(logits, xp)),
            fit_loss=lambda logits, one_hot, xp: -xp.sum(_log_sigmoid(logits * (2 * one_hot - 1), xp), axis=-1),
        ),
        *map(_create_evidential_head, EVIDENCE),
        # Thulasidasan et al. (2019): the last logit is an abstention class, whose probability lowers every confidence.
        Head(
            "abstain",
            log_weights=lambda logits, xp: logits[..., :-1],
            confidences=lambda logits, xp: xp.exp(log_softmax(logits, xp))[..., :-1],
            uncertainties={"abstention": lambda logits, xp: xp.exp(log_softmax(logits, xp))[..., -1]},
            extra_logit_count=1,
        ),
    )
}

# A trained model embeds its pixel range and its head in layer names, which every file format preserves and which need
# no custom class to load.
UNIT_INPUT_NAME = "tfrobust_images_0_to_1"


def get_head_layer_name(head: str) -> str:
    """Returns the name for an output layer that embeds `head`."""
    return f"tfrobust_head_{head}"


def parse_head_name(node_name: str) -> str | None:
    """Returns the head that is embedded in the name of a layer or graph node, or None.

    >>> parse_head_name("model_1/tfrobust_head_sigmoid_1/BiasAdd")
    'sigmoid'
    """
    match = re.search(rf"(?:^|/){get_head_layer_name('')}([a-z_]+?)(?:_\d+)*(?:/|$)", node_name)
    return match[1] if match and match[1] in HEADS else None
