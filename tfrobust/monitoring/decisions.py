"""Collects an export's decision on each image, in one pass over the data."""

import dataclasses
import functools

import numpy as np

from tfrobust.backends.served_model import ServedModel
from tfrobust.core.policy import AbstentionReason
from tfrobust.core.runtime.progress import track_progress
from tfrobust.data.dataset import ImageDataset
from tfrobust.evaluation.guarantees import LabeledDecisions

_REASONS_BY_TEXT = {reason.text: reason for reason in AbstentionReason}


@dataclasses.dataclass(frozen=True, eq=False)
class Decisions:
    """An export's outputs for N images. An image that could not be scored has the class -1 and NaN scores.

    Attributes:
        ids: Content hashes `[N]`.
        predicted: Output indices `[N]`.
        confidence: Calibrated confidences `[N]`.
        distance: Out-of-distribution distances `[N]`, or zeros if the export computes none.
        reason: Values of `AbstentionReason` `[N]`.
        read_errors: The error for each file that could not be read, by image index.
        class_names: The name of each of the export's outputs.
    """

    ids: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray
    distance: np.ndarray
    reason: np.ndarray
    read_errors: dict[int, str]
    class_names: list[str]

    @functools.cached_property
    def is_accepted(self) -> np.ndarray:
        """Mask `[N]` of the images on which the export does not abstain."""
        return self.reason == AbstentionReason.ACCEPTED

    @functools.cached_property
    def is_scored(self) -> np.ndarray:
        """Mask `[N]` of the images that were read and have finite scores."""
        return self.predicted >= 0

    @functools.cached_property
    def unique_indices(self) -> np.ndarray:
        """Ascending indices of the scored images, with duplicates removed."""
        scored_indices = np.flatnonzero(self.is_scored)
        return np.sort(scored_indices[np.unique(self.ids[scored_indices], return_index=True)[1]])

    @property
    def duplicate_count(self) -> int:
        """Number of scored images that repeat an earlier one."""
        return int(self.is_scored.sum()) - len(self.unique_indices)

    def find_outliers(self, count: int) -> np.ndarray:
        """Returns the indices of `count` unique images, by descending distance and then by ascending confidence."""
        order = np.lexsort((self.confidence[self.unique_indices], -self.distance[self.unique_indices]))
        return self.unique_indices[order[:count]]

    def select_labeled(self, y_true: np.ndarray, is_training_image: np.ndarray | None = None) -> LabeledDecisions:
        """Returns the decisions on the unique, scored and labeled images that the model was not trained on.

        Args:
            y_true: Labels as output indices `[N]`, or -1 for none.
            is_training_image: Mask `[N]` of the images to exclude, if known.
        """
        is_selected = self.is_scored & (y_true >= 0)
        if is_training_image is not None:
            is_selected &= ~is_training_image
        indices = np.flatnonzero(is_selected)
        # Of duplicates with different labels, a misclassified one sorts first and is the one that counts.
        indices = indices[np.argsort(self.predicted[indices] == y_true[indices], kind="stable")]
        indices = indices[np.unique(self.ids[indices], return_index=True)[1]]
        return LabeledDecisions(y_true[indices], self.predicted[indices], self.is_accepted[indices], self.class_names)


def compute_decisions(model: ServedModel, dataset: ImageDataset, *, quiet: bool) -> Decisions:
    """Runs the export `model` on `dataset` in batches. An unreadable file is an abstention, not an error."""
    image_count = len(dataset)
    dataset = dataset.with_geometry(model.geometry)
    ids = np.zeros(image_count, np.uint64)
    predicted = np.full(image_count, -1, np.int32)
    confidence = np.full(image_count, np.nan, np.float32)
    distance = np.full(image_count, np.nan, np.float32)
    reason = np.full(image_count, AbstentionReason.UNREADABLE_FILE, np.uint8)
    read_errors: dict[int, str] = {}
    class_names = list(model.record.class_names)
    with track_progress("Running the export", image_count, quiet=quiet) as advance:
        for indices, images, batch_errors in dataset.iterate_readable_batches():
            read_errors |= batch_errors
            if len(indices):
                outputs = model.decide(images)
                class_names += map(str, range(len(class_names), outputs["probabilities"].shape[1]))
                ids[indices] = dataset.take(indices).ids
                reason[indices] = [_REASONS_BY_TEXT[text] for text in outputs["reason"]]
                is_scored = reason[indices] < AbstentionReason.NOT_FINITE
                for column, key in ((predicted, "label"), (confidence, "confidence"), (distance, "distance")):
                    column[indices[is_scored]] = outputs[key][is_scored]
            advance(len(indices) + len(batch_errors))
    return Decisions(ids, predicted, confidence, distance, reason, read_errors, class_names)
