"""The architectures, layer families and objectives of `train`, as plain data that loads without TensorFlow."""

import dataclasses
from typing import Any, NamedTuple


class Conv(NamedTuple):
    """A 3×3 ReLU convolution."""

    filters: int
    padding: str = "same"


class Pool(NamedTuple):
    """Max pooling with stride 2."""

    size: int = 2


class Dense(NamedTuple):
    """A hidden ReLU layer."""

    units: int


# table1 is Maeda et al.'s. Nakajima does not describe his networks, so the other three are ours.
NETWORKS: dict[str, tuple[Conv | Pool | Dense, ...]] = {
    "table1": (Conv(64), Conv(64), Pool(3), Conv(64), Conv(64), Pool(3)),
    "mlp": (Dense(128),),
    "cnn1": (Conv(16, "valid"), Pool(), Conv(32, "valid"), Pool(), Dense(64)),
    "cnn2": (Conv(16, "valid"), Conv(16, "valid"), Pool(), Conv(32, "valid"), Conv(32, "valid"), Pool(), Dense(128)),
}


class LayerFamily(NamedTuple):
    """Class names in `tfrobust.layers` for convolutions, hidden layers and the last layer. None selects Keras's."""

    conv: str | None
    dense: str | None
    last: str | None


LAYER_FAMILIES = {
    "plain": LayerFamily(None, None, None),
    "sparse_vd": LayerFamily("SparseConv2D", "SparseDense", "SparseDense"),
    "flipout": LayerFamily("FlipoutConv2D", "FlipoutDense", "FlipoutDense"),
    "flipout_head": LayerFamily(None, "FlipoutDense", "FlipoutDense"),
}


@dataclasses.dataclass(frozen=True)
class Objective:
    """A training objective.

    Attributes:
        loss: The name of a class in `tfrobust.losses`.
        arguments: For each option that the loss takes, the name of its constructor argument.
    """

    loss: str
    arguments: dict[str, str]

    def get_loss_arguments(self, config: Any) -> dict[str, Any]:
        """Returns the loss's constructor arguments, with the values from `config`."""
        return {argument: getattr(config, name) for name, argument in self.arguments.items()}


OBJECTIVES = {
    "softmax": Objective("Softmax", {"label_smoothing": "label_smoothing"}),
    "sigmoid": Objective("Sigmoid", {"label_smoothing": "label_smoothing"}),
    "evidential": Objective(
        "Evidential", {"evidential_loss": "loss", "evidence": "evidence", "evidential_kl_weight": "kl_weight"}
    ),
    "abstain": Objective("Abstention", {"abstain_penalty": "penalty"}),
}

PEAK_LEARNING_RATES = {"muon": 3e-3, "adam": 3e-3, "sgd": 0.03}
AUGMENTATIONS = ("shift", "photo", "robust")
DEFAULT_KL_WEIGHT = 0.1
DEFAULT_ADVERSARIAL_STEPS = 7
