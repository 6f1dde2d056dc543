"""`ImageFiles`: encoded images by row index, independent of their storage."""

import dataclasses
import io
from collections.abc import Sequence
from typing import IO, Protocol, override

import numpy as np

from tfrobust.core.runtime.disk_array_list import DiskArrayList
from tfrobust.data.images import decoding


class ImageFiles(Protocol):
    """Encoded images by row index."""

    def __len__(self) -> int: ...

    def get_name(self, row: int) -> str | int:
        """Returns the path of `row` relative to the source, or its index if it is not a file."""

    def describe(self, row: int) -> str:
        """Returns the name of `row` in messages."""

    def open(self, row: int) -> IO[bytes]:
        """Opens the encoded image at `row` for reading."""


@dataclasses.dataclass(frozen=True)
class InMemoryFiles(ImageFiles):
    """`ImageFiles` that are held in a list, in memory or on disk."""

    source: str
    contents: Sequence[bytes] | DiskArrayList
    names: Sequence[str | int] | None = None

    def __len__(self) -> int:
        return len(self.contents)

    @override
    def get_name(self, row: int) -> str | int:
        return int(row) if self.names is None else self.names[row]

    @override
    def describe(self, row: int) -> str:
        return f"{self.get_name(row)} in {self.source}"

    @override
    def open(self, row: int) -> IO[bytes]:
        return io.BytesIO(bytes(self.contents[row]))


def read_content(files: ImageFiles, row: int) -> bytes:
    """Returns the bytes of the file at `row`."""
    with decoding.translate_decoding_errors(files.describe(row)), files.open(row) as file:
        return file.read()


def read_header(files: ImageFiles, row: int) -> decoding.ImageHeader:
    """Returns the header of the file at `row`."""
    with decoding.translate_decoding_errors(files.describe(row)), files.open(row) as file:
        return decoding.read_header(file)


def read_pixels(files: ImageFiles, row: int, *, use_pillow_only: bool = False) -> np.ndarray:
    """Returns the stored pixel values of the file at `row`."""
    content = read_content(files, row)
    with decoding.translate_decoding_errors(files.describe(row)):
        return decoding.decode(decoding.open_image(io.BytesIO(content)), content, use_pillow_only=use_pillow_only)
