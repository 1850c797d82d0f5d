import io
import os
import pickle

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFile, ImageOps
from support.photos import create_exif, create_image, encode_image, save_image

from streamhash.photos.decode import (
    BadImageError,
    decode_image,
    decode_photo,
    load_pillow,
    normalize_image,
    resize_shortest_edge,
)
from streamhash.photos.metadata import create_image_columns

load_pillow()  # registers the HEIC writer
SUFFIXES_WITH_EXIF = ["jpg", "png", "webp", "tif", "heic", "avif"]
RAMP = np.tile(np.linspace(0.1, 0.9, 64), (64, 1))


def compute_mean_difference(first, second):
    assert first.size == second.size
    return np.abs(np.asarray(first, float) - np.asarray(second, float)).mean()


def save_with_orientation(image, path, orientation):
    """Store `image` so that applying `orientation` restores it."""
    image.getexif()[0x0112] = {6: 8, 8: 6}.get(orientation, orientation)
    stored = ImageOps.exif_transpose(image)
    return save_image(stored, path, exif=create_exif(Orientation=orientation).tobytes())


@pytest.mark.parametrize("suffix", [*SUFFIXES_WITH_EXIF, "gif", "bmp"])
def test_decode_image_reads_every_format(tmp_path, suffix):
    decoded = decode_image(save_image(create_image(0), tmp_path / f"a.{suffix}"), 256)

    assert decoded.mode == "RGB"
    assert compute_mean_difference(decoded, create_image(0)) < 8


@pytest.mark.parametrize("suffix", SUFFIXES_WITH_EXIF)
def test_each_orientation_is_applied_once(tmp_path, suffix):
    for orientation in range(1, 9):
        path = save_with_orientation(create_image(1), tmp_path / f"a.{suffix}", orientation)

        decoded = decode_photo(path, path, 32, resize_shortest_edge)
        with Image.open(path) as unloaded:
            normalized = normalize_image(unloaded, 32)

        columns = create_image_columns(decoded.stored_size, decoded.exif)
        assert (columns["width"], columns["height"]) == (96, 64)
        for image in (decoded.image, normalized):
            assert compute_mean_difference(image, create_image(1, (48, 32))) < 9
            assert not image.getexif()


@pytest.mark.parametrize(
    ("suffix", "dtype", "white", "tags", "brightness"),
    [
        ("png", "<u2", 65535, {}, 1),
        ("png", "<u2", 4095, {}, 1 / 16),
        ("tif", "<u2", 65535, {}, 1),
        ("tif", ">u2", 65535, {}, 1),
        ("tif", "<u2", 4095, {281: 4095}, 1),
        ("tif", "f4", 1, {}, 1),
        ("tif", "f4", 255, {}, 1),
        ("tif", "i4", 65535, {}, 1),
    ],
)
def test_deep_grayscale_keeps_its_brightness(tmp_path, suffix, dtype, white, tags, brightness):
    path = save_image(Image.fromarray((RAMP * white).astype(dtype)), tmp_path / f"a.{suffix}", tiffinfo=tags)

    levels = np.asarray(decode_image(path, 64))[:, :, 0]

    assert np.abs(levels - 255 * brightness * RAMP).max() <= 1


def test_float_grayscale_ignores_outliers(tmp_path):
    values = RAMP.astype(np.float32)
    values[0, :3] = [1.02, 5000, -0.5]

    levels = np.asarray(decode_image(save_image(Image.fromarray(values), tmp_path / "a.tif"), 64))

    assert np.abs(levels[1:, :, 0] - 255 * RAMP[1:]).max() <= 1


def test_white_is_zero_tiff_is_inverted(tmp_path):
    path = save_image(Image.fromarray((RAMP * 65535).astype("u2")), tmp_path / "a.tif", tiffinfo={262: 0})

    assert np.abs(np.asarray(decode_image(path, 64))[:, :, 0] - 255 * (1 - RAMP)).max() <= 1


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize("level", [0, 255])
def test_transparent_image_gets_a_contrasting_background(tmp_path, mode, level):
    image = Image.new("RGBA", (64, 64), (level, level, level, 0))
    ImageDraw.Draw(image).ellipse((16, 16, 48, 48), (level, level, level, 255))

    decoded = np.asarray(decode_image(save_image(image.convert(mode), tmp_path / "a.png"), 32))

    assert (decoded[16, 16, 0], decoded[0, 0, 0]) == (level, 255 - level)


@pytest.mark.parametrize("suffix", ["jpg", "tif"])
@pytest.mark.parametrize("options", [{}, {"icc_profile": b"not a profile"}])
def test_cmyk_is_converted(tmp_path, suffix, options):
    path = save_image(create_image(2).convert("CMYK"), tmp_path / f"a.{suffix}", **options)

    assert compute_mean_difference(decode_image(path, 64), create_image(2)) < 4


def test_corrupt_exif_does_not_exclude_the_photo(tmp_path):
    path = save_image(create_image(2), tmp_path / "a.png", exif=b"Exif\0\0nonsense")

    assert compute_mean_difference(decode_image(path, 64), create_image(2)) == 0


def test_200_megapixel_jpeg_is_decoded_at_one_eighth_scale():
    file = io.BytesIO(encode_image(Image.new("L", (16320, 12240), 128)))

    decoded = decode_photo(file, "photo", 256, resize=lambda image, _: image)

    assert (decoded.stored_size, decoded.image.size) == ((16320, 12240), (2040, 1530))


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "HEIF"])
def test_image_over_the_pixel_limit_is_refused(image_format):
    with pytest.raises(BadImageError, match="too large"):
        decode_image(io.BytesIO(encode_image(create_image(0), image_format)), 32, max_pixels=1000)


def test_extreme_aspect_ratio_is_cropped(tmp_path):
    assert decode_image(save_image(Image.new("RGB", (30_000, 2)), tmp_path / "a.png"), 256).size == (16, 2)


@pytest.mark.parametrize("suffix", SUFFIXES_WITH_EXIF)
def test_truncated_file_is_a_permanent_error(tmp_path, suffix):
    path = save_image(create_image(4, (300, 200)), tmp_path / f"a.{suffix}")
    os.truncate(path, os.path.getsize(path) * 2 // 3)

    with pytest.raises(BadImageError, match=f"a.{suffix}") as caught:
        decode_image(path, 64)

    assert pickle.loads(pickle.dumps(caught.value)).is_permanent


@pytest.mark.parametrize("error", [MemoryError(), OSError("out of memory error when reading image file")])
def test_failed_allocation_is_a_transient_error(tmp_path, monkeypatch, error):
    path = save_image(create_image(0), tmp_path / "a.jpg")

    def fail(_):
        raise error

    monkeypatch.setattr(ImageFile.ImageFile, "load", fail)
    with pytest.raises(BadImageError, match="out of memory") as caught:
        decode_image(path, 64)

    assert not caught.value.is_permanent
