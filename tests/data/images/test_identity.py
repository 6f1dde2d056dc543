import numpy as np
import pytest
import xxhash

from tests.data.samples import IMAGES, encode_image, write_file
from tfrobust.data.images.identity import compute_image_ids
from tfrobust.data.loading import open_source


def read_ids(source, data_range=None):
    return open_source(source, data_range).read("unknown").ids.tolist()


def write_image_files(root, images, image_format="PNG"):
    for row, image in enumerate(images):
        write_file(root / f"{row:02}.{image_format.lower()}", encode_image(image, image_format))
    return root


@pytest.mark.parametrize("shape", [(3, 5, 7, 3), (2, 700, 600, 3)])
def test_id_is_independent_of_storage_format(shape, tmp_path):
    images = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    opaque = np.concatenate([images, np.full_like(images[..., :1], 255)], axis=3)
    variants = [
        images / 255,
        (images / 255).astype(np.float16),
        images * np.float32(1 / 255),
        images.astype(int),
        opaque,
    ]
    variants += [
        images.astype(np.uint16) * 257,
        images.transpose(0, 3, 1, 2),
        write_image_files(tmp_path, images, "BMP"),
    ]
    assert all(read_ids(variant) == read_ids(images) for variant in variants)
    assert read_ids(images / np.float32(127.5) - 1, (-1, 1)) == read_ids(images)


def test_grayscale_and_equivalent_rgb_have_equal_ids(tmp_path):
    gray_images = IMAGES[..., 0]
    rgb = IMAGES[..., :1].repeat(3, axis=3)
    assert (
        read_ids(gray_images)
        == read_ids(rgb)
        == read_ids(write_image_files(tmp_path / "a", gray_images))
        == read_ids(write_image_files(tmp_path / "b", rgb))
    )


def test_id_distinguishes_12_bit_levels(tmp_path):
    images = np.repeat(np.random.default_rng(0).integers(4000, size=(1, 8, 8), dtype=np.uint16), 3, axis=0)
    images[1, 7, 7] += 1
    expected_ids = read_ids(images, (0, 4095))
    assert expected_ids[0] == expected_ids[2]
    assert expected_ids[0] != expected_ids[1]
    assert read_ids(images / 4095) == expected_ids
    assert read_ids(images * np.float32(1 / 4095)) == expected_ids
    assert read_ids(write_image_files(tmp_path, images), (0, 4095)) == expected_ids


def test_id_depends_on_every_pixel_and_the_shape():
    images = np.zeros((4, 900, 400, 3), np.uint8)
    images[1, 0, 0, 0] = images[2, -1, -1, -1] = images[3, -1, -1, 0] = 1
    assert (
        len({*compute_image_ids(images, (0, 255)), *compute_image_ids(images[:1].reshape(1, 400, 900, 3), (0, 255))})
        == 5
    )


def test_id_is_stable():
    assert compute_image_ids(IMAGES[:1], (0, 255))[0] == xxhash.xxh3_64_intdigest(
        IMAGES[0].tobytes(), (6 << 36) + (6 << 4) + 1
    )
