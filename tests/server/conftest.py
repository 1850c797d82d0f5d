import datetime
import shutil

import numpy as np
import pytest
from support.server import COLORS, ColorEncoder, create_image, start_server

import streamhash as sh
from streamhash.server.photos import PhotoOptions

ROW_COUNT = 200


@pytest.fixture(scope="session")
def vectors():
    return np.random.default_rng(0).normal(size=(ROW_COUNT, 16)).astype(np.float32)


@pytest.fixture(scope="session")
def shop_index(tmp_path_factory, vectors):
    """Row i has the id 2**60 + i and the price i. Row 3 has markup in its title."""
    rows = np.arange(ROW_COUNT)
    titles = [f"Item {row}" for row in rows]
    titles[3] = "<img src=x onerror=alert(1)> 100% it's"
    columns = {
        "price": rows,
        "title": titles,
        "in stock": rows % 2 == 0,
        "added": [datetime.date(2024, 1, 1) + datetime.timedelta(int(row)) for row in rows],
        "tags": [["sale"] if row % 10 == 0 else ["new"] for row in rows],
    }
    return sh.build(tmp_path_factory.mktemp("shop") / "shop.idx", vectors, ids=2**60 + rows, columns=columns)


@pytest.fixture(scope="session")
def shop_client(shop_index):
    with start_server(shop_index.path) as client:
        yield client


@pytest.fixture(scope="session")
def photo_directory(tmp_path_factory):
    """25 photos of each color, and two identical copies of red-0.png."""
    directory = tmp_path_factory.mktemp("photos")
    for color_index, color in enumerate(COLORS):
        for number in range(25):
            create_image(100 * color_index + number, color).save(directory / f"{color}-{number}.png")
    for name in ("red-copy.png", "red-backup.png"):
        shutil.copy(directory / "red-0.png", directory / name)
    return directory


@pytest.fixture(scope="session")
def photo_client(tmp_path_factory, photo_directory):
    """Serves `photo_directory`, from which blue-0.png is deleted after indexing."""
    index = sh.build_photos(
        tmp_path_factory.mktemp("index") / "photos.idx", photo_directory, encoder=ColorEncoder()
    )
    (photo_directory / "blue-0.png").unlink()
    with start_server(index.path, photo_options=PhotoOptions(encoder=ColorEncoder())) as client:
        yield client
