"""Tests of thumbnail encoding and removal."""

import numpy as np

from tfrobust.data.images.thumbnails import from_thumbnail, remove_thumbnails, to_thumbnail


def test_thumbnail_preserves_small_images_and_aspect_ratio():
    pixels = np.random.default_rng(0).integers(256, size=(8, 6, 3))
    assert (from_thumbnail(to_thumbnail(pixels / 255)) == pixels).all()
    assert from_thumbnail(to_thumbnail(np.zeros((100, 200, 1)), 50)).shape == (25, 50, 3)
    assert from_thumbnail(to_thumbnail(np.zeros((400, 1, 1)), 50)).shape == (50, 1, 3)


def test_thumbnails_are_removed_at_any_depth():
    content = {"a": [{"image": to_thumbnail(np.zeros((2, 2, 3))), "kind": "fog", "n": 1}]}
    assert remove_thumbnails(content) == {"a": [{"image": None, "kind": "fog", "n": 1}]}
