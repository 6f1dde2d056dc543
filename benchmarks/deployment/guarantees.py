"""How often each kind of guarantee holds, in 200 resamples of CIFAR-10 and in simulations. Nothing is timed."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from mapie.classification import SplitConformalClassifier
from scipy import special
from sklearn.base import BaseEstimator, ClassifierMixin

import tfrobust
from benchmarks.fixtures import BenchmarkFixtures
from tfrobust.backends.served_model import open_export
from tfrobust.core.heads import HEADS
from tfrobust.core.policy import Policy
from tfrobust.core.results import Table, concatenate_tables
from tfrobust.data.images.resizing import resize
from tfrobust.policy import prediction_sets, thresholds
from tfrobust.policy.calibration import fit_model_temperature
from tfrobust.policy.decision import decide
from tfrobust.policy.guarantee import CalibrationScores, Guarantee, fit_thresholds
from tfrobust.policy.scores import DecisionScores

_RESAMPLE_COUNT = 200
_SIMULATION_COUNT = 500
_CALIBRATION_SIZE = 5000
_OOD_CALIBRATION_SIZE = 1000
_SET_COVERAGE = 0.95
_GUARANTEES = {
    "--max_error=0.1": Guarantee(max_error=0.1),
    "--max_error=0.2 --per_class": Guarantee(max_error=0.2, per_class=True),
    "--max_error=0.1 --max_unknown_accepted=0.05": Guarantee(max_error=0.1, max_unknown_accepted=0.05),
}
# Each row has a name, the error probability at a uniformly distributed confidence u, the image count and --max_error.
_SIMULATIONS: list[tuple[str, Callable[[np.ndarray], np.ndarray], int, float]] = [
    *(("just over 1% everywhere", lambda u: np.full_like(u, 0.01001), count, 0.01) for count in (2000, 10_000)),
    *(("7% error", lambda u: 0.001 + 0.6 * np.exp(-u / 0.12), count, 0.01) for count in (2000, 10_000)),
    *(("0.6% label noise", lambda u: 0.006 + 0.5 * np.exp(-u / 0.04), count, 0.01) for count in (10_000, 50_000)),
    *(("14% error", lambda u: 0.0005 + 0.75 * (1 - u) ** 4.5, count, 0.01) for count in (2000, 10_000)),
    *(("27% error", lambda u: 0.002 + 0.8 * (1 - u) ** 2, *row) for row in ((10_000, 0.01), (2000, 0.05))),
]


class _IdentityClassifier(ClassifierMixin, BaseEstimator):
    """A scikit-learn classifier whose inputs are its class probabilities, for MAPIE."""

    def fit(self, x: np.ndarray, y: np.ndarray) -> Self:
        self.classes_ = np.arange(x.shape[1])
        return self

    def predict_proba(self, x: np.ndarray) -> np.ndarray:
        return x

    def predict(self, x: np.ndarray) -> np.ndarray:
        return x.argmax(axis=1)


def _compute_served_outputs(model_path: Path, fixtures: BenchmarkFixtures, image_sets: list[np.ndarray]) -> Table:
    """Returns the logits and distances of `image_sets` from an export with centroids of the training split."""
    directory = fixtures.work_directory / "served"
    tfrobust.export(
        model_path, fixtures.cifar, directory, input_range=(0, 1), max_error=0.5, limit=2000, overwrite=True, quiet=True
    )
    served_model = open_export(directory)
    outputs = [served_model.decide(resize(images, served_model.geometry)) for images in image_sets]
    return concatenate_tables([{key: output[key] for key in ("logits", "distance")} for output in outputs])


class _Outcome(NamedTuple):
    """The result of fitting one guarantee to one calibration sample.

    Attributes:
        calibration_acceptance_rate: The acceptance rate on the images that the guarantee was tested on.
        holds: Whether the guarantee holds on all images.
        holds_on_unsampled: Whether the images outside the sample show no significant violation.
        acceptance_rate: The acceptance rate on those images, or NaN if no threshold satisfies the guarantee.
    """

    calibration_acceptance_rate: float
    holds: bool
    holds_on_unsampled: bool
    acceptance_rate: float


@dataclasses.dataclass(frozen=True)
class _CalibratedModel:
    """A model's scores for all images, at the temperature fitted to one calibration sample."""

    scores: DecisionScores
    probabilities: np.ndarray
    calibration_scores: CalibrationScores

    @classmethod
    def from_sample(cls, outputs: Table, labels: np.ndarray, indices: np.ndarray, ood_indices: np.ndarray) -> Self:
        """Calibrates on the rows `indices` and `ood_indices` of `outputs`. `labels` is −1 for OOD images."""
        head = HEADS["softmax"]
        logits = outputs["logits"][None]
        fitting_indices, testing_indices = np.split(indices, [len(indices) // 5])
        temperature = fit_model_temperature(head, logits[:, fitting_indices], labels[fitting_indices])
        decisions = decide(Policy(temperature=temperature), head, logits, None, np)
        scores = DecisionScores(decisions["label"], decisions["confidence"], outputs["distance"], labels)
        calibration_scores = CalibrationScores(
            scores.take(fitting_indices), scores.take(testing_indices), logits.shape[2], [scores.take(ood_indices)]
        )
        return cls(scores, decisions["probabilities"], calibration_scores)

    def evaluate_guarantee(self, guarantee: Guarantee, is_unsampled: np.ndarray) -> _Outcome:
        """Fits and verifies `guarantee`. `is_unsampled` marks the images outside the calibration sample."""
        policy = fit_thresholds(guarantee, self.calibration_scores)
        if policy is None:
            return _Outcome(0.0, True, True, math.nan)
        scores = self.scores
        is_accepted = scores.is_accepted_by(policy)
        is_in_distribution = scores.y_true >= 0
        groups = [is_in_distribution]
        if guarantee.per_class:
            groups = [is_in_distribution & (scores.y_pred == label) for label in np.unique(scores.y_pred)]
        # Each bound is a mask of a population, a mask of failures, and the maximum failure rate in that population.
        bounds = [(is_accepted & group, ~scores.is_correct, guarantee.max_error) for group in groups]
        if guarantee.max_unknown_accepted:
            bounds.append((~is_in_distribution, is_accepted, guarantee.max_unknown_accepted))
        p_values = [
            special.bdtrc((is_unsampled & population & failures).sum() - 1, (is_unsampled & population).sum(), max_rate)
            for population, failures, max_rate in bounds
        ]
        return _Outcome(
            self.calibration_scores.testing.is_accepted_by(policy).mean(),
            all(
                (population & failures).sum() <= max_rate * population.sum()
                for population, failures, max_rate in bounds
            ),
            min(p_values) > 0.05 / len(bounds),
            is_accepted[is_in_distribution & is_unsampled].mean(),
        )


def _evaluate_prediction_sets(
    probabilities: np.ndarray, labels: np.ndarray, indices: np.ndarray
) -> tuple[float, float, bool]:
    """Returns the coverage and the mean size of sets calibrated on `indices`, and whether all equal MAPIE's."""
    sets = probabilities >= prediction_sets.fit_min_probability(probabilities[indices, labels[indices]], _SET_COVERAGE)
    classifier = _IdentityClassifier().fit(probabilities, labels)
    mapie = SplitConformalClassifier(classifier, confidence_level=_SET_COVERAGE, conformity_score="lac")
    mapie_sets = mapie.conformalize(probabilities[indices], labels[indices]).predict_set(probabilities)[1][..., 0]
    return sets[np.arange(len(labels)), labels].mean(), sets.sum(axis=1).mean(), (sets == mapie_sets).all()


def _evaluate_on_cifar(fixtures: BenchmarkFixtures) -> Iterator[str]:
    """Samples with replacement, so a rate over all 10,000 test images is the exact population rate."""
    images, labels = tfrobust.load_data(fixtures.cifar, "test")
    ood_images, _ = tfrobust.load_data(fixtures.fashion_mnist, "test")
    model_outputs = [_compute_served_outputs(path, fixtures, [images, ood_images]) for path in fixtures.cifar_models]
    all_labels = np.append(labels, np.full(len(ood_images), -1))
    accuracies = [np.mean(outputs["logits"][: len(labels)].argmax(1) == labels) for outputs in model_outputs]
    yield "accuracies: " + ", ".join(f"{accuracy:.3f}" for accuracy in accuracies)

    selection_name = f"--max_error=0.1, the best of {len(model_outputs)} models"
    selection_guarantee = Guarantee(max_error=0.1, alpha=thresholds.ALPHA / len(model_outputs))
    outcomes: dict[str, list[_Outcome]] = {name: [] for name in (*_GUARANTEES, selection_name)}
    set_results = []
    for seed in range(_RESAMPLE_COUNT):
        rng = np.random.default_rng(seed)
        indices = rng.integers(len(labels), size=_CALIBRATION_SIZE)
        ood_indices = rng.integers(len(labels), len(all_labels), size=_OOD_CALIBRATION_SIZE)
        is_unsampled = ~np.isin(np.arange(len(all_labels)), np.append(indices, ood_indices))
        models = [_CalibratedModel.from_sample(outputs, all_labels, indices, ood_indices) for outputs in model_outputs]
        for name, guarantee in _GUARANTEES.items():
            outcomes[name].append(models[0].evaluate_guarantee(guarantee, is_unsampled))
        candidates = [model.evaluate_guarantee(selection_guarantee, is_unsampled) for model in models]
        outcomes[selection_name].append(max(candidates, key=lambda outcome: outcome.calibration_acceptance_rate))
        probabilities = models[0].probabilities[: len(labels)].astype(np.float64)
        set_results.append(_evaluate_prediction_sets(probabilities, labels, indices[_CALIBRATION_SIZE // 5 :]))

    for name, guarantee_outcomes in outcomes.items():
        _, holds, holds_on_unsampled, acceptance_rates = np.array(guarantee_outcomes).T
        yield (
            f"{name}: holds in {holds.sum():.0f} of {_RESAMPLE_COUNT}, and on unsampled images within sampling error "
            f"in {holds_on_unsampled.sum():.0f}; infeasible in {np.isnan(acceptance_rates).sum()}; "
            f"median acceptance rate {np.nanmedian(acceptance_rates):.1%}"
        )
    coverages, set_sizes, equals_mapie = np.array(set_results).T
    bound = prediction_sets.compute_coverage_bound(_CALIBRATION_SIZE * 4 // 5, _SET_COVERAGE, thresholds.ALPHA)
    yield (
        f"--set_coverage={_SET_COVERAGE}: {coverages.mean():.2%} on average with {set_sizes.mean():.2f} classes, and "
        f"at least the reported bound {bound:.2%} in {np.sum(coverages >= bound)}; all sets equal MAPIE's in "
        f"{equals_mapie.sum():.0f}"
    )


def _select_threshold_by_single_sequence(
    confidences: np.ndarray, is_correct: np.ndarray, candidates: np.ndarray, max_error: float
) -> float | None:
    """Selects a threshold by the baseline: one fixed sequence of binomial tests at the full significance level.

    It starts where the first sequence of `thresholds.select_threshold` does.
    """
    min_count = thresholds.get_sequence_starts(len(confidences), max_error, thresholds.ALPHA)[0]
    order = np.argsort(-confidences)
    accepted_counts = np.searchsorted(-confidences[order], -candidates, side="right")
    error_counts = np.cumsum(~is_correct[order])
    is_testable = accepted_counts >= min_count
    selected_threshold = None
    for threshold, accepted_count in zip(candidates[is_testable], accepted_counts[is_testable], strict=True):
        if special.bdtr(error_counts[accepted_count - 1], accepted_count, max_error) > thresholds.ALPHA:
            break
        selected_threshold = threshold
    return selected_threshold


def _evaluate_on_simulations() -> Iterator[str]:
    rng = np.random.default_rng(0)
    grid = np.linspace(0, 1, 20_001)
    for name, get_error_probability, image_count, max_error in _SIMULATIONS:
        true_risks = (np.cumsum(get_error_probability(grid)[::-1]) / np.arange(1, len(grid) + 1))[::-1]
        fitting_size = image_count // 5
        threshold_pairs = []
        for _ in range(_SIMULATION_COUNT):
            confidences = rng.random(image_count)
            is_correct = rng.random(image_count) >= get_error_probability(confidences)
            candidates = thresholds.propose_thresholds(confidences[:fitting_size])
            args = (confidences[fitting_size:], is_correct[fitting_size:], candidates, max_error)
            threshold_pairs.append([thresholds.select_threshold(*args), _select_threshold_by_single_sequence(*args)])
        summary, baseline_summary = (
            f"accepts {np.nan_to_num(1 - selected).mean():.1%}, infeasible {np.isnan(selected).mean():.1%}, "
            f"violated {np.mean(np.interp(selected, grid, true_risks) > max_error):.1%}"
            for selected in np.array(threshold_pairs, float).T
        )
        yield f"{name}, {image_count:,} images, --max_error={max_error}: {summary}. Single sequence: {baseline_summary}"


def run_benchmark(fixtures: BenchmarkFixtures) -> Iterator[str]:
    """Yields the results on CIFAR-10, and then those of the simulations."""
    yield from _evaluate_on_cifar(fixtures)
    yield from _evaluate_on_simulations()
