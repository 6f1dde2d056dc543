"""Chooses batch sizes from the available memory, and runs a function in batches that shrink when memory runs out."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tfrobust.core.errors import is_out_of_memory
from tfrobust.core.preprocessing import Shape

# Assumed float32 values per pixel in the widest layer of a model whose layers cannot be inspected.
_VALUES_PER_PIXEL = 16
_MAX_PADDED_BATCH_SIZE = 16
_MAX_GPU_BATCH_SIZE = 1024
# glibc maps every allocation of 32 MiB or more anew, so each host copy of a larger batch pays for its page faults.
_MAX_GPU_INPUT_BYTES = 31 * 2**20


class MemoryBudget(NamedTuple):
    """The limits on a batch. The defaults are those of a CPU, where larger batches are no faster.

    Attributes:
        layer_bytes: The size of the largest activation.
        gradient_bytes: The size of all activations of a gradient evaluation, which retains about half of them.
        max_batch_size: The number of images.
    """

    layer_bytes: int = 2**26
    gradient_bytes: int = 2**29
    max_batch_size: int = 256

    def fit_forward_batch(self, layer_bytes_per_image: int) -> int:
        """Returns the batch size for a forward pass whose largest activation has `layer_bytes_per_image`.

        >>> MemoryBudget().fit_forward_batch(112 * 112 * 64 * 4)
        16
        """
        return self._fit_batch(layer_bytes_per_image, self.layer_bytes)

    def fit_gradient_batch(self, total_bytes_per_image: int) -> int:
        """Returns the batch size for a gradient evaluation whose activations sum to `total_bytes_per_image`."""
        return self._fit_batch(total_bytes_per_image, self.gradient_bytes)

    def _fit_batch(self, bytes_per_image: int, budget_bytes: int) -> int:
        """Returns the largest power of two from 1 to `max_batch_size` that fits in `budget_bytes`."""
        image_count = max(min(budget_bytes // max(bytes_per_image, 1), self.max_batch_size), 1)
        return 2 ** (image_count.bit_length() - 1)


def get_memory_budget(shape: Shape, free_gpu_bytes: int | None = None) -> MemoryBudget:
    """Returns the budget for images of `shape` on a GPU with `free_gpu_bytes`, or on a CPU for None.

    A forward pass holds several activations and cuDNN's workspace at once.
    """
    if free_gpu_bytes is None:
        return MemoryBudget()
    max_batch_size = min(_MAX_GPU_INPUT_BYTES // (4 * math.prod(shape)), _MAX_GPU_BATCH_SIZE)
    return MemoryBudget(free_gpu_bytes // 32, free_gpu_bytes // 2, max_batch_size)


def estimate_layer_bytes(shape: Shape) -> int:
    """Estimates the largest activation for one image of `shape`, in a model whose layers cannot be inspected."""
    return shape[0] * shape[1] * _VALUES_PER_PIXEL * 4


def choose_batch_size_by_pixels(shape: Shape, free_gpu_bytes: int | None = None) -> int:
    """Returns a batch size for images of `shape`, for a model whose layers cannot be inspected."""
    return get_memory_budget(shape, free_gpu_bytes).fit_forward_batch(estimate_layer_bytes(shape))


@dataclasses.dataclass
class Batcher:
    """Runs functions in batches. A batch that runs out of memory is retried at half its size, which later calls keep.

    Attributes:
        batch_size: The maximum number of rows in a batch.
        fixed_size: The only size that the functions accept, if any. It overrides `batch_size`, and is never halved.
        is_padded: Whether to use only `batch_size` and its successive quarters. oneDNN keeps buffers for every size
            that it has seen, about 75 MB each for ResNet-18, and cuDNN benchmarks its algorithms for every size.
    """

    batch_size: int
    fixed_size: int | None = None
    is_padded: bool = False

    def run(self, function: Callable[..., dict[str, np.ndarray]], *arrays: np.ndarray) -> dict[str, np.ndarray]:
        """Calls `function` on batches of the rows of `arrays`, and concatenates its outputs along the first axis."""
        results = []
        start = 0
        row_count = len(arrays[0])
        while start < row_count:
            # Latency is measured on a single image, which must therefore not be padded.
            size = self.fixed_size or (self._choose_size(row_count - start) if row_count > 1 else 1)
            batch = [array[start : start + size] for array in arrays]
            valid_count = len(batch[0])
            if valid_count < size:
                batch = [array[np.minimum(np.arange(size), valid_count - 1)] for array in batch]
            try:
                outputs = function(*batch)
            except Exception as error:
                if self.fixed_size or size == 1 or not is_out_of_memory(error):
                    raise
                self.batch_size = size // 2
                continue
            results.append({name: values[:valid_count] for name, values in outputs.items()})
            start += size
        if len(results) == 1:
            return results[0]
        return {name: np.concatenate([result[name] for result in results]) for name in results[0]}

    def _choose_size(self, row_count: int) -> int:
        """Returns the size of the next batch. If `is_padded`, it is the largest one that `row_count` fills to 7/8."""
        if not self.is_padded:
            return min(self.batch_size, row_count)
        min_size = min(self.batch_size // 16, _MAX_PADDED_BATCH_SIZE)
        size = self.batch_size
        while size > min_size and 8 * row_count < 7 * size:
            size = max(size // 4, 1)
        return size
