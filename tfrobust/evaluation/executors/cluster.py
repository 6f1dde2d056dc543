"""The executor for a Dask cluster. Models and images are sent via the scheduler, so workers need no shared disk."""

import collections
import contextlib
import functools
import os
import pkgutil
import platform
import sysconfig
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tfrobust
from tfrobust.core.errors import InputError, MachineError, as_input_error, format_list, summarize_error
from tfrobust.core.results import Table
from tfrobust.core.runtime.gpu_memory import enable_memory_growth
from tfrobust.core.runtime.progress import log_progress
from tfrobust.data.dataset import ImageDataset
from tfrobust.models.preprocessed import PreprocessedModel

try:
    import cloudpickle
    import distributed
except ImportError as error:
    raise InputError("--scheduler needs Dask. Install tfrobust with its extra: pip install '.[dask]'") from error

_MAX_CONCURRENT_MODELS = 3
_PENDING_SHARDS_PER_WORKER = 3
_CONNECT_TIMEOUT_SECONDS = 10
_WORKER_TIMEOUT_SECONDS = 120
_PAUSE_TIMEOUT_SECONDS = 20
_POLL_INTERVAL_SECONDS = 0.5
_WORKER_HINT = "Start each worker with `dask worker ADDRESS --nthreads=1 --memory-limit=0`."
_RESUME_HINT = "Completed checks are cached in --out."


@functools.lru_cache(maxsize=_MAX_CONCURRENT_MODELS)
def _get_model_slot(model_token: str, thread_id: int) -> list[PreprocessedModel]:
    """Returns the list in which a worker thread caches a model between shards, so that it is compiled only once."""
    return []


def _get_process_identity() -> tuple[str, int]:
    return platform.node(), os.getpid()


def _run_on_worker(
    client_process: tuple[str, int],
    function: Callable[..., Table],
    model_token: str,
    pickled_model: bytes,
    shard: ImageDataset,
    pickled_arguments: bytes,
) -> Table:
    if client_process != _get_process_identity():  # A worker thread in the client has the caller's settings.
        enable_memory_growth()
    slot = _get_model_slot(model_token, threading.get_ident())
    if not slot:
        try:
            slot.append(cloudpickle.loads(pickled_model))
        except ImportError as error:
            raise MachineError(
                f"A Dask worker cannot load the model: {summarize_error(error)}. Install that package on every worker."
            ) from error
    return function(slot[0], shard, *cloudpickle.loads(pickled_arguments))


def _require_matching_workers(client: "distributed.Client") -> None:
    """Raises `InputError` unless every worker runs this process's tfrobust and minor version of Python."""
    # Only standard library functions are sent, since they run where tfrobust is missing too.
    python_versions = client.run(sysconfig.get_python_version, on_error="ignore")
    releases = client.run(pkgutil.resolve_name, "tfrobust:__version__", on_error="return")
    expected = f"tfrobust {tfrobust.__version__} on Python {sysconfig.get_python_version()}"
    mismatches = []
    for address in sorted(python_versions.keys() & releases.keys()):
        release = "missing" if isinstance(releases[address], ImportError) else releases[address]
        actual = f"tfrobust {release} on Python {python_versions[address]}"
        if isinstance(release, str) and actual != expected:  # Any other error means that the worker has just died.
            mismatches.append(f"{address} has {actual}")
    if mismatches:
        raise InputError(
            f"Every Dask worker needs {expected}, but {format_list(mismatches, 5)}. Reinstall and restart."
        )


