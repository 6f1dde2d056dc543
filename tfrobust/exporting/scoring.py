"""Runs one model as it will be served, to fit its centroids and temperature and to score the calibration images."""

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np

from tfrobust.core.model import Model
from tfrobust.core.outputs import Outputs
from tfrobust.core.policy import Policy
from tfrobust.core.results import Table
from tfrobust.core.runtime.progress import track_progress
from tfrobust.data.dataset import ImageDataset
from tfrobust.data.source import Source
from tfrobust.exporting.held_out import CalibrationSplit, describe_missing_centroids, iterate_reference_sets
from tfrobust.exporting.saved_model import SavedModelFormat
from tfrobust.exporting.tflite import TFLiteFormat
from tfrobust.models.predict import FeatureReducer, predict
from tfrobust.policy.calibration import get_max_fit_count
from tfrobust.policy.centroids import MIN_CLUSTER_SIZE, compress_centroids, compute_class_centroids
from tfrobust.policy.decision import compute_calibrated_log_probabilities, compute_centroid_distance, predict_labels
from tfrobust.policy.guarantee import CalibrationScores
from tfrobust.policy.rule_fitting import RuleObjective
from tfrobust.policy.scores import DecisionScores, apply_in_chunks


@dataclasses.dataclass(frozen=True, eq=False)
class ScoringResult:
    """The result of `ModelScorer.run`.

    Attributes:
        policy: The temperature, rule and centroids behind `scores`, with no confidence or distance threshold.
        scores: Scores of the calibration and out-of-distribution images.
        log_probabilities: `[N,K]`, for the testing split.
        top_labels: The model's own predictions `[N]` for `scores.in_distribution`, without the rule.
        notes: Why `policy` has no centroids, if it has none.
    """

    policy: Policy
    scores: CalibrationScores
    log_probabilities: np.ndarray
    top_labels: np.ndarray
    notes: tuple[str, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class ModelScorer:
    """Runs one model over the reference, calibration and out-of-distribution images.

    Attributes:
        format: The model in its export format.
        split: The calibration images.
        objective: What the decision rule must achieve.
        calibrates_on_all_images: Whether the testing split fits the temperature and the class biases too.
        seed: Seeds the sampling of images.
        progress_label: Prefix of the progress lines, or None for no progress output.
    """

    format: SavedModelFormat | TFLiteFormat
    split: CalibrationSplit
    objective: RuleObjective
    calibrates_on_all_images: bool
    seed: int
    progress_label: str | None

    @functools.cached_property
    def _network(self) -> Model:
        return self.format.network

    def _predict(self, dataset: ImageDataset, stage: str, reduce_features: FeatureReducer | None) -> Outputs:
        description = f"{self.progress_label}: {stage}"
        with track_progress(description, len(dataset), quiet=self.progress_label is None) as advance:
            return predict(self._network, dataset.with_geometry(self.format.model.geometry), reduce_features, advance)

    def _fit_centroids(self, source: Source) -> tuple[Policy, np.ndarray, tuple[str, ...]]:
        """Returns a policy with only centroids, the ids of their images, and a note if there are no centroids."""
        model = self.format.model
        no_ids = np.zeros(0, np.uint64)
        if not model.info.features:
            note = f"There is no distance threshold for out-of-distribution inputs: {model.info.no_features_reason}."
            return Policy(), no_ids, (note,)
        required_labels = np.union1d(self.split.fitting.y_true, self.split.testing.y_true)
        min_missing_labels = required_labels
        for reference in iterate_reference_sets(model, source, self.split, self.seed):
            class_sizes = np.bincount(reference.y_true, minlength=model.info.class_count)
            missing_labels = required_labels[class_sizes[required_labels] < MIN_CLUSTER_SIZE]
            if not len(missing_labels):
                outputs = self._predict(reference, "reference images", lambda features: {"features": features})
                class_centroids = compute_class_centroids(outputs.feature_columns["features"], reference.y_true)
                missing_labels = np.setdiff1d(required_labels, list(class_centroids))
                if not len(missing_labels):
                    centroids, axes = compress_centroids(np.concatenate(list(class_centroids.values())))
                    return Policy(centroids=centroids, axes=axes), reference.ids, ()
            min_missing_labels = min(min_missing_labels, missing_labels, key=len)
        return Policy(), no_ids, (describe_missing_centroids(model, min_missing_labels),)

    def _fit_rule(self, fitting_logits: np.ndarray, testing_logits: np.ndarray) -> Policy:
        """Returns a policy with only a temperature and a rule."""
        model = self.format.model
        fitting, testing = self.split.fitting, self.split.testing
        max_count = get_max_fit_count(model.info)
        indices = fitting.draw_indices(max_count, self.seed)
        if self.calibrates_on_all_images and len(indices) < max_count:
            indices = np.append(indices, len(fitting) + testing.draw_indices(max_count - len(indices), self.seed))
        logits = np.concatenate([fitting_logits, testing_logits], axis=1)
        return self.objective.fit_policy(model.head, logits, np.append(fitting.y_true, testing.y_true), indices)

    def run(self, source: Source, ood_sets: Mapping[str, ImageDataset]) -> ScoringResult:
        """Fits the centroids on `source` and the rule, then scores the calibration images and `ood_sets`."""
        model = self.format.model
        policy, reference_ids, notes = self._fit_centroids(source)

        def compute_distances(features: np.ndarray) -> Table:
            return {} if policy.centroids is None else {"distance": compute_centroid_distance(policy, features, np)}

        fitting_outputs = self._predict(self.split.fitting, "fitting", compute_distances)
        testing_outputs = self._predict(self.split.testing, "testing", compute_distances)
        rule_policy = self._fit_rule(fitting_outputs.logits, testing_outputs.logits)
        decide = self.format.build_decision_function(rule_policy)

        def to_scores(outputs: Outputs, y_true: np.ndarray) -> DecisionScores:
            table = apply_in_chunks(decide, outputs.logits) | dict(outputs.feature_columns)
            distance = np.where(np.isin(outputs.ids, reference_ids) & (y_true >= 0), np.nan, table["distance"])
            return DecisionScores.from_decisions(table | {"distance": distance}, table["accept"], y_true)

        def score_ood_set(dataset: ImageDataset) -> DecisionScores:
            # Ids are hashes, so sorting by them shuffles the images.
            shuffled = dataset.take(np.unique(dataset.with_geometry(model.geometry).ids, return_index=True)[1])
            return to_scores(self._predict(shuffled, "OOD images", compute_distances), np.full(len(shuffled), -1))

        def compute_log_probabilities(logits: np.ndarray) -> Table:
            return {"values": compute_calibrated_log_probabilities(rule_policy, model.head, logits, np)}

        scores = CalibrationScores(
            fitting=to_scores(fitting_outputs, self.split.fitting.y_true),
            testing=to_scores(testing_outputs, self.split.testing.y_true),
            class_count=model.info.class_count,
            ood_sets=[score_ood_set(dataset) for dataset in ood_sets.values()],
            has_distance=policy.centroids is not None,
        )
        return ScoringResult(
            policy=dataclasses.replace(rule_policy, centroids=policy.centroids, axes=policy.axes),
            scores=scores,
            log_probabilities=apply_in_chunks(compute_log_probabilities, testing_outputs.logits)["values"],
            top_labels=np.concatenate(
                [predict_labels(model.head, outputs.logits, np) for outputs in (fitting_outputs, testing_outputs)]
            ),
            notes=notes,
        )
