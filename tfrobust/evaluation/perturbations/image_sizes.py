"""The resolution at which images are corrupted, and the image types that select the robustness defaults."""

from typing import Literal

import numpy as np

from tfrobust.core.preprocessing import Shape
from tfrobust.data.dataset import ImageDataset

ImageType = Literal["small_gray", "small_color", "large"]
_MIN_WORKING_SIDE_LENGTH = 224
_MAX_SMALL_SIDE_LENGTH = 64
_MAX_INEXPENSIVE_INPUT_SIZE = 128
_SAMPLE_SIZE = 15


def get_working_side_length(shape: Shape) -> int:
    """Returns the short side length that larger images are downscaled to before corruption, for the input `shape`."""
    return max(_MIN_WORKING_SIDE_LENGTH, *shape[:2])


def classify_image_type(dataset: ImageDataset) -> ImageType:
    """Classifies `dataset` by the pixels of a sample, independently of the model and of the storage format."""
    indices = np.unique(np.linspace(0, len(dataset) - 1, _SAMPLE_SIZE).astype(int))
    images = dataset.read_unresized(indices, get_working_side_length(dataset.shape))
    if np.median([min(image.shape[:2]) for image in images]) > _MAX_SMALL_SIDE_LENGTH:
        return "large"
    return "small_gray" if all((image == image[..., :1]).all() for image in images) else "small_color"


def is_expensive(dataset: ImageDataset) -> bool:
    """Returns whether the images or the model input of `dataset` are large, which lowers the default sample sizes."""
    return max(dataset.shape[:2]) > _MAX_INEXPENSIVE_INPUT_SIZE or classify_image_type(dataset) == "large"