class ClusterExecutor:
    """An `Executor` on a Dask cluster.

    Every input is a task that the scheduler can recompute, so no result is lost if a worker dies. Several models are
    evaluated concurrently, each in a thread. A lock lets one thread run while the others wait for the cluster.
    """

    def __init__(self, client: "distributed.Client") -> None:
        self._client = client
        self._run_lock = threading.Lock()
        self._stop_event = threading.Event()
        self._thread_state = threading.local()  # Holds a thread's current model, its token and its future.
        self._verified_addresses: set[str] = set()
        self._stall_start_time: float | None = None

    def monitor_workers(self) -> bool:
        """Verifies the workers that have joined since the last call, and returns whether tasks can make progress.

        Raises:
            InputError: If a worker has another version of tfrobust or Python.
            MachineError: If the workers have been paused or absent for longer than the timeout.
        """
        workers = self._client.scheduler_info(n_workers=-1)["workers"]
        if workers.keys() - self._verified_addresses:
            _require_matching_workers(self._client)
            self._verified_addresses |= workers.keys()
        paused = {address: worker for address, worker in workers.items() if worker["status"] == "paused"}
        # Dask does not move the tasks of a paused worker to the others.
        has_blocked_tasks = bool(paused) and any(self._client.processing().get(address) for address in paused)
        if len(paused) < len(workers) and not has_blocked_tasks:
            self._stall_start_time = None
            return True
        self._stall_start_time = self._stall_start_time or time.monotonic()
        if time.monotonic() - self._stall_start_time < (_PAUSE_TIMEOUT_SECONDS if paused else _WORKER_TIMEOUT_SECONDS):
            return False
        causes = [
            f"worker {address} is paused near its memory limit of {worker['memory_limit'] / 2**30:.1f} GiB"
            for address, worker in paused.items()
        ]
        cause = format_list(causes, 3) or f"it has had no worker for {_WORKER_TIMEOUT_SECONDS} s"
        raise MachineError(f"The Dask cluster has stalled: {cause}. {_WORKER_HINT} {_RESUME_HINT}")

    @property
    def worker_count(self) -> int:
        """The number of shards that the cluster can process concurrently."""
        return max(1, sum(self._client.nthreads().values()))

    def get_min_shard_count(self, model: PreprocessedModel) -> int:
        """See `Executor`. Two shards for each worker balance the load."""
        worker_count = self.worker_count
        return 2 * worker_count if worker_count > 1 else 1

    def _send(self, value: object) -> "distributed.Future":
        return self._client.submit(bytes, cloudpickle.dumps(value), key=f"input-{uuid.uuid4().hex}")

    def _wait_for_result(self, future: "distributed.Future") -> Table:
        """Returns the result of `future`. Another model's thread may run in the meantime."""
        self._run_lock.release()
        try:
            while not self._stop_event.is_set():
                try:
                    with contextlib.suppress(TimeoutError):
                        return future.result(timeout=_POLL_INTERVAL_SECONDS)
                finally:  # A result or an error may come from a mismatched worker that has just joined.
                    self.monitor_workers()
            raise KeyboardInterrupt
        except distributed.KilledWorker as error:
            cause = f"{error.allowed_failures + 1} workers died on the same task, usually for lack of memory"
            raise MachineError(f"The Dask cluster failed: {cause}. {_WORKER_HINT} {_RESUME_HINT}") from error
        except (distributed.CancelledError, OSError) as error:
            raise MachineError(f"The Dask cluster failed: {summarize_error(error)}. {_RESUME_HINT}") from error
        finally:
            self._run_lock.acquire()

    def map_shards(
        self, function: Callable[..., Table], model: PreprocessedModel, shards: Sequence[ImageDataset], *arguments: Any
    ) -> Iterator[Table]:
        """See `Executor`. The number of pending shards is bounded."""
        state = self._thread_state
        if getattr(state, "model", None) is not model:
            state.model_future = self._send(model)
            state.model_token = uuid.uuid4().hex
            state.model = model
        arguments_future = self._send(arguments)
        max_pending_count = _PENDING_SHARDS_PER_WORKER * self.worker_count
        pending: collections.deque[distributed.Future] = collections.deque()
        for shard in shards:
            inputs = (function, state.model_token, state.model_future, shard.to_picklable(), arguments_future)
            pending.append(self._client.submit(_run_on_worker, _get_process_identity(), *inputs, pure=False))
            if len(pending) >= max_pending_count:
                yield self._wait_for_result(pending.popleft())
        while pending:
            yield self._wait_for_result(pending.popleft())

    def run_model_jobs[Result](self, jobs: Sequence[Callable[[], Result]]) -> list[Result]:
        """See `Executor`."""

        def run_with_lock(job: Callable[[], Result]) -> Result:
            with self._run_lock:
                try:
                    return job()
                except BaseException:
                    self._stop_event.set()
                    raise

        with ThreadPoolExecutor(_MAX_CONCURRENT_MODELS) as pool:
            futures = [pool.submit(run_with_lock, job) for job in jobs]
            try:
                return [future.result() for future in futures]
            except BaseException:
                self._stop_event.set()
                pool.shutdown(cancel_futures=True)
                errors = (future.exception() for future in futures if not future.cancelled())
                if first_error := next((error for error in errors if isinstance(error, Exception)), None):
                    raise first_error from first_error.__cause__
                raise


@contextlib.contextmanager
def connect(address: str) -> Iterator[ClusterExecutor]:
    """Connects to the scheduler at `address`, and waits for a worker with this release of tfrobust."""
    with as_input_error(f"Cannot reach a Dask scheduler at {address}", "Start one there with `dask scheduler`."):
        client = distributed.Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    with client, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        if not client.nthreads():
            log_progress(f"Waiting for a worker to join {address}")
        with as_input_error(f"The Dask scheduler at {address} cannot import tfrobust", "Install it there too."):
            client.run_on_scheduler(pkgutil.resolve_name, "tfrobust:__version__")
        executor = ClusterExecutor(client)
        while not executor.monitor_workers():
            time.sleep(_POLL_INTERVAL_SECONDS)
        yield executor
