"""Tests Maeda et al.'s heads and layers, and Nakajima's index, on color photos with a frozen pretrained backbone."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from tfrobust.config.study import StudyConfig, get_dataset_label
from tfrobust.config.train import TrainConfig
from tfrobust.core.heads import HEADS, Head
from tfrobust.experiments import photo_findings
from tfrobust.experiments.photo_features import PhotoFeatures, extract_photo_features
from tfrobust.experiments.study_cache import RunResult, StudyCache
from tfrobust.experiments.study_report import StudyReport
from tfrobust.layers import FlipoutLayer
from tfrobust.metrics.calibration import compute_ece, compute_ece_floor
from tfrobust.metrics.coverage import compute_coverage, compute_coverage_statistics
from tfrobust.metrics.ood import compute_auroc_influences
from tfrobust.metrics.predictions import Predictions
from tfrobust.metrics.risk_coverage import compute_risks
from tfrobust.policy.calibration import fit_model_temperature
from tfrobust.storage.output_directory import OutputDirectory
from tfrobust.training.model_building.networks import LayerFactory
from tfrobust.training.model_building.specification import ModelSpecification
from tfrobust.training.trainer.fitting import fit, make_loss

FILES = ("heads.csv", "hidden_layers.csv", "heads.png", "index.png")
_BOOTSTRAP_RESAMPLE_COUNT = 50
_FLIPOUT_SAMPLE_COUNT = 16
_WIDTHS = (32, 128, 512)
_REGULARIZERS: dict[str, dict[str, Any]] = {"plain": {}, "dropout": {"dropout": 0.5}, "decay": {"weight_decay": 0.5}}


def _list_variants(config: StudyConfig) -> dict[str, dict[str, Any]]:
    """Returns the training settings of each variant by name."""
    smoothing = {"label_smoothing": config.label_smoothing}
    return {
        "softmax": {},
        "sigmoid": {"head": "sigmoid"},
        "softmax_smoothed": smoothing,
        "sigmoid_smoothed": {"head": "sigmoid", **smoothing},
        "sparse_vd_softmax": {"layers": "sparse_vd"},
        "sparse_vd_sigmoid": {"layers": "sparse_vd", "head": "sigmoid"},
        "flipout": {"layers": "flipout"},
        "evidential": {"head": "evidential"},
        "abstain": {"head": "abstain"},
    }


def _train_classifier(features: PhotoFeatures, epoch_count: int, settings: dict[str, Any]) -> tuple[keras.Model, Head]:
    """Trains a classifier on `features` as `train --freeze` does. A `width` in `settings` adds a hidden layer."""
    class_count = len(features.metadata["known"])
    config = TrainConfig(optimizer="adam", epochs=epoch_count, precision="float32", **settings)
    config = config.resolve_defaults(class_count)
    layer_factory = LayerFactory(config, len(features.training))
    head = make_loss(config).head
    inputs = keras.Input(features.training.values.shape[1:])
    x = inputs
    if config.width:
        x = layer_factory.create_weighted_layer(None, keras.layers.Dense, config.width, name="hidden")(x)
    if config.dropout:
        x = layer_factory.create_dropout("dropout")(x)
    model = keras.Model(inputs, layer_factory.create_logits_layer(head, class_count, x.shape[-1])(x))
    fit(ModelSpecification(model), features.training, features.validation, config)
    return model, HEADS[head]


def _compute_logits(model: keras.Model, inputs: np.ndarray) -> np.ndarray:
    """Returns the logits `[S,N,K]` of `model` for `inputs`. S is 1 unless the output layer is a Flipout layer."""
    if isinstance(output_layer := model.layers[-1], FlipoutLayer):
        samples = [output_layer.forward(keras.ops.array(inputs), noisy=True) for _ in range(_FLIPOUT_SAMPLE_COUNT)]
        return np.stack(samples)
    return np.asarray(model(inputs))[None]


def compute_head_metrics(clean: Predictions, corrupted: Predictions, ood_confidence: np.ndarray) -> dict[str, float]:
    """Returns the metrics by which heads are compared.

    `aurc` is computed on all three sets together, and counts every prediction for an OOD image as an error.

    Args:
        clean: The predictions for the clean images.
        corrupted: The predictions for the corrupted images.
        ood_confidence: The confidence `[M]` for each out-of-distribution (OOD) image.
    """
    confidence = np.concatenate([clean.confidence, corrupted.confidence, ood_confidence])
    is_correct = np.concatenate([clean.is_correct, corrupted.is_correct, np.zeros(len(ood_confidence), bool)])
    detection_scores = np.concatenate([clean.confidence, ood_confidence])
    is_in_distribution = np.arange(len(detection_scores)) < len(clean.confidence)
    return {
        "accuracy": float(clean.is_correct.mean()),
        "corrupted_accuracy": float(corrupted.is_correct.mean()),
        "ece": compute_ece(clean.confidence, clean.is_correct),
        "corrupted_ece": compute_ece(corrupted.confidence, corrupted.is_correct),
        "unknown_auroc": compute_auroc_influences(detection_scores, is_in_distribution)[0],
        "aurc": float(compute_risks(confidence, is_correct).mean()),
    }


def _bootstrap_metrics(
    clean: Predictions, corrupted: Predictions, ood_confidence: np.ndarray
) -> dict[str, list[float]]:
    """Returns the ranking metrics on each bootstrap resample. The seed is fixed, so that all heads are paired."""
    rng = np.random.default_rng(0)
    resamples = []
    for _ in range(_BOOTSTRAP_RESAMPLE_COUNT):
        rows = rng.integers(len(clean.confidence), size=len(clean.confidence))
        ood_rows = rng.integers(len(ood_confidence), size=len(ood_confidence))
        resamples.append(compute_head_metrics(clean.take(rows), corrupted.take(rows), ood_confidence[ood_rows]))
    return {key: [round(metrics[key], 4) for metrics in resamples] for key in photo_findings.RANKING_METRICS}


def _evaluate_head(get_features: Callable[[], PhotoFeatures], epoch_count: int, settings: dict[str, Any]) -> RunResult:
    """Trains a head with `settings`, and returns its metrics and their bootstrap resamples."""
    features = get_features()
    model, head = _train_classifier(features, epoch_count, settings)
    # The OOD labels are outside the model's classes. Only their confidences are used, so any valid label will do.
    ood_features = dataclasses.replace(features.ood, y_true=np.zeros_like(features.ood.y_true))
    test_sets = (features.clean, features.corrupted, ood_features)
    test_outputs = [(_compute_logits(model, subset.values), subset.y_true) for subset in test_sets]
    validation_logits = _compute_logits(model, features.validation.values)
    temperature = fit_model_temperature(head, validation_logits, features.validation.y_true)

    def predict(temperature: float) -> tuple[Predictions, Predictions, np.ndarray]:
        clean, corrupted, ood = (Predictions.from_logits(head, *outputs, temperature) for outputs in test_outputs)
        return clean, corrupted, ood.confidence

    clean, corrupted, ood_confidence = predict(1.0)
    calibrated_metrics = compute_head_metrics(*predict(temperature))
    metrics: dict[str, float | None] = {**compute_head_metrics(clean, corrupted, ood_confidence)}
    metrics["ece_if_perfect"] = compute_ece_floor(clean.confidence)
    for key in ("ece", "corrupted_ece"):
        metrics[f"{key}_calibrated"] = calibrated_metrics[key] if head.fit_loss else None
    return {"metrics": metrics, "resampled": _bootstrap_metrics(clean, corrupted, ood_confidence)}


def _evaluate_hidden_layer(
    get_features: Callable[[], PhotoFeatures], epoch_count: int, width: int, regularizer: str, seed: int
) -> RunResult:
    """Trains a classifier with a hidden layer of `width` units, and returns its neuron coverage and accuracies."""
    features = get_features()
    model, _ = _train_classifier(features, epoch_count, {"width": width, "seed": seed, **_REGULARIZERS[regularizer]})
    activations = np.asarray(model.get_layer("hidden")(features.clean.values))
    coverage_mean, coverage_std = compute_coverage_statistics(compute_coverage(activations))
    clean_accuracy, corrupted_accuracy = (
        float(np.mean(_compute_logits(model, subset.values)[0].argmax(axis=1) == subset.y_true))
        for subset in (features.clean, features.corrupted)
    )
    return {
        "width": width,
        "regulariser": regularizer,
        "seed": seed,
        "coverage_mean": coverage_mean,
        "coverage_cv": coverage_std / coverage_mean if coverage_mean else 0.0,
        "accuracy": clean_accuracy,
        "corrupted_accuracy": corrupted_accuracy,
    }


def run_study(config: StudyConfig, output_directory: OutputDirectory, *, quiet: bool) -> StudyReport:
    """Computes the runs of `config` that `output_directory` does not contain yet, and analyzes all of them."""
    epoch_count = config.epochs or 20
    seeds = range(config.seeds)
    variants = _list_variants(config)
    widths = _WIDTHS[:1] if config.quick else _WIDTHS
    settings = {
        "dataset": get_dataset_label(config.dataset),
        "backbone": "cnn1" if config.quick else get_dataset_label(config.model or ""),
        "epochs": epoch_count,
        **{key: config.to_json()[key] for key in ("image_size", "input_range", "limit", "label_smoothing")},
    }
    cache = StudyCache(output_directory, settings, quiet=quiet)
    # The extraction is lazy, so that rendering a finished study needs neither the dataset nor the backbone.
    get_features = functools.cache(
        lambda: extract_photo_features(config, output_directory.cache_directory, quiet=quiet)
    )
    metadata = cache.load_or_compute({"features": lambda: get_features().metadata})["features"]
    head_tasks = {
        f"{name}/{seed}": functools.partial(_evaluate_head, get_features, epoch_count, variants[name] | {"seed": seed})
        for name, seed in itertools.product(variants, seeds)
    }
    hidden_layer_tasks = {
        f"hidden/{width}/{regularizer}/{seed}": functools.partial(
            _evaluate_hidden_layer, get_features, epoch_count, width, regularizer, seed
        )
        for width, regularizer, seed in itertools.product(widths, _REGULARIZERS, seeds)
    }
    head_runs = cache.load_or_compute(head_tasks)
    hidden_layer_runs = list(cache.load_or_compute(hidden_layer_tasks).values())
    runs = {name: [head_runs[f"{name}/{seed}"] for seed in seeds] for name in variants}
    context = {"seed_count": config.seeds, "rankings": photo_findings.rank_variants(runs), "widths": widths}
    return StudyReport(
        photo_findings.evaluate_claims(runs, hidden_layer_runs),
        {"heads": photo_findings.build_variant_table(runs), "hidden_layers": hidden_layer_runs},
        photo_findings.create_plots(runs, hidden_layer_runs),
        settings | metadata | context | cache.describe_provenance(),
    )
