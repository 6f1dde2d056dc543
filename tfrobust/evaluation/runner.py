"""`Runner`: runs the checks on one model, caches each result as it completes, and reuses those that are still valid."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

import tfrobust
from tfrobust.config.measurement import MeasurementConfig
from tfrobust.core.errors import (
    CheckSkippedError,
    InputError,
    MachineError,
    NotFiniteError,
    OutOfMemoryError,
    summarize_error,
    translate_resource_errors,
)
from tfrobust.core.hashing import compute_digest
from tfrobust.core.model import ModelInfo, ModelSpec
from tfrobust.core.results import CheckResult, Table, ValidityIssue
from tfrobust.data.dataset import ImageDataset
from tfrobust.data.images.thumbnails import remove_thumbnails
from tfrobust.evaluation.check import Check
from tfrobust.evaluation.context import EvaluationContext
from tfrobust.evaluation.data import EvaluationData
from tfrobust.evaluation.executors.executor import Executor
from tfrobust.evaluation.executors.per_image import CacheNamespace, PerImageRunner
from tfrobust.evaluation.model_result import ModelResult
from tfrobust.evaluation.result_serialization import deserialize_check_result, serialize_check_result
from tfrobust.models.class_order_validation import require_class_order
from tfrobust.models.leakage import (
    describe_training_split,
    find_presumed_training_images,
    find_source_model,
    find_training_images,
    list_undetectable_leakage_notes,
)
from tfrobust.models.loading import prefix_errors_with
from tfrobust.models.preprocessed import ModelExecutionError, PreprocessedModel
from tfrobust.storage.result_cache import ResultCache

_MAX_EXCLUDED_FRACTION = 0.5
_MAX_LOGITS_PER_CHUNK = 2**21


def _compute_model_key(model: PreprocessedModel) -> str:
    """Returns a digest of all that determines the outputs of `model`. It is random if the model has no digest."""
    info = model.info
    identity = info.digest or np.random.default_rng().bytes(16)
    return compute_digest(tfrobust.__version__, identity, info.preprocessing, info.shape, info.head, info.features)


@dataclasses.dataclass(frozen=True)
class Runner:
    """Evaluates the models of one run.

    Attributes:
        checks: The checks to run, with `clean` first.
        data: The datasets.
        settings: The measurement options.
        cache: The cache of results.
        executor: Runs the per-image tasks.
        thumbnails: Whether results may contain thumbnails of the user's images.
        tuning_ids: The ids of the images that a third-party model was fine-tuned on. They are presumed to be in its
            original training data too.
        model_infos: The metadata of all models. An export's training images are those of its source model among them.
    """

    checks: Sequence[Check]
    data: EvaluationData
    settings: MeasurementConfig
    cache: ResultCache
    executor: Executor
    thumbnails: bool = True
    tuning_ids: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.uint64))
    model_infos: Sequence[ModelInfo] = ()

    def create_empty_result(self, spec: ModelSpec, model: PreprocessedModel) -> ModelResult:
        """Creates the result of `model`, loaded from `spec`, without any check results."""
        label_to_class = model.class_mapping.map_labels(self.data.test, model.info.class_count)
        return ModelResult(
            spec=spec,
            info=model.info,
            description=model.description,
            class_names=model.info.class_names,
            label_to_class=label_to_class,
            omitted_counts=self.data.count_omitted_images(label_to_class, model.info.class_count),
            notes=model.info.notes,
        )

    def measure(self, spec: ModelSpec, model: PreprocessedModel, progress_label: str | None) -> ModelResult:
        """Runs the checks on `model`, and then releases it. An error in the model becomes the result's `failure`.

        Args:
            spec: The model as the user specified it.
            model: The loaded model.
            progress_label: The prefix of its progress bars. None hides them.

        Raises:
            InputError: If the data is invalid, or contradicts the model's class order.
            MachineError: If a resource is exhausted, other than memory.
        """
        empty_result = self.create_empty_result(spec, model)
        try:
            with translate_resource_errors():
                return self._run_checks(empty_result, model, progress_label)
        except NotFiniteError:
            return dataclasses.replace(empty_result, is_not_finite=True)
        except (ModelExecutionError, OutOfMemoryError) as error:
            return dataclasses.replace(empty_result, failure=error.message)
        except (InputError, MachineError, OSError):
            raise
        except Exception as error:
            return dataclasses.replace(empty_result, failure=f"{type(error).__name__}: {summarize_error(error)}")
        finally:
            model.release()

    def _find_leakage(self, info: ModelInfo, test: ImageDataset) -> tuple[np.ndarray, list[ValidityIssue]]:
        """Returns the mask of the `test` images to exclude. If most are leaked, it is empty and there is an issue."""
        is_training_image = find_training_images(info, test, self.data.source)
        is_leaked = is_training_image | find_presumed_training_images(info, test, self.tuning_ids)
        if is_leaked.mean() <= _MAX_EXCLUDED_FRACTION:
            return is_leaked, []
        leaked_images = f"{is_leaked.sum():,} of the {len(test):,} test images"
        if self.data.source.is_training_split and is_training_image.all():
            reason = describe_training_split(self.data.source)
        elif is_training_image.mean() > _MAX_EXCLUDED_FRACTION:
            reason = f"{leaked_images} are in its training data, so leakage inflates its metrics"
        else:
            reason = f"{leaked_images} were used to tune another of the models, so they are probably leaked for it too"
        return np.zeros_like(is_leaked), [ValidityIssue("training_data", reason)]

    def _run_checks(
        self, empty_result: ModelResult, model: PreprocessedModel, progress_label: str | None
    ) -> ModelResult:
        test = self.data.test.take(self.data.test.find_unique()[0])
        source_info = find_source_model(model.info, self.model_infos)
        is_excluded, leakage_issues = self._find_leakage(source_info, test)
        overlap_notes = list_undetectable_leakage_notes(source_info, self.data.source) if model.info.export else []
        model_key = _compute_model_key(model)
        is_cacheable = self.cache.is_persistent and model.info.digest is not None
        context = EvaluationContext(
            model=model,
            test=model.align_dataset(test.take(np.flatnonzero(~is_excluded))),
            data=self.data,
            settings=self.settings,
            runner=PerImageRunner(self.executor, self.cache if is_cacheable else None, model_key, progress_label),
            is_training_data=bool(leakage_issues),
        )
        context_key = self._compute_context_key(context, is_excluded) if is_cacheable else ""
        probabilities_entry = f"{model_key}-probabilities-{compute_digest(empty_result.spec.name)}"

        results = {}
        reused_checks = []
        for check in (check for check in self.checks if check.is_applicable(model.info)):
            entry_name = f"{model_key}-{check.name}"
            check_key = self._compute_check_key(check, model.info, context_key) if is_cacheable else ""
            if entry := is_cacheable and self.cache.load(entry_name, check_key):
                result = deserialize_check_result(*entry)
                reused_checks.append(check.name)
            else:
                result = self._run_check(check, context)
                if is_cacheable:
                    self.cache.save(entry_name, check_key, result.table, serialize_check_result(result))
            results[check.name] = result
            if check.name == "clean":
                self._validate_class_order(empty_result.spec, model, result.table)
                self._save_probabilities(context, probabilities_entry, context_key)
        if is_cacheable:
            for name in (*(name for name in results if name not in reused_checks), "probabilities"):
                self.cache.remove_unused(f"{model_key}-{name}-*")
        check_issues = [issue for result in results.values() for issue in result.validity_issues]
        check_notes = [note for result in results.values() for note in result.notes]
        return dataclasses.replace(
            empty_result,
            results=results,
            validity_issues=(*leakage_issues, *check_issues),
            notes=(*empty_result.notes, *overlap_notes, *check_notes),
            excluded_count=int(is_excluded.sum()),
            reused_checks=tuple(reused_checks),
            reused_row_count=context.runner.reused_row_count,
            load_probabilities=functools.partial(self._load_probabilities, probabilities_entry, context_key),
        )

    def _compute_context_key(self, context: EvaluationContext, is_excluded: np.ndarray) -> str:
        """Returns a digest of the inputs that all checks of a model share: its metadata and its test images."""
        info = dataclasses.replace(context.model.info, batch_size=0, device=None, facts={}, notes=())
        test_digest = self.data.compute_digest("test", info)
        return compute_digest(info, test_digest, is_excluded, context.test.y_true, context.is_training_data)

    def _compute_check_key(self, check: Check, info: ModelInfo, context_key: str) -> str:
        settings = {name: getattr(self.settings, name) for name in ("seed", *check.settings)}
        digests = [self.data.compute_digest(dependency, info) for dependency in check.dependencies]
        device = info.device if "machine" in check.dependencies else None
        return compute_digest(context_key, check.version, settings, digests, device, self.thumbnails)

    def _run_check(self, check: Check, context: EvaluationContext) -> CheckResult:
        context.runner.namespace = CacheNamespace(check.name, check.version)
        try:
            result = check.summarize(check.run(context), context)
        except CheckSkippedError as error:
            return CheckResult(skip_reason=str(error))
        return result if self.thumbnails else dataclasses.replace(result, details=remove_thumbnails(result.details))

    def _validate_class_order(self, spec: ModelSpec, model: PreprocessedModel, table: Table) -> None:
        """Raises `InputError` if the predictions in the clean check's `table` contradict the model's class order."""
        if not self.settings.trust_inputs:
            with prefix_errors_with(spec):
                require_class_order(model.class_mapping, model.info.class_count, table["label"], table["predicted"])

    def _save_probabilities(self, context: EvaluationContext, entry_name: str, key: str) -> None:
        """Writes the class probabilities to disk for the report, unless a non-empty `key` finds them there."""
        if key and self.cache.load(entry_name, key) is not None:
            return
        logits = context.outputs.logits
        chunks = np.array_split(logits, 1 + logits.size // _MAX_LOGITS_PER_CHUNK, axis=1)
        probabilities = [np.exp(context.model.head.compute_log_probabilities(chunk, np)) for chunk in chunks]
        self.cache.save(entry_name, key, {"probabilities": np.concatenate(probabilities)})

    def _load_probabilities(self, entry_name: str, key: str) -> np.ndarray:
        entry = self.cache.load(entry_name, key)
        assert entry is not None
        return entry[0]["probabilities"]
