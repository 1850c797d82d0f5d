from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support.training import generate_clusters

import streamhash as sh
from streamhash.io.sections import SectionFile
from streamhash.models import schema
from streamhash.training.fit import fit_model

VECTORS, LABELS = generate_clusters(100)
INTEGER_VECTORS = np.rint(10 * VECTORS + 50).clip(0, 127)
FROZEN_DIRECTORY = Path(__file__).parents[1] / "compatibility" / "format_1"


@pytest.fixture(scope="module", params=["itq", "ksph", "mesh"])
def model(request):
    return fit_model(INTEGER_VECTORS, LABELS, request.param, 13, "cosine")


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.int8, np.uint8, np.int16, np.uint16])
def test_codes_are_independent_of_the_stored_dtype(model, dtype):
    stored = INTEGER_VECTORS.astype(dtype)
    codes, vectors = model.encode_with_vectors({"features": stored})
    np.testing.assert_array_equal(codes, model.encode(INTEGER_VECTORS))
    assert (vectors is stored) != model.derives_vectors


def test_saved_model_gives_the_same_codes(model, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    model.save("~/saved.model")
    assert (tmp_path / "saved.model").exists()
    np.testing.assert_array_equal(
        sh.load_model("~/saved.model").encode(INTEGER_VECTORS), model.encode(INTEGER_VECTORS)
    )


@pytest.mark.parametrize("method", ["itq", "ksph", "mesh"])
def test_format_1_fields_round_trip_under_their_stored_names(method):
    path = FROZEN_DIRECTORY / f"{method}.model"
    state = sh.load_model(path).to_state()
    for name, expected in schema.read_state(SectionFile(path)).items():
        np.testing.assert_array_equal(state[name], expected)


def test_save_replaces_only_a_model_file(model, tmp_path):
    path = tmp_path / "saved"
    model.save(path)
    model.save(path)
    path.write_bytes(b"user data")
    with pytest.raises(sh.InputError, match="not a model"):
        model.save(path)
    assert path.read_bytes() == b"user data"
