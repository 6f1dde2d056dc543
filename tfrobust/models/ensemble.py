"""`Ensemble`: a model that averages the probabilities of several models."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from tfrobust.core.errors import InputError
from tfrobust.core.hashing import compute_digest
from tfrobust.core.heads import HEADS, log_softmax
from tfrobust.core.model import ModelInfo
from tfrobust.core.preprocessing import Preprocessing
from tfrobust.models.leakage import build_ensemble_record
from tfrobust.models.preprocessed import PreprocessedModel


@dataclasses.dataclass(frozen=True, eq=False)
class Ensemble:
    """A `Model` whose Monte Carlo samples are those of its `members`, repeated to give each member equal weight."""

    members: tuple[PreprocessedModel, ...]

    @functools.cached_property
    def info(self) -> ModelInfo:
        """The combined info of the members."""
        infos = [member.info for member in self.members]
        identities = [(info.digest, info.preprocessing) for info in infos]
        sizes = [info.size_bytes for info in infos if info.size_bytes is not None]
        devices = [info.device for info in infos if info.device]
        return ModelInfo(
            shape=infos[0].shape,
            class_count=infos[0].class_count,
            head=infos[0].head,
            digest=compute_digest(identities) if all(info.digest for info in infos) else None,
            sample_count=len(infos) * math.lcm(*(info.sample_count for info in infos)),
            batch_size=min(info.batch_size for info in infos),
            device=" and ".join(sorted(set(devices))) if len(devices) == len(infos) else None,
            no_features_reason="an ensemble has no single penultimate layer",
            no_gradient_reason=next((info.no_gradient_reason for info in infos if info.no_gradient_reason), None),
            rounds_values=any(info.rounds_values for info in infos),
            size_bytes=sum(sizes) if len(sizes) == len(infos) else None,
            training=build_ensemble_record(infos),
        )

    def forward(self, images: np.ndarray) -> tuple[np.ndarray, None]:
        """Returns the members' logits `[S,N,K]` for `images`, and no features."""
        samples_per_member = self.info.sample_count // len(self.members)
        member_logits = [member.forward(images)[0] for member in self.members]
        repeated_logits = [np.repeat(logits, samples_per_member // len(logits), axis=0) for logits in member_logits]
        return np.concatenate(repeated_logits), None

    def _compute_log_mean_probabilities(self, member_scores: Sequence[np.ndarray]) -> np.ndarray:
        head = HEADS[self.info.head]
        # Only the abstain head has extra logits, and its class probabilities do not depend on them.
        logits = np.pad(np.stack(member_scores), ((0, 0), (0, 0), (0, head.extra_logit_count)))
        return head.compute_log_probabilities(logits, np)

    def compute_class_scores(self, images: np.ndarray) -> np.ndarray:
        """Returns the logarithms `[N,K]` of the members' mean probabilities for `images`."""
        return self._compute_log_mean_probabilities([member.compute_class_scores(images) for member in self.members])

    def compute_margin_gradient(
        self, images: np.ndarray, predicted_classes: np.ndarray, target_classes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the class scores, and the logit margin's gradient as a weighted sum of the members' gradients.

        With a = p_m(predicted) and b = p_m(target), member m has the weight (a/Σa)·b/(a+b) + (b/Σb)·a/(a+b). That is
        exact for a softmax over two classes. With more classes it omits the gradients of the other logits.
        """
        results = [member.compute_margin_gradient(images, predicted_classes, target_classes) for member in self.members]
        member_scores, gradients = zip(*results, strict=True)
        rows = np.arange(len(images))
        log_probabilities = np.stack([self._compute_log_mean_probabilities([scores]) for scores in member_scores])
        log_predicted = log_probabilities[:, rows, predicted_classes]
        log_target = log_probabilities[:, rows, target_classes]
        predicted_fraction = np.exp(log_predicted - np.logaddexp(log_predicted, log_target))
        predicted_weights = np.exp(log_softmax(log_predicted.T, np)).T
        target_weights = np.exp(log_softmax(log_target.T, np)).T
        weights = predicted_weights * (1 - predicted_fraction) + target_weights * predicted_fraction
        gradient = np.einsum("mn,mnhwc->nhwc", weights.astype(np.float32), np.stack(gradients))
        return self._compute_log_mean_probabilities(member_scores), gradient

    def release(self) -> None:
        """Frees the members' compiled functions."""
        for member in self.members:
            member.release()


def build_ensemble(members: Sequence[PreprocessedModel]) -> PreprocessedModel:
    """Returns the ensemble of `members`, which must have the same head, input geometry and classes."""
    signatures = {(member.info.head, member.geometry, member.info.class_count) for member in members}
    distinct_class_names = {member.class_mapping.names for member in members} - {()}
    if len(members) < 2 or len(signatures) > 1 or len(distinct_class_names) > 1:
        raise InputError("--ensemble needs two or more models with the same head, input size, resizing and classes.")
    reference = max(members, key=lambda member: bool(member.class_mapping.names))
    resizing = reference.preprocessing
    preprocessing = Preprocessing(size=resizing.size, resize=resizing.resize, fit=resizing.fit, range=(0, 1))
    description = f"the mean of {len(members)} models' probabilities, each with its own preprocessing"
    return PreprocessedModel(Ensemble(tuple(members)), preprocessing, reference.class_mapping, description)
