"""The blur corruptions of Hendrycks and Dietterich (2019). Each takes one float32 image `[H,W,C]` in [0, 1]."""

import math

import cv2
import numpy as np
from numpy.random import Generator


def apply_gaussian_blur(image: np.ndarray, sigma: float, border: int = cv2.BORDER_REPLICATE) -> np.ndarray:
    """Convolves `image` `[H,W]` or `[H,W,C]` with a Gaussian kernel that is truncated at 3 `sigma`."""
    width = 2 * round(3 * sigma) + 1
    return cv2.GaussianBlur(image, (width, width), sigma, borderType=border).reshape(image.shape)


def apply_directional_blur(image: np.ndarray, sigma: float, length: float, degrees: float) -> np.ndarray:
    """Averages `image` shifted by 0 to `length` pixels at angle `degrees`, with weights exp(−shift² / 2 `sigma`²)."""
    shifts = np.arange(round(length) + 1)
    rows, columns = np.rint(shifts * [[math.sin(math.radians(degrees))], [math.cos(math.radians(degrees))]]).astype(int)
    top = int(rows.min())
    left = int(columns.min())
    kernel = np.zeros((rows.max() - top + 1, columns.max() - left + 1), np.float32)
    np.add.at(kernel, (rows - top, columns - left), np.exp(-0.5 * (shifts / sigma) ** 2))
    blurred = cv2.filter2D(image, -1, kernel / kernel.sum(), anchor=(-left, -top), borderType=cv2.BORDER_REPLICATE)
    return blurred.reshape(image.shape)


def apply_defocus_blur(image: np.ndarray, generator: Generator, radius: float, edge_sigma: float) -> np.ndarray:
    """Convolves `image` with a disk of `radius` whose edge is smoothed by a Gaussian of `edge_sigma`."""
    offsets = np.arange(-int(radius) - 2, int(radius) + 3)
    disk = (offsets[:, None] ** 2 + offsets**2 <= radius**2).astype(np.float32)
    return cv2.filter2D(image, -1, cv2.GaussianBlur(disk / disk.sum(), (3, 3), edge_sigma)).reshape(image.shape)


def _draw_glass_indices(height: int, width: int, max_offset: int, generator: Generator) -> np.ndarray:
    """Returns, for each pixel, the flat index of the pixel whose value it has after one iteration of glass blur.

    The published algorithm visits the interior pixels in reverse order, and each copies a random neighbor. A neighbor
    with a higher index has already been replaced, so chains of such links are followed to their end.
    """
    pixel_indices = np.arange(height * width).reshape(height, width)
    sources = pixel_indices.copy()
    inner = (slice(max_offset + 1, height - max_offset + 1), slice(max_offset + 1, width - max_offset + 1))
    row_offsets, column_offsets = generator.integers(
        -max_offset, max_offset, (2, *pixel_indices[inner].shape), np.int32
    )
    sources[inner] += row_offsets * width + column_offsets
    neighbors = sources.ravel()
    chain_ends = pixel_indices.ravel()
    pending = np.flatnonzero(sources > pixel_indices)
    while len(pending):
        chain_ends[pending] = neighbors[chain_ends[pending]]
        pending = pending[neighbors[chain_ends[pending]] > chain_ends[pending]]
    return neighbors[chain_ends]


def apply_glass_blur(
    image: np.ndarray, generator: Generator, sigma: float, max_offset: float, iteration_count: float
) -> np.ndarray:
    """Blurs `image` by `sigma`, replaces pixels by neighbors within `max_offset` repeatedly, and blurs again."""
    pixels = apply_gaussian_blur(image, sigma).reshape(-1, image.shape[2])
    for _ in range(round(iteration_count)):
        pixels = pixels.take(_draw_glass_indices(image.shape[0], image.shape[1], round(max_offset), generator), axis=0)
    return apply_gaussian_blur(pixels.reshape(image.shape), sigma)


def apply_motion_blur(image: np.ndarray, generator: Generator, sigma: float, length: float) -> np.ndarray:
    """Applies `apply_directional_blur` at a random angle within 45° of horizontal."""
    return apply_directional_blur(image, sigma, length, generator.uniform(-45, 45))


def zoom_center(image: np.ndarray, zoom: float) -> np.ndarray:
    """Magnifies the center of `image` `[H,W]` or `[H,W,C]` by `zoom`, keeping its shape.

    As published, the crop has integer bounds. That shifts the image by up to a pixel, which matters at 32×32.
    """
    matrix = np.zeros((2, 3))
    for axis, length in enumerate(image.shape[1::-1]):
        crop_length = math.ceil(length / zoom)
        zoomed_length = round(crop_length * zoom)
        step = (crop_length - 1) / max(zoomed_length - 1, 1)
        matrix[axis, axis] = step
        matrix[axis, 2] = (length - crop_length) // 2 + step * ((zoomed_length - length) // 2)
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    zoomed = cv2.warpAffine(image, matrix, image.shape[1::-1], flags=flags, borderMode=cv2.BORDER_REPLICATE)
    return zoomed.reshape(image.shape)


def apply_zoom_blur(image: np.ndarray, generator: Generator, max_zoom: float, zoom_count: float) -> np.ndarray:
    """Averages `image` and `zoom_count` copies, with zoom factors evenly spaced from 1 to `max_zoom`."""
    zooms = np.linspace(1, max_zoom, round(zoom_count)).tolist()
    return sum((zoom_center(image, zoom) for zoom in zooms), image) / (len(zooms) + 1)
