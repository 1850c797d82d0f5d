import numpy as np
import pytest
from support.storage import (
    DIMENSION,
    assert_no_orphan_files,
    create_small_model,
    generate_byte_vectors,
    generate_codes,
    generate_names,
    read_contents,
    read_ids,
)

import streamhash as sh
from streamhash.indexing import transaction


@pytest.fixture
def index(tmp_path):
    return sh.create(tmp_path / "index", create_small_model())


def read_vectors_by_id(index):
    return [(row_id, vector) for row_id, _, vector, *_ in read_contents(index)[1]]


def test_automatic_ids_are_never_reused(index):
    with index.writer() as writer:
        writer.add(generate_byte_vectors(10))
        writer.delete([8, 9])
        writer.add(generate_byte_vectors(2))
        writer.add(generate_byte_vectors(2), ids=[50, -4])
        writer.delete([50])
        writer.compact()
    with sh.open(index.path).writer() as writer:
        writer.add(generate_byte_vectors(1)[0])

    assert read_ids(index.path) == [*range(8), 10, 11, -4, 51]


def test_operations_apply_in_order_within_one_commit(index):
    vectors = generate_byte_vectors(6)
    with index.writer() as writer:
        writer.add(vectors[:4], ids=["a", "b", "a", "c"])
        writer.delete(["b", "c", "d"])
        writer.add(vectors[4:], ids=["d", "b"])

    assert read_vectors_by_id(index) == list(zip("adb", vectors[[2, 4, 5]].tolist(), strict=True))


def test_add_does_not_alias_the_callers_arrays(index):
    vectors = generate_byte_vectors(3, signed=True)
    numbers = np.arange(3)
    with index.writer() as writer:
        writer.add(vectors, ids=numbers, labels=numbers, columns={"number": numbers})
        expected = [(row, vectors[row].tolist(), {row}, {"number": row}) for row in (0, 2)]
        numbers[:] = 1
        writer.delete(numbers)
        vectors[:] = 0
        numbers[:] = 2

    assert [(row_id, *values) for row_id, _, *values in read_contents(index)[1]] == expected


def test_replacing_a_vector_keeps_the_labels_and_the_columns_not_given(index):
    with index.writer() as writer:
        writer.add(
            generate_byte_vectors(2), labels=["cat", "dog"], columns={"price": [1, 2], "title": ["a", "b"]}
        )
        writer.commit()
        writer.add(generate_byte_vectors(2, seed=1), ids=[1, 2], columns={"price": [None, 9]})

    rows = index.get([1, 2])
    assert rows.labels == [["dog"], []]
    assert index.to_arrow().to_pydict() == {"id": [0, 1, 2], "price": [1, None, 9], "title": ["a", "b", None]}


def test_a_row_that_is_deleted_and_added_again_inherits_nothing(index):
    with index.writer() as writer:
        writer.add(generate_byte_vectors(1), labels=["cat"])
        writer.commit()
        writer.delete([0])
        writer.add(generate_byte_vectors(1), ids=[0])

    assert index.get([0]).labels == [[]]


def test_guessed_ids_never_replace_rows(index, tmp_path):
    path = tmp_path / "camera.npz"
    np.savez(path, features=generate_byte_vectors(3), filename=generate_names(0, 3))
    with index.writer() as writer:
        writer.add(path)
        with pytest.raises(sh.InputError, match=r"'photos/\d.jpg' would replace a row"):
            writer.add(path)
        writer.add(generate_byte_vectors(1), ids=generate_names(0, 1))

    assert read_ids(index) == [*generate_names(1, 3), *generate_names(0, 1)]


