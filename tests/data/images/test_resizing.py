import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from tfrobust.core.errors import InputError
from tfrobust.core.preprocessing import FIT_MODES, RESIZE_METHODS, Geometry
from tfrobust.data.images import resizing
from tfrobust.data.images.resizing import downsample_image, resize, resize_tensor

RNG = np.random.default_rng(0)
IMAGES = [RNG.integers(256, size=(*size, 3), dtype=np.uint8) for size in ((31, 50), (50, 31), (5, 4), (12, 16), (1, 9))]


@pytest.mark.parametrize("fit", FIT_MODES)
@pytest.mark.parametrize("method", RESIZE_METHODS)
def test_resize_matches_keras(method, fit):
    options = {"crop_to_aspect_ratio": fit == "crop", "pad_to_aspect_ratio": fit == "pad"}
    name = "lanczos3" if method == "lanczos" else method
    geometry = Geometry((12, 16, 3), method, fit)
    expected = np.stack(
        [keras.ops.image.resize(np.float32(image), (12, 16), name, **options) for image in IMAGES]
    ).clip(0, 255)
    resize_in_graph = tf.function(
        lambda image: resize_tensor(image, geometry), [tf.TensorSpec([None, None, None, 3], tf.uint8)], autograph=False
    )
    for actual in (
        resize(IMAGES, geometry),
        resize([image / 255 for image in IMAGES], geometry),
        [resize_in_graph(image[None])[0] for image in IMAGES],
    ):
        np.testing.assert_allclose(actual, expected / 255, atol=2e-6)


def test_nearest_matches_pillow():
    stripes = np.tile(np.array([0, 255], np.uint8), (8, 4))
    expected = np.asarray(Image.fromarray(stripes).resize((4, 4), Image.Resampling.NEAREST)) / 255
    assert (resize(stripes[None, ..., None], Geometry((4, 4, 1), "nearest"))[0, ..., 0] == expected).all()


@pytest.mark.parametrize("size", [2, 3])
def test_channel_conversion(size):
    red = np.tile(np.array([255, 0, 0, 9], np.uint8), (1, 2, 2, 1))
    assert resize(red, Geometry((size, size, 1))) == pytest.approx(0.299)
    assert resize(red, Geometry((size, size, 3)))[0, 1, 1].tolist() == [1, 0, 0]
    assert resize(red[..., :1], Geometry((size, size, 3))) == pytest.approx(1)


def test_downsample_averages_and_never_upsamples():
    image = RNG.random((40, 60, 3), np.float32)
    assert downsample_image(image, 20) == pytest.approx(image.reshape(20, 2, 30, 2, 3).mean(axis=(1, 3)), abs=1e-6)
    assert (downsample_image(image, 100) == image).all()
    assert downsample_image(image, 4) == pytest.approx(np.full((4, 6, 3), 0.5), abs=0.2)


@pytest.mark.parametrize("geometry", [Geometry((12, 16, 3), "bilinear", "pad"), Geometry((9, 9, 1), "area", "crop")])
def test_per_channel_resize_matches_full_resize(geometry, monkeypatch):
    expected = resize(IMAGES, geometry)
    monkeypatch.setattr(resizing, "_MAX_COPIED_VALUE_COUNT", 1)
    assert resize(IMAGES, geometry) == pytest.approx(expected, abs=1e-6)


def test_oversized_padding_raises():
    with pytest.raises(InputError, match="padded to over"):
        resize(np.zeros((1, 1, 50_000, 1), np.uint8), Geometry((8, 8, 1), fit="pad"))
