"""Decoding of image files to pixel arrays."""

import io
import re
import struct
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import IO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile

from tfrobust.core.errors import InputError, MachineError, summarize_error, translate_resource_errors
from tfrobust.core.preprocessing import Shape

MAX_PIXELS = 80_000_000
IMAGE_SUFFIXES = (".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
# Files with these suffixes are listed as images, so that they are reported as unreadable and not skipped silently.
UNSUPPORTED_SUFFIXES = (".avif", ".heic", ".heif", ".jp2", ".jxl")
_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
_PNG_BIT_DEPTH_OFFSET = 24
_PNG_FIRST_CHUNK_OFFSET = 8
MAX_CHUNK_COUNT = 2**16
_MAX_EXIF_BYTES = 2**24
# The first bytes of the formats in `IMAGE_SUFFIXES` and `UNSUPPORTED_SUFFIXES`.
_SIGNATURE = re.compile(
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|II[*+]\0|MM\0[*+]|BM.{12}[\x0c-\x7c]\0\0\0|P[1-6]\s+(#|\d+\s+\d)"
    rb"|....ftyp(hei[cxms]|mif1|avif)|\0\0\0\x0c(jP  |JXL )",
    re.DOTALL,
)

# `catch_warnings` is not thread-safe. Pillow warns of unusual metadata and palettes, which affect no pixel here.
warnings.filterwarnings("ignore", module=r"PIL\.")


class UnreadableImageError(InputError):
    """An image file cannot be read. `reason` gives the cause without the file's name."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


class ImageHeader(NamedTuple):
    """An image's shape after EXIF orientation, and whether it has more than 8 bits per channel."""

    shape: Shape
    is_high_depth: bool


@contextmanager
def translate_decoding_errors(location: str) -> Iterator[None]:
    """Converts decoder and file system exceptions to an `UnreadableImageError` that names `location`."""
    try:
        with translate_resource_errors():
            yield
    except (InputError, MachineError, ImportError):
        raise
    except Exception as error:
        reason = getattr(error, "strerror", None) or summarize_error(error).rstrip(".")  # `strerror` omits the path.
        if isinstance(error, UnidentifiedImageError):
            reason = f"the file is empty, corrupt or none of {', '.join(_FORMATS)}"
        raise UnreadableImageError(
            f"Cannot read the image {location}: {reason}. Repair or remove it.", reason
        ) from error


def has_image_signature(file: IO[bytes]) -> bool:
    """Returns whether `file` starts as an image file does, whether or not it can be decoded."""
    return bool(_SIGNATURE.match(file.read(32)))


def read_header(file: IO[bytes]) -> ImageHeader:
    """Returns the header of the image `file` without decoding its pixels."""
    with open_image(file) as image:
        is_transposed = _read_orientation(image, file) > 4
        height, width = (image.width, image.height) if is_transposed else (image.height, image.width)
        file.seek(_PNG_BIT_DEPTH_OFFSET)
        is_high_depth = (
            image.mode[0] in "IF" or _is_16_bit_tiff(image) or (image.format == "PNG" and file.read(1) == b"\x10")
        )
        return ImageHeader((height, width, 1 if _is_grayscale(image) else 3), is_high_depth)


def decode(image: Image.Image, content: bytes, *, use_pillow_only: bool = False) -> np.ndarray:
    """Returns the stored values `[H,W,C]` of `image`, opened from `content`: oriented, gray or RGB, without alpha.

    Unless `use_pillow_only` is set, TensorFlow decodes JPEG, as in `keras.utils.image_dataset_from_directory`, since
    Pillow's pixels differ. It also decodes 16-bit color PNG, of which Pillow keeps 8 bits.
    """
    with closing(image):
        orientation = _read_orientation(image, io.BytesIO(content))
        is_gray = _is_grayscale(image)
        is_jpeg = image.format in ("JPEG", "MPO")
        if image.mode[0] in "IF":
            pixels = np.asarray(image)
            if pixels.dtype.kind in "iu" and (pixels.itemsize == 2 or image.format != "TIFF"):
                pixels = pixels.astype(np.uint16, copy=False)
        elif not use_pillow_only and (is_jpeg or (image.format == "PNG" and content[_PNG_BIT_DEPTH_OFFSET] == 16)):
            pixels = _decode_with_tensorflow(content, 1 if is_gray else 3, is_jpeg=is_jpeg)
        else:
            mode = "L" if is_gray else "RGB"
            pixels = np.asarray(image if image.mode == mode else image.convert(mode))
            if _is_16_bit_tiff(image):
                pixels = _expand_to_16_bits(pixels)
        return _apply_orientation(pixels.reshape(*pixels.shape[:2], -1), orientation)


def open_image(file: IO[bytes]) -> Image.Image:
    """Opens `file` without decoding it. Raises `ValueError` if the image exceeds `MAX_PIXELS`."""
    image = Image.open(file, formats=_FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"the file declares {image.width}×{image.height} pixels, over the limit of {MAX_PIXELS:,}")
    return image


def _is_grayscale(image: Image.Image) -> bool:
    return image.mode[0] in "1LIF" and image.mode != "LAB"


def _is_16_bit_tiff(image: Image.Image) -> bool:
    return isinstance(image, TiffImageFile) and 16 in image.tag_v2.get(ExifTags.Base.BitsPerSample, ())


def _expand_to_16_bits(high_bytes: np.ndarray) -> np.ndarray:
    """Rescales `high_bytes`, all that Pillow keeps of a 16-bit color TIFF. That suffices if it uses its full range."""
    if high_bytes.max() < 64:
        raise ValueError("a 16-bit color TIFF with values below 16384 would lose precision, so save it as PNG")
    return high_bytes.astype(np.uint16) * 257


def _read_orientation(image: Image.Image, file: IO[bytes]) -> int:
    """Returns the orientation, from 1 to 8, that is still to be applied to `image`, which was opened from `file`.

    Only the EXIF block is read, as in an export's `serve_bytes`. `Image.getexif` would fall back to XMP metadata, and
    find a PNG chunk that follows the pixels only after decoding them. Pillow has applied the orientation of a TIFF.
    """
    exif = Image.Exif()
    try:
        block = _read_png_exif(file) if image.format == "PNG" else image.info.get("exif")
        if not block or image.format == "TIFF":
            return 1
        exif.load(block)
        orientation = exif.get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, struct.error):  # Corrupt metadata does not make the image unreadable.
        return 1
    return orientation if isinstance(orientation, int) and 1 <= orientation <= 8 else 1


def _read_png_exif(file: IO[bytes]) -> bytes | None:
    """Returns the first `eXIf` chunk, which may precede or follow the pixels."""
    file.seek(_PNG_FIRST_CHUNK_OFFSET)
    for _ in range(MAX_CHUNK_COUNT):
        length, chunk_type = struct.unpack(">I4s", file.read(8))
        if chunk_type in (b"eXIf", b"IEND"):
            return file.read(min(length, _MAX_EXIF_BYTES))
        file.seek(length + 4, io.SEEK_CUR)
    return None


def _apply_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation == 1:
        return pixels
    if orientation > 4:
        pixels = pixels.swapaxes(0, 1)
    return np.ascontiguousarray(
        pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
    )


def _decode_with_tensorflow(content: bytes, channels: int, *, is_jpeg: bool) -> np.ndarray:
    import tensorflow as tf

    try:
        if is_jpeg:
            return np.asarray(memoryview(tf.io.decode_jpeg(content, channels)))
        return np.asarray(memoryview(tf.io.decode_png(content, channels, tf.uint16)))
    except tf.errors.InvalidArgumentError as error:
        raise ValueError("the file is truncated or corrupt") from error
