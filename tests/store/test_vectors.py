import ml_dtypes
import numpy as np
import pytest
from support.storage import generate_byte_vectors

import streamhash as sh

DTYPES = [np.float32, np.float16, ml_dtypes.bfloat16, np.uint8, np.int8, np.uint16, np.int16]


def generate_vectors(row_count, dtype, dimension=64):
    values = np.random.default_rng(0).normal(size=(row_count, dimension))
    if np.dtype(dtype).kind in "iu":
        return np.random.default_rng(0).integers(
            np.iinfo(dtype).min, np.iinfo(dtype).max, values.shape, dtype
        )
    values[:, 0] = -0.0
    return values.astype(dtype)


@pytest.mark.parametrize("metric", ["l2", "cosine"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_vectors_survive_compaction_and_refit_bit_for_bit(tmp_path, dtype, metric):
    vectors = generate_vectors(2000, dtype)
    index = sh.create(tmp_path, dimension=64, metric=metric)
    with index.writer() as writer:
        for batch in np.split(vectors, 5):
            writer.add(batch)
            writer.commit()
        writer.delete([0])
        writer.compact()
    assert index.info()["bytes"] < 1.05 * vectors.nbytes
    sh.refit(index, bits=8)

    stored = index.get(range(1, 2000)).vectors

    assert stored.dtype == dtype
    assert stored.tobytes() == vectors[1:].tobytes()


@pytest.mark.parametrize(
    ("value", "stored_dtype"), [(255, "uint8"), (256, "float32"), (-0.0, "float32"), (0.5, "float32")]
)
def test_float32_is_narrowed_only_without_loss(tmp_path, value, stored_dtype):
    vectors = generate_byte_vectors(4)
    vectors[3, 7] = value
    index = sh.create(tmp_path, dimension=8)
    with index.writer() as writer:
        writer.add(vectors)

    assert index.snapshot.shards[0].vector_dtype == stored_dtype
    assert index.get(range(4)).vectors.tobytes() == vectors.tobytes()


@pytest.mark.parametrize("first", DTYPES[1:])
def test_mixed_dtypes_keep_their_values_in_one_shard(tmp_path, first):
    for number, second in enumerate(DTYPES):
        batches = [generate_vectors(9, first), generate_vectors(9, second)]
        index = sh.create(tmp_path / str(number), dimension=64)
        with index.writer() as writer:
            writer.extend(batches)
            writer.compact()

        assert index.info()["shards"] == 1
        np.testing.assert_array_equal(
            index.get(range(18)).vectors.astype(np.float32),
            np.concatenate([batch.astype(np.float32) for batch in batches]),
        )


def test_one_wide_row_does_not_widen_a_large_shard(tmp_path):
    vectors = generate_vectors(5000, np.float16)
    index = sh.create(tmp_path, dimension=64)
    with index.writer() as writer:
        writer.extend([vectors, generate_vectors(1, np.float32)])
        writer.compact()

    assert index.info()["bytes"] < 1.05 * vectors.nbytes


def test_a_mesh_index_keeps_its_input_views_through_a_merge(tmp_path):
    random = np.random.default_rng(0)
    views = {
        "image": random.normal(size=(60, 5)).astype(np.float32),
        "text": random.normal(size=(60, 3)).astype(np.float32),
    }
    index = sh.create(tmp_path, sh.fit_mesh(views, np.arange(60) % 3, bits=8))
    with index.writer() as writer:
        writer.add(views)
        writer.commit()
        writer.add({"text": views["text"][:1]})
        writer.compact()

    features = index.snapshot.read_features(np.array([7, 60]))

    assert features.tolist() == [[*views["image"][7], *views["text"][7]], [0] * 5 + [*views["text"][0]]]
