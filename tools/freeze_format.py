"""Write the indexes and models that later releases must open. Run it once for each new format version.

python tools/freeze_format.py

Thresholds are lowered, so that a few hundred rows produce every kind of file that a large index has.
"""

import json
from pathlib import Path
from unittest.mock import patch

import numpy as np

import streamhash as sh
from streamhash.indexing import ivf_builder, shard_writer
from streamhash.store import id_index
from streamhash.store.schema import FORMAT_VERSION

ROW_COUNT = 400
REPLACED_ROW = 5
DELETED_ROW = 9


def write_index(path, model, features, ids, labels):
    """Return the input row indices, the ids and the labels of the live rows, in order."""
    index = sh.create(path, model, bits=None if model else 20)

    def add_rows(writer, rows):
        metadata = {"ids": [ids[row] for row in rows], "labels": [labels[row] for row in rows]}
        if model is None:
            writer.add_codes(features[rows], **metadata)
        else:
            writer.add({view: values[rows] for view, values in features.items()}, **metadata)

    with index.writer() as writer:
        add_rows(writer, list(range(ROW_COUNT)))
        writer.commit()
        add_rows(writer, [REPLACED_ROW])
        writer.delete([ids[DELETED_ROW]])
        writer.commit(checkpoint={"offset": ROW_COUNT})
    live_rows = [row for row in range(ROW_COUNT) if row not in (REPLACED_ROW, DELETED_ROW)] + [REPLACED_ROW]
    return {
        "rows": live_rows,
        "ids": [ids[row] for row in live_rows],
        "labels": [labels[row] for row in live_rows],
    }


def write_model_free_indexes(directory, vectors):
    columns = {"price": range(ROW_COUNT), "tags": [["é"] * (row % 3) for row in range(ROW_COUNT)]}
    with sh.create(directory / "columns", dimension=vectors.shape[1], metric="ip").writer() as writer:
        writer.add(vectors.astype(np.float16), columns=columns)
        writer.update([0], columns={"price": [-1.5]})
        writer.set_sample_queries(vectors[:20])
    wide_vectors = np.tile(vectors[:40], 6)
    index = sh.create(
        directory / "quantized", dimension=wide_vectors.shape[1], metric="cosine", vector_bits=3
    )
    with index.writer() as writer:
        writer.add(wide_vectors)
    np.save(directory / "quantized.npy", index.get(range(len(wide_vectors))).vectors)


def freeze_format(directory):
    random = np.random.default_rng(0)
    classes = np.arange(ROW_COUNT) % 4
    image, text = (
        (2 * random.normal(size=(4, dimension))[classes] + random.normal(size=(ROW_COUNT, dimension))).astype(
            np.float32
        )
        for dimension in (12, 6)
    )
    pixels = np.clip(128 + 20 * image, 0, 255).astype(np.uint8)
    codes = np.packbits(random.random((ROW_COUNT, 20)) < 0.5, axis=1)
    np.savez(directory / "inputs.npz", image=image, text=text, pixels=pixels, codes=codes)
    string_ids = [f"photos/é{row}.jpg" for row in range(ROW_COUNT)]
    integer_ids = [7 * row - 50 for row in range(ROW_COUNT)]
    single_labels = [[["bus", "cat", "dog", "owl"][number]] for number in classes]
    multiple_labels = [list(range(number)) for number in classes]
    views = {"image": image, "text": text}
    mesh_model = sh.fit_mesh(views, single_labels, bits=32, settings=sh.MeshSettings(anchors=32))
    cases = {
        "itq": (sh.fit_itq({"image": image}, 24, "cosine"), {"image": image}, string_ids, single_labels),
        "ksph": (sh.fit_ksph({"pixels": pixels[:80]}, 16), {"pixels": pixels}, integer_ids, multiple_labels),
        "mesh": (mesh_model, views, list(range(ROW_COUNT)), single_labels),
        "codes": (None, codes, string_ids, multiple_labels),
    }
    expected = {}
    for name, (model, *content) in cases.items():
        expected[name] = write_index(directory / name, model, *content)
        if model is not None:
            model.save(directory / f"{name}.model")
    (directory / "expected.json").write_text(json.dumps(expected))
    write_model_free_indexes(directory, image)


if __name__ == "__main__":
    output_directory = Path(__file__).parent.parent / "tests" / "compatibility" / f"format_{FORMAT_VERSION}"
    output_directory.mkdir()
    with (
        patch.object(shard_writer, "SHARD_ROWS", 200),
        patch.object(ivf_builder, "MAX_FLAT_ROWS", 100),
        patch.multiple(id_index, MIN_INDEXED_SHARD_ROWS=100, MIN_INDEXED_SHARDS=2),
    ):
        freeze_format(output_directory)
