"""Small RGB sample images, and functions that write them to disk."""

import io

import numpy as np
from PIL import Image

from tfrobust.data.loading import open_source

CLASS_NAMES = ("cat", "dog", "sea lion")
LABELS = np.arange(12) % 3
IMAGES = (np.random.default_rng(0).integers(0, 9, (12, 6, 6, 3)).cumsum(axis=1).cumsum(axis=2) + 20).astype(np.uint8)


def encode_image(pixels, image_format="PNG", **options):
    content = io.BytesIO()
    Image.fromarray(pixels).save(content, image_format, **options)
    return content.getvalue()


def write_file(path, content):
    """Writes text, bytes or an image to `path`, creating its directory."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        content = encode_image(content, "JPEG" if path.suffix == ".jpg" else "PNG")
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_images(root, pattern="{name}/{row}.png", images=IMAGES, names=CLASS_NAMES):
    for row, image in enumerate(images):
        write_file(root / pattern.format(name=names[LABELS[row]], row=row), image)
    return root


def write_other_images(root, pattern="{name}/{row}.png", names=CLASS_NAMES):
    """Writes images that differ from the samples, for splits that must not be read."""
    return write_images(root, pattern, 255 - IMAGES[:6], names)


def assert_samples(source, purpose="test", names=CLASS_NAMES, **options):
    """Asserts that `source` has exactly the samples, in any order, each with its label."""
    dataset = open_source(source, **options).read(purpose)
    pixels = np.rint(dataset.read() * 255).astype(np.uint8)
    assert dataset.class_names == tuple(names)
    assert sorted(zip(map(bytes, pixels), dataset.labels, strict=True)) == sorted(
        zip(map(bytes, IMAGES), LABELS, strict=True)
    )
    return dataset
