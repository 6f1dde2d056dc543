"""Selects, among the models that can satisfy a guarantee, the one with the best `ExportRecord.selection_metric`."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from tfrobust.config.export import ExportConfig
from tfrobust.core.errors import InputError, NotFiniteError
from tfrobust.core.export_record import ExportRecord
from tfrobust.core.model import ModelSpec
from tfrobust.data.dataset import ImageDataset
from tfrobust.exporting.fitting import ExportFitter, FittedExport
from tfrobust.exporting.graph import require_graph
from tfrobust.exporting.held_out import CannotExportError
from tfrobust.models.leakage import collect_training_ids
from tfrobust.models.loading import load_model, prefix_errors_with
from tfrobust.models.preprocessed import PreprocessedModel
from tfrobust.policy.guarantee import Guarantee
from tfrobust.policy.thresholds import ALPHA, get_min_accepted_count


def build_guarantee(config: ExportConfig, model_count: int, ood_sets: Mapping[str, ImageDataset]) -> Guarantee:
    """Returns the guarantee of `config`, with a Bonferroni correction for selecting among `model_count` models.

    Raises:
        InputError: `ood_sets` has too few images to test `--max_unknown_accepted`.
    """
    guarantee = Guarantee(
        max_error=config.max_error,
        per_class=config.per_class,
        max_unknown_accepted=config.max_unknown_accepted,
        max_miss_rate=config.max_miss_rate,
        known_share=config.known_share,
        alpha=ALPHA / max(model_count, config.candidate_count),
    )
    if (max_rate := config.max_unknown_accepted) is None:
        return guarantee
    if not ood_sets:
        raise InputError("--max_unknown_accepted needs out-of-distribution images to test on. Pass them with --ood.")
    min_image_count = get_min_accepted_count(max_rate, guarantee.alpha_per_guarantee)
    for name, ood_set in ood_sets.items():
        if len(ood_set) < min_image_count:
            raise InputError(
                f"--max_unknown_accepted={max_rate:g} needs at least {min_image_count:,} images in each OOD dataset, "
                f"even if none is accepted, but {name} has {len(ood_set):,}. Pass more images, or raise the limit."
            )
    return guarantee


@contextlib.contextmanager
def _record_rejection(spec: ModelSpec, rejections: dict[str, str]) -> Iterator[None]:
    """Suppresses an error that disqualifies only the model of `spec`, and stores its message in `rejections`."""
    try:
        with prefix_errors_with(spec):
            yield
    except CannotExportError as error:
        rejections[spec.name] = error.message
    except NotFiniteError as error:
        rejections[spec.name] = f"{spec.path or spec.name}: {error}."


def _compute_loss(record: ExportRecord) -> float:
    """Returns the `selection_metric` of `record`, signed so that lower is better."""
    value = getattr(record, record.selection_metric)
    return -value if record.selection_metric == "accepted_share" else value


def select_best_export(specs: Sequence[ModelSpec], fitter: ExportFitter) -> FittedExport:
    """Fits each model of `specs` with `fitter`, and returns the first with the best `selection_metric`.

    All models are loaded before any is measured.

    Raises:
        InputError: A model cannot be loaded, or no model can satisfy the guarantee.
    """
    models: dict[str, PreprocessedModel] = {}
    rejections: dict[str, str] = {}
    for spec in specs:
        with _record_rejection(spec, rejections):
            model = load_model(spec, fitter.test, trust_inputs=fitter.config.trust_inputs, on_open=require_graph)
            model.release()
            models[spec.name] = model
    fitter = dataclasses.replace(fitter, training_ids=collect_training_ids(model.info for model in models.values()))
    best_export = None
    metric_values = dict.fromkeys(spec.name for spec in specs)
    for spec in specs:
        if spec.name not in models:
            continue
        with _record_rejection(spec, rejections):
            fitted_export = fitter.fit(spec.name, models[spec.name])
            metric_values[spec.name] = getattr(fitted_export.record, fitted_export.record.selection_metric)
            if best_export is None or _compute_loss(fitted_export.record) < _compute_loss(best_export.record):
                best_export = fitted_export
        models.pop(spec.name).release()
    if best_export is None:
        summary = (
            f"None of the {len(specs)} models can be exported. The significance level {ALPHA:g} is divided among them, "
            "so fewer models need fewer calibration images."
        )
        raise InputError("\n".join([summary, *rejections.values()] if len(specs) > 1 else rejections.values()))
    notes = [*(f"Rejected {message}" for message in rejections.values()), *best_export.record.notes]
    if (candidate_count := fitter.config.candidate_count) > len(specs):
        notes.insert(0, f"The guarantee is corrected for selection among {candidate_count} models.")
    record = dataclasses.replace(best_export.record, compared=metric_values, notes=notes)
    return dataclasses.replace(best_export, record=record)
