"""The options of `export`."""

import dataclasses

from tfrobust.config.measurement import MeasurementConfig
from tfrobust.config.model import ModelConfig
from tfrobust.config.options import declare_option, reuse_option
from tfrobust.core.class_values import ClassValues, make_class_values_parser
from tfrobust.core.errors import InputError
from tfrobust.core.parsers import make_choice_parser, make_float_parser, make_integer_parser, parse_boolean

DEFAULT_MAX_ERROR = 0.01


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportConfig(ModelConfig):
    """The guarantee that an export must satisfy, and its file format."""

    max_error: float | None = declare_option(
        None,
        make_float_parser(1e-6, below=1),
        f"The guaranteed upper bound on the error rate among accepted inputs. Default: {DEFAULT_MAX_ERROR:g}, or no "
        "bound with --max_miss_rate, --costs or --abstain_cost.",
    )
    max_miss_rate: ClassValues | None = declare_option(
        None,
        make_class_values_parser(make_float_parser(1e-6, below=1), "defect:0.05"),
        "NAME:F,..., the guaranteed upper bound on the fraction of a class's inputs that are accepted with another "
        "label, such as defect:0.05.",
    )
    abstain_cost: float | None = declare_option(
        None,
        make_float_parser(1e-15, 1e15),
        "The cost of an abstention, in the units of --costs (default: 1 for each error). The export abstains if the "
        "expected cost of its label is higher.",
    )
    per_class: bool = declare_option(False, parse_boolean, "Guarantee --max_error for each predicted class.")
    max_unknown_accepted: float | None = declare_option(
        None,
        make_float_parser(1e-6, below=1),
        "The guaranteed upper bound on the acceptance rate for each --ood dataset, such as 0.05.",
    )
    set_coverage: float | None = declare_option(
        None,
        make_float_parser(0.5, below=1),
        "Also output a conformal prediction set that contains the label with this probability, such as 0.95.",
    )
    known_share: float = declare_option(
        0.99, make_float_parser(0.5, 1), "The fraction of in-distribution images that pass the distance threshold."
    )
    allow_weak_classes: bool = reuse_option(
        MeasurementConfig, "allow_weak_classes", help="Export a model even if it misclassifies most of some class."
    )
    candidate_count: int = declare_option(
        1,
        make_integer_parser(1),
        "The number of models that these were selected from on the same data. The significance level 0.05 is divided "
        "among them.",
    )
    format: str = declare_option(
        "saved_model", make_choice_parser(("saved_model", "tflite")), "saved_model, or tflite for mobile devices."
    )
    quantize: bool = declare_option(
        False, parse_boolean, "Quantize the weights and activations to int8. Requires --format=tflite."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if all(value is None for value in (self.max_error, self.max_miss_rate, self.costs, self.abstain_cost)):
            object.__setattr__(self, "max_error", DEFAULT_MAX_ERROR)
        if self.per_class and self.max_error is None:
            raise InputError(
                "--per_class applies to --max_error, which has no default with --max_miss_rate, --costs or "
                "--abstain_cost. Pass --max_error."
            )
        if self.quantize and self.format != "tflite":
            raise InputError(f"--quantize applies only to TFLite files (got {self.format}). Pass --format=tflite.")
