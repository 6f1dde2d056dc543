"""The options of `monitor`."""

import dataclasses

from tfrobust.config.check import CheckConfig
from tfrobust.config.dataset import DatasetConfig
from tfrobust.config.options import declare_option, reuse_option
from tfrobust.core.parsers import make_float_parser, parse_boolean


@dataclasses.dataclass(frozen=True, kw_only=True)
class MonitorConfig(DatasetConfig):
    """The sensitivity of the drift tests, and the contents of the report."""

    tolerance: float = declare_option(
        0.05,
        make_float_parser(0, below=1),
        "The fraction of the inputs that may drift without an alarm, whatever the sample size.",
    )
    class_tolerance: float | None = declare_option(
        None,
        make_float_parser(1),
        "The factor by which the frequency of a predicted class may rise or fall without an alarm. The default is "
        "1 + 5 * --tolerance, which is 1.25.",
    )
    labels: bool = declare_option(
        True, parse_boolean, "Test the guarantees if the images have labels, such as class directories."
    )
    thumbnails: bool = reuse_option(CheckConfig, "thumbnails", help="Include thumbnails of the outliers in the report.")
    batch_size: int | None = reuse_option(CheckConfig, "batch_size")
    trust_model: bool = reuse_option(CheckConfig, "trust_model")
