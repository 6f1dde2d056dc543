"""Resolves how the axes of a model's input map to image height, width and channels."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence

from tfrobust.core.errors import InputError
from tfrobust.core.model import InputLayout
from tfrobust.core.preprocessing import Shape, format_shape
from tfrobust.data.images.pixel_layout import infer_image_shape

DeclaredShape = Sequence[int | None]
_MAX_CHANNEL_COUNT = 4


def resolve_layout(
    declared_shape: DeclaredShape | None,
    size: tuple[int, int] | None,
    channels: int,
    data_format: str | None = None,
    default_format: str | None = None,
) -> InputLayout:
    """Returns the one plausible layout of a model's input, with its dynamic dimensions filled in.

    Args:
        declared_shape: Input shape, batch first, with None for a dynamic dimension. None if the rank is unknown.
        size: Height and width of the images, or None if they have mixed sizes.
        channels: Channel count of the images.
        data_format: The layout that the user specified or the model records.
        default_format: The layout to select if the shapes allow several, such as that of the first convolution.

    Raises:
        InputError: If no layout or several layouts are plausible.

    >>> resolve_layout((1, 3, None, None), (32, 48), 3).dimensions
    (3, 32, 48)
    >>> resolve_layout((1, 784, 1), None, 1).shape
    (28, 28, 1)
    """
    batch, *dimensions = declared_shape or (None,) * (2 if data_format == "flat" else 4)
    subject = f"The model takes an input of shape {format_shape((batch, *dimensions))}"
    image_size = size or (0, 0)  # 0 stands for an unknown length until a layout is selected.
    layouts = [
        *_list_spatial_layouts(dimensions, image_size, channels),
        *_list_flat_layouts(dimensions, image_size, channels),
    ]
    if not layouts:
        raise InputError(
            f"{subject}, which is not a batch of images. Expected [N,H,W], [N,H,W,C], [N,C,H,W] or flattened images. "
            "For flattened images that are not square, pass --data_format=flat with --image_size=H:W."
        )
    if data_format:
        layouts = _select_specified_layouts(layouts, data_format, subject)
    preferences: list[Callable[[InputLayout], bool]] = [
        lambda layout: layout.shape == (*image_size, channels),
        lambda layout: layout.shape[2] in (1, 3, channels),
        lambda layout: layout.shape[:2] == size,
        lambda layout: not _is_strip(layout),
        lambda layout: layout.data_format == default_format,
    ]
    for is_preferred in preferences:
        layouts = list(filter(is_preferred, layouts)) or layouts
    layout = layouts[0]
    is_line = 1 in layout.shape[:2] and _is_strip(layout) and layout.shape[:2] != size
    if not data_format and (is_line or len(set(map(_get_value_order, layouts))) > 1):
        options = [f"--data_format={option.data_format} for {_format_shape(option)}" for option in layouts]
        options += ["--data_format=flat with --image_size=H:W for flattened images"] if is_line else []
        raise InputError(f"{subject}, whose layout is ambiguous. Pass {', or '.join(options)}.")
    if 0 in layout.shape:
        raise InputError(
            "The model's input size is dynamic, and the images have mixed sizes. "
            "Pass the size that it was trained at, such as --image_size=224."
        )
    is_unconstrained = layout.data_format == "flat" or (declared_shape is not None and not any(dimensions))
    return dataclasses.replace(layout, fixed_batch_size=batch, is_assumed=not data_format and is_unconstrained)


def _list_spatial_layouts(dimensions: DeclaredShape, size: tuple[int, int], channels: int) -> Iterator[InputLayout]:
    """Yields the layouts in which height and width have an axis each."""
    if len(dimensions) == 2:
        height, width = _fill_dimensions(dimensions, size)
        yield InputLayout((height, width, 1), (height, width))
    if len(dimensions) == 3:
        height, width, channel_count = _fill_dimensions(dimensions, (*size, channels))
        if channel_count <= _MAX_CHANNEL_COUNT:
            yield InputLayout((height, width, channel_count), (height, width, channel_count))
        channel_count, height, width = _fill_dimensions(dimensions, (channels, *size))
        if channel_count <= _MAX_CHANNEL_COUNT:
            yield InputLayout((height, width, channel_count), (channel_count, height, width), "channels_first")


def _list_flat_layouts(dimensions: DeclaredShape, size: tuple[int, int], channels: int) -> Iterator[InputLayout]:
    """Yields the layouts in which all pixels share one axis: (P·C,), (P, 3) or (3, P), with any axes of length 1."""
    match [dimension for dimension in dimensions if dimension != 1]:
        case [length]:
            channel_counts = list(dict.fromkeys([channels, 1, 3]))
            data_format = "flat"
        case [length, 3] if len(dimensions) == 2:
            channel_counts = [3]
            data_format = "flat"
        case [3, length] if len(dimensions) == 2:
            channel_counts = [3]
            data_format = "channels_first"
        case _:
            return
    other_length = math.prod(dimension or 1 for dimension in dimensions) // (length or 1)
    shapes = [(*size, count) for count in channel_counts]
    shapes += [square.shape] if length and (square := infer_image_shape((length * other_length,))) else []
    for shape in shapes:
        if shape[2] in channel_counts and (length is None or length * other_length == math.prod(shape)):
            yield InputLayout(
                shape, tuple(dimension or math.prod(shape) // other_length for dimension in dimensions), data_format
            )
            return


def _select_specified_layouts(layouts: list[InputLayout], data_format: str, subject: str) -> list[InputLayout]:
    matches = [layout for layout in layouts if layout.data_format == data_format]
    if data_format != "flat":  # These state the order of the values in a flattened input, or are moot for `[N,H,W]`.
        matches += [
            dataclasses.replace(layout, data_format=data_format)
            for layout in layouts
            if (layout.data_format == "flat" and not matches) or (len(layouts) == 1 and len(layout.dimensions) == 2)
        ]
    if not matches:
        formats = " or ".join(f"--data_format={layout.data_format}" for layout in layouts)
        raise InputError(f"{subject}, which does not fit --data_format={data_format}. Expected {formats}.")
    return matches


def _fill_dimensions(dimensions: DeclaredShape, defaults: Sequence[int]) -> list[int]:
    return [dimension or default for dimension, default in zip(dimensions, defaults, strict=True)]


def _is_strip(layout: InputLayout) -> bool:
    """Returns whether exactly one of the image's height and width is as short as a channel axis."""
    return sum(0 < length <= _MAX_CHANNEL_COUNT for length in layout.shape[:2]) == 1


def _get_value_order(layout: InputLayout) -> tuple[Shape, bool]:
    """Returns a key that is equal for layouts that produce the same input tensor."""
    height, width, channels = layout.shape
    return layout.shape, layout.data_format == "channels_first" and channels > 1 and height * width != 1


def _format_shape(layout: InputLayout) -> str:
    return f"images of {format_shape(tuple(length or None for length in layout.shape))}"
