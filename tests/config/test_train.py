import pytest

import tfrobust
from tfrobust.config.train import TrainConfig


@pytest.mark.parametrize(
    "options",
    [
        {"head": "evidential", "label_smoothing": 0.1},
        {"head": "abstain", "evidence": "relu"},
        {"kl_weight": 1},
        {"epochs": 0},
        {"epoch": 3},
        {"limit": 1},
        {"freeze": True},
        {"input_range": "0:255"},
        {"model": "base.keras", "network": "mlp"},
    ],
)
def test_invalid_option_raises_before_dataset_is_read(options):
    with pytest.raises(tfrobust.InputError, match=list(options)[-1]):
        tfrobust.train("nonexistent dataset", **options)


@pytest.mark.parametrize(
    ("options", "expected"), [({"head": "sigmoid"}, 0.01), ({}, 0.1), ({"head": "sigmoid", "kl_weight": 0.1}, 0.1)]
)
def test_sigmoid_head_divides_only_default_kl_weight(options, expected):
    assert TrainConfig(layers="sparse_vd", **options).resolve_defaults(10).kl_weight == pytest.approx(expected)
