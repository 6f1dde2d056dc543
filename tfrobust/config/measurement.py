"""The options that the checks read."""

import dataclasses
from typing import Any

from tfrobust.config.model import ModelConfig
from tfrobust.config.options import declare_option
from tfrobust.core.parsers import (
    Bounds,
    make_choice_parser,
    make_float_parser,
    make_integer_parser,
    make_list_parser,
    parse_boolean,
    parse_bounds,
)


def _parse_corruption_kind(value: Any) -> str:
    from tfrobust.corruptions import KINDS  # SciPy would slow down --help.

    return make_choice_parser(KINDS)(value)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MeasurementConfig(ModelConfig):
    """The options that affect measurements. Each `Check` lists the fields that it reads."""

    validation_range: Bounds | None = declare_option(None, parse_bounds, "MIN:MAX, the pixel range of --validation.")
    allow_weak_classes: bool = declare_option(
        False, parse_boolean, "Treat a model as valid even if its recall for some class is close to 0."
    )
    threshold: float = declare_option(0.0, make_float_parser(), "The activation threshold for neuron coverage.")
    corruption_suite: str | None = declare_option(
        None,
        make_choice_parser(("common", "digits")),
        "common or digits. Default: digits for small grayscale images, else common.",
    )
    corruption_kinds: tuple[str, ...] = declare_option(
        (), make_list_parser(_parse_corruption_kind), "The corruption types to apply. Default: the whole suite."
    )
    corruption_draws: int | None = declare_option(
        None,
        make_integer_parser(60),
        "The number of corrupted images to sample. Default: until the test set's size limits the confidence interval.",
    )
    full_grid: bool = declare_option(
        False, parse_boolean, "Apply every corruption type and severity to every image, instead of sampling."
    )
    rotation_image: int | None = declare_option(
        None, make_integer_parser(0), "The index of the test image to rotate. Default: the first image of class 6."
    )
    radius_images: int | None = declare_option(
        None, make_integer_parser(1), "The number of images in the robustness radius search. Default: by model size."
    )
    radius_steps: int | None = declare_option(
        None,
        make_integer_parser(1, 10_000),
        "The number of gradient steps for each norm. Default: until each image's search converges.",
    )
    epsilon: float | None = declare_option(
        None, make_float_parser(0, 1), "The L∞ perturbation budget of robust_accuracy, for pixels from 0 to 1."
    )
