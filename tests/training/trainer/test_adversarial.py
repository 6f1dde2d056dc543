import numpy as np
import pytest
import tensorflow as tf

from tfrobust.training.trainer.adversarial import compute_warmup_epsilon, run_fgsm, run_pgd

IMAGES = tf.constant([[0.0, 0.5, 0.5, 0.9]])


def test_attacks_maximize_a_linear_loss_at_a_vertex():
    def compute_loss(images):
        return tf.reduce_sum(images * [-1.0, -2, 3, 1])

    expected = np.array([[0, 0.2, 0.8, 1]])
    initial_offsets = tf.constant([[1.0, 1, -1, -1]])
    assert run_fgsm(compute_loss, IMAGES, 0.3).numpy() == pytest.approx(expected)
    assert run_pgd(compute_loss, IMAGES, tf.constant(0.3), 7, initial_offsets).numpy() == pytest.approx(expected)


def test_pgd_finds_an_interior_maximum_that_fgsm_overshoots():
    def compute_loss(images):
        return -tf.reduce_sum(tf.square(images - (IMAGES.numpy() + 0.08)))

    perturbed_images = run_pgd(compute_loss, IMAGES, tf.constant(0.3), 7, tf.zeros((1, 4)))
    assert (perturbed_images - IMAGES).numpy() == pytest.approx(0.08, abs=0.045)
    assert compute_loss(perturbed_images) > compute_loss(IMAGES)
    assert compute_loss(run_fgsm(compute_loss, IMAGES, 0.3)) < compute_loss(IMAGES)


def test_pgd_starts_at_the_initial_offsets():
    initial_offsets = tf.constant([[-1.0, -0.5, 0.5, 1]])
    perturbed_images = run_pgd(lambda images: 0 * images, IMAGES, tf.constant(0.2), 2, initial_offsets)
    assert perturbed_images.numpy() == pytest.approx(np.array([[0, 0.4, 0.6, 1]]))


def test_epsilon_warms_up_over_the_first_quarter():
    assert compute_warmup_epsilon(0.3, tf.constant([0, 0.125, 0.25, 1])).numpy() == pytest.approx([0, 0.15, 0.3, 0.3])