def test_delete_treats_a_string_as_an_id_and_a_path_as_a_file(index, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ids.txt").write_text("a\n")
    with index.writer() as writer:
        writer.add(generate_byte_vectors(3), ids=["ids.txt", "a", "b"])
        for _ in range(2):
            writer.delete("ids.txt")
            writer.commit()
        assert read_ids(index) == ["a", "b"]
        writer.delete(tmp_path / "ids.txt")

    assert read_ids(index) == ["b"]


def test_delete_where_sees_uncommitted_rows_and_intersects_with_ids(index):
    with index.writer() as writer:
        writer.add(generate_byte_vectors(6), columns={"price": range(6)})
        writer.update([0], columns={"price": [50]})
        writer.delete(where="price > 4")
        writer.delete([1, 2], where="price >= 2")

    assert read_ids(index) == [1, 3, 4]


def test_an_exception_discards_only_uncommitted_changes(index):
    with pytest.raises(ZeroDivisionError), index.writer() as writer:
        writer.add(generate_byte_vectors(3))
        writer.commit({"offset": np.int64(3)})
        writer.add(generate_byte_vectors(3))
        writer.delete([0])
        writer.compact()
        raise ZeroDivisionError

    assert (read_ids(index.path), index.checkpoint) == ([0, 1, 2], {"offset": 3})
    assert_no_orphan_files(index.path)
    with pytest.raises(sh.InputError, match="closed"):
        writer.add(generate_byte_vectors(1))


def test_checkpoint_and_settings_persist_until_changed(index):
    state = {"seen": [1]}
    with index.writer() as writer:
        writer.commit(state, settings={"a": 1, "b": 2})
        state["seen"].append(2)
        index.checkpoint["seen"].append(3)
        writer.add(generate_byte_vectors(1))
        writer.commit(settings={"a": None, "c": 3})
        assert writer.checkpoint == {"seen": [1]}
        writer.commit(0)

    snapshot = sh.open(index.path).snapshot
    assert (snapshot.checkpoint, snapshot.user_metadata, snapshot.generation) == (0, {"b": 2, "c": 3}, 3)


ONE_VECTOR = generate_byte_vectors(1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda writer: writer.add(generate_byte_vectors(5), ids=generate_names(0, 4)), "4 ids"),
        (lambda writer: writer.add(ONE_VECTOR, ids=[1]), "has string ids"),
        (lambda writer: writer.add(ONE_VECTOR), "has string ids"),
        (lambda writer: writer.add(ONE_VECTOR, ids=["x" * 4097]), "4096 bytes"),
        (lambda writer: writer.add(ONE_VECTOR, ids=["x"], labels=[3]), "Pass names"),
        (lambda writer: writer.add(ONE_VECTOR, ids=["x"], columns={"new": [1], "price": ["low"]}), "'price'"),
        (lambda writer: writer.add(np.zeros((1, DIMENSION + 1)), ids=["x"]), "9"),
        (lambda writer: writer.add_codes(generate_codes(1, code_size=3), ids=["x"]), "codes_only=True"),
        (lambda writer: writer.add_codes(generate_codes(1, code_size=4), ids=["x"]), "4 bytes"),
        (lambda writer: writer.extend([(ONE_VECTOR, ["x"]), (ONE_VECTOR * np.nan, ["y"])]), "NaN"),
        (lambda writer: writer.extend("features.npy"), "use add"),
        (lambda writer: writer.update(["before", "x"], columns={"new": [1, 2]}), "no row with the id 'x'"),
        (lambda writer: writer.update(["before"]), "labels= or columns="),
        (lambda writer: writer.copy(["x"], ["y"]), "no row with the id 'x'"),
        (lambda writer: writer.delete([1]), "has string ids"),
        (lambda writer: writer.delete(where="cost > 0"), "cost"),
        (lambda writer: writer.delete(), "ids or where"),
        (lambda writer: writer.commit(object()), "checkpoint"),
    ],
)
def test_a_refused_call_changes_nothing(index, call, message):
    with index.writer() as writer:
        writer.add(ONE_VECTOR, ids=["before"], labels=["cat"], columns={"price": [1]})
        with pytest.raises(sh.InputError, match=message):
            call(writer)
        writer.add(ONE_VECTOR, ids=["after"])

    assert index.to_arrow().to_pydict() == {"id": ["before", "after"], "price": [1, None]}
    assert_no_orphan_files(index.path)


def test_a_failed_call_keeps_earlier_rows_that_have_reached_the_same_file(index):
    vectors = generate_byte_vectors(400_000, signed=True)
    vectors[-1] = np.nan
    writer = index.writer()
    writer.add(vectors[:150_000])
    with pytest.raises(sh.InputError, match="row 399999"):
        writer.add(vectors)
    writer.add(vectors[150_000:150_010])
    writer.commit(maintain=False)
    writer.close()

    index.verify()
    assert len(index) == 150_010
    np.testing.assert_array_equal(index.snapshot.read_vectors(np.arange(150_010)), vectors[:150_010])


def test_a_failed_extend_keeps_what_its_iterator_committed(index):
    def iter_batches():
        yield generate_byte_vectors(2)
        writer.commit("first")
        yield generate_byte_vectors(2)
        raise ConnectionError

    with index.writer() as writer, pytest.raises(ConnectionError):
        writer.extend(iter_batches())

    assert (read_ids(index), index.checkpoint) == ([0, 1], "first")


def test_rows_past_the_limits_are_refused(index, monkeypatch):
    monkeypatch.setattr(transaction, "MAX_ROWS", 5)
    with index.writer() as writer:
        writer.add(ONE_VECTOR, ids=[2**63 - 1])
        with pytest.raises(sh.InputError, match="No int64 values remain"):
            writer.add(ONE_VECTOR)
        with pytest.raises(sh.InputError, match="limit"):
            writer.add(generate_byte_vectors(5), ids=range(5))


def test_add_codes_makes_an_empty_index_codes_only(index):
    vectors = generate_byte_vectors(6)
    with index.writer() as writer:
        writer.add_codes(index.model.encode(vectors[:3]))
        writer.add(vectors[3:])

    assert not index.has_vectors
    assert index.search_codes(index.model.encode(vectors), 1).ids.ravel().tolist() == list(range(6))


def test_extend_takes_features_ids_and_labels(index):
    vectors = generate_byte_vectors(7)
    batches = [
        vectors[:2],
        vectors[:0],
        (vectors[2:4], [7, 8]),
        ({"features": vectors[4:6]}, None, ["a", "b"]),
        tuple(vectors[6]),
    ]
    with index.writer() as writer:
        writer.extend(iter(batches))

    assert read_ids(index) == [0, 1, 7, 8, 9, 10, 11]
    assert index.get([8, 9, 10]).labels == [[], ["a"], ["b"]]


def test_a_writer_removes_only_files_that_streamhash_named(index):
    foreign_names = ["notes.txt", "shard-1.streamhash", "0123456789abcdef.jpg", "manifest.json.bak"]
    for name in [*foreign_names, "shard-0123456789abcdef.streamhash"]:
        (index.path / name).write_text("keep")

    with index.writer() as writer:
        writer.add(ONE_VECTOR)

    for name in foreign_names:
        (index.path / name).unlink()
    assert_no_orphan_files(index.path)
