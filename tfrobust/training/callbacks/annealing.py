"""The callback that anneals KL weights and the abstention penalty over a training run."""

from typing import Any

import keras

from tfrobust.backends.tensorflow.private_api import list_layers
from tfrobust.core.errors import InputError
from tfrobust.layers import VariationalLayer


def list_progress_variables(model: keras.Model) -> list[keras.Variable]:
    """Returns the `progress` variables of the layers and the compiled losses of `model`."""
    layers = [layer for layer in list_layers(model) if isinstance(layer, VariationalLayer)]
    components = [*layers, *keras.tree.flatten(getattr(model, "loss", None))]
    return [component.progress for component in components if hasattr(component, "progress")]


class Annealing(keras.callbacks.Callback):
    """Anneals the coefficients of `tfrobust.layers` and `tfrobust.losses` over a call of `model.fit`.

    Before each step, it assigns the completed fraction of the run to their `progress` variables, which a compiled
    training step reads. The layers' KL weight reaches its final value halfway through the run. The KL weight of
    `Evidential` and the penalty of `Abstention` reach theirs at the end.

    Raises:
        InputError: When training begins, if the number of steps per epoch is unknown.

    Example:
        >>> import numpy as np, tfrobust
        >>> layer = tfrobust.layers.FlipoutDense(2, train_size=4)
        >>> model = keras.Sequential([keras.Input((1,)), layer])
        >>> model.compile("adam", tfrobust.losses.Softmax())
        >>> history = model.fit(np.ones((4, 1)), np.ones(4), epochs=4, callbacks=[Annealing()], verbose=0)
        >>> float(layer.progress.numpy())
        0.75
    """

    def on_train_begin(self, logs: Any = None) -> None:
        """Collects the `progress` variables of the model's layers and losses."""
        self._progress_variables = list_progress_variables(self.model)
        if not self.params.get("steps"):
            raise InputError("Annealing requires a known number of steps per epoch. Pass steps_per_epoch to fit.")

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        """Stores the index `epoch`."""
        self._epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        """Assigns the fraction of the run that precedes `batch`."""
        for variable in self._progress_variables:
            variable.value.assign((self._epoch + batch / self.params["steps"]) / self.params["epochs"])
