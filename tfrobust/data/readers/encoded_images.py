"""Datasets of encoded images, with inference of their shape and pixel range."""

import contextlib

import numpy as np

from tfrobust.core.errors import InputError
from tfrobust.core.parsers import Bounds
from tfrobust.core.preprocessing import Geometry
from tfrobust.data.dataset import ImageDataset
from tfrobust.data.images.decoding import ImageHeader, UnreadableImageError
from tfrobust.data.labels import with_labels
from tfrobust.data.options import ReadOptions
from tfrobust.data.stores.encoded_store import BitDepthRanges, EncodedImageStore
from tfrobust.data.stores.image_files import ImageFiles, read_header, read_pixels

_UINT8_RANGE = (0.0, 255.0)
_UINT16_RANGE = (0.0, 65535.0)
# The header of a source whose files are all unreadable. It fits any `--data_range`.
_PLACEHOLDER_HEADER = ImageHeader((1, 1, 1), is_high_depth=True)


def from_encoded_images(files: ImageFiles, labels: object, options: ReadOptions) -> ImageDataset:
    """Returns a dataset of the encoded `files`. Its initial shape is the most frequent one among 16 of them."""
    if not len(files):
        raise InputError(f"{options.name} contains no images.")
    headers = _sample_headers(files, 16) or _sample_headers(files, 1024)
    if not headers:
        headers = {0: _PLACEHOLDER_HEADER if options.is_traffic else read_header(files, 0)}
    shapes = [header.shape for header in headers.values()]
    height, width, _ = max(shapes, key=shapes.count)
    shape = (height, width, max(channels for *_, channels in shapes))
    high_depth_rows = [row for row, header in headers.items() if header.is_high_depth]
    ranges = _resolve_ranges(files, high_depth_rows, options)
    dataset = ImageDataset(
        options.name,
        EncodedImageStore(files, ranges, shape, use_cache=options.keep_decoded),
        np.arange(len(files)),
        Geometry(shape),
        data_range=ranges.high_depth if high_depth_rows else ranges.eight_bit,
        is_resizable=True,
    )
    return with_labels(dataset, labels if options.is_labeled else None, allow_invalid=options.is_traffic)


def _sample_headers(files: ImageFiles, count: int) -> dict[int, ImageHeader]:
    """Returns the headers of `count` evenly spaced `files` by row. Unreadable files raise later, when they are read."""
    headers = {}
    for row in np.unique(np.linspace(0, len(files) - 1, count).astype(int)).tolist():
        with contextlib.suppress(UnreadableImageError):
            headers[row] = read_header(files, row)
    return headers


def _resolve_ranges(files: ImageFiles, high_depth_rows: list[int], options: ReadOptions) -> BitDepthRanges:
    """Returns the pixel ranges of `files`. A specified range applies to each bit depth that can represent it.

    Each file is validated against its range when it is decoded.
    """
    resolver = options.range_resolver
    if resolver.specified is None:
        return BitDepthRanges(
            _UINT8_RANGE,
            _infer_high_depth_range(files, high_depth_rows, options) if high_depth_rows else _UINT16_RANGE,
            resolver,
        )
    min_value, max_value = specified = (float(resolver.specified[0]), float(resolver.specified[1]))
    fits_uint8 = min_value >= 0 and max_value <= 256
    if (
        not fits_uint8
        and not high_depth_rows
        and not any(header.is_high_depth for header in _sample_headers(files, 1024).values())
    ):
        raise InputError(
            f"{options.name} has 8-bit images, from 0 to 255, but --{resolver.flag} is {min_value:g}:{max_value:g}. "
            "Omit it: it describes the stored images, not the model's input."
        )
    return BitDepthRanges(specified if fits_uint8 else _UINT8_RANGE, specified, resolver)


def _infer_high_depth_range(files: ImageFiles, rows: list[int], options: ReadOptions) -> Bounds:
    low = np.inf
    high = -np.inf
    dtype = np.dtype(np.uint16)
    for row in rows:
        with contextlib.suppress(UnreadableImageError):
            pixels = read_pixels(files, row)
            low = np.minimum(low, pixels.min())
            high = np.maximum(high, pixels.max())
            dtype = pixels.dtype
        if dtype == np.uint16 and high >= 2**15:
            break
    if dtype == np.uint16 and 0 <= high < 256:  # Unlike arrays, files are not upcast from uint8 by accident.
        return options.range_resolver.resolve_underused_16_bit(options.name, low, high)
    return (
        options.range_resolver.resolve(options.name, dtype, low, high)
        if np.isfinite(low) or np.isnan(low)
        else _UINT16_RANGE
    )
