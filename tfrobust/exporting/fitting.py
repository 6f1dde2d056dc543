"""Fits the policy and the record of one model's export."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from tfrobust.config.export import ExportConfig
from tfrobust.core.errors import format_list
from tfrobust.core.export_record import ExportRecord
from tfrobust.core.parsers import Bounds
from tfrobust.core.policy import UNREACHABLE_THRESHOLD, Policy
from tfrobust.core.preprocessing import Preprocessing
from tfrobust.core.results import ValidityIssue
from tfrobust.data.class_values import resolve_class_values
from tfrobust.data.dataset import ImageDataset
from tfrobust.data.source import Source
from tfrobust.exporting.held_out import CalibrationSplit, CannotExportError, split_calibration_images
from tfrobust.exporting.record_fields import add_prediction_sets, add_rule
from tfrobust.exporting.saved_model import SavedModelFormat
from tfrobust.exporting.scoring import ModelScorer, ScoringResult
from tfrobust.exporting.tflite import MAX_QUANTIZATION_IMAGE_COUNT, TFLiteFormat
from tfrobust.metrics.validity import find_roc_auc_validity_issues, find_validity_issues, get_class_name
from tfrobust.models.class_order_validation import require_class_order
from tfrobust.models.predict import predict
from tfrobust.models.preprocessed import PreprocessedModel
from tfrobust.policy import prediction_sets
from tfrobust.policy.class_outcomes import count_class_outcomes, find_always_missed_classes, find_majority_error_classes
from tfrobust.policy.decision import predict_labels
from tfrobust.policy.guarantee import Guarantee, fit_thresholds
from tfrobust.policy.infeasibility import explain_infeasibility
from tfrobust.policy.rule_fitting import RuleObjective
from tfrobust.policy.scores import DecisionScores
from tfrobust.stats.drift import build_drift_reference
from tfrobust.storage.export_record import write_export_record

_MAX_COMPARISON_COUNT = 1000


@dataclasses.dataclass(frozen=True, eq=False)
class FittedExport:
    """A model in its export `format`, with the `policy` that satisfies the guarantee in its `record`."""

    format: SavedModelFormat | TFLiteFormat
    policy: Policy
    record: ExportRecord

    def save(self, directory: Path) -> None:
        """Writes the model and its record to `directory`."""
        self.format.save(self.policy, directory)
        write_export_record(directory, self.record)


def _list_class_names(model: PreprocessedModel) -> list[str]:
    return [get_class_name(model.info.class_names, label) for label in range(model.info.class_count)]


def _raise_if_invalid(issues: Sequence[ValidityIssue]) -> None:
    if issues:
        hint = "Check that it is trained, and that its pixel range and class names are correct."
        if all(issue.kind == "weak_class" for issue in issues):
            hint = "Improve it, or pass --allow_weak_classes to export it as it is."
        raise CannotExportError(
            f"The model is not valid for export: {format_list((issue.reason for issue in issues), 5)}. {hint}"
        )


@dataclasses.dataclass(frozen=True, eq=False)
class ExportFitter:
    """The data and the guarantee that all candidate models of one export share.

    Attributes:
        source: The labeled data, whose training split supplies the centroids.
        test: The calibration images: the test split of `source`, within `--limit`.
        ood_sets: Out-of-distribution images, by name.
        guarantee: The bounds to satisfy.
        config: The export's options.
        quiet: Whether to suppress progress output.
        training_ids: Ids of the images in any candidate's training record.
    """

    source: Source
    test: ImageDataset
    ood_sets: Mapping[str, ImageDataset]
    guarantee: Guarantee
    config: ExportConfig
    quiet: bool
    training_ids: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.uint64))

    def fit(self, name: str, model: PreprocessedModel) -> FittedExport:
        """Fits the temperature, rule, centroids and thresholds of `model`, which the record calls `name`.

        Raises:
            CannotExportError: If the model has a validity issue, or no threshold satisfies the guarantee.
            InputError: If its classes appear to be in another order than the labels.
        """
        objective = self._resolve_objective(model)
        split = split_calibration_images(
            model, self.source, self.test, self.training_ids, self.guarantee, objective, self.config
        )
        export_format = self._create_format(model, split)
        # Only these two guarantees are tested on calibrated probabilities, and so need a split that did not fit them.
        calibrates_on_all_images = objective.has_costs and not (self.guarantee.max_error or self.config.set_coverage)
        scorer = ModelScorer(
            export_format, split, objective, calibrates_on_all_images, self.config.seed, None if self.quiet else name
        )
        result = scorer.run(self.source, self.ood_sets)
        self._validate_model(model, result, objective)
        policy = self._fit_policy(result, split)
        if not self.config.allow_weak_classes:
            self._validate_class_outcomes(model, result.scores.in_distribution, policy, objective)
        record = add_rule(self._build_record(name, model, result, policy), result, policy, objective)
        if coverage := self.config.set_coverage:
            record = add_prediction_sets(record, result, policy, coverage, self.guarantee.alpha)
        notes = [*self.source.notes, *split.notes, *result.notes, *self._list_notes(model, record)]
        if calibrates_on_all_images:
            notes.insert(0, "The temperature and class biases were fitted on these images, so the cost is optimistic.")
        if self.config.quantize:
            notes.insert(0, _describe_quantization(model, split.testing, result.top_labels[len(split.fitting) :]))
        return FittedExport(export_format, policy, dataclasses.replace(record, notes=notes))

    def _resolve_objective(self, model: PreprocessedModel) -> RuleObjective:
        """Returns the costs and the bounds on miss rates by the output indices of `model`."""
        classes = model.info.class_names, model.info.class_count
        max_miss_rate = self.guarantee.max_miss_rate
        return RuleObjective(
            costs=self.config.costs.resolve_matrix(*classes) if self.config.costs else None,
            abstain_cost=self.config.abstain_cost,
            max_miss_rates=resolve_class_values(max_miss_rate, *classes, "--max_miss_rate") if max_miss_rate else {},
            alpha=self.guarantee.alpha_per_guarantee,
            bounds_error=self.guarantee.max_error is not None,
        )

    def _validate_model(self, model: PreprocessedModel, result: ScoringResult, objective: RuleObjective) -> None:
        """Raises an error if the model's classes are in another order, or it has a validity issue."""
        info = model.info
        y_true = result.scores.in_distribution.y_true
        if not self.config.trust_inputs:
            require_class_order(model.class_mapping, info.class_count, y_true, result.top_labels)
        if objective.favors_classes or objective.has_costs:
            issues = find_roc_auc_validity_issues(result.scores.testing.y_true, result.log_probabilities)
        else:
            issues = find_validity_issues(
                y_true, result.top_labels, info.class_count, info.class_names, self.config.allow_weak_classes
            )
        _raise_if_invalid(issues)

    def _validate_class_outcomes(
        self, model: PreprocessedModel, scores: DecisionScores, policy: Policy, objective: RuleObjective
    ) -> None:
        """Raises `CannotExportError` if `policy` misclassifies most of a class, unless `objective` intends that."""
        counts = count_class_outcomes(scores, scores.is_accepted_by(policy), _list_class_names(model))
        if max_error := self.guarantee.max_error:
            max_rates = [objective.max_miss_rates.get(label, max_error) for label in range(len(counts))]
            _raise_if_invalid(find_always_missed_classes(counts, policy, max_rates))
        if not objective.favors_classes:
            _raise_if_invalid(find_majority_error_classes(counts))

    def _create_format(self, model: PreprocessedModel, split: CalibrationSplit) -> SavedModelFormat | TFLiteFormat:
        if self.config.format == "tflite":
            quantization_images = split.fitting.take(
                split.fitting.draw_indices(MAX_QUANTIZATION_IMAGE_COUNT, self.config.seed)
            )
            return TFLiteFormat.convert(model, quantization_images if self.config.quantize else None)
        return SavedModelFormat(model, self._integer_pixel_range)

    @property
    def _integer_pixel_range(self) -> Bounds | None:
        """The pixel range in which files and uint8 images are to be served, or None for that of their dtype."""
        min_value, max_value = self.test.data_range
        if (min_value, max_value) in ((0, 255), (0, 65535)) or min_value < 0:
            return None
        if self.test.stored_range:  # A float range implies an integer range only if it needs 16 bits.
            return (min_value, max_value) if max_value > 256 else None
        is_boolean = (min_value, max_value) == (0, 1) and not (self.test.is_resizable or self.config.data_range)
        return None if is_boolean else (min_value, max_value)

    def _fit_policy(self, result: ScoringResult, split: CalibrationSplit) -> Policy:
        thresholds = fit_thresholds(self.guarantee, result.scores)
        testing = result.scores.testing
        if thresholds is None:
            raise CannotExportError(" ".join([explain_infeasibility(self.guarantee, result.scores), *split.notes]))
        min_log_probability = None
        if coverage := self.config.set_coverage:
            if len(testing) < (min_count := prediction_sets.get_min_calibration_count(coverage)):
                raise CannotExportError(
                    f"--set_coverage={coverage:g} needs at least {min_count:,} calibration images, but only "
                    f"{len(testing):,} remain after fitting. Pass more images, or a lower coverage."
                )
            min_log_probability = prediction_sets.fit_class_min_log_probabilities(
                result.log_probabilities, testing.y_true, coverage
            )
        return dataclasses.replace(
            result.policy,
            min_confidence=thresholds.min_confidence,
            max_distance=thresholds.max_distance,
            min_log_probability=min_log_probability,
        )

    def _build_record(self, name: str, model: PreprocessedModel, result: ScoringResult, policy: Policy) -> ExportRecord:
        info = model.info
        geometry = model.geometry
        testing = result.scores.testing
        is_accepted = testing.is_accepted_by(policy)
        ood_masks = [ood_scores.is_accepted_by(policy) for ood_scores in result.scores.ood_sets]
        thresholds = np.atleast_1d(policy.min_confidence).tolist()
        return ExportRecord(
            head=info.head,
            layer=info.features.name if info.features else None,
            no_features=info.no_features_reason,
            always_positive=bool(info.features and info.features.always_positive),
            temperature=policy.temperature,
            min_confidence=min(thresholds),
            max_distance=policy.max_distance if math.isfinite(policy.max_distance) else None,
            max_error=self.guarantee.max_error,
            accepted_share=float(is_accepted.mean()),
            accepted_error=float(1 - testing.is_correct[is_accepted].mean()),
            images=len(testing),
            class_names=list(info.class_names),
            preprocessing=Preprocessing(
                size=geometry.shape[:2], resize=geometry.resize, fit=geometry.fit, range=(0.0, 1.0)
            ),
            data_range=self._integer_pixel_range,
            model=name,
            class_min_confidence=[threshold if threshold < UNREACHABLE_THRESHOLD else None for threshold in thresholds]
            if self.guarantee.per_class
            else None,
            classes=count_class_outcomes(testing, is_accepted, _list_class_names(model)),
            unknown_accepted=float(np.concatenate(ood_masks).mean()) if ood_masks else None,
            unknown_sets={
                set_name: float(mask.mean()) for set_name, mask in zip(self.ood_sets, ood_masks, strict=True)
            },
            max_unknown_accepted=self.guarantee.max_unknown_accepted,
            reference=_build_drift_reference(result.scores.in_distribution, policy),
            source_digest=info.export.source_digest if info.export else info.digest,
        )

    def _list_notes(self, model: PreprocessedModel, record: ExportRecord) -> list[str]:
        notes = []
        geometry = model.geometry
        if record.class_min_confidence is not None:
            pairs = zip(record.classes, record.class_min_confidence, strict=True)
            if unreachable_classes := [counts.name for counts, threshold in pairs if threshold is None]:
                notes.append(
                    f"These classes have no feasible threshold, so they are never accepted as predictions: "
                    f"{format_list(unreachable_classes)}."
                )
        if untested_classes := [counts.name for counts in record.classes if not counts.images]:
            notes.append(
                f"These classes have no tested image, so their error rates are not measured: "
                f"{format_list(untested_classes, 8)}."
            )
        if record.set_coverage is not None:
            min_count = prediction_sets.get_min_calibration_count(record.set_coverage)
            if small_classes := [counts.name for counts in record.classes if counts.images < min_count]:
                notes.append(
                    f"These classes have fewer than {min_count:,} tested images, so the prediction sets may cover "
                    f"them less often than {record.set_coverage:.1%}: {format_list(small_classes, 20)}."
                )
        if not self.ood_sets:
            notes.append("The out-of-distribution (OOD) acceptance rate was not measured. Pass OOD images with --ood.")
        elif record.max_unknown_accepted is None:
            notes.append("There is no guarantee for out-of-distribution inputs. Pass --max_unknown_accepted for one.")
        resizing = (
            f"resized to {geometry.shape[0]}×{geometry.shape[1]} ({geometry.resize}, {geometry.fit}, no antialiasing)"
        )
        if self.config.format == "tflite":
            usage = f"The file takes float images from 0 to 1, {resizing}."
        else:
            usage = (
                "serve_bytes and serve_uint8 apply that preprocessing. "
                f"serving_default takes floats from 0 to 1, {resizing}."
            )
        return [*notes, *model.info.notes, f"The model was tested with {model.description}. {usage}"]


def _describe_quantization(model: PreprocessedModel, testing: ImageDataset, quantized_labels: np.ndarray) -> str:
    """Returns a note that compares `quantized_labels` with the float `model`, on evenly spaced `testing` images."""
    subset = slice(None, None, math.ceil(len(testing) / _MAX_COMPARISON_COUNT))
    float_labels = predict_labels(model.head, predict(model, testing.take(subset)).logits, np)
    labels, y_true = quantized_labels[subset], testing.y_true[subset]
    return (
        f"Quantization changes {np.mean(float_labels != labels):.1%} of the predictions on "
        f"{len(labels):,} images, and the accuracy from {np.mean(float_labels == y_true):.1%} "
        f"to {np.mean(labels == y_true):.1%}."
    )


def _build_drift_reference(scores: DecisionScores, policy: Policy) -> Mapping[str, object]:
    scores = scores.take(~np.isnan(scores.distance))
    distance = None if policy.centroids is None else scores.distance
    return build_drift_reference(scores.confidence, distance, scores.y_pred, scores.is_accepted_by(policy))
