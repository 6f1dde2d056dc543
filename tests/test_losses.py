"""Tests the losses against values derived from their formulas."""

import numpy as np
import pytest
import tensorflow as tf

from tfrobust import InputError, losses
from tfrobust.core.heads import HEADS, get_evidential_head_name


def compute_loss(loss, logits, label):
    return float(loss(tf.constant([label]), tf.constant([logits], tf.float32)))


@pytest.mark.parametrize(
    ("make_loss", "logits", "label", "expected"),
    [
        (lambda: losses.Softmax(), [2, 0, -1], 0, 0.16984602),
        (lambda: losses.Softmax(0.1), [2, 0, -1], 0, 0.33651269),
        (lambda: losses.Sigmoid(), [2, 0, -1], 0, 0.37777896),
        (lambda: losses.Sigmoid(0.1), [2, 0, -1], 0, 0.42777896),
        (lambda: losses.Sigmoid(), [2, 0, -1], [1, 0, 0], 0.37777896),
        (lambda: losses.Sigmoid(), [2], 1, np.log1p(np.exp(-2))),
        (lambda: losses.Sigmoid(), [2], 0, np.log1p(np.exp(2))),
        (lambda: losses.Sigmoid(), [2], [1], np.log1p(np.exp(-2))),
        (lambda: losses.Abstention(0.5), [2, 0, -1, 1], 0, 0.26478426),
        (lambda: losses.Abstention(0.5), [2, 0, -1, 1], 2, 2.5541358),
        (lambda: losses.Abstention(0.1), [0, 0, 0, 30], 0, 2.8901388),
    ],
)
def test_loss_values(make_loss, logits, label, expected):
    assert compute_loss(make_loss(), logits, label) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("logits", "label", "evidence", "uncertainty", "data_losses", "kl_divergence"),
    [
        ([0, 0, 0], 0, "relu", 1, (1.0986123, 1.5, 0.83333333), 0),
        ([4, 1, -2], 0, "relu", 0.375, (0.47000363, 0.50952381, 0.27777778), 0.26527896),
        ([4, 1, -2], 2, "relu", 0.375, (2.0794415, 2.5928571, 1.2777778), 1.023008),
        ([4, 1, -2], 0, "softplus", 0.35467954, (0.52209157, 0.56474981, 0.31669807), 0.34634381),
        ([4, 1, -2], 0, "exp", 0.049626341, (0.083695882, 0.084422085, 0.013023192), 0.80658603),
    ],
)
def test_evidential_values(logits, label, evidence, uncertainty, data_losses, kl_divergence):
    compute_uncertainty = HEADS[get_evidential_head_name(evidence)].uncertainties["evidential_uncertainty"]
    assert compute_uncertainty(np.array(logits, float), np) == pytest.approx(uncertainty)
    for name, data_loss in zip(("log", "digamma", "squared"), data_losses, strict=True):
        for kl_weight in (0, 1):
            actual = compute_loss(losses.Evidential(name, evidence, kl_weight), logits, label)
            assert actual == pytest.approx(data_loss + kl_weight * kl_divergence, rel=1e-4)


@pytest.mark.parametrize("incorrect_logit", [20, 89])
def test_evidential_kl_divergence_is_stable_for_a_large_incorrect_logit(incorrect_logit):
    logits = [0.0, incorrect_logit, 0.0]
    data_loss = compute_loss(losses.Evidential(kl_weight=0), logits, 0)
    kl_divergence = compute_loss(losses.Evidential(kl_weight=1), logits, 0) - data_loss
    variable = tf.Variable([logits])
    with tf.GradientTape() as tape:
        loss = losses.Evidential()(tf.constant([0]), variable)
    assert 0 < kl_divergence < 100
    assert 0 < tape.gradient(loss, variable)[0, 1] < 10


@pytest.mark.parametrize(("loss_class", "label"), [(losses.Softmax, 3), (losses.Sigmoid, -1), (losses.Abstention, 2)])
def test_out_of_range_label_raises(loss_class, label):
    loss = loss_class()
    for loss_function in (loss, tf.function(lambda labels, logits: loss(labels, logits))):
        with pytest.raises(tf.errors.InvalidArgumentError, match="Labels must be in the range 0 to"):
            loss_function(tf.constant([label]), tf.zeros([1, 3]))


def test_softmax_rejects_a_single_logit():
    with pytest.raises(InputError, match="use Sigmoid"):
        compute_loss(losses.Softmax(), [2], 1)
