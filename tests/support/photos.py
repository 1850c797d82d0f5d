"""Images and libraries for the photo tests, and encoders that need no torch."""

import io
import os

import numpy as np
from PIL import ExifTags, Image

import streamhash as sh

COLORS = {"red": (220, 30, 30), "green": (30, 200, 60), "blue": (30, 60, 220)}


def create_image(seed, size=(96, 64), color=None):
    """Return a smooth random image, which resizing and compression barely change."""
    pixels = np.random.default_rng(seed).integers(0, 256, (4, 6, 3))
    if color:
        pixels = 0.3 * pixels + 0.7 * np.array(COLORS[color])
    return Image.fromarray(pixels.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)


def save_image(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return str(path)


def encode_image(image, image_format="JPEG", **options):
    image.save(buffer := io.BytesIO(), image_format, **options)
    return buffer.getvalue()


def create_exif(**tags):
    """Return EXIF data with the given tags of the first IFD, by their Pillow names."""
    exif = Image.Exif()
    for name, value in tags.items():
        exif[ExifTags.Base[name]] = value
    return exif


def create_library(directory, count):
    return [
        save_image(create_image(seed), directory / f"album{seed % 2}" / f"{seed}.png")
        for seed in range(count)
    ]


def read_directory(directory):
    """Return the contents and modification time of every file, to check that nothing was changed."""
    files = (path for path in directory.rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


class Pixels(sh.Encoder):
    """A photo's features are its 4 x 4 pixels. Raises KeyboardInterrupt after `limit` photos."""

    name = "pixels"
    side = 32

    def __init__(self, limit=None):
        self.count = 0
        self.limit = limit

    def prepare(self, image):
        return np.asarray(image.resize((4, 4)), np.float32).ravel() - 128

    def encode_images(self, prepared):
        if self.limit is not None and self.count >= self.limit:
            raise KeyboardInterrupt
        self.count += len(prepared)
        return np.stack(prepared)


class Letters(sh.Encoder):
    """A sentence's features are its letter counts."""

    name = "letters"

    def encode_texts(self, texts):
        return np.array([[text.count(letter) for letter in "abcdefghijklmnopqrstuvwxyz"] for text in texts])


def build_library_index(directory, **options):
    """Index `directory / "photos"` at `directory / "index"`."""
    return sh.build_photos(directory / "index", directory / "photos", **{"encoder": Pixels()} | options)


def assert_indexes_exactly(index, photo_ids):
    """Assert that the index has these photos and no others, each with the features of its current content."""
    photo_ids = [os.fspath(photo_id) for photo_id in photo_ids]
    assert len(index.refresh()) == len(photo_ids)
    expected = sh.embed(index, photo_ids, encoder=Pixels())
    np.testing.assert_allclose(index.get(photo_ids).vectors, expected, atol=1e-3)
