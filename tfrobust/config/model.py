"""The options for loading a model and preprocessing its inputs."""

import dataclasses
from typing import TYPE_CHECKING, Any

from tfrobust.config.dataset import DatasetConfig
from tfrobust.config.options import declare_option
from tfrobust.core.heads import HEADS
from tfrobust.core.parsers import (
    Bounds,
    Parser,
    make_choice_parser,
    make_float_parser,
    make_integer_parser,
    make_list_parser,
    parse_boolean,
    parse_bounds,
    parse_image_size,
    parse_text,
)
from tfrobust.core.preprocessing import DATA_FORMATS, FIT_MODES, RESIZE_METHODS

if TYPE_CHECKING:
    from tfrobust.data.costs import Costs


def _parse_class_names(value: Any) -> tuple[str, ...]:
    if isinstance(value, tuple) and not value:
        return ()
    from tfrobust.data.class_names import read_class_names  # The data package would slow down --help.

    return read_class_names(value)


def _parse_costs(value: Any) -> "Costs":
    from tfrobust.data.costs import parse_costs  # The data package would slow down --help.

    return parse_costs(value)


def _declare_per_model_option(parse: Parser, help: str, separator: str = ",") -> Any:
    return declare_option((), parse, help, model_separator=separator)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig(DatasetConfig):
    """The options shared by `check` and `export`.

    A per-model option is a tuple that is empty, has one value for all models, or has one value for each model.
    """

    classes: tuple[str, ...] = declare_option(
        (),
        _parse_class_names,
        "The model's class names in output order: a,b,c, a text file with one name per line, or a JSON file.",
        is_path=True,
    )
    costs: "Costs | None" = declare_option(
        None,
        _parse_costs,
        "NAME:COST,..., the cost of misclassifying each true class (default 1), or a CSV matrix with a row for each "
        "true class and a column for each predicted class. Predictions then minimize the expected cost.",
        is_path=True,
    )
    image_size: tuple[tuple[int, int] | None, ...] = _declare_per_model_option(
        parse_image_size, "N or HEIGHT:WIDTH, the input size, unless the model fixes it."
    )
    resize: tuple[str | None, ...] = _declare_per_model_option(
        make_choice_parser(RESIZE_METHODS),
        f"The interpolation method: {', '.join(RESIZE_METHODS)}. Default: the model's own, else bilinear.",
    )
    fit: tuple[str | None, ...] = _declare_per_model_option(
        make_choice_parser(FIT_MODES),
        f"How to handle another aspect ratio: {', '.join(FIT_MODES)}. Default: the model's own, else stretch.",
    )
    data_format: tuple[str | None, ...] = _declare_per_model_option(
        make_choice_parser(DATA_FORMATS), f"The model's input layout, if ambiguous: {', '.join(DATA_FORMATS)}."
    )
    input_range: tuple[Bounds | None, ...] = _declare_per_model_option(
        parse_bounds, "MIN:MAX, the pixel range that the model expects."
    )
    input_mean: tuple[tuple[float, ...] | None, ...] = _declare_per_model_option(
        make_list_parser(make_float_parser()), "R,G,B, the means to subtract after scaling to --input_range.", "/"
    )
    input_std: tuple[tuple[float, ...] | None, ...] = _declare_per_model_option(
        make_list_parser(make_float_parser(1e-12)),
        "R,G,B, the standard deviations to divide by after subtracting --input_mean.",
        "/",
    )
    channel_order: tuple[str | None, ...] = _declare_per_model_option(
        make_choice_parser(("rgb", "bgr")), "rgb or bgr. --input_mean and --input_std are in this order."
    )
    ood_range: Bounds | None = declare_option(None, parse_bounds, "MIN:MAX, the pixel range of --ood.")
    trust_inputs: bool = declare_option(
        False, parse_boolean, "Continue even if another preprocessing or class order is significantly more accurate."
    )
    head: tuple[str | None, ...] = _declare_per_model_option(
        make_choice_parser(HEADS), f"How to interpret the logits, unless the model stores it: {', '.join(HEADS)}."
    )
    layer: tuple[str | None, ...] = _declare_per_model_option(
        parse_text, "The layer to read features from. Default: the penultimate layer."
    )
    output: tuple[str | None, ...] = _declare_per_model_option(
        parse_text, "The output that holds the class scores, in a model with several outputs."
    )
    mc_dropout: bool = declare_option(False, parse_boolean, "Predict with Monte Carlo dropout.")
    samples: int = declare_option(
        16, make_integer_parser(2, 1024), "Monte Carlo samples per prediction, for Flipout and Monte Carlo dropout."
    )
    batch_size: int | None = declare_option(
        None, make_integer_parser(1, 65_536), "Images per forward pass. Default: as many as the device's memory allows."
    )
    imports: tuple[str, ...] = declare_option(
        (),
        make_list_parser(parse_text),
        "Modules or .py files that define the model's custom layers.",
        flag_name="import",
        is_path=True,
        is_repeatable=True,
    )
    trust_model: bool = declare_option(
        False, parse_boolean, "Load model files that contain code or file operations, and let those run."
    )
