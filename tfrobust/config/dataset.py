"""The options that every command uses to read its dataset."""

import dataclasses

from tfrobust.config.options import Config, declare_option
from tfrobust.core.parsers import Bounds, make_integer_parser, parse_bounds, parse_text


@dataclasses.dataclass(frozen=True, kw_only=True)
class DatasetConfig(Config):
    """How a dataset is read and sampled."""

    label_column: str | None = declare_option(None, parse_text, "The column of the dataset's table with the labels.")
    data_range: Bounds | None = declare_option(
        None, parse_bounds, "MIN:MAX, the pixel range of the dataset, if it is not 0:1 or 0:255."
    )
    limit: int | None = declare_option(None, make_integer_parser(1), "Use a seeded random subset of this many images.")
    seed: int = declare_option(0, make_integer_parser(0), "The seed of all random number generators.")
