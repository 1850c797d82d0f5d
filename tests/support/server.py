"""A server on a loopback port in the test process, and the photos and encoder of its tests."""

import threading
from contextlib import closing, contextmanager

import httpx
import numpy as np
from PIL import Image

import streamhash as sh
from streamhash.server.app import Server

COLORS = {"red": (220, 30, 30), "green": (30, 200, 60), "blue": (30, 60, 220)}


@contextmanager
def start_server(index_path, **options):
    """Yield an HTTP client whose base URL is a new server for `index_path`."""
    with closing(Server(sh.open(index_path), "127.0.0.1", 0, **options)) as server:
        thread = threading.Thread(target=server.run)
        thread.start()
        try:
            with httpx.Client(base_url=server.url.partition("?")[0], timeout=60, trust_env=False) as client:
                yield client
        finally:
            server.stop()
            thread.join()


def create_image(seed, color, size=(96, 64)):
    """Return a smooth random image that is tinted with one of COLORS."""
    pixels = 0.5 * np.random.default_rng(seed).integers(0, 256, (8, 12, 3)) + 0.5 * np.array(COLORS[color])
    return Image.fromarray(pixels.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)


class ColorEncoder(sh.Encoder):
    """Encodes an image as its 4 x 4 pixels, and the name of a color as an image of that color."""

    name = "colors"
    side = 32

    def prepare(self, image):
        return np.asarray(image.resize((4, 4)), np.float32).ravel() - 128

    def encode_images(self, prepared):
        return np.stack(prepared)

    def encode_texts(self, texts):
        return np.array([np.tile(COLORS.get(text, (0, 0, 0)), 16) - 128.0 for text in texts])
