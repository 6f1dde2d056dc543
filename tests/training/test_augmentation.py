import numpy as np
import pytest

from tfrobust.config.train import TrainConfig
from tfrobust.corruptions import KINDS, SUITES
from tfrobust.training.augmentation import Augmentation, apply_color_curves, sample_color_curves, sample_kernels
from tfrobust.training.backbone_features import Features
from tfrobust.training.trainer.batches import BatchLoader


def augment_images(images, **options):
    augmentation = Augmentation.from_config(TrainConfig(**options), images.shape[1:])
    return augmentation.apply(images, np.random.default_rng(0), len(images), slice(None))


def make_random_images(*shape):
    return np.random.default_rng(1).random(shape, np.float32)


@pytest.mark.parametrize(
    ("options", "padding", "padding_mode", "flips"),
    [
        ({}, 1, "edge", {False}),
        ({"augment": "photo"}, 2, "reflect", {False, True}),
        ({"augment": "photo", "flip": False}, 2, "reflect", {False}),
    ],
)
def test_outputs_are_exactly_the_possible_crops(options, padding, padding_mode, flips):
    [image] = make_random_images(1, 16, 20, 3)
    padded_image = np.pad(image, ((padding, padding), (padding, padding), (0, 0)), padding_mode)
    expected_crops = set()
    for top, left in np.ndindex(2 * padding + 1, 2 * padding + 1):
        crop = padded_image[top : top + 16, left : left + 20]
        expected_crops |= {(crop[:, ::-1] if is_flipped else crop).tobytes() for is_flipped in flips}
    assert {output.tobytes() for output in augment_images(np.stack([image] * 600), **options)} == expected_crops


@pytest.mark.parametrize("shape", [(32, 32, 3), (28, 28, 1), (120, 90, 3), (1, 4, 1), (8, 8, 4)])
def test_robust_preserves_shape_and_range_and_skips_some_images(shape):
    images = make_random_images(60, *shape)
    original_images = images.copy()
    robust_images = augment_images(images, augment="robust")
    photo_images = augment_images(images, augment="photo")
    assert robust_images.shape == images.shape
    assert robust_images.dtype == np.float32
    assert robust_images.min() >= 0
    assert robust_images.max() <= 1
    assert 0.1 < (robust_images == photo_images).all(axis=(1, 2, 3)).mean() < 0.6
    assert (images == original_images).all()


def test_kernels_sum_to_one():
    assert sample_kernels(np.random.default_rng(0), 50).sum(axis=(1, 2)) == pytest.approx(1, abs=1e-5)


def test_color_curves_match_polyval():
    images = make_random_images(5, 4, 6, 3)
    curves = sample_color_curves(np.random.default_rng(0), 5, 3)
    expected = [
        [np.polyval(curves[index, :, channel], images[index, ..., channel]) for channel in range(3)]
        for index in range(5)
    ]
    assert apply_color_curves(images, curves) == pytest.approx(np.moveaxis(expected, 1, 3), abs=1e-5)


def test_color_curve_endpoints_are_ordered_and_in_range():
    curves = sample_color_curves(np.random.default_rng(0), 50, 3)
    values_at_zero = curves[:, -1]
    values_at_one = curves.sum(axis=1)
    assert (values_at_zero >= 0).all()
    assert (values_at_zero < values_at_one).all()
    assert (values_at_one <= 1 + 1e-6).all()


def test_batch_depends_on_seed_and_step_but_not_on_replica_count():
    inputs = Features(make_random_images(40, 64, 64, 3), np.arange(40))

    def load_batch(step, replica_count=1, seed=0):
        config = TrainConfig(augment="robust", noise=0.1, batch_size=12, seed=seed)
        loader = BatchLoader(inputs, Augmentation.from_config(config, (64, 64, 3)), config, replica_count)
        return np.concatenate([loader.load_shard(step, replica_id)[0] for replica_id in range(replica_count)])

    assert (load_batch(4) == load_batch(4, replica_count=3)).all()
    assert (load_batch(4) != load_batch(5)).any()
    assert (load_batch(4) != load_batch(4, seed=1)).any()


def test_similar_corruptions_are_a_proper_subset_of_the_suite():
    corruptions = set(Augmentation(robust=True).similar_corruptions)
    assert "gaussian_noise" in corruptions
    assert corruptions <= set(KINDS)
    assert len(SUITES["common"].keys() - corruptions) >= 7
    assert Augmentation(1, flip=True).similar_corruptions == ()
    assert "shot_noise" in Augmentation(noise=0.1).similar_corruptions


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, True), ({"augment": "shift"}, False), ({"augment": "photo"}, False), ({"noise": 0.1}, False)],
)
def test_freeze_reuses_features_unless_augmentation_is_specified(options, expected):
    assert TrainConfig(model="model.keras", freeze=True, **options).reuses_features == expected
