"""Each file is removed, truncated and corrupted. A read gives an error that names it, or the right answer."""

import json
import os
import shutil
import time
from itertools import product

import numpy as np
import pytest
from support.storage import (
    create_small_model,
    flip_bit,
    generate_byte_vectors,
    generate_codes,
    generate_names,
    read_contents,
    shrink_shards,
)

import streamhash as sh
from streamhash.io.sections import SectionFile
from streamhash.store import schema


def iter_corruptions(data, flip_offsets):
    """None stands for a missing file."""
    yield None
    yield from (data[:size] for size in (0, 9, len(data) // 2, len(data) - 1))
    yield data + b"\0"
    for offset in flip_offsets:
        yield data[:offset] + bytes([data[offset] ^ 1 << offset % 8]) + data[offset + 1 :]


def check_each_corruption(directory, reads, choose_offsets):
    """Each of `reads` takes a newly opened index."""
    expected_results = [read(sh.open(directory)) for read in reads]
    for path in sorted(directory.iterdir()):
        data = path.read_bytes()
        for corrupt_data in iter_corruptions(data, choose_offsets(path, len(data))):
            path.unlink()  # rather than overwrite what may still be mapped
            if corrupt_data is not None:
                path.write_bytes(corrupt_data)
            for read, expected in zip(reads, expected_results, strict=True):
                try:
                    assert read(sh.open(directory)) == expected
                except sh.StreamhashError as error:
                    assert path.name in str(error)
            with pytest.raises(sh.StreamhashError, match=path.name):
                sh.open(directory).verify()
            path.unlink(missing_ok=True)
            path.write_bytes(data)


def convert_to_lists(hits):
    return hits.ids.tolist(), hits.distances.tolist()


@pytest.mark.parametrize(
    ("ids", "vector_bits"),
    [(generate_names(0, 40), None), (list(range(40)), None), (list(range(120, 0, -3)), 8)],
    ids=["strings", "runs", "quantized"],
)
def test_corruption_of_each_file_of_a_small_index_is_detected(tmp_path, monkeypatch, ids, vector_bits):
    shrink_shards(monkeypatch, 20)
    with sh.create(tmp_path, create_small_model(), vector_bits=vector_bits).writer() as writer:
        writer.add(generate_byte_vectors(20), ids[:20], ["a", "b"] * 10, columns={"price": range(20)})
        writer.add(generate_byte_vectors(20, signed=True), ids[20:], [["a", "b"], []] * 10)
        writer.update(ids[:2], labels=["b", "c"], columns={"price": [9, 9]})
        writer.delete(ids[3:5])
    queries = generate_byte_vectors(3, 7)
    codes = create_small_model().encode(queries)
    reads = [
        lambda index: convert_to_lists(index.search(queries, 30, recall=0.5)),
        lambda index: convert_to_lists(index.search(queries, 5, labels=["b"], recall=0.5)),
        lambda index: convert_to_lists(index.search_codes(codes, 30, ids=ids[::3])),
        lambda index: index.count_rows(where="price = 9"),
        read_contents,
    ]

    check_each_corruption(
        tmp_path, reads, lambda _, size: [*range(0, size, size // 4), size - 20, size - 9, size - 1]
    )


@pytest.mark.parametrize("has_string_ids", [True, False])
def test_corruption_inside_each_section_is_detected_on_first_read(tmp_path, has_string_ids):
    numbers = np.flatnonzero(np.arange(16_000) % 4)
    ids = [f"{number:05}" for number in numbers] if has_string_ids else numbers.tolist()
    vectors = generate_byte_vectors(len(ids), signed=True)
    with sh.create(tmp_path, create_small_model()).writer() as writer:
        writer.add(vectors, ids, [["a"], ["a", "b"]] * (len(ids) // 2), columns={"number": numbers})
    assert sh.open(tmp_path).info()["partitioned"]
    row_addresses = np.arange(len(ids))

    def choose_section_centers(path, _size):
        if path.suffix == ".json":
            return []
        file = SectionFile(path)
        return [
            file.get_offset(name) + file.get_unverified_array(name).nbytes // 2
            for name in sorted(file.section_names)
        ]

    reads = [
        lambda index: index.snapshot.read_ids(row_addresses).tolist(),
        lambda index: index.contains(ids).all(),
        lambda index: index.snapshot.read_codes(row_addresses).tobytes(),
        lambda index: index.snapshot.read_vectors(row_addresses).tobytes(),
        lambda index: index.snapshot.take_columns(row_addresses, ["number"]),
        lambda index: index.view.select_rows(labels=["b"]).masks[0].tobytes(),
        lambda index: index.search(vectors[::500], 20).distances.tobytes(),
    ]

    check_each_corruption(tmp_path, reads, choose_section_centers)


@pytest.mark.parametrize(
    "ids", [generate_names(0, 20_000), np.flatnonzero(np.arange(40_000) % 4 > 1)], ids=["strings", "runs"]
)
def test_random_id_offsets_never_lead_outside_a_file(tmp_path, ids):
    with sh.create(tmp_path, bits=64).writer() as writer:
        writer.add_codes(generate_codes(len(ids)), ids)
    (path,) = tmp_path.glob("shard-*")
    data = bytearray(path.read_bytes())
    file = SectionFile(path)
    for name in file.section_names & {schema.ID_OFFSETS, schema.ID_RUN_OFFSETS, schema.ID_KEYS}:
        size = file.get_unverified_array(name).nbytes
        data[file.get_offset(name) : file.get_offset(name) + size] = np.random.default_rng(0).bytes(size)
    path.unlink()
    path.write_bytes(data)

    with pytest.raises(sh.DamageError, match=path.name):
        sh.open(tmp_path).snapshot.read_ids(np.arange(len(ids)))
    with pytest.raises(sh.DamageError, match=path.name):
        sh.open(tmp_path).contains(ids)


@pytest.fixture
def index(tmp_path):
    """Two shards. The first has a live bitmap and an update file."""
    index = sh.create(tmp_path / "index", bits=64)
    for start in (0, 100):
        with index.writer() as writer:
            writer.add_codes(generate_codes(100, start), generate_names(start, start + 100))
    with index.writer() as writer:
        writer.delete(generate_names(0, 1))
        writer.update(generate_names(1, 2), columns={"price": [1]})
    return index


def test_verify_reads_the_disk_again(index):
    index.verify()
    path = index.snapshot.shards[1].file.path

    flip_bit(path, 100)
    with pytest.raises(sh.DamageError, match=path.name):
        index.verify()
    path.unlink()
    with pytest.raises(sh.DamageError, match=f"{path.name}.*missing"):
        index.verify()


@pytest.mark.parametrize(
    ("kind", "rewrite"),
    [
        ("shard", lambda writer: writer.compact()),
        ("live", lambda writer: writer.compact()),
        ("update", lambda writer: writer.compact()),
        ("shard", lambda writer: writer.copy(generate_names(1, 2), ["copy"])),
        ("live", lambda writer: writer.delete(generate_names(2, 3))),
        ("update", lambda writer: writer.update(generate_names(2, 3), columns={"price": [2]})),
        ("update", lambda writer: writer.add_codes(generate_codes(1), generate_names(1, 2))),
    ],
)
def test_corruption_after_the_first_read_never_gets_a_new_checksum(index, kind, rewrite):
    expected = read_contents(index)
    (path,) = [file.path for file in index.snapshot.shards[0].files if file.name.startswith(kind)]

    flip_bit(path, 100)
    with pytest.raises(sh.DamageError, match=path.name), index.writer() as writer:
        rewrite(writer)

    flip_bit(path, 100)
    assert read_contents(index.path) == expected


def test_truncation_of_an_open_file_is_an_error(index):
    path = index.snapshot.shards[0].file.path
    unread_index = sh.open(index.path)
    index.verify()
    os.truncate(path, 100)
    time.sleep(0.01)  # file lengths are checked at intervals
    calls = [
        lambda reader: reader.search_codes(generate_codes(1), 3),
        lambda reader: reader.within(generate_codes(1), 3),
        lambda reader: reader.duplicates(1),
        lambda reader: reader.info(),
    ]

    for reader, call in product((unread_index, index), calls):
        with pytest.raises(sh.DamageError, match=path.name):
            call(reader)


def test_a_file_replaced_by_another_valid_one_is_detected(index):
    first_path, second_path = (shard.file.path for shard in index.snapshot.shards)
    first_path.unlink()
    shutil.copy(second_path, first_path)

    with pytest.raises(sh.DamageError, match=first_path.name):
        sh.open(index.path).search_codes(generate_codes(1), 3)


def test_a_missing_manifest_never_resets_the_index(index):
    (index.path / "manifest.json").unlink()
    expected_paths = sorted(index.path.iterdir())

    for call in (index.writer, index.refresh, lambda: sh.create(index.path, bits=64)):
        with pytest.raises(sh.StreamhashError):
            call()

    assert sorted(index.path.iterdir()) == expected_paths


@pytest.mark.parametrize("indent", [None, 2])
def test_a_newer_format_is_refused_as_newer(index, indent):
    path = index.path / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 7}, indent=indent))

    with pytest.raises(sh.InputError, match=r"manifest\.json has format version 7.*Upgrade"):
        sh.open(index.path)


def test_a_manifest_cannot_reference_a_file_outside_its_directory(index):
    path = index.path / "manifest.json"
    manifest = schema.decode_manifest(path, path.read_bytes())
    entry = manifest.shards[0]
    (index.path / entry.file.name).rename(index.path.parent / entry.file.name)
    manifest.shards[0] = entry._replace(file=entry.file._replace(name=f"../{entry.file.name}"))
    path.write_bytes(schema.encode_manifest(manifest))

    with pytest.raises(sh.DamageError, match=r"manifest\.json"):
        sh.open(index.path)
