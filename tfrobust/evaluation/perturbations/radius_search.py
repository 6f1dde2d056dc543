"""Builds the per-image table of the radius check: selects the images, runs the attacks, and detects gradient masking.

The minimum-norm attack runs on as many images as the confidence intervals need. Where it is expensive, additional
images get only their input margin, which takes one gradient and reduces the variance of the medians. The fixed-ε
attack runs on the images that still count as robust. Gradient-free attacks test whether the gradients are informative,
and replace them where they are not.

In every table, a radius is infinite where an attack found no adversarial perturbation, and NaN where none ran.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator

import numpy as np

from tfrobust.attacks.context import rank_classes
from tfrobust.attacks.fixed_epsilon import attack_at_epsilon
from tfrobust.attacks.line_search import search_paths, search_segments
from tfrobust.attacks.minimum_norm import compute_input_margins, search_radii
from tfrobust.core.results import Table, concatenate_tables, take_rows
from tfrobust.data.dataset import ImageDataset
from tfrobust.data.images.resizing import resize
from tfrobust.evaluation.context import EvaluationContext
from tfrobust.evaluation.perturbations.image_sizes import classify_image_type, get_working_side_length, is_expensive
from tfrobust.models.preprocessed import PreprocessedModel
from tfrobust.stats import intervals
from tfrobust.stats.guided_median import estimate_guided_median
from tfrobust.stats.image_random import ImageRandom

RADII = ("radius_l2", "radius_linf")
MARGINS = ("margin_l2", "margin_linf")
NOISE_RADII = ("noise_radius_l2", "noise_radius_linf")

_SEARCH_COUNTS = range(256, 385, 32)
_EXPENSIVE_SEARCH_COUNTS = (64, 80, 96, 120, 152, 192, 240, 304, 384)
_MARGINS_PER_SEARCH = 6
_MAX_MARGIN_COUNT = 1024
_MAX_RADIUS_INTERVAL_RATIO = 1.6
_MAX_ACCURACY_INTERVAL_WIDTH = 0.16

# Where the model is nearly linear, the minimum-norm attack overestimates a radius by less than this factor.
_MAX_RADIUS_OVERESTIMATE = 1.25

_NOISE_IMAGE_COUNT = 256
_EXPENSIVE_NOISE_IMAGE_COUNT = 160
_MIN_NOISE_IMAGE_COUNT = 40

# An image's gradient is misleading if a gradient-free attack finds less than this fraction of its radius,
_MIN_GRADIENT_FREE_RATIO = 0.9
# or if its radius is more than this multiple of its input margin.
_MAX_RADIUS_TO_MARGIN_RATIO = 20
_MAX_MISLEADING_FRACTION = 0.08

# A few images need far more steps than the others. Attacking many images together keeps the model's batches full.
_CHUNK_VALUE_COUNT = 2**22


def build_radius_table(context: EvaluationContext, epsilon: float) -> Table:
    """Attacks a sample of the test images of a model that has gradients.

    Args:
        context: The model, its test images and the settings.
        epsilon: The L∞ bound of `robust_accuracy`.

    Returns:
        A row for each sampled image, with the columns of `search_radii`, `NOISE_RADII`, and:

        - `searched`: whether the image was attacked. If not, it has only its input margins.
        - `correct`: whether the predicted class is the label.
        - `under_noise`: whether the image is in the random subset that gets the noise attack unconditionally.
        - `beaten`: whether a gradient-free attack found a radius over 10% smaller than the gradients did.
        - `robust_accuracy`: 1 if the image is correct and its L∞ radius is above `epsilon`, else 0.
    """
    sample = _search_sample(context, epsilon)
    table = _add_gradient_free_attacks(context, context.test.take(sample.search_indices), sample.searches)
    table["robust_accuracy"] = _is_robust(table, epsilon).astype(float)
    for key in RADII:  # Merged last, so that the gradient-free attacks are compared with the minimum-norm attack alone.
        table[key] = np.minimum(table[key], table.pop(f"fixed_epsilon_{key}"))
    return dataclasses.replace(sample, searches=table).to_table()


def build_noise_table(context: EvaluationContext) -> Table:
    """Returns the columns `id` and `NOISE_RADII` for a sample of the test images. The model needs no gradients."""
    seed = context.settings.seed
    default_count = _EXPENSIVE_NOISE_IMAGE_COUNT if is_expensive(context.test) else _NOISE_IMAGE_COUNT
    indices = context.test.draw_indices(context.settings.radius_images or default_count, seed)
    table = context.map_images("noise radius", _attack_with_noise, context.test.take(indices), seed)
    return {key: table[key] for key in ("id", *NOISE_RADII)}


def get_sample_sizes(*, is_expensive: bool) -> list[tuple[int, int]]:
    """Returns the increasing sample sizes at which sampling may stop: (searched images, images with a margin)."""
    if is_expensive:
        return [(count, min(_MARGINS_PER_SEARCH * count, _MAX_MARGIN_COUNT)) for count in _EXPENSIVE_SEARCH_COUNTS]
    return [(count, count) for count in _SEARCH_COUNTS]


def is_interval_narrow(radii: np.ndarray, margins: np.ndarray) -> bool:
    """Returns whether the confidence interval of the median of `radii` is narrow, or infinite at both ends."""
    estimate = estimate_guided_median(np.minimum(radii, np.finfo(np.float32).max), margins)
    return bool(estimate.high <= _MAX_RADIUS_INTERVAL_RATIO * estimate.low)


def find_masking_symptoms(table: Table) -> dict[str, np.ndarray]:
    """Returns a mask over the rows of `table` for each symptom of gradient masking, keyed by its description."""
    exceeds_margin = [
        table[radius] > _MAX_RADIUS_TO_MARGIN_RATIO * table[margin]
        for radius, margin in zip(RADII, MARGINS, strict=True)
    ]
    return {
        "there is no gradient": ~table["has_gradient"],
        "random noise or a line search found a smaller radius": table["beaten"] & table["has_gradient"],
        "the logits do not change as the gradient predicts": table["contradicted"] | np.all(exceeds_margin, axis=0),
    }


def has_misleading_gradient(table: Table) -> np.ndarray:
    """Returns whether each row of `table` has any symptom of gradient masking."""
    return np.any(list(find_masking_symptoms(table).values()), axis=0)


def has_gradient_masking(table: Table) -> bool:
    """Returns whether significantly more than 8% of the gradients in `table` are misleading.

    Only the `under_noise` rows count, because they are a random sample.
    """
    estimate = intervals.estimate_proportion(has_misleading_gradient(table)[table["under_noise"]])
    return bool(estimate.low > _MAX_MISLEADING_FRACTION)


def _is_robust(table: Table, epsilon: float) -> np.ndarray:
    return table["correct"] & (np.minimum(table["radius_linf"], table["fixed_epsilon_radius_linf"]) > epsilon)


@dataclasses.dataclass(frozen=True)
class _Sample:
    """The sampled test images.

    Attributes:
        search_indices: The sorted indices of the images that were attacked.
        searches: A row for each of `search_indices`.
        margin_indices: The sorted indices of the images that have only their input margins.
        margins: A row for each of `margin_indices`.
    """

    search_indices: np.ndarray
    searches: Table
    margin_indices: np.ndarray
    margins: Table

    def to_table(self) -> Table:
        """Returns a row for each image, in index order. Missing values are NaN in float columns, and 0 in others."""
        searches = self.searches | {"searched": np.ones(len(self.search_indices), bool)}
        missing_values = {
            name: np.full(len(self.margin_indices), np.nan if values.dtype.kind == "f" else 0, values.dtype)
            for name, values in searches.items()
        }
        order = np.argsort(np.concatenate([self.search_indices, self.margin_indices]))
        return take_rows(concatenate_tables([searches, missing_values | self.margins]), order)

    def is_sufficient(self, epsilon: float) -> bool:
        """Returns whether the confidence intervals of both radii and of the robust accuracy at `epsilon` are narrow."""
        table = self.to_table()
        accuracy = intervals.estimate_proportion(_is_robust(self.searches, epsilon))
        return accuracy.high - accuracy.low <= _MAX_ACCURACY_INTERVAL_WIDTH and all(
            is_interval_narrow(table[radius], table[margin]) for radius, margin in zip(RADII, MARGINS, strict=True)
        )


@dataclasses.dataclass(frozen=True)
class _TopClasses:
    """The two highest-scoring `classes` `[N,2]` of the images `ids`. They affect no result, so no cache key either."""

    ids: np.ndarray = dataclasses.field(compare=False)
    classes: np.ndarray = dataclasses.field(compare=False)

    def get_classes(self, dataset: ImageDataset) -> np.ndarray:
        """Returns the rows of `classes` that belong to `dataset`."""
        order = np.argsort(self.ids)
        return self.classes[order[np.searchsorted(self.ids, dataset.ids, sorter=order)]]


class _LazyTable:
    """A table with a row for each test image. `compute_rows(indices)` is called at most once for each image."""

    def __init__(self, compute_rows: Callable[[np.ndarray], Table]) -> None:
        self._compute_rows = compute_rows
        self._indices = np.empty(0, int)
        self._chunks: list[Table] = []

    def get_rows(self, indices: np.ndarray) -> Table:
        """Returns the rows of the test images at `indices`."""
        if not len(indices):
            return {}
        if len(new_indices := np.setdiff1d(indices, self._indices)):
            self._chunks.append(self._compute_rows(new_indices))
            self._indices = np.concatenate([self._indices, new_indices])
        order = np.argsort(self._indices)
        return take_rows(concatenate_tables(self._chunks), order[np.searchsorted(self._indices, indices, sorter=order)])


def _search_sample(context: EvaluationContext, epsilon: float) -> _Sample:
    """Attacks `--radius_images` images or, by default, a growing sample until it is sufficient."""
    settings = context.settings
    test = context.test

    def get_top_classes(indices: np.ndarray) -> _TopClasses:
        scores = context.model.head.get_class_logits(context.outputs.logits[:, indices].mean(axis=0))
        return _TopClasses(context.outputs.ids[indices], rank_classes(scores, 2))

    def search_images(indices: np.ndarray) -> Table:
        dataset = test.take(indices)
        table = context.map_images("radius", _search_radii, dataset, get_top_classes(indices), settings.radius_steps)
        table["correct"] = table["predicted"] == dataset.y_true
        return _add_fixed_epsilon_attack(context, dataset, table, epsilon)

    def compute_margins(indices: np.ndarray) -> Table:
        return context.map_images("margins", _compute_input_margins, test.take(indices), get_top_classes(indices))

    searches = _LazyTable(search_images)
    margins = _LazyTable(compute_margins)
    count = settings.radius_images
    for search_count, margin_count in [(count, count)] if count else get_sample_sizes(is_expensive=is_expensive(test)):
        search_indices = test.draw_indices(search_count, settings.seed)
        margin_indices = np.setdiff1d(test.draw_indices(margin_count, settings.seed), search_indices)
        sample = _Sample(
            search_indices, searches.get_rows(search_indices), margin_indices, margins.get_rows(margin_indices)
        )
        if len(search_indices) == len(test) or sample.is_sufficient(epsilon):
            break
    return sample


def _add_fixed_epsilon_attack(context: EvaluationContext, dataset: ImageDataset, table: Table, epsilon: float) -> Table:
    """Attacks the robust images of `dataset` that may flip at `epsilon`. Adds `RADII` as `fixed_epsilon_*`."""
    table = table | {f"fixed_epsilon_{key}": np.full(len(dataset), np.inf) for key in RADII}
    may_flip = table["nonlinear"] | (table["radius_linf"] < _MAX_RADIUS_OVERESTIMATE * epsilon)
    is_candidate = _is_robust(table, epsilon) & may_flip & (epsilon > 0)
    for is_nonlinear in (False, True):
        if len(rows := np.flatnonzero(is_candidate & (table["nonlinear"] == is_nonlinear))):
            arguments = (epsilon, is_nonlinear, context.settings.seed)
            results = context.map_images("attack at epsilon", _attack_at_epsilon, dataset.take(rows), *arguments)
            table["gradients"][rows] += results["gradients"]
            for key in RADII:
                table[f"fixed_epsilon_{key}"][rows] = results[key]
    return table


def _add_gradient_free_attacks(context: EvaluationContext, dataset: ImageDataset, table: Table) -> Table:
    """Runs the noise attack on a random subset of `dataset`, and both attacks wherever the gradients mislead."""
    count = len(dataset)
    seed = context.settings.seed
    is_cheap = classify_image_type(context.test) == "small_gray"
    noise_rows = dataset.draw_indices(count if is_cheap else max(_MIN_NOISE_IMAGE_COUNT, count // 4), seed)
    table = table | {"under_noise": np.isin(np.arange(count), noise_rows), "beaten": np.zeros(count, bool)}
    if context.model.info.rounds_values:  # A step that is lost to rounding is no evidence against the gradient.
        table["contradicted"][:] = False

    def run_attack(name: str, attack: Callable[..., Table], rows: np.ndarray, argument: object) -> Table:
        results = context.map_images(name, attack, dataset.take(rows), argument)
        for key in RADII:
            table["beaten"][rows] |= results[key] < _MIN_GRADIENT_FREE_RATIO * table[key][rows]
            table[key][rows] = np.minimum(table[key][rows], results[key])
        return results

    noise_results = run_attack("noise radius", _attack_with_noise, noise_rows, seed)
    for key in NOISE_RADII:
        table[key] = np.full(count, np.nan)
        table[key][noise_rows] = noise_results[key]

    is_unreliable = has_misleading_gradient(table) | np.isinf(table["radius_l2"]) | has_gradient_masking(table)
    if len(rows := np.flatnonzero(is_unreliable & ~table["under_noise"])):
        run_attack("noise radius", _attack_with_noise, rows, seed)
    if len(rows := np.flatnonzero(is_unreliable)):
        run_attack("line search", _search_segments, rows, _select_endpoints(dataset, table["predicted"]))
    return table


def _select_endpoints(dataset: ImageDataset, predicted_classes: np.ndarray) -> np.ndarray:
    """Returns two images with different `predicted_classes`, selected by id so that the order is irrelevant."""
    order = np.argsort(dataset.ids)
    return dataset.read(order[np.sort(np.unique(predicted_classes[order], return_index=True)[1])[:2]])


def _split_shard(model: PreprocessedModel, shard: ImageDataset) -> Iterator[ImageDataset]:
    batch_count = max(1, _CHUNK_VALUE_COUNT // (math.prod(shard.shape) * model.info.batch_size))
    return shard.iterate_chunks(batch_count * model.info.batch_size)


# The functions below are passed to `EvaluationContext.map_images`, which calls them on shards and caches their rows.


def _search_radii(
    model: PreprocessedModel, shard: ImageDataset, top_classes: _TopClasses, step_count: int | None
) -> Table:
    chunks = _split_shard(model, shard)
    return concatenate_tables(
        [search_radii(model, chunk.read(), step_count, top_classes.get_classes(chunk)) for chunk in chunks]
    )


def _attack_at_epsilon(
    model: PreprocessedModel, shard: ImageDataset, epsilon: float, is_nonlinear: bool, seed: int
) -> Table:
    tables = []
    for chunk in _split_shard(model, shard):
        generators = list(ImageRandom(chunk.ids).fork(seed, "restarts").create_generators())
        tables.append(attack_at_epsilon(model, chunk.read(), epsilon, generators, is_nonlinear=is_nonlinear))
    return concatenate_tables(tables)


def _compute_input_margins(model: PreprocessedModel, shard: ImageDataset, top_classes: _TopClasses) -> Table:
    return concatenate_tables(
        [
            compute_input_margins(model, images, top_classes.get_classes(shard.take(rows)))
            for rows, images in shard.iterate_batches(model.info.batch_size)
        ]
    )


def _search_segments(model: PreprocessedModel, shard: ImageDataset, endpoints: np.ndarray) -> Table:
    classes = model.compute_class_scores(endpoints).argmax(axis=1)
    batches = shard.iterate_batches(model.info.batch_size)
    return concatenate_tables([search_segments(model, images, endpoints, classes) for _, images in batches])


def _attack_with_noise(model: PreprocessedModel, shard: ImageDataset, seed: int) -> Table:
    """Bisects the amplitude of one pattern of random signs, which is added to each image before it is resized.

    Returns:
        `NOISE_RADII`, which are norms on the source image, with L2 scaled to the model's input size; and `RADII`,
        which are norms on the model's input.
    """
    return concatenate_tables(
        [_attack_batch_with_noise(model, batch, seed) for batch in shard.iterate_chunks(model.info.batch_size)]
    )


def _attack_batch_with_noise(model: PreprocessedModel, batch: ImageDataset, seed: int) -> Table:
    images = batch.read()
    sources = batch.read_unresized(np.arange(len(batch)), get_working_side_length(batch.shape))
    generators = ImageRandom(batch.ids).fork(seed, "signs").create_generators()
    signs = [
        1 - 2 * generator.integers(2, size=source.shape, dtype=np.int8)
        for source, generator in zip(sources, generators, strict=True)
    ]
    # A source image that was downsampled first does not resize to exactly the model's input.
    offsets = images - resize(sources, model.geometry)

    def add_noise(row: int, amplitude: float) -> np.ndarray:
        return (sources[row] + np.float32(amplitude) * signs[row]).clip(0, 1)

    def interpolate(rows: np.ndarray, amplitudes: np.ndarray) -> np.ndarray:
        return (resize(list(map(add_noise, rows, amplitudes)), model.geometry) + offsets[rows]).clip(0, 1)

    table = search_paths(model, images, model.compute_class_scores(images).argmax(axis=1), interpolate)
    amplitudes = table.pop("fraction")
    perturbations = [add_noise(row, min(amplitude, 1)) - sources[row] for row, amplitude in enumerate(amplitudes)]
    root_mean_squares = np.array([math.sqrt(np.square(perturbation).mean()) for perturbation in perturbations])
    l2_norms = np.where(amplitudes <= 1, root_mean_squares * math.sqrt(images[0].size), np.inf)
    return table | {"noise_radius_l2": l2_norms, "noise_radius_linf": amplitudes}
