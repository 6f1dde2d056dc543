"""The calibration behind the cost-minimizing decision rule."""

import numpy as np
import pytest
from scipy import special
from sklearn.linear_model import LogisticRegression

from tfrobust.core.heads import HEADS
from tfrobust.policy.costs import ClassCalibration, compute_prior_shift, fit_class_calibration, predict_min_cost
from tfrobust.policy.decision import decide
from tfrobust.policy.rule_fitting import RuleObjective


def simulate_scores(generator, labels, class_count, distance):
    """Returns the log-likelihoods `[N,K]` of normal features whose mean is `distance` along the axis of the label."""
    features = generator.normal(size=(len(labels), class_count))
    features[np.arange(len(labels)), labels] += distance
    return distance * features


@pytest.mark.parametrize("class_costs", [(1, 1, 1), (1, 0, 20), (1, 5, 1e9)])
@pytest.mark.parametrize("temperature", [0.2, 1, 5, 1000])
def test_fit_recovers_the_temperature_and_the_class_priors(temperature, class_costs):
    generator = np.random.default_rng(0)
    priors = np.array([0.85, 0.1, 0.05])
    labels = generator.choice(3, 20_000, p=priors)
    log_probabilities = special.log_softmax(temperature * simulate_scores(generator, labels, 3, 1.5), axis=1)
    calibration = fit_class_calibration(log_probabilities, labels, np.array(class_costs)[:, None] * (1 - np.eye(3)))
    assert calibration.temperature == pytest.approx(temperature, rel=0.05)
    assert special.softmax(calibration.biases) == pytest.approx(priors, abs=0.01)


def test_binary_fit_on_many_images_matches_logistic_regression():
    generator = np.random.default_rng(0)
    labels = (generator.random(20_000) < 0.06).astype(int)
    logits = 3 * simulate_scores(generator, labels, 2, 1.5)
    log_probabilities = special.log_softmax(logits, axis=1)
    expected = LogisticRegression(tol=1e-8).fit(np.diff(logits), labels).predict_proba(np.diff(logits))
    calibrated = fit_class_calibration(log_probabilities, labels).apply(log_probabilities, np)
    assert np.exp(calibrated) == pytest.approx(expected, abs=0.003)


def test_separable_images_leave_enough_uncertainty_for_the_costs_to_apply():
    labels = np.repeat([0, 1], [100, 3])
    calibration = fit_class_calibration(special.log_softmax(3.0 * np.eye(2)[labels], axis=1), labels)
    assert predict_min_cost(calibration, np.log([[0.55, 0.45]]), np.array([[0, 1], [100, 0]])).tolist() == [1]


def test_two_images_for_each_of_many_classes_do_not_overfit_the_biases():
    generator = np.random.default_rng(0)
    labels = generator.integers(200, size=400)
    log_probabilities = special.log_softmax(simulate_scores(generator, labels, 200, 3.0), axis=1)
    # The true biases are 0. Maximum likelihood gives −∞ for the 13% of classes that have no image.
    assert np.abs(fit_class_calibration(log_probabilities, labels).biases).max() < 0.75


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    "log_probabilities",
    [np.log([[0.5, 0.5]] * 4), np.array([[0, -np.inf], [-np.inf, 0]] * 2)],
    ids=["constant", "hard"],
)
@pytest.mark.parametrize("labels", [[0, 0, 0, 0], [0, 1, 0, 1], [1, 1, 0, 1]])
def test_degenerate_input_gives_finite_parameters(log_probabilities, labels):
    calibration = fit_class_calibration(log_probabilities, np.array(labels))
    assert np.isfinite([np.log(calibration.temperature), *calibration.biases]).all()


@pytest.mark.parametrize("sample_count", [1, 3])
@pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)
def test_calibrated_probabilities_match_the_class_frequencies_for_every_head(head, sample_count):
    generator = np.random.default_rng(0)
    labels = (generator.random(2000) < 0.1).astype(int)
    logits = simulate_scores(generator, labels, 2 + head.extra_logit_count, 1.5)
    logits = logits + generator.normal(0, 0.3, (sample_count, *logits.shape))
    log_probabilities = head.compute_log_probabilities(logits, np)
    calibrated = fit_class_calibration(log_probabilities, labels).apply(log_probabilities, np)
    assert np.exp(calibrated[:, 1]).mean() == pytest.approx(labels.mean(), abs=0.001)


def test_binary_rule_has_the_threshold_of_the_cost_ratio():
    probabilities = np.array([1 / 21 - 1e-6, 1 / 21 + 1e-6])
    log_probabilities = np.log(np.stack([1 - probabilities, probabilities], axis=1))
    predicted = predict_min_cost(ClassCalibration(1.0, np.zeros(2)), log_probabilities, np.array([[0, 1], [20, 0]]))
    assert predicted.tolist() == [0, 1]


@pytest.mark.parametrize(("class_count", "image_count"), [(2, 200), (7, 1000), (1000, 2000)])
def test_prior_shift_is_rare_for_samples_of_one_population(class_count, image_count):
    generator = np.random.default_rng(0)
    priors = generator.dirichlet(np.ones(class_count))
    samples = generator.multinomial(image_count, priors, (100, 2))
    assert np.mean([compute_prior_shift(*class_sizes).any() for class_sizes in samples]) <= 0.03


def test_prior_shift_pools_the_classes_that_did_not_change():
    shift = compute_prior_shift(np.array([4510, 4490, 1000]), np.array([4940, 4960, 100]) // 10)
    assert np.exp(shift) == pytest.approx([1.1, 1.1, 0.1], rel=0.06)
    assert shift[0] == shift[1]


@pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)
def test_export_fits_and_serves_the_rule_that_check_scores(head):
    generator = np.random.default_rng(0)
    labels = generator.choice(3, 600, p=[0.8, 0.1, 0.1])
    logits = simulate_scores(generator, labels, 3 + head.extra_logit_count, 1.5)[None]
    cost_matrix = np.array([[0, 1, 2], [20, 0, 3], [5, 1, 0.0]])
    log_probabilities = head.compute_log_probabilities(logits, np)
    calibration = fit_class_calibration(log_probabilities, labels, cost_matrix)
    policy = RuleObjective(costs=cost_matrix).fit_policy(head, logits, labels, np.arange(600))
    served_labels = decide(policy, head, logits, None, np)["label"]
    assert served_labels.tolist() == predict_min_cost(calibration, log_probabilities, cost_matrix).tolist()


def test_rule_is_near_optimal_where_the_formula_does_not_describe_the_model():
    """A tenth of the positives look like negatives, so the log odds are not linear in the score."""
    generator = np.random.default_rng(0)
    labels = np.repeat([0, 1], [15_000, 1000])
    scores = generator.normal(4.0 * labels * (generator.random(len(labels)) > 0.1))
    cost_matrix = np.array([[0, 1], [20, 0]])
    thresholds = np.linspace(-2, 6, 801)
    costs = 15 * special.ndtr(-thresholds) + 20 * (0.1 * special.ndtr(thresholds) + 0.9 * special.ndtr(thresholds - 4))
    fit_points, grid_points = (special.log_softmax(np.outer(values, [0, 1]), axis=1) for values in (scores, thresholds))
    predicted = predict_min_cost(fit_class_calibration(fit_points, labels, cost_matrix), grid_points, cost_matrix)
    assert costs[predicted.argmax()] < 1.03 * costs.min()
