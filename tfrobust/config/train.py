"""The options of `train`."""

import dataclasses
import os
from typing import Any

from tfrobust.config.dataset import DatasetConfig
from tfrobust.config.model import ModelConfig
from tfrobust.config.options import declare_option, reuse_option
from tfrobust.config.training_choices import (
    AUGMENTATIONS,
    DEFAULT_ADVERSARIAL_STEPS,
    DEFAULT_KL_WEIGHT,
    LAYER_FAMILIES,
    NETWORKS,
    OBJECTIVES,
    PEAK_LEARNING_RATES,
)
from tfrobust.core.class_values import ClassValues, make_class_values_parser
from tfrobust.core.errors import InputError
from tfrobust.core.heads import EVIDENCE
from tfrobust.core.parsers import (
    Bounds,
    make_choice_parser,
    make_float_parser,
    make_integer_parser,
    parse_boolean,
    parse_text,
)
from tfrobust.core.preprocessing import Preprocessing

_BASE_MODEL_OPTIONS = ("freeze", "data_format", "input_range", "input_mean", "input_std", "channel_order", "output")
_BUILT_IN_NETWORK_OPTIONS = ("network", "width")
_parse_weights_by_name = make_class_values_parser(make_float_parser(0, 1e6), "defect:10, or the word balanced")


def _parse_path_or_model(value: Any) -> Any:
    return parse_text(value) if isinstance(value, str | os.PathLike) else value


def _parse_class_weight(value: Any) -> ClassValues | str:
    return "balanced" if isinstance(value, str) and value.strip() == "balanced" else _parse_weights_by_name(value)


