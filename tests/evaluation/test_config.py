import pytest

from tfrobust import InputError
from tfrobust.evaluation.config import EvaluationConfig


@pytest.mark.parametrize(
    ("options", "check_names", "ranking_key"),
    [
        ({"checks": "coverage"}, ["clean", "coverage", "served"], "balanced_accuracy"),
        (
            {"checks": "corruptions,clean"},
            ["clean", "temperature", "corruptions", "served"],
            "balanced_corruption_accuracy",
        ),
        ({"checks": [], "require": "size_mb<5"}, ["clean", "cost", "served"], "balanced_accuracy"),
        ({"checks": [], "costs": "1:20"}, ["clean", "expected_cost", "served"], "expected_cost"),
        ({"checks": [], "rank_by": "latency_ms"}, ["clean", "cost", "served"], "latency_ms"),
    ],
)
def test_options_select_checks_and_ranking_key(options, check_names, ranking_key):
    config = EvaluationConfig(**options)
    assert config.check_names == check_names
    assert config.ranking_key == ranking_key


def test_all_checks_run_by_default():
    assert {"radius", "ood", "cost"} <= set(EvaluationConfig().check_names)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"checks": "clean", "rank_by": "radius_l2"}, "needs radius"),
        ({"checks": "radios"}, "Did you mean 'radius'"),
        ({"rank_by": "acuracy"}, "Did you mean 'accuracy'"),
        ({"require": "accuracy.change>=0"}, "needs .baseline"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(InputError, match=message):
        EvaluationConfig(**options)


@pytest.mark.parametrize(
    "options", [{"rank_by": "expected_cost"}, {"require": "expected_cost<1"}, {"checks": "expected_cost"}]
)
def test_expected_cost_needs_costs(options):
    with pytest.raises(InputError, match="need `costs`"):
        EvaluationConfig(**options)
