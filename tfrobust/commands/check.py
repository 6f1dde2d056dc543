"""`check`: evaluates models on a dataset, and returns a `Report`."""

import tempfile
from pathlib import Path
from typing import Any

from tfrobust.config.options import accept_options
from tfrobust.core.errors import InputError, MachineError, translate_resource_errors
from tfrobust.data.images.thumbnails import remove_thumbnails
from tfrobust.evaluation.analysis.build import build_analysis
from tfrobust.evaluation.candidates import load_candidates, measure_candidates, resolve_baseline
from tfrobust.evaluation.config import EvaluationConfig
from tfrobust.evaluation.data import EvaluationData
from tfrobust.evaluation.executors.executor import create_executor
from tfrobust.evaluation.provenance import build_provenance
from tfrobust.models.ood_datasets import parse_ood_sources
from tfrobust.models.specs import build_model_specs, read_stored_data_range
from tfrobust.reporting.report import REPORT_FILES, Report
from tfrobust.storage.files import StrPath
from tfrobust.storage.output_directory import lock_output_directory
from tfrobust.storage.result_cache import ResultCache


@accept_options(EvaluationConfig)
def check(
    models: Any,
    dataset: Any,
    out: StrPath | None = None,
    *,
    ood: Any = None,
    validation: Any = None,
    baseline: Any = None,
    scheduler: str | None = None,
    quiet: bool = False,
    **options: Any,
) -> Report:
    """Evaluates models on the same images, ranks them, and tests them against requirements.

    Args:
        models: A Keras model, a path, or a function from images to class scores; a list of them; or a dict of them
            by name. The models are not modified.
        dataset: A dataset's name or path, `(images, labels)`, or a dataset object. Its test split is read.
        out: The output directory for the report. Results are cached in it as they finish, and a later call reuses
            them. If it is None, nothing is saved.
        ood: Out-of-distribution images: a dataset, a list of datasets, or a dict of them by name.
        validation: Labeled images for temperature scaling and for the decision rule of `costs`.
        baseline: The model to compare the others with: one of `models`, its name, or an additional model.
        scheduler: The address of a Dask scheduler, to run the measurements on its workers.
        quiet: Whether to suppress progress output.
        **options: The arguments under "Keyword Args". Each also accepts the text of its command-line flag. One that
            takes a value for each model accepts a list.

    Returns:
        The report. Unmet requirements are in `report.failures`, and models that could not be measured are in
        `report.failed`. Neither raises an exception.

    Raises:
        InputError: An argument, a model or the dataset is invalid, or another preprocessing or class order is much
            better and `trust_inputs` is false.
        MachineError: The disk is full or memory is exhausted. If the measurements had finished, its `report`
            attribute holds the report.

    Examples:
        >>> import numpy as np
        >>> images = np.random.default_rng(0).random((200, 4, 4, 1))
        >>> labels = np.arange(200) % 2
        >>> images[labels == 1] /= 4
        >>> def score_brightness(batch):
        ...     return np.stack([batch.mean(axis=(1, 2, 3)) * 20, np.full(len(batch), 5.0)], axis=1)
        >>> report = check({"brightness": score_brightness}, (images, labels), checks="clean", quiet=True)
        >>> report.recommended, report.figures("brightness")["accuracy"]
        ('brightness', 1.0)
    """
    sources, baseline_name = resolve_baseline(models, baseline)
    config = EvaluationConfig(**options, baseline=baseline_name)
    specs = build_model_specs(sources, config)
    ood_sources = parse_ood_sources(ood)
    classes = options.get("classes")
    if config.ranking_check_name == "ood" and not ood_sources:
        raise InputError(f"--rank_by={config.rank_by} needs --ood.")
    with (
        lock_output_directory(out, "check", REPORT_FILES, [sources, classes, options.get("costs")]) as output_directory,
        translate_resource_errors(),
        tempfile.TemporaryDirectory() as temporary_directory,
        create_executor(scheduler) as executor,
    ):
        cache_directory = output_directory.cache_directory / "results" if output_directory else None
        cache = ResultCache(cache_directory, Path(temporary_directory))
        if not config.thumbnails:
            cache.remove_if(lambda content: remove_thumbnails(content) != content)
        data = EvaluationData(
            config,
            dataset,
            ood_sources,
            validation,
            stored_range=read_stored_data_range(specs),
            has_multiple_models=len(specs) > 1,
            has_ood_check="ood" in config.check_names,
        )
        data.load_cached_ids(cache)
        candidates = load_candidates(specs, data, config, quiet=quiet)
        results = measure_candidates(candidates, data, config, cache, executor, quiet=quiet)
        provenance = build_provenance(
            config, data, dataset=dataset, validation=validation, classes=classes, ood_sources=ood_sources
        )
        report = Report(build_analysis(results, data.test, config, provenance))
        if output_directory:
            try:
                with translate_resource_errors(output_directory.path):
                    report.write_into(output_directory)
                    cache.remove_other_prefixes()
            except MachineError as error:
                error.report = report
                raise
    return report