def _reuse_for_single_model(name: str) -> Any:
    """Returns the per-model option `name` of `ModelConfig` as an option with a single value."""
    return reuse_option(ModelConfig, name, default=None, model_separator=None)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig(DatasetConfig):
    """The model, objective, optimizer and augmentation of a training run.

    A default of None depends on other values. Those that depend only on other options are set on construction.
    """

    model: Any = declare_option(
        None, _parse_path_or_model, "A Keras classifier to fine-tune. It is not modified.", is_path=True
    )
    freeze: bool = declare_option(False, parse_boolean, "Train only the final dense layers of --model.")
    network: str | None = declare_option(
        None, make_choice_parser(NETWORKS), f"The built-in architecture: {', '.join(NETWORKS)}. Default: cnn1."
    )
    width: int | None = declare_option(
        None, make_integer_parser(1, 65536), "Units or filters of the last hidden layer. Default: that of --network."
    )
    layers: str = declare_option(
        "plain", make_choice_parser(LAYER_FAMILIES), f"The layer family: {', '.join(LAYER_FAMILIES)}."
    )
    head: str | None = declare_option(
        None, make_choice_parser(OBJECTIVES), f"One of {', '.join(OBJECTIVES)}. Default: that of --model, else softmax."
    )
    class_weight: ClassValues | str | None = declare_option(
        None,
        _parse_class_weight,
        "Multiplies each image's loss by its class's weight: balanced (inverse frequency), or NAME:WEIGHT,... "
        "Other classes have the weight 1.",
    )
    label_smoothing: float = declare_option(
        0.0, make_float_parser(0, below=1), "The label smoothing ε of the softmax and sigmoid heads."
    )
    evidential_loss: str = declare_option(
        "log", make_choice_parser(("log", "digamma", "squared")), "The evidential head's loss: log, digamma or squared."
    )
    evidence: str = declare_option(
        "exp", make_choice_parser(EVIDENCE), "The evidential head's activation: exp (bounded), softplus or relu."
    )
    evidential_kl_weight: float = declare_option(
        0.1, make_float_parser(0), "The final weight of the evidential head's KL term."
    )
    abstain_penalty: float = declare_option(0.5, make_float_parser(0), "The abstain head's final abstention penalty α.")
    kl_weight: float | None = declare_option(
        None,
        make_float_parser(0),
        f"The final weight of KL/N for variational layers. "
        f"Default: {DEFAULT_KL_WEIGHT}; for sigmoid, {DEFAULT_KL_WEIGHT}/classes.",
    )
    dropout: float = declare_option(0.0, make_float_parser(0, below=1), "The dropout rate before the last layer.")
    optimizer: str | None = declare_option(
        None,
        make_choice_parser(PEAK_LEARNING_RATES),
        "adam, sgd, or muon (Adam with orthogonalized updates for convolutions). Default: muon, or adam with --model.",
    )
    learning_rate: float | None = declare_option(
        None,
        make_float_parser(1e-12),
        "The peak learning rate. Default: 0.003; 0.03 for sgd; 0.01 for muon with PGD; lower to fine-tune --model.",
    )
    weight_decay: float = declare_option(0.0, make_float_parser(0), "Decoupled weight decay of the kernels.")
    epochs: int | None = declare_option(
        None, make_integer_parser(1), "The number of epochs. Default: 4, or 20 on a frozen backbone's cached features."
    )
    batch_size: int = declare_option(48, make_integer_parser(1), "The global batch size, over all replicas.")
    augment: str | None = declare_option(
        None,
        make_choice_parser(AUGMENTATIONS),
        "shift (the default); photo: crops and flips; robust: those, and random filters, color curves and noise.",
    )
    flip: bool = declare_option(
        True, parse_boolean, "The photo and robust augmentations flip images. Pass --noflip for text and signs."
    )
    shift: int | None = declare_option(
        None,
        make_integer_parser(0, 1024),
        "The maximum translation in pixels. Default: 1; 1/8 of the side length for photo and robust; 0 with --freeze.",
    )
    noise: float = declare_option(0.0, make_float_parser(0, 1), "The maximum standard deviation of Gaussian noise.")
    adversarial: float = declare_option(
        0.0, make_float_parser(0, 1), "The L∞ perturbation budget ε of adversarial training, for pixels from 0 to 1."
    )
    adversarial_steps: int | None = declare_option(
        None,
        make_integer_parser(1, 1000),
        f"Steps of projected gradient descent (PGD). 1 is the fast gradient sign method. "
        f"Default: {DEFAULT_ADVERSARIAL_STEPS}.",
    )
    validation_fraction: float = declare_option(
        0.05, make_float_parser(0.001, 0.5), "The fraction of the training split that is held out for validation."
    )
    limit: int | None = reuse_option(DatasetConfig, "limit", parse=make_integer_parser(2))
    classes: tuple[str, ...] = reuse_option(ModelConfig, "classes")
    image_size: tuple[int, int] | None = _reuse_for_single_model("image_size")
    resize: str | None = _reuse_for_single_model("resize")
    fit: str | None = _reuse_for_single_model("fit")
    data_format: str | None = _reuse_for_single_model("data_format")
    input_range: Bounds | None = _reuse_for_single_model("input_range")
    input_mean: tuple[float, ...] | None = _reuse_for_single_model("input_mean")
    input_std: tuple[float, ...] | None = _reuse_for_single_model("input_std")
    channel_order: str | None = _reuse_for_single_model("channel_order")
    layer: str | None = _reuse_for_single_model("layer")
    output: str | None = _reuse_for_single_model("output")
    trust_inputs: bool = reuse_option(ModelConfig, "trust_inputs")
    imports: tuple[str, ...] = reuse_option(ModelConfig, "imports")
    trust_model: bool = reuse_option(ModelConfig, "trust_model")
    precision: str = declare_option(
        "auto",
        make_choice_parser(("auto", "float32", "mixed_bfloat16", "mixed_float16")),
        "float32, mixed_bfloat16, mixed_float16, or auto: the fastest on this hardware, but float32 with --model.",
    )
    strategy: str = declare_option(
        "single",
        make_choice_parser(("single", "mirrored", "multi_worker")),
        "The distribution strategy: single, mirrored, or multi_worker (reads TF_CONFIG).",
    )
    checkpoint_seconds: float = declare_option(
        30.0, make_float_parser(0), "Seconds between checkpoints. One is also written after each epoch."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.model is None and self.input_range == (0, 1):
            vars(self)["input_range"] = None
        # Stored flagfiles set --kl_weight for every layer family.
        if self.layers == "plain" and self.kl_weight == DEFAULT_KL_WEIGHT:
            vars(self)["kl_weight"] = None
        if self.model is None:
            self._set_defaults(network="cnn1", head="softmax", optimizer="muon")
        if self.augment in (None, "shift"):
            self._set_defaults(shift=0 if self.freeze and self.augment is None else 1)
        self._set_defaults(optimizer="adam", augment="shift")
        self._set_defaults(epochs=20 if self.reuses_features else 4)
        self._reject_inapplicable_options()

    def _select_unset(self, defaults: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in defaults.items() if getattr(self, name) is None}

    def _set_defaults(self, **defaults: Any) -> None:
        vars(self).update(self._select_unset(defaults))

    def _reject_inapplicable_options(self) -> None:
        for flag in self.list_flags():
            if flag.name == "model" or getattr(self, flag.keyword) == flag.default:
                continue
            heads = [head for head, objective in OBJECTIVES.items() if flag.keyword in objective.arguments]
            if heads and self.head not in (None, *heads):
                raise InputError(
                    f"--{flag.name} does not apply to --head={self.head}. Omit it, or pass --head={' or '.join(heads)}."
                )
            if self.model is None and flag.keyword in _BASE_MODEL_OPTIONS:
                raise InputError(f"--{flag.name} does not apply to the built-in networks. Omit it, or pass --model.")
            if self.model is not None and flag.keyword in _BUILT_IN_NETWORK_OPTIONS:
                raise InputError(f"--{flag.name} does not apply to --model, which defines the architecture. Omit one.")
        if self.layers == "plain" and self.kl_weight is not None:
            raise InputError("--kl_weight does not apply to --layers=plain. Omit it, or select variational layers.")

    @property
    def reuses_features(self) -> bool:
        """Whether the frozen layers get the same images in every epoch, so that their outputs are computed once."""
        return self.freeze and self.augment == "shift" and not (self.shift or self.noise or self.adversarial)

    @property
    def preprocessing(self) -> Preprocessing:
        """The user-specified preprocessing. Fields that no option sets are None."""
        return Preprocessing(
            size=self.image_size,
            resize=self.resize,
            fit=self.fit,
            range=self.input_range,
            mean=self.input_mean,
            std=self.input_std,
            channel_order=self.channel_order,
        )

    def with_defaults(self, **defaults: Any) -> "TrainConfig":
        """Returns a copy in which the options that are None take their values from `defaults`."""
        return dataclasses.replace(self, **self._select_unset(defaults))

    def resolve_defaults(self, class_count: int) -> "TrainConfig":
        """Returns a copy with `kl_weight` and `adversarial_steps` set wherever they apply.

        The sigmoid loss is a mean over the classes, so the KL weight that balances it is divided by their number,
        `classes`.
        """
        config = self.with_defaults(adversarial_steps=DEFAULT_ADVERSARIAL_STEPS)
        if not self.adversarial:
            config = dataclasses.replace(config, adversarial_steps=None)
        if self.layers == "plain":
            return config
        return config.with_defaults(
            kl_weight=DEFAULT_KL_WEIGHT / class_count if self.head == "sigmoid" else DEFAULT_KL_WEIGHT
        )
