"""The cost check: a model's single-image latency on this machine, and its size."""

import time

import numpy as np

from tfrobust.core.results import LOWER_IS_BETTER, CheckResult, Estimate, Metric, Table
from tfrobust.evaluation.check import Check
from tfrobust.evaluation.context import EvaluationContext
from tfrobust.stats import intervals

_WARMUP_COUNT = 2
_MIN_RUN_COUNT = 9
_MAX_RUN_COUNT = 31
_TIME_BUDGET_SECONDS = 0.3


def run(context: EvaluationContext) -> Table:
    """Times forward passes of single images that are already decoded and resized, in milliseconds."""
    dataset = context.test.take(np.arange(_MAX_RUN_COUNT) % len(context.test))
    images = dataset.read()
    for _ in range(_WARMUP_COUNT):
        context.model.forward(images[:1])
    durations = list[float]()
    for image in images:
        if len(durations) >= _MIN_RUN_COUNT and sum(durations) >= _TIME_BUDGET_SECONDS:
            break
        start_time = time.perf_counter()
        context.model.forward(image[None])
        durations.append(time.perf_counter() - start_time)
    return {"id": dataset.ids[: len(durations)], "latency_ms": 1000 * np.array(durations)}


def summarize(table: Table, context: EvaluationContext) -> CheckResult:
    """Computes the median latency in `table`, and the model's size in megabytes if it is known."""
    estimates = {"latency_ms": intervals.estimate_median(table["latency_ms"])}
    size_bytes = context.model.info.size_bytes
    if size_bytes is None:
        return CheckResult(table, estimates, skip_reason="the size of this model is not known")
    size_mb = size_bytes / 1e6
    return CheckResult(table, estimates | {"size_mb": Estimate(size_mb, size_mb, size_mb)})


CHECK = Check(
    name="cost",
    version=2,
    metrics={
        "latency_ms": Metric("latency (ms)", LOWER_IS_BETTER, is_headline=True),
        "size_mb": Metric("size (MB)", LOWER_IS_BETTER, is_headline=True),
    },
    run=run,
    summarize=summarize,
    dependencies=("machine",),
)
