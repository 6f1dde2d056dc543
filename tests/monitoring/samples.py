"""Digit images to export on and to monitor."""

import numpy as np
from PIL import Image

from tests import kit

FORMAT1_FIXTURES = kit.ROOT / "tests/fixtures/format1"
CLASS_NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
ALL_IMAGES, ALL_LABELS = kit.load_digits(count=2000, dtype=np.uint8)
NEW_IMAGES = ALL_IMAGES[1200:]
NEW_LABELS = ALL_LABELS[1200:]


def write_images(directory, images, subdirectories):
    """Writes each image as `directory/subdirectory/INDEX.png`, and returns `directory`."""
    for index, (image, subdirectory) in enumerate(zip(images, subdirectories, strict=True)):
        (directory / subdirectory).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[..., 0]).save(directory / subdirectory / f"{index:03}.png")
    return directory
