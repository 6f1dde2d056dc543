"""The digital corruptions of Hendrycks and Dietterich (2019). Each takes one float32 image `[H,W,C]` in [0, 1]."""

import io
from collections.abc import Callable

import cv2
import numpy as np
from numpy.random import Generator
from PIL import Image

from tfrobust.corruptions.blur import apply_gaussian_blur

_CORNERS = np.array([(1, 1), (1, -1), (-1, -1)])


def to_uint8(images: np.ndarray) -> np.ndarray:
    """Clips `images` to [0, 1] and rounds them to uint8, as a camera or an image file does."""
    return np.rint(images.clip(0, 1) * 255).astype(np.uint8)


def _apply_with_pillow(image: np.ndarray, transform: Callable[[Image.Image], Image.Image]) -> np.ndarray:
    """Applies `transform` to an RGB `image`, or to each channel of any other."""
    pixels = to_uint8(image)
    planes = [pixels] if pixels.shape[2] == 3 else pixels.transpose(2, 0, 1)
    return np.dstack([np.asarray(transform(Image.fromarray(plane))) for plane in planes]) / np.float32(255)


def compress_jpeg(image: np.ndarray, quality: float) -> np.ndarray:
    """Returns `image` after JPEG encoding and decoding at `quality`, from 1 to 100."""

    def encode_and_decode(pil_image: Image.Image) -> Image.Image:
        file = io.BytesIO()
        pil_image.save(file, "JPEG", quality=round(quality))
        return Image.open(file, formats=["JPEG"])

    return _apply_with_pillow(image, encode_and_decode)


def apply_jpeg_compression(image: np.ndarray, generator: Generator, quality: float) -> np.ndarray:
    """Calls `compress_jpeg`, with the signature that `CommonCorruption` requires."""
    return compress_jpeg(image, quality)


def pixelate(image: np.ndarray, generator: Generator, block_size: float) -> np.ndarray:
    """Replaces each square of `block_size` pixels in `image` by its mean."""

    def downsample_and_upsample(pil_image: Image.Image) -> Image.Image:
        width, height = (max(1, int(length / block_size + 1e-6)) for length in pil_image.size)
        return pil_image.resize((width, height), Image.Resampling.BOX).resize(pil_image.size, Image.Resampling.NEAREST)

    return _apply_with_pillow(image, downsample_and_upsample)


def adjust_contrast(image: np.ndarray, generator: Generator, factor: float) -> np.ndarray:
    """Returns m + `factor` · (`image` − m), where m is the mean of each channel."""
    return factor * image + (1 - factor) * image.mean(axis=0).mean(axis=0)


def apply_elastic_transform(
    image: np.ndarray, generator: Generator, gain: float, sigma: float, corner_shift: float
) -> np.ndarray:
    """Applies a random affine transform to `image`, then a smooth random displacement field.

    The transform moves three points, offset from the center by a third of the short side, by up to `corner_shift`
    pixels. The field is uniform noise of amplitude `gain` · `sigma`, smoothed by a Gaussian of `sigma`.
    """
    height, width = image.shape[:2]
    warped = image
    if corner_shift:
        corners = np.array([width // 2, height // 2]) + max(1, min(height, width) // 3) * _CORNERS
        targets = corners + generator.uniform(-corner_shift, corner_shift, corners.shape)
        matrix = cv2.getAffineTransform(corners.astype(np.float32), targets.astype(np.float32))
        warped = cv2.warpAffine(warped, matrix, (width, height), borderMode=cv2.BORDER_REFLECT_101)
    if gain:
        noise = (2 * generator.random((2, height, width), np.float32) - 1) * (gain * sigma)
        displacement = np.stack([apply_gaussian_blur(component, sigma, cv2.BORDER_REFLECT) for component in noise])
        rows, columns = np.indices((height, width), np.float32) + displacement
        warped = cv2.remap(warped, columns, rows, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)
    return warped.reshape(image.shape)
