"""zarr and Parquet through fsspec, against an S3 mock on loopback that can fail requests."""

import os
import pickle
import threading

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from moto.server import create_backend_app
from werkzeug.serving import make_server
from werkzeug.test import run_wsgi_app

import streamhash as sh
from streamhash.readers.features import open_source

VECTORS = np.random.default_rng(0).normal(size=(300, 8)).astype(np.float32)
IDS = [f"im{row}.jpg" for row in range(300)]
URLS = ["s3://data/a.zarr", "s3://data/parts"]


class FaultInjector:
    """A WSGI application that answers the next reads of data objects with `faults`."""

    def __init__(self):
        self.faults = []
        self._application = create_backend_app("s3")

    def __call__(self, environ, start_response):
        is_data = "/c/1/" in environ["PATH_INFO"] or environ["PATH_INFO"].endswith("2.parquet")
        if environ["REQUEST_METHOD"] != "GET" or not is_data or not self.faults:
            return self._application(environ, start_response)
        if (fault := self.faults.pop()) == "truncated":
            body, status, headers = run_wsgi_app(self._application, environ, buffered=True)
            start_response(status, list(headers))
            return [b"".join(body)[:-9]]
        start_response(fault, [("Content-Type", "application/xml")])
        return [f"<Error><Code>{fault[4:]}</Code><Message>{fault[4:]}</Message></Error>".encode()]


@pytest.fixture(scope="module")
def object_store():
    injector = FaultInjector()
    server = make_server("127.0.0.1", 0, injector, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.port}"
    with pytest.MonkeyPatch.context() as monkeypatch:
        for name in [
            name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")
        ]:
            monkeypatch.delenv(name)
        environment = {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_MAX_ATTEMPTS": "2",
        }
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
        filesystem = fsspec.filesystem("s3")
        filesystem.mkdir("data")
        zarr.create_array("s3://data/a.zarr", data=VECTORS, chunks=(100, 8))
        table = pa.table({"id": IDS, "embedding": list(VECTORS), "price": np.arange(300)})
        pq.write_table(table[:120], "data/parts/year=1/1.parquet", filesystem=filesystem)
        pq.write_table(table[120:], "data/parts/year=2/2.parquet", filesystem=filesystem)
        filesystem.pipe("data/parts/_SUCCESS", b"")
        yield injector
        filesystem.clear_instance_cache()
    server.shutdown()


@pytest.fixture
def faults(object_store):
    yield object_store.faults
    object_store.faults.clear()


def read_vectors(features):
    source = open_source(features)
    return source.read(0, source.row_count)


@pytest.mark.parametrize("url", [*URLS, "s3://data/parts/*/*.parquet"])
def test_source_pickles_as_its_url(object_store, url):
    assert np.array_equal(read_vectors(pickle.loads(pickle.dumps(open_source(url)))), VECTORS)


def test_build_keeps_ids_and_columns(object_store, tmp_path):
    rows = sh.build(tmp_path / "index", "s3://data/parts").get(["im200.jpg"])
    assert np.array_equal(rows.vectors, VECTORS[200:201])
    assert (rows.columns["price"].tolist(), rows.columns["year"].tolist()) == ([200], [2])


@pytest.mark.parametrize("fault", ["503 SlowDown", "500 InternalError", "truncated"])
@pytest.mark.parametrize("url", URLS)
def test_transient_failure_is_retried(faults, url, fault):
    source = open_source(url)
    faults.append(fault)
    assert np.array_equal(read_vectors(source), VECTORS) and not faults


@pytest.mark.parametrize("fault", ["403 AccessDenied", "404 NoSuchKey"])
@pytest.mark.parametrize("url", URLS)
def test_permanent_failure_names_the_input_and_is_not_cached(faults, url, fault):
    source = open_source(url)
    faults.extend([fault] * 20)
    with pytest.raises(sh.InputError, match=url):
        read_vectors(source)
    faults.clear()
    assert np.array_equal(read_vectors(source), VECTORS)


def test_absent_object_is_named(object_store):
    with pytest.raises(sh.InputError, match=r"s3://data/absent\.parquet"):
        open_source("s3://data/absent.parquet")
