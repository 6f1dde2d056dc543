"""`PerImageRunner`: runs per-image tasks in shards, and caches each image's row for later runs."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tfrobust.core.hashing import compute_digest
from tfrobust.core.outputs import Outputs
from tfrobust.core.results import Table, concatenate_tables, take_rows
from tfrobust.core.runtime.progress import track_progress
from tfrobust.data.dataset import ImageDataset
from tfrobust.evaluation.executors.executor import Executor, LocalExecutor
from tfrobust.models.preprocessed import PreprocessedModel
from tfrobust.storage.result_cache import ResultCache

_ROW_KEY_COLUMN = "row key"
_OUTPUTS_VERSION = 1
_PIXELS_PER_SHARD = 2**23


class CacheNamespace(NamedTuple):
    """The `name` and `version` of the check, or of the shared forward pass, that cached rows belong to."""

    name: str
    version: int


class _Task(NamedTuple):
    """A call of `function(model, shard, *arguments)` for each shard. `name` labels the progress bar."""

    name: str
    function: Callable[..., Table]
    model: PreprocessedModel
    arguments: tuple


def _compute_row_keys(dataset: ImageDataset) -> np.ndarray:
    """Returns a uint64 hash `[N]` of the id and the label of each image of `dataset`."""
    labels = np.zeros(len(dataset), np.uint64) if dataset.labels is None else dataset.labels.astype(np.uint64) + 1
    return dataset.ids + labels * np.uint64(0x9E3779B97F4A7C15)


def _split_into_shards(dataset: ImageDataset, min_shard_count: int) -> list[ImageDataset]:
    shard_size = int(np.clip(_PIXELS_PER_SHARD // math.prod(dataset.shape[:2]), 32, 4096))
    shard_size = min(shard_size, max(16, math.ceil(len(dataset) / min_shard_count)))
    return list(dataset.iterate_chunks(shard_size))


def _compute_outputs_table(
    model: PreprocessedModel, dataset: ImageDataset, function: Callable[..., Outputs], *arguments: Any
) -> Table:
    outputs = function(model, dataset, *arguments)
    return {"logits": outputs.logits.transpose(1, 0, 2), **outputs.feature_columns}


@dataclasses.dataclass
class PerImageRunner:
    """Runs the per-image tasks of one model.

    Attributes:
        executor: Runs the shards.
        cache: Stores rows between runs. None disables caching.
        model_key: Identifies the model and its preprocessing in the names of cache entries.
        progress_label: The prefix of each progress bar. None hides them.
        namespace: That of the running check.
        reused_row_count: The number of rows from earlier runs that were reused.
    """

    executor: Executor = dataclasses.field(default_factory=LocalExecutor)
    cache: ResultCache | None = None
    model_key: str = ""
    progress_label: str | None = None
    namespace: CacheNamespace = dataclasses.field(default=CacheNamespace("", 0))
    reused_row_count: int = 0

    def map_images(
        self,
        task_name: str,
        function: Callable[..., Table],
        model: PreprocessedModel,
        dataset: ImageDataset,
        arguments: tuple,
    ) -> Table:
        """Implements `EvaluationContext.map_images`."""
        task = _Task(task_name, function, model, arguments)
        return self._run_cached(task, dataset, self.namespace) | {"id": dataset.ids}

    def compute_outputs(
        self,
        task_name: str,
        function: Callable[..., Outputs],
        model: PreprocessedModel,
        dataset: ImageDataset,
        arguments: tuple,
    ) -> Outputs:
        """Runs a `function` that returns `Outputs`. They are cached independently of the check and of the labels."""
        namespace = CacheNamespace(f"outputs_{compute_digest(task_name)[:8]}", _OUTPUTS_VERSION)
        task = _Task(task_name, _compute_outputs_table, model, (function, *arguments))
        table = self._run_cached(task, dataclasses.replace(dataset, labels=None), namespace, evict_stale=True)
        return Outputs(dataset.ids, table.pop("logits").transpose(1, 0, 2), table)

    def _run_cached(
        self, task: _Task, dataset: ImageDataset, namespace: CacheNamespace, *, evict_stale: bool = False
    ) -> Table:
        """Returns the rows of `task` for `dataset`, and computes only those that are not cached.

        With `evict_stale`, saving new rows removes the entries of `namespace` that this run has not used.
        """
        if self.cache is None:
            return self._run(task, dataset)
        cache_key = compute_digest(namespace, task.function, task.arguments)
        row_keys = _compute_row_keys(dataset)
        entry_name = f"{self.model_key}-{namespace.name}-rows-{cache_key}"
        is_used_in_this_run = entry_name in self.cache.used_names
        entry = self.cache.load(entry_name, cache_key)
        tables = [entry[0]] if entry else []
        missing_rows = (
            np.flatnonzero(~np.isin(row_keys, entry[0][_ROW_KEY_COLUMN])) if entry else np.arange(len(dataset))
        )
        if not is_used_in_this_run:
            self.reused_row_count += len(dataset) - len(missing_rows)
        if len(missing_rows):
            tables.append(self._run(task, dataset.take(missing_rows)) | {_ROW_KEY_COLUMN: row_keys[missing_rows]})
        all_rows = concatenate_tables(tables) if len(tables) > 1 else tables[0]
        table = all_rows
        if entry:
            order = np.argsort(all_rows[_ROW_KEY_COLUMN], kind="stable")
            table = take_rows(all_rows, order[np.searchsorted(all_rows[_ROW_KEY_COLUMN], row_keys, sorter=order)])
        if len(missing_rows):
            self.cache.save(entry_name, cache_key, all_rows if is_used_in_this_run else table)
            if evict_stale:
                self.cache.remove_unused(f"{self.model_key}-{namespace.name}-*")
        return {name: column for name, column in table.items() if name != _ROW_KEY_COLUMN}

    def _run(self, task: _Task, dataset: ImageDataset) -> Table:
        shards = _split_into_shards(dataset, self.executor.get_min_shard_count(task.model))
        tables = []
        description = f"{self.progress_label}: {task.name}"
        with track_progress(description, len(dataset), quiet=self.progress_label is None) as advance:
            results = self.executor.map_shards(task.function, task.model, shards, *task.arguments)
            for shard, table in zip(shards, results, strict=True):
                tables.append(table)
                advance(len(shard))
        return concatenate_tables(tables)
