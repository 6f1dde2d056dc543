"""Reproduces Nakajima's experiments on the neuron coverage index σ/μ: the training runs behind figures 3 to 6."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import keras
import pandas as pd

import tfrobust
from tfrobust.config.study import StudyConfig, get_dataset_label, get_study_status
from tfrobust.config.train import TrainConfig
from tfrobust.core.errors import DivergenceError
from tfrobust.corruptions.digits import DIGITS
from tfrobust.data.loading import open_source
from tfrobust.experiments import nakajima_findings
from tfrobust.experiments.faults import FAULTS, FaultInjector
from tfrobust.experiments.study_cache import RunResult, StudyCache
from tfrobust.experiments.study_report import StudyReport
from tfrobust.storage.output_directory import OutputDirectory
from tfrobust.training.model_building.networks import build_network
from tfrobust.training.splits import split_validation

FILES = ("preliminary.csv", "application.csv", "noise.png", *(f"figure{number}.png" for number in (3, 4, 5, 6)))
_DEFAULT_EPOCH_COUNT = 2
_WIDTHS = (32, 128, 512)
_TRAINERS = ("sound", *FAULTS)


class _RunSpec(NamedTuple):
    """One training run.

    Attributes:
        dataset: The name or path of the dataset.
        trainer: "sound" for `tfrobust.train`, a key of `FAULTS` for the same with that fault, or "keras" for `fit`.
        settings: The keyword arguments of `tfrobust.train` that vary between runs.
    """

    dataset: str
    trainer: str
    settings: dict[str, Any]

    @property
    def name(self) -> str:
        """The key of the run in `numbers.json`."""
        return "/".join(map(str, [get_dataset_label(self.dataset), self.trainer, *self.settings.values()]))


def _train_with_keras(dataset: str, settings: dict[str, Any]) -> keras.Model:
    """Trains the network of `settings` on `dataset` with `Model.fit` and Keras's default optimizer settings."""
    config = TrainConfig(**{key: value for key, value in settings.items() if key != "quiet"})
    training_set, _ = split_validation(open_source(dataset).read("train"), config)
    keras.utils.set_random_seed(config.seed)
    model = build_network(config, "softmax", training_set.shape, training_set.class_count, len(training_set))
    model.compile(config.optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True), jit_compile=False)
    model.fit(training_set.read(), training_set.y_true, config.batch_size, config.epochs, verbose=0)
    return model


def _train_and_evaluate(config: StudyConfig, spec: _RunSpec) -> RunResult:
    """Returns the table row of the run `spec`: its settings, its metrics on clean and noisy images, and its status."""
    row = {"dataset": get_dataset_label(spec.dataset), "trainer": spec.trainer, **spec.settings}
    settings = spec.settings | config.train_options
    settings.update(epochs=config.epochs or _DEFAULT_EPOCH_COUNT, shift=0, precision="float32")
    try:
        if spec.trainer == "keras":
            model = _train_with_keras(spec.dataset, settings)
        else:
            callbacks = [FaultInjector(spec.trainer)] if spec.trainer in FAULTS else []
            model = tfrobust.train(spec.dataset, callbacks=callbacks, **settings)
    except DivergenceError:
        return row | {"status": "diverged"}
    report = tfrobust.check(
        {"model": model},
        spec.dataset,
        checks=["coverage", "corruptions"],
        corruption_kinds=["gaussian_noise"],
        **config.check_options,
    )
    entry = report.models["model"]
    metrics = report.figures("model")
    row |= {key: metrics.get(key) for key in ("accuracy", "mean_confidence", "coverage_mean", "coverage_cv")}
    severities = entry.get("corruptions", {}).get("by_severity", [])
    for noise_std, severity in zip(DIGITS["gaussian_noise"].strengths, severities, strict=False):
        row[f"confidence_at_{noise_std}"] = severity["confidence"]
        row[f"accuracy_at_{noise_std}"] = severity["accuracy"]["value"]
    return row | {"status": get_study_status(entry)}


def _load_or_compute_rows(cache: StudyCache, config: StudyConfig, specs: Iterable[_RunSpec]) -> list[RunResult]:
    tasks = {spec.name: functools.partial(_train_and_evaluate, config, spec) for spec in specs}
    return list(cache.load_or_compute(tasks).values())


def run_study(config: StudyConfig, output_directory: OutputDirectory, *, quiet: bool) -> StudyReport:
    """Computes the runs of `config` that `output_directory` does not contain yet, and analyzes all of them."""
    settings = {"dataset": get_dataset_label(config.dataset), "epochs": config.epochs or _DEFAULT_EPOCH_COUNT}
    cache = StudyCache(output_directory, settings, quiet=quiet)
    seeds = range(config.seeds)
    widths = _WIDTHS[:2] if config.quick else _WIDTHS
    networks = ["cnn1"] if config.quick else ["cnn1", "cnn2"]
    preliminary_specs = [
        _RunSpec(config.dataset, trainer, {"network": "mlp", "width": width, "optimizer": "sgd", "seed": seed})
        for width, trainer, seed in itertools.product(widths, _TRAINERS, seeds)
    ]
    application_specs = [
        _RunSpec(dataset, trainer, {"network": network, "optimizer": optimizer, "seed": seed})
        for dataset, network, optimizer, trainer, seed in itertools.product(
            config.others, networks, ("sgd", "adam"), (*_TRAINERS, "keras"), seeds
        )
    ]
    preliminary_rows = _load_or_compute_rows(cache, config, preliminary_specs)
    application_rows = _load_or_compute_rows(cache, config, application_specs)
    preliminary = pd.DataFrame(preliminary_rows).query("status == 'ok'")
    application = pd.DataFrame(application_rows).query("status == 'ok'")
    context = {
        "seed_count": config.seeds,
        "application_datasets": list(map(get_dataset_label, config.others)),
        "widths": widths,
        "failed_runs": [row for row in preliminary_rows + application_rows if row["status"] != "ok"],
    }
    return StudyReport(
        nakajima_findings.evaluate_claims(preliminary, application),
        {"preliminary": preliminary_rows, "application": application_rows},
        nakajima_findings.create_plots(preliminary, application),
        settings | context | cache.describe_provenance(),
    )
