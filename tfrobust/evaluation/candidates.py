"""The candidate models of a check. All are loaded and validated before any is measured."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any

from tfrobust.core.errors import InputError
from tfrobust.core.model import Model, ModelSpec
from tfrobust.core.runtime.progress import track_progress
from tfrobust.data.images.thumbnails import THUMBNAIL_SIZE
from tfrobust.evaluation.catalog import CHECKS
from tfrobust.evaluation.config import EvaluationConfig
from tfrobust.evaluation.data import EvaluationData
from tfrobust.evaluation.executors.executor import Executor
from tfrobust.evaluation.model_result import ModelResult
from tfrobust.evaluation.perturbations.image_sizes import get_working_side_length
from tfrobust.evaluation.runner import Runner
from tfrobust.models.ensemble import build_ensemble
from tfrobust.models.leakage import collect_training_ids, has_untracked_base_model
from tfrobust.models.loading import load_model, prefix_errors_with
from tfrobust.models.preprocessed import PreprocessedModel
from tfrobust.models.specs import assign_names, make_unique_name
from tfrobust.storage.result_cache import ResultCache


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A loaded model and its spec."""

    spec: ModelSpec
    model: PreprocessedModel

    @property
    def class_names(self) -> Sequence[str]:
        """The model's class names, or its class indices as text if it has none."""
        return self.model.info.class_names or list(map(str, range(self.model.info.class_count)))


def _is_same_source(first: Any, second: Any) -> bool:
    if isinstance(first, str | os.PathLike) and isinstance(second, str | os.PathLike):
        return os.path.realpath(os.path.expanduser(first)) == os.path.realpath(os.path.expanduser(second))
    return first is second


def resolve_baseline(models: Any, baseline: Any) -> tuple[dict[str, Any], str | None]:
    """Returns the sources of `models` by name, and the name of `baseline`.

    `baseline` is matched to one of `models` by name, path or identity. If none matches, it is appended.
    """
    sources = assign_names(models)
    if baseline is None:
        return sources, None
    if isinstance(baseline, str) and baseline in sources and not os.path.exists(baseline):
        return sources, baseline
    if matching_names := [name for name, source in sources.items() if _is_same_source(source, baseline)]:
        return sources, matching_names[-1]
    name = make_unique_name(list(assign_names([*sources.values(), baseline]))[-1], sources)
    return sources | {name: baseline}, name


def _load_candidate(spec: ModelSpec, data: EvaluationData, config: EvaluationConfig) -> Candidate:
    def register_image_sizes(backend: Model) -> None:
        data.test.register_sizes([], [get_working_side_length(backend.info.shape), THUMBNAIL_SIZE])

    model = load_model(
        spec, data.test, trust_inputs=config.trust_inputs, on_open=register_image_sizes, allow_failure=True
    )
    with prefix_errors_with(spec):
        if config.costs is not None:
            config.costs.resolve_matrix(model.info.class_names, model.info.class_count)  # Raises for an unknown class.
        if data.validation:
            model.align_dataset(data.validation)  # Raises for a label that the model does not have.
    return Candidate(spec, model)


def load_candidates(
    specs: Sequence[ModelSpec], data: EvaluationData, config: EvaluationConfig, *, quiet: bool
) -> list[Candidate]:
    """Loads the model of each of `specs`, and appends their ensemble if `config.ensemble` is set.

    Raises:
        InputError: With the messages for all models that cannot be loaded, or if a requirement in `config` refers to
            a class that no model has.
    """
    candidates = []
    error_messages = []
    with track_progress("Loading models", len(specs), quiet=quiet) as advance_progress:
        for spec in specs:
            try:
                candidates.append(_load_candidate(spec, data, config))
                if len(specs) > 1:
                    candidates[-1].model.release()
            except InputError as error:
                error_messages.append(error.message)
            advance_progress(1)
    if error_messages:
        raise InputError("\n\n".join(error_messages))
    if config.ensemble:
        spec = ModelSpec(source=None, name=make_unique_name("ensemble", [spec.name for spec in specs]))
        candidates.append(Candidate(spec, build_ensemble([candidate.model for candidate in candidates])))
    config.require_known_classes(name for candidate in candidates for name in candidate.class_names)
    return candidates


def measure_candidates(
    candidates: Sequence[Candidate],
    data: EvaluationData,
    config: EvaluationConfig,
    cache: ResultCache,
    executor: Executor,
    *,
    quiet: bool,
) -> list[ModelResult]:
    """Runs the checks of `config` for each of `candidates` on `executor`, and reuses the results in `cache`."""
    data.compute_ids(cache, [candidate.model.geometry for candidate in candidates], quiet=quiet)
    model_infos = [candidate.model.info for candidate in candidates]
    fine_tuning_ids = collect_training_ids(filter(has_untracked_base_model, model_infos))
    checks = [CHECKS[name] for name in config.check_names]
    runner = Runner(checks, data, config, cache, executor, config.thumbnails, fine_tuning_ids, model_infos)

    def measure_candidate(index: int, candidate: Candidate) -> ModelResult:
        spec = candidate.spec
        model = candidate.model
        if model.failure:
            return dataclasses.replace(runner.create_empty_result(spec, model), failure=model.failure)
        return runner.measure(spec, model, None if quiet else f"{spec.name} ({index + 1}/{len(candidates)})")

    jobs = [functools.partial(measure_candidate, index, candidate) for index, candidate in enumerate(candidates)]
    return executor.run_model_jobs(jobs)
