"""Inference and validation of the stored pixel range, and rescaling from it."""

import dataclasses
import math

import numpy as np

from tfrobust.core.errors import InputError
from tfrobust.core.parsers import Bounds

_MAX_14_BIT_VALUE = 16383


@dataclasses.dataclass(frozen=True)
class PixelRangeResolver:
    """Determines the pixel range `(min_value, max_value)` of one source.

    Attributes:
        specified: The user-specified range, if any.
        flag: The name in messages of the flag that sets `specified`.
        fallback: The range of related data. It applies if the source's values fit it, and either determine no range of
            their own or are integers that use only that part of their dtype's range.
    """

    specified: Bounds | None = None
    flag: str = "data_range"
    fallback: Bounds | None = None

    def resolve(self, name: str, dtype: np.dtype, low: float, high: float) -> Bounds:
        """Returns the pixel range of the source `name`, whose values of `dtype` run from `low` to `high`.

        Raises:
            InputError: The values contradict `specified`, or the range is ambiguous.

        >>> PixelRangeResolver(fallback=(-1, 1)).resolve("x", np.dtype("float32"), -0.9, 0.8)
        (-1.0, 1.0)
        >>> PixelRangeResolver(fallback=(-1, 1)).resolve("x", np.dtype("float32"), 0.0, 0.8)
        (0.0, 1.0)
        >>> PixelRangeResolver(fallback=(0, 16)).resolve("x", np.dtype("uint8"), 0, 16)
        (0.0, 16.0)
        """
        description = f"{name} has {dtype} pixels from {low:g} to {high:g}"
        is_16_bit = dtype.kind == "u" and dtype.itemsize == 2 and high > 255
        dtype_range = (0, 1 if dtype.kind in "fb" else 65535 if is_16_bit else 255)
        if self.specified:
            min_value, max_value = self.specified
            is_unit_range = dtype.kind == "f" and 0 < high - low <= 1 and max_value - min_value >= 16
            if is_unit_range or (dtype == np.uint8 and max_value > 256):
                raise InputError(
                    f"{description}, but --{self.flag} is {min_value:g}:{max_value:g}. Correct or omit it."
                )
        elif dtype.kind in "iu" and high == 1 and low >= 0:
            min_value, max_value = self._get_fallback(low, high, f"{description}, which may be binary or nearly black")
        elif is_16_bit and high <= _MAX_14_BIT_VALUE:
            min_value, max_value = self.resolve_underused_16_bit(name, low, high)
        elif (
            dtype.kind in "iu"
            and self.fallback
            and self.fallback[1] < dtype_range[1]
            and _is_plausible_range(self.fallback, low, high)
        ):
            min_value, max_value = self.fallback
        elif not _contains_values(dtype_range, low, high) and math.isfinite(low) and math.isfinite(high):
            min_value, max_value = self._get_fallback(
                low, high, f"{description}, outside {dtype_range[0]} to {dtype_range[1]}"
            )
        else:
            min_value, max_value = dtype_range
        self.validate_values(name, dtype, low, high, (min_value, max_value))
        return float(min_value), float(max_value)

    def resolve_underused_16_bit(self, name: str, low: float, high: float) -> Bounds:
        """Returns `fallback` for 16-bit images that use few of their bits. Raises `InputError` if it does not fit."""
        problem = f"{name} has 16-bit pixels from {low:g} to {high:g}, which is nearly black in the range 0:65535"
        return self._get_fallback(low, high, problem, "0:4095 for 12 bits")

    def validate_values(self, name: str, dtype: np.dtype, low: float, high: float, data_range: Bounds) -> None:
        """Raises `InputError` unless the values from `low` to `high` are finite and within `data_range`."""
        if not (math.isfinite(low) and math.isfinite(high)):
            raise InputError(f"{name} has NaN or infinite pixels. Remove or repair those images.")
        if not _contains_values(data_range, low, high):
            min_value, max_value = data_range
            raise self._make_range_error(
                f"{name} has {dtype} pixels from {low:g} to {high:g}, outside {min_value:g} to {max_value:g}"
            )

    def _get_fallback(self, low: float, high: float, problem: str, example: str = "0:255") -> Bounds:
        if self.fallback and _is_plausible_range(self.fallback, low, high):
            return self.fallback
        raise self._make_range_error(problem, example)

    def _make_range_error(self, problem: str, example: str = "0:255") -> InputError:
        return InputError(
            f"{problem}, so its pixel range cannot be inferred. Pass --{self.flag}=MIN:MAX, such as {example}."
        )


def _contains_values(data_range: Bounds, low: float, high: float) -> bool:
    min_value, max_value = data_range
    tolerance = (max_value - min_value) * 1e-3
    return min_value - tolerance <= low and high <= max_value + tolerance


def _is_plausible_range(data_range: Bounds, low: float, high: float) -> bool:
    """Returns whether `low` to `high` lies within `data_range`, and `high` is above its lowest sixteenth."""
    min_value, max_value = data_range
    return _contains_values(data_range, low, high) and high - min_value > (max_value - min_value) / 16


def to_unit_range(stored: np.ndarray, data_range: Bounds) -> np.ndarray:
    """Returns `stored` as a new float32 array, with `data_range` mapped to 0 to 1."""
    min_value, max_value = data_range
    if (min_value, max_value) == (0, 1):
        return stored.astype(np.float32, copy=False).clip(0, 1)
    unit_values = stored.astype(np.float32)
    unit_values -= min_value
    unit_values /= max_value - min_value
    return unit_values.clip(0, 1, out=unit_values)


def prepare_for_resizing(stored: np.ndarray, data_range: Bounds) -> np.ndarray:
    """Returns `stored` as `resize` takes it: unchanged if `data_range` is that of its dtype, and else from 0 to 1."""
    if stored.dtype in (np.uint8, np.uint16) and data_range == (0, np.iinfo(stored.dtype).max):
        return stored
    return to_unit_range(stored, data_range)
