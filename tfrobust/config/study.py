"""The options of `reproduce`."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tfrobust.config.options import Config, declare_option
from tfrobust.core.parsers import (
    Bounds,
    make_float_parser,
    make_integer_parser,
    make_list_parser,
    parse_boolean,
    parse_bounds,
    parse_image_size,
    parse_text,
)

STUDIES = ("nakajima", "maeda", "indices", "photos")
# The sample sizes with which the studies on digits were published.
CORRUPTION_SAMPLE_COUNT = 10_000
RADIUS_IMAGE_COUNT = 256
_QUICK_OVERRIDES = {
    "dataset": "sample:mnist",
    "others": ("sample:mnist",),
    "epochs": 1,
    "seeds": 1,
    "models": 8,
    "limit": 300,
    "model": None,
    "image_size": None,
    "input_range": None,
}


def get_dataset_label(source: str) -> str:
    """Returns the label of `source` in results, which is the same for a TFDS name and a directory of that name."""
    return Path(source).name.replace("-", "_")


def get_study_status(entry: Mapping[str, Any]) -> str:
    """Returns the status of the report entry `entry` if the model is at chance or has no results, and else "ok"."""
    return entry["status"] if entry["status"] in ("at_chance", "not_finite", "failed") else "ok"


@dataclasses.dataclass(frozen=True, kw_only=True)
class StudyConfig(Config):
    """The options of all studies. One whose help text names a study is ignored by the others."""

    dataset: str = declare_option(
        "", parse_text, "A TFDS name, an .npz file or a directory. Default: mnist, or cifar10 for photos.", is_path=True
    )
    others: tuple[str, ...] = declare_option(
        ("fashion_mnist",),
        make_list_parser(parse_text),
        "Additional datasets, such as fashion_mnist,kmnist. For maeda, the first is the out-of-distribution dataset.",
    )
    quick: bool = declare_option(False, parse_boolean, "Run a minimal version on the built-in sample, as a smoke test.")
    epochs: int | None = declare_option(None, make_integer_parser(1), "Epochs per model. Default: the study's own.")
    seeds: int = declare_option(3, make_integer_parser(1), "nakajima and photos: training runs per configuration.")
    models: int = declare_option(50, make_integer_parser(8), "indices: models per dataset.")
    label_smoothing: float = declare_option(
        0.02, make_float_parser(1e-6, below=1), "maeda and photos: ε of the variants with label smoothing."
    )
    model: str | None = declare_option(
        None, parse_text, "photos: a pretrained Keras classifier, whose backbone is used.", is_path=True
    )
    image_size: tuple[int, int] | None = declare_option(
        None, parse_image_size, "photos: N or HEIGHT:WIDTH, unless --model fixes its input size."
    )
    input_range: Bounds | None = declare_option(None, parse_bounds, "photos: MIN:MAX, the pixel range of --model.")
    limit: int = declare_option(
        6000,
        make_integer_parser(100),
        "photos: the number of training images. There are half as many in-distribution test images.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.quick:
            vars(self).update(_QUICK_OVERRIDES)

    @property
    def train_options(self) -> dict[str, Any]:
        """The keyword arguments for every `train` call of the study."""
        return {"quiet": True} | ({"limit": 1500} if self.quick else {})

    @property
    def check_options(self) -> dict[str, Any]:
        """The keyword arguments for every `check` call of the study."""
        # Weak and faulty models are the subject of the studies, so they must be measured instead of rejected.
        options = {"quiet": True, "corruption_suite": "digits", "allow_weak_classes": True, "trust_inputs": True}
        if self.quick:
            return options | {"limit": 300, "corruption_draws": 300, "radius_images": 16, "samples": 4}
        return options | {"corruption_draws": CORRUPTION_SAMPLE_COUNT, "radius_images": RADIUS_IMAGE_COUNT}
