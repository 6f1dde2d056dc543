"""The options of `check`."""

import dataclasses

from tfrobust.config.measurement import MeasurementConfig
from tfrobust.config.options import declare_option
from tfrobust.core.parsers import make_list_parser, parse_boolean, parse_text


@dataclasses.dataclass(frozen=True, kw_only=True)
class CheckConfig(MeasurementConfig):
    """Which checks run, and how the models are ranked, gated and reported.

    `checks`, `rank_by` and `require` refer to the catalog of checks and metrics, so `EvaluationConfig` validates them.
    """

    checks: tuple[str, ...] | None = declare_option(
        None,
        make_list_parser(parse_text),
        "A subset of clean, coverage, corruptions, rotation, radius, ood and cost. Default: all. The clean metrics are "
        "always measured; naming clean adds temperature scaling.",
    )
    ensemble: bool = declare_option(False, parse_boolean, "Also evaluate the ensemble of all the models.")
    rank_by: str | None = declare_option(
        None,
        parse_text,
        "The metric to rank by, such as accuracy or class:defect.recall. Default: expected_cost with --costs, else "
        "balanced_corruption_accuracy if it is measured, else balanced_accuracy.",
    )
    require: tuple[object, ...] = declare_option(
        (),
        make_list_parser(str),
        "Requirements for every model except the baseline, such as "
        "'accuracy.low>=0.99,ece<=0.02,accuracy.change.low>=-0.01,class:cat.recall>=0.9'.",
        is_repeatable=True,
    )
    baseline: str | None = declare_option(
        None, str, "The model to compare the others with, such as the last release.", is_path=True
    )
    thumbnails: bool = declare_option(True, parse_boolean, "Include thumbnails of test images in the report.")
    all_metrics: bool = declare_option(False, parse_boolean, "Print every metric, not only those behind the verdict.")
