"""`EncodedImageStore`: encoded images, each decoded once."""

import contextlib
import dataclasses
import io
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import override

import numpy as np
import xxhash

from tfrobust.core.errors import InputError
from tfrobust.core.parsers import Bounds
from tfrobust.core.preprocessing import Geometry, Shape
from tfrobust.core.runtime.prefetch import DEFAULT_THREAD_COUNT, prefetch_map
from tfrobust.data.images import decoding
from tfrobust.data.images.identity import compute_image_ids
from tfrobust.data.images.pixel_ranges import PixelRangeResolver, prepare_for_resizing, to_unit_range
from tfrobust.data.images.resizing import Resizer, downsample_image, resize
from tfrobust.data.stores.image_files import ImageFiles, InMemoryFiles, read_content, read_header, read_pixels
from tfrobust.data.stores.image_store import ImageStore
from tfrobust.data.stores.pixel_cache import MAX_CACHE_BYTES, PixelCache

# A geometry, or the short side of a downsampled image.
View = Geometry | int

_FULL_SIZE_KEY = "full_size"
_MAX_SMALL_IMAGE_BYTES = 2**21  # Smaller images are cached only at full size, since resizing them is cheap.
# The first large images are read before a model's input size is known, so they are cached at full size too.
_LARGE_IMAGE_CACHE_FRACTION = 1 / 16
_TASK_PIXEL_COUNT = 2**18
_DECODER_SEMAPHORE = threading.BoundedSemaphore(DEFAULT_THREAD_COUNT)
_HUGE_IMAGE_LOCK = threading.Lock()
_HUGE_IMAGE_PIXEL_COUNT = 25_000_000


@dataclasses.dataclass(frozen=True)
class BitDepthRanges:
    """The pixel ranges of 8-bit files and of files with a higher bit depth, and the resolver that gave them."""

    eight_bit: Bounds
    high_depth: Bounds
    resolver: PixelRangeResolver

    def get_range(self, pixels: np.ndarray) -> Bounds:
        """Returns the pixel range of the decoded image `pixels`."""
        return self.eight_bit if pixels.dtype == np.uint8 else self.high_depth


