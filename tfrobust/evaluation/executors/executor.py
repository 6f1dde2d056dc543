"""The `Executor` protocol, and its implementation for the current process."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

from tfrobust.core.results import Table
from tfrobust.data.dataset import ImageDataset
from tfrobust.models.preprocessed import PreprocessedModel

_GPU_THREAD_COUNT = 2


class Executor(Protocol):
    """Runs the per-image tasks of checks."""

    def get_min_shard_count(self, model: PreprocessedModel) -> int:
        """Returns the number of shards of a task of `model` that keeps all workers busy."""

    def map_shards(
        self, function: Callable[..., Table], model: PreprocessedModel, shards: Sequence[ImageDataset], *arguments: Any
    ) -> Iterator[Table]:
        """Yields `function(model, shard, *arguments)` for each shard, in order."""

    def run_model_jobs[Result](self, jobs: Sequence[Callable[[], Result]]) -> list[Result]:
        """Runs `jobs`, which each measure one model through `map_shards`. Only one is active locally at a time."""


class LocalExecutor:
    """An `Executor` that runs in the current process.

    A model on a GPU gets two shards at a time, so that the decoding, corruptions and attack arithmetic of one overlap
    with the model calls of the other. A model on the CPU already uses every core, and gets one.
    """

    def get_min_shard_count(self, model: PreprocessedModel) -> int:
        """See `Executor`."""
        return _GPU_THREAD_COUNT if model.info.is_on_gpu else 1

    def map_shards(
        self, function: Callable[..., Table], model: PreprocessedModel, shards: Sequence[ImageDataset], *arguments: Any
    ) -> Iterator[Table]:
        """See `Executor`."""
        if not model.info.is_on_gpu:
            yield from (function(model, shard, *arguments) for shard in shards)
            return
        with ThreadPoolExecutor(_GPU_THREAD_COUNT, thread_name_prefix="tfrobust") as pool:
            yield from pool.map(lambda shard: function(model, shard, *arguments), shards)

    def run_model_jobs[Result](self, jobs: Sequence[Callable[[], Result]]) -> list[Result]:
        """See `Executor`."""
        return [job() for job in jobs]


def create_executor(scheduler: str | None) -> contextlib.AbstractContextManager[Executor]:
    """Creates the executor for the Dask address `scheduler`, or the local executor for None."""
    if scheduler is None:
        return contextlib.nullcontext(LocalExecutor())
    from tfrobust.evaluation.executors.cluster import connect

    return connect(scheduler)
