import datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.cli import CLASS_INDICES, CLASS_NAMES, ROW_COUNT, VECTORS

import streamhash as sh


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("rows.npy", VECTORS)
    np.save("queries.npy", VECTORS[:3])


@pytest.fixture
def index():
    return sh.build("a.idx", VECTORS, labels=CLASS_NAMES[CLASS_INDICES], bits=32)


@pytest.fixture
def products_file():
    """Row i has the id SKU-i and the price i + 0.99."""
    table = {
        "id": [f"SKU-{row}" for row in range(ROW_COUNT)],
        "embedding": list(VECTORS),
        "price": (np.arange(ROW_COUNT) + 0.99).astype(np.float32),
        "title": [None if row == 1 else f"Item {row}" for row in range(ROW_COUNT)],
        "added": [datetime.date(2024, 1, 1 + row % 28) for row in range(ROW_COUNT)],
    }
    pq.write_table(pa.table(table), "products.parquet")
    return "products.parquet"


@pytest.fixture
def shop_index(products_file):
    return sh.build("shop.idx", products_file)