class EncodedImageStore(ImageStore):
    """An `ImageStore` of encoded images.

    Decoding a file computes its id and stores its pixels in a `PixelCache`: a small image at full size, and a large one
    in every registered view. A view is always computed from the full-size image, so no result depends on the cache.

    Args:
        files: The encoded images.
        ranges: Their pixel ranges.
        typical_shape: The most frequent shape, which determines the number of files in a thread's task.
        use_cache: If false, no pixels are cached, which suits a single pass over the files.
    """

    def __init__(
        self, files: ImageFiles, ranges: BitDepthRanges, typical_shape: Shape, *, use_cache: bool = True
    ) -> None:
        self._files = files
        self._ranges = ranges
        self._typical_shape = typical_shape
        self._use_cache = use_cache
        self._ids = np.zeros(len(files), np.uint64)
        self._has_id = np.zeros(len(files), bool)
        self._shapes = np.zeros((len(files), 3), np.int32)
        self._registered_views: frozenset[View] = frozenset()
        self._initialize_cache()

    def _initialize_cache(self) -> None:
        self._cache = PixelCache(len(self._files), MAX_CACHE_BYTES if self._use_cache else 0)
        self._row_locks = [threading.Lock() for _ in range(61)]

    def __getstate__(self) -> dict[str, object]:
        return {key: value for key, value in vars(self).items() if key not in ("_cache", "_row_locks")}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._initialize_cache()

    @override
    def read(self, rows: np.ndarray, geometry: Geometry) -> np.ndarray:
        images = np.empty((len(rows), *geometry.shape), np.float32)
        offset = 0
        for chunk in self._map_in_threads(
            lambda task_rows: resize([self._load(row, geometry) for row in task_rows], geometry), rows
        ):
            images[offset : offset + len(chunk)] = chunk
            offset += len(chunk)
        return images

    @override
    def read_unresized(self, rows: np.ndarray, short_side_length: int) -> list[np.ndarray]:
        chunks = self._map_in_threads(
            lambda task_rows: [
                np.array(downsample_image(self._load(row, short_side_length), short_side_length)) for row in task_rows
            ],
            rows,
        )
        return [image for chunk in chunks for image in chunk]

    @override
    def register_sizes(self, geometries: Iterable[Geometry], short_side_lengths: Iterable[int]) -> None:
        self._registered_views |= {*geometries, *short_side_lengths}

    @override
    def get_ids(self, rows: np.ndarray, geometry: Geometry) -> np.ndarray:
        self._compute_missing_ids(rows, lambda row: self._decode_and_cache(row, geometry, is_needed=False))
        return self._ids[rows]

    def get_readable_ids(self, rows: np.ndarray) -> np.ndarray:
        """Returns the ids of those `rows` that are readable, without caching their pixels."""

        def decode(row: int) -> None:
            with contextlib.suppress(InputError), self._decode_and_identify(row):
                pass

        self._compute_missing_ids(rows, decode)
        return self._ids[rows[self._has_id[rows]]]

    @override
    def set_cached_ids(self, rows: np.ndarray, ids: np.ndarray) -> None:
        self._ids[rows] = ids
        self._has_id[rows] = True

    @override
    def iterate_shapes(self, rows: np.ndarray) -> Iterator[Shape]:
        is_known = self._shapes[rows, 0] > 0
        shapes = self._shapes[rows[is_known]]
        yield from map(tuple, shapes[np.diff(shapes, axis=0, prepend=0).any(axis=1)].tolist())
        for row in rows[~is_known]:
            self._shapes[row] = shape = read_header(self._files, row).shape
            yield shape

    @override
    def get_names(self, rows: np.ndarray) -> list:
        return [self._files.get_name(row) for row in rows.tolist()]

    @override
    def iterate_stored_bytes(self, rows: np.ndarray) -> Iterator[bytes]:
        yield repr((self._ranges.eight_bit, self._ranges.high_depth)).encode()
        for row in rows.tolist():
            yield xxhash.xxh3_128_digest(read_content(self._files, row))

    def hash_trailing_bytes(self, rows: np.ndarray) -> np.ndarray:
        """Returns a hash of the last 256 bytes of each file in `rows`, or 0 for an unreadable file."""
        hashes = np.zeros(len(rows), np.uint64)
        for index, row in enumerate(rows.tolist()):
            with (
                contextlib.suppress(decoding.UnreadableImageError),
                decoding.translate_decoding_errors(self._files.describe(row)),
                self._files.open(row) as file,
            ):
                file.seek(max(file.seek(0, io.SEEK_END) - 256, 0))
                hashes[index] = xxhash.xxh3_64_intdigest(file.read())
        return hashes

    @override
    def read_format1_pixels(self, row: int) -> np.ndarray:
        pixels = read_pixels(self._files, row, use_pillow_only=True)
        return to_unit_range(pixels, (0, 255 if pixels.dtype == np.uint8 else 65535))

    @override
    def to_picklable(self, rows: np.ndarray) -> "EncodedImageStore":
        files = InMemoryFiles("the data", [read_content(self._files, row) for row in rows], self.get_names(rows))
        store = EncodedImageStore(files, self._ranges, self._typical_shape, use_cache=self._use_cache)
        store._ids = self._ids[rows]
        store._has_id = self._has_id[rows]
        store._shapes = self._shapes[rows]
        store._registered_views = self._registered_views
        return store

    def _map_in_threads(self, function: Callable, rows: np.ndarray) -> Iterator:
        """Maps `function` over short lists of `rows`. Tiny images use no threads, since the interpreter limits them."""
        pixel_count = self._typical_shape[0] * self._typical_shape[1]
        task_size = max(_TASK_PIXEL_COUNT // pixel_count, 1)
        tasks = (rows[start : start + task_size].tolist() for start in range(0, len(rows), task_size))
        return (
            prefetch_map(function, tasks) if len(rows) > task_size and pixel_count > 64 * 64 else map(function, tasks)
        )

    def _load(self, row: int, view: View) -> np.ndarray:
        """Returns a small image at full size, or else its `view`, in a form that `resize` accepts."""
        with self._row_locks[row % len(self._row_locks)]:
            if (cached_view := self._cache.get(row, view)) is not None:
                return cached_view
            if (full_image := self._cache.get(row, _FULL_SIZE_KEY)) is not None:
                return self._cache_views(row, full_image, view, is_needed=True)
            return self._decode_and_cache(row, view, is_needed=True)

    def _compute_missing_ids(self, rows: np.ndarray, decode: Callable[[int], object]) -> None:
        def compute_ids(task_rows: list[int]) -> None:
            for row in task_rows:
                with self._row_locks[row % len(self._row_locks)]:
                    if not self._has_id[row]:
                        decode(row)

        for _ in self._map_in_threads(compute_ids, rows[~self._has_id[rows]]):
            pass

    @contextlib.contextmanager
    def _decode_and_identify(self, row: int) -> Iterator[np.ndarray]:
        """Yields the pixels of `row`, and records its id and shape. Concurrency is limited, to bound memory."""
        location = self._files.describe(row)
        content = read_content(self._files, row)
        with _DECODER_SEMAPHORE, contextlib.ExitStack() as lock_stack:
            with decoding.translate_decoding_errors(location):
                image = decoding.open_image(io.BytesIO(content))
                if image.width * image.height > _HUGE_IMAGE_PIXEL_COUNT:
                    lock_stack.enter_context(_HUGE_IMAGE_LOCK)
                pixels = decoding.decode(image, content)
            data_range = self._ranges.get_range(pixels)
            if data_range != (0, 255) or pixels.dtype != np.uint8:
                try:
                    self._ranges.resolver.validate_values(
                        location, pixels.dtype, pixels.min(), pixels.max(), data_range
                    )
                except InputError as error:
                    reason = "its pixel values are outside {:g} to {:g}".format(*data_range)
                    raise decoding.UnreadableImageError(error.message, reason) from error
            self._shapes[row] = pixels.shape
            if not self._has_id[row]:
                self._ids[row] = compute_image_ids(pixels[None], data_range)[0]
                self._has_id[row] = True
            yield pixels

    def _decode_and_cache(self, row: int, view: View, *, is_needed: bool) -> np.ndarray:
        with self._decode_and_identify(row) as pixels:
            if pixels.nbytes <= _MAX_SMALL_IMAGE_BYTES or self._cache.has_capacity(
                pixels.nbytes, _LARGE_IMAGE_CACHE_FRACTION
            ):
                self._cache.put(row, _FULL_SIZE_KEY, pixels)
            return self._cache_views(row, pixels, view, is_needed=is_needed)

    def _cache_views(self, row: int, pixels: np.ndarray, requested_view: View, *, is_needed: bool) -> np.ndarray:
        """Caches the registered views of a large image. If `is_needed`, returns what `_load` does."""
        image = result = prepare_for_resizing(pixels, self._ranges.get_range(pixels))
        if pixels.nbytes <= _MAX_SMALL_IMAGE_BYTES:
            return image
        resizer = Resizer(image[None])
        for view in self._registered_views | {requested_view}:
            byte_count = _estimate_view_bytes(view, pixels.shape)
            should_cache = (
                byte_count < pixels.nbytes
                and self._cache.has_capacity(byte_count)
                and not self._cache.contains(row, view)
            )
            if should_cache or (is_needed and view == requested_view):
                resized = (resizer.resize(view) if isinstance(view, Geometry) else resizer.downsample(view))[0]
                if should_cache:
                    self._cache.put(row, view, resized)
                if view == requested_view:
                    result = resized
        return result


def _estimate_view_bytes(view: View, shape: tuple[int, ...]) -> int:
    if isinstance(view, Geometry):
        return 4 * int(np.prod(view.shape))
    return int(4 * np.prod(shape) * min(view / min(shape[:2]), 1) ** 2)
