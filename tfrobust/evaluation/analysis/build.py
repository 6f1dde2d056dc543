"""Builds the `Analysis` of a run from the results of its checks."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from tfrobust.core.preprocessing import format_shape
from tfrobust.data.dataset import ImageDataset
from tfrobust.data.images.thumbnails import THUMBNAIL_SIZE, to_thumbnail
from tfrobust.evaluation.analysis.class_metrics import MAX_REPORTED_CLASS_COUNT, select_classes
from tfrobust.evaluation.analysis.comparison import Comparison, has_results
from tfrobust.evaluation.analysis.decision_rule import describe_decision_rule
from tfrobust.evaluation.analysis.gate import Gate
from tfrobust.evaluation.analysis.image_index import ImageIndex
from tfrobust.evaluation.analysis.image_table import ImageTable
from tfrobust.evaluation.analysis.misclassifications import find_suspect_labels
from tfrobust.evaluation.analysis.model_summary import summarize_model
from tfrobust.evaluation.analysis.ranking import rank_models
from tfrobust.evaluation.analysis.recall_losses import describe_recall_losses
from tfrobust.evaluation.analysis.records import Analysis, Provenance
from tfrobust.evaluation.analysis.requirement import Requirement
from tfrobust.evaluation.analysis.text.next_command import build_export_command, can_export
from tfrobust.evaluation.analysis.text.verdict import Verdict
from tfrobust.evaluation.analysis.text.weaknesses import describe_weaknesses
from tfrobust.evaluation.catalog import METRICS
from tfrobust.evaluation.config import EvaluationConfig
from tfrobust.evaluation.model_result import ModelResult

_CANDIDATE_COUNT_NOTE = "--candidate_count corrects the guarantee for selecting the model on the same images."


def _describe_device_conflict(comparison: Comparison, key: str) -> str | None:
    names = [name for name in comparison.models if comparison.estimate(name, key)]
    if not (devices := comparison.list_conflicting_devices(names, key)):
        return None
    return (
        f"Latency was measured on different devices ({', '.join(devices)}), so the models are not compared on it. Set "
        "CUDA_VISIBLE_DEVICES=-1 to measure all of them on the CPU."
    )


def _collect_notes(index: ImageIndex, comparison: Comparison, provenance: Provenance) -> list[str]:
    notes = list(provenance.get("notes", ()))
    if duplicate_count := len(index.names) - len(index.unique_ids):
        notes.append(
            f"{duplicate_count:,} of the {len(index.names):,} test images are duplicates. Each image is counted once."
        )
    if device_conflict := _describe_device_conflict(comparison, "latency_ms"):
        notes.append(device_conflict)
    if (class_count := len(np.unique(index.labels))) > MAX_REPORTED_CLASS_COUNT:
        notes.append(
            f"Of the {class_count:,} classes, metrics are reported for the {MAX_REPORTED_CLASS_COUNT} with the lowest "
            "recall, and for those that --rank_by and --require name."
        )
    per_pixel_keys = [key for key, metric in METRICS.items() if metric.is_per_pixel]
    estimates = (comparison.estimate(name, key) for name in comparison.models for key in per_pixel_keys)
    if comparison.common_shape and any(estimates):
        notes.append(
            "The models' input sizes differ, and an L2 norm grows with the square root of the pixel count. L2 metrics "
            "are therefore ranked and gated per pixel, and shown at the smallest input size, "
            f"{format_shape(comparison.common_shape)}."
        )
    return notes


def _suggest_export(
    verdict: Verdict, gate: Gate, requirements: Sequence[Requirement], provenance: Provenance
) -> tuple[str | None, list[str]]:
    """Returns the `export` command for the first selected model that can be exported, or None, and notes on it."""
    specs = {
        name: model.spec for name, model in gate.comparison.models.items() if has_results(model) and can_export(model)
    }
    # The baseline may be selected without having been gated.
    absolute_requirements = [requirement for requirement in requirements if not requirement.metric_key.is_change]
    for name in verdict.select_models():
        if name in specs and all(gate.evaluate(requirement, name).is_met for requirement in absolute_requirements):
            command = build_export_command(
                specs[name], len(specs), provenance["settings"], provenance.get("sources", {})
            )
            return command, [_CANDIDATE_COUNT_NOTE] if len(specs) > 1 else []
    return None, []


def _create_thumbnails(analysis: Analysis, test_data: ImageDataset) -> dict[int, str]:
    """Returns a thumbnail of each image that the page shows, by its index in `test_data`."""
    image_lists = [analysis.suspect_labels]
    for name in analysis.featured_names:
        image_lists += analysis.models[name].list_image_lists()
    indices = sorted({example.index for image_list in image_lists for example in image_list.examples})
    images = test_data.read_unresized(np.array(indices), THUMBNAIL_SIZE) if indices else []
    return {index: to_thumbnail(image, THUMBNAIL_SIZE) for index, image in zip(indices, images, strict=True)}


def build_analysis(
    models: Sequence[ModelResult], test_data: ImageDataset, config: EvaluationConfig, provenance: Provenance
) -> Analysis:
    """Ranks and gates `models` from their per-image tables, without running any model.

    Args:
        models: The results of each model, including those that failed.
        test_data: Every test image, including duplicates, with the data's own labels.
        config: The ranking metric, requirements and baseline.
        provenance: The inputs and environment of the run.
    """
    index = ImageIndex.from_dataset(test_data, models)
    comparison = Comparison(models, index.label_names)
    ranking_key = comparison.classes.canonicalize_key(config.ranking_key)
    class_names = select_classes(comparison, map(comparison.classes.canonicalize_key, config.requested_keys))
    ranking = rank_models(comparison, ranking_key)
    gate = Gate(comparison, config.baseline, index.label_names, config.allow_weak_classes or config.costs is not None)
    requirement_results = gate.evaluate_all(config.require)
    summaries = {
        name: summarize_model(
            name,
            comparison,
            index,
            baseline=config.baseline,
            check_names=provenance["checks"],
            class_names=class_names,
            include_thumbnails=config.thumbnails,
        )
        for name in comparison.models
    }
    verdict = Verdict(
        models=summaries,
        ranking=ranking,
        candidates=comparison.list_candidates(ranking_key),
        incomparable_reason=_describe_device_conflict(comparison, ranking_key),
        baseline=config.baseline,
        requirement_results=requirement_results,
    )
    next_command, next_command_notes = _suggest_export(verdict, gate, config.require, provenance)
    selected_name = next(iter(verdict.select_models()), ranking.best_model)
    decision_check = "clean" if config.costs is None else "expected_cost"
    class_findings = [
        *(describe_decision_rule(selected_name, summaries[selected_name]) if selected_name else ()),
        *describe_recall_losses(comparison, selected_name, config.baseline, decision_check),
    ]
    trusted_models = [comparison.models[name] for name in ranking.order if name in comparison.valid_names]
    is_suspect, suspect_labels = find_suspect_labels(index, trusted_models)
    analysis = Analysis(
        models=summaries,
        ranking=ranking,
        baseline=config.baseline,
        requirement_results=requirement_results,
        verdict=verdict.list_sentences(class_findings),
        weaknesses=[] if ranking.best_model is None else describe_weaknesses(summaries[ranking.best_model]),
        nakajima_comparison=verdict.compare_with_nakajima_rule(),
        next_command=next_command,
        next_command_notes=next_command_notes,
        notes=_collect_notes(index, comparison, provenance),
        common_shape=comparison.common_shape,
        suspect_labels=suspect_labels,
        thumbnails={},
        provenance=provenance,
        image_table=ImageTable(index, list(filter(has_results, models)), is_suspect),
    )
    if not config.thumbnails:
        return analysis
    return dataclasses.replace(analysis, thumbnails=_create_thumbnails(analysis, test_data))
