"""Affine transforms of image batches."""

import math

import numpy as np

_MAX_CHUNK_PIXELS = 2**16  # A warp allocates about 25 values per pixel.


def warp(images: np.ndarray, matrices: np.ndarray | None = None, shifts: np.ndarray | None = None) -> np.ndarray:
    """Samples each output pixel at `matrix @ (row, column) + shift` about the center, bilinearly, replicating edges.

    Args:
        images: `[N,H,W,C]`.
        matrices: `[N,2,2]`, or None for the identity.
        shifts: `[N,2]` in pixels, or None.
    """
    image_count, height, width, channels = images.shape
    center = np.array([height - 1, width - 1], np.float32)[:, None] / 2
    grid = np.indices((height, width), np.float32).reshape(2, -1) - center
    points = grid[None] if matrices is None else matrices.astype(np.float32) @ grid
    points = points + (center if shifts is None else center + shifts.astype(np.float32)[:, :, None])
    rows = points[:, 0].clip(0, height - 1)
    columns = points[:, 1].clip(0, width - 1)
    top = rows.astype(np.int32)
    left = columns.astype(np.int32)
    row_weights = (rows - np.floor(rows))[..., None]
    column_weights = (columns - np.floor(columns))[..., None]
    padded = np.pad(images, ((0, 0), (0, 1), (0, 1), (0, 0))).reshape(-1, channels)
    top_left_indices = (np.arange(image_count)[:, None] * (height + 1) + top) * (width + 1) + left

    def interpolate_row(index: np.ndarray) -> np.ndarray:
        left_values = padded.take(index, axis=0)
        return left_values + column_weights * (padded.take(index + 1, axis=0) - left_values)

    upper = interpolate_row(top_left_indices)
    return (upper + row_weights * (interpolate_row(top_left_indices + width + 1) - upper)).reshape(images.shape)


def rotate(images: np.ndarray, degrees: np.ndarray) -> np.ndarray:
    """Rotates each of `images` `[N,H,W,C]` counterclockwise by its entry in `degrees` `[N]`.

    >>> rotate(np.float32([[1, 2], [3, 4]]).reshape(1, 2, 2, 1), np.array([90])).round().ravel().tolist()
    [2.0, 4.0, 1.0, 3.0]
    """
    if (chunk_count := math.ceil(images[..., 0].size / _MAX_CHUNK_PIXELS)) > 1 and len(images) > 1:
        chunks = np.array_split(np.arange(len(images)), min(chunk_count, len(images)))
        return np.concatenate([rotate(images[chunk], degrees[chunk]) for chunk in chunks])
    cos = np.cos(np.radians(degrees))
    sin = np.sin(np.radians(degrees))
    return warp(images, np.array([[cos, sin], [-sin, cos]]).transpose(2, 0, 1))
