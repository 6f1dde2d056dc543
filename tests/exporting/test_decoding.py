import io
import struct
import zlib

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageOps

from tfrobust.core.preprocessing import Geometry
from tfrobust.data.images.decoding import decode, open_image, read_header
from tfrobust.data.images.resizing import resize
from tfrobust.exporting.decoding import decode_files, preprocess_uint8

GEOMETRY = Geometry((12, 10, 3), "bicubic", "crop")
GENERATOR = np.random.default_rng(0)
IMAGE = Image.fromarray(GENERATOR.integers(0, 256, (5, 7, 3), np.uint8)).resize((42, 30), Image.Resampling.BICUBIC)


def encode_image(image, image_format, **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


def build_exif(orientation, endian="<"):
    tags = Image.Exif()
    tags.endian = endian
    tags[0x010F] = "a camera"
    tags[0x0112] = orientation
    return tags.tobytes()


def build_decoder(geometry, data_range=None):
    function = tf.function(lambda files: decode_files(files, geometry, data_range), [tf.TensorSpec([None], tf.string)])
    return lambda files: [array.numpy() for array in function(tf.constant(files, tf.string))]


@pytest.fixture(scope="module")
def decode_batch():
    return build_decoder(GEOMETRY)


def test_graph_decoding_matches_data_loader(decode_batch):
    pixels_16_bit = GENERATOR.integers(0, 2**16, (9, 8, 3), np.uint16)
    files = [
        *(encode_image(IMAGE.convert(mode), "JPEG") for mode in ("RGB", "L", "CMYK")),
        encode_image(IMAGE, "JPEG", progressive=True),
        *(encode_image(IMAGE.convert(mode), "PNG") for mode in ("RGB", "RGBA", "L", "LA", "P", "1")),
        encode_image(IMAGE.convert("P"), "PNG", transparency=3),
        *(tf.io.encode_png(array).numpy() for array in (pixels_16_bit, pixels_16_bit[..., :1])),
        *(encode_image(IMAGE.convert(mode), "BMP") for mode in ("RGB", "RGBA", "L", "P")),
        *(encode_image(IMAGE, "WEBP", lossless=lossless) for lossless in (False, True)),
        encode_image(Image.merge("RGBA", [*IMAGE.split(), IMAGE.convert("L")]), "WEBP"),
        encode_image(IMAGE, "GIF", save_all=True, append_images=[ImageOps.invert(IMAGE)]),
    ]
    images, is_readable = decode_batch(files)
    assert is_readable.tolist() == [True] * len(files)
    differences = np.abs(images - resize([decode(open_image(io.BytesIO(file)), file) for file in files], GEOMETRY)).max(
        axis=(1, 2, 3)
    )
    assert differences == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize(("image_format", "endian"), [("JPEG", "<"), ("JPEG", ">"), ("PNG", ">"), ("WEBP", "<")])
def test_exif_orientation_is_applied(decode_batch, image_format, endian):
    files = [
        encode_image(IMAGE, image_format, exif=build_exif(orientation, endian), quality=100, subsampling=0)
        for orientation in range(10)
    ]
    upright = [np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(file)))) for file in files]
    assert decode_batch(files)[0] == pytest.approx(resize(upright, GEOMETRY), abs=0.06)


def test_embedded_and_invalid_exif_is_ignored(decode_batch):
    plain = encode_image(IMAGE, "JPEG")
    rotated = encode_image(IMAGE, "JPEG", exif=build_exif(6))
    thumbnail = encode_image(IMAGE.resize((4, 4)), "JPEG", exif=build_exif(6))
    comment = b"\xff\xfe" + struct.pack(">H", len(thumbnail) + 2) + thumbnail
    invalid_exif = encode_image(IMAGE, "JPEG", exif=b"Exif\0\0II*\0\xff\xff\xff\x7f")
    images, _ = decode_batch(
        [
            plain,
            plain + rotated,
            plain[:2] + comment + plain[2:],
            invalid_exif,
            rotated,
            rotated[:2] + b"\xff" + rotated[2:],
        ]
    )
    assert (images[1:4] == images[0]).all()
    assert (images[4] == images[5]).all()
    assert (images[4] != images[0]).any()


