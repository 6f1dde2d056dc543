"""Training batches as a pure function of the seed and the step, so resumed and distributed runs get the same data."""

import functools
from typing import Protocol

import numpy as np

from tfrobust.config.train import TrainConfig
from tfrobust.core.errors import InputError
from tfrobust.training.augmentation import Augmentation


class Inputs(Protocol):
    """Labeled inputs with random access: an `ImageDataset`, or the `Features` of a frozen backbone."""

    def __len__(self) -> int: ...

    @property
    def y_true(self) -> np.ndarray:
        """The labels `[N]`."""

    def read(self, indices: np.ndarray | slice, /) -> np.ndarray:
        """Returns the inputs at `indices` as float32."""


class BatchLoader:
    """Reads and augments batches of `inputs`. Each epoch is shuffled, and its incomplete last batch is dropped.

    Attributes:
        global_batch_size: Number of inputs in a step, over all replicas.
        per_replica_batch_size: Number of inputs in a step, on one replica.
        steps_per_epoch: Number of batches in an epoch.
        epoch_count: Number of epochs in the run.
        total_step_count: Number of steps in the run.

    Raises:
        InputError: If the batch size is not a positive multiple of `replica_count`.
    """

    def __init__(self, inputs: Inputs, augmentation: Augmentation, config: TrainConfig, replica_count: int) -> None:
        self._inputs = inputs
        self._augmentation = augmentation
        self._seed = config.seed
        self.global_batch_size = min(config.batch_size, len(inputs) // replica_count * replica_count)
        if self.global_batch_size % replica_count or not self.global_batch_size:
            raise InputError(
                f"The batch size is {self.global_batch_size}, but must be a positive multiple of the number of "
                f"replicas, {replica_count}. Change --batch_size."
            )
        self.per_replica_batch_size = self.global_batch_size // replica_count
        self.steps_per_epoch = len(inputs) // self.global_batch_size
        self.epoch_count = config.epochs or 0
        self.total_step_count = self.steps_per_epoch * self.epoch_count
        self._get_permutation = functools.lru_cache(2)(
            lambda epoch: np.random.default_rng([config.seed, 2, epoch]).permutation(len(inputs))
        )

    def load_shard(self, step: int, replica_id: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the inputs and labels of `replica_id` at `step`, without reading those of other replicas.

        The labels are int64, because TensorFlow keeps int32 tensors in host memory.
        """
        epoch, batch_index = divmod(step, self.steps_per_epoch)
        shard = slice(replica_id * self.per_replica_batch_size, (replica_id + 1) * self.per_replica_batch_size)
        indices = self._get_permutation(epoch)[batch_index * self.global_batch_size :][shard]
        rng = np.random.default_rng([self._seed, 3, step])
        inputs = self._augmentation.apply(self._inputs.read(indices), rng, self.global_batch_size, shard)
        return inputs, self._inputs.y_true[indices].astype(np.int64)