def test_unreadable_files_do_not_fail_batch(decode_batch):
    valid_files = [encode_image(IMAGE, image_format) for image_format in ("JPEG", "PNG", "WEBP", "GIF", "BMP")]
    header = b"IHDR" + struct.pack(">II", 20_000, 20_000) + valid_files[1][24:29]
    oversized = valid_files[1][:12] + header + struct.pack(">I", zlib.crc32(header)) + valid_files[1][33:]
    zeroed = valid_files[1][:100] + bytes(50) + valid_files[1][150:]
    truncated = [file[:length] for file in valid_files for length in (2, 20, len(file) * 3 // 4)]
    invalid_files = [
        b"",
        b"<html>404</html>",
        b"RIFF....WAVEfmt ",
        encode_image(IMAGE, "TIFF"),
        oversized,
        zeroed,
        *truncated,
    ]
    images, is_readable = decode_batch([*invalid_files, valid_files[0]])
    assert is_readable.tolist() == [False] * len(invalid_files) + [True]
    assert (images[-1] == decode_batch(valid_files[:1])[0][0]).all()
    assert not images[:-1].any()
    assert decode_batch(invalid_files[:2])[1].tolist() == [False, False]
    assert decode_batch([])[0].shape == (0, 12, 10, 3)


def test_data_range_applies_to_12_bit_files_and_oversized_padding_is_rejected():
    levels = [np.full((2, 2), 819, np.uint16), np.full((2, 2), 51, np.uint8), np.full((2, 2), 5000, np.uint16)]
    files = [encode_image(Image.fromarray(array), "PNG") for array in (*levels, np.zeros((1, 50_000), np.uint8))]
    images, is_readable = build_decoder(Geometry((2, 2, 1), fit="pad"), (0.0, 4095.0))(files)
    assert is_readable.tolist() == [True, True, False, False]
    assert images[:2] == pytest.approx(0.2, abs=1e-5)


@pytest.mark.parametrize("geometry", [GEOMETRY, Geometry((6, 6, 1), "lanczos", "pad"), Geometry((6, 6, 3), "area")])
def test_uint8_images_of_any_size_and_channel_count(geometry):
    convert = tf.function(lambda pixels: preprocess_uint8(pixels, geometry)[0], [tf.TensorSpec([None] * 4, tf.uint8)])
    for shape in [(2, 30, 17, 3), (1, 5, 40, 1), (1, 9, 9, 4), (1, *geometry.shape), (0, 8, 8, 3)]:
        pixels = GENERATOR.integers(0, 256, shape, np.uint8)
        assert convert(pixels).numpy() == pytest.approx(resize(pixels, geometry), abs=1e-5)


@pytest.mark.parametrize("image_format", ["JPEG", "WEBP"])
def test_xmp_orientation_is_ignored_when_checking_and_serving(decode_batch, image_format):
    tags = Image.Exif()
    tags[0x010F] = "a camera"
    xmp = b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
    file = encode_image(IMAGE, image_format, exif=tags, xmp=xmp)
    pixels = decode(open_image(io.BytesIO(file)), file)
    assert pixels.shape == (30, 42, 3)
    assert decode_batch([file])[0] == pytest.approx(resize([pixels], GEOMETRY), abs=1e-5)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_png_exif_after_the_pixels_is_applied_when_checking_and_serving(decode_batch, dtype):
    pixels = np.asarray(IMAGE, dtype) * dtype(np.iinfo(dtype).max // 255)
    content = tf.io.encode_png(pixels).numpy()
    chunk = b"eXIf" + build_exif(6)[6:]
    file = content[:-12] + struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    file += content[-12:]
    expected = np.rot90(pixels, -1)
    assert read_header(io.BytesIO(file)).shape == expected.shape
    np.testing.assert_array_equal(decode(open_image(io.BytesIO(file)), file), expected)
    assert decode_batch([file])[0] == pytest.approx(resize([expected], GEOMETRY), abs=1e-5)
