import datetime as dt

import numpy as np
import pyarrow as pa
import pytest
from support.storage import flip_bit, generate_codes

import streamhash as sh
from streamhash.core.columns import TableColumns

NOON = dt.datetime(2020, 1, 1, 12)


@pytest.fixture
def index(tmp_path):
    return sh.create(tmp_path / "index", bits=64)


def add_columns(index, **columns):
    with index.writer() as writer:
        writer.add_codes(generate_codes(len(next(iter(columns.values())))), columns=columns)


def test_every_column_type_round_trips_through_a_merge(index):
    table = pa.table(
        {
            "flag": [True, None, False],
            "small": pa.array([-1, None, 3], pa.int8()),
            "large": pa.array([2**64 - 1, 0, None], pa.uint64()),
            "single": pa.array([0.1, None, 2], pa.float32()),
            "double": [0.1, 1e300, None],
            "text": ["", "é\0", None],
            "blob": [b"\xff", None, b""],
            "day": [NOON.date(), None, dt.date(1900, 1, 1)],
            "local": [NOON, None, NOON],
            "instant": pa.array([NOON, None, NOON], pa.timestamp("us", "Europe/Paris")),
            "tags": [["a", None], None, []],
            "empty": pa.nulls(3),
        }
    )
    with index.writer() as writer:
        for _ in range(2):
            writer.add_codes(generate_codes(3), columns=TableColumns(table))
            writer.commit()
        writer.compact()

    stored = sh.open(index.path).to_arrow().drop_columns("id")
    assert stored.schema == table.schema
    assert stored.to_pylist() == 2 * table.to_pylist()


def test_a_new_column_is_null_in_earlier_rows(index):
    add_columns(index, price=[1])
    add_columns(index, title=["a"])

    assert index.to_arrow().to_pydict() == {"id": [0, 1], "price": [1, None], "title": [None, "a"]}
    assert index.count_rows(where="title is null") == 1


@pytest.mark.parametrize(
    ("first", "second", "expected_type"),
    [
        (pa.array([1], pa.int8()), [1000], pa.int64()),
        (pa.array([1], pa.int8()), [2.0], pa.int8()),
        (pa.array([200], pa.uint8()), pa.array([-1], pa.int8()), pa.int64()),
        ([1], [0.5], pa.float64()),
        ([0.5], [1], pa.float64()),
        (pa.array([0.5], pa.float32()), [0.1], pa.float64()),
        (pa.nulls(1), ["a"], pa.string()),
        (pa.nulls(1, pa.float64()), ["a"], pa.string()),
        (["a"], pa.nulls(1, pa.float64()), pa.string()),
    ],
)
def test_a_column_type_changes_only_without_loss(index, first, second, expected_type):
    add_columns(index, value=first)
    add_columns(index, value=second)

    assert index.schema.field("value").type == expected_type
    assert index.to_arrow()["value"].to_pylist() == [
        *pa.array(first).to_pylist(),
        *pa.array(second).to_pylist(),
    ]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([1], ["1"]),
        ([True], [1]),
        ([2**53 + 1], [0.5]),
        ([NOON], [NOON.replace(tzinfo=dt.UTC)]),
        (["a"], [["a"]]),
    ],
)
def test_a_type_conflict_names_the_column(index, first, second):
    add_columns(index, value=first)
    with pytest.raises(sh.InputError, match=r"Column 'value' has type .* in the index"):
        add_columns(index, value=second)


def test_update_writes_bytes_in_proportion_to_the_rows_changed(index):
    add_columns(index, price=np.arange(200_000.0))
    initial_size = index.info()["bytes"]

    for row in range(40):
        with index.writer() as writer:
            writer.update([5000 * row], columns={"price": [-1.0]})

    assert index.info()["bytes"] - initial_size < 10_000
    assert index.count_rows(where="price < 0") == 40


def test_read_column_is_shared_between_commits_that_do_not_change_it(index):
    add_columns(index, price=[1, 2], title=["a", "b"])
    titles = index.snapshot.shards[0].read_column("title")

    with index.writer() as writer:
        writer.delete([0])
        writer.update([1], columns={"price": [3]})

    assert index.snapshot.shards[0].read_column("title") is titles
    assert index.snapshot.shards[0].read_column("price").to_pylist() == [1, 3]


@pytest.mark.parametrize(
    "to_value", [float, str, lambda number: [str(number)]], ids=["float", "string", "list"]
)
def test_reading_a_few_rows_of_a_large_column_verifies_only_their_pages(index, to_value):
    add_columns(index, value=[to_value(number) for number in range(200_000)])
    path = index.snapshot.shards[0].file.path
    target = np.float64(150_000).tobytes() if to_value is float else b"149999150000"
    flip_bit(path, path.read_bytes().index(target) + 7)
    reader = sh.open(index.path)

    assert reader.get([7]).to_arrow()["value"].to_pylist() == [to_value(7)]
    with pytest.raises(sh.DamageError, match=path.name):
        reader.get([150_000]).to_arrow()


def test_label_filters_over_many_classes(index):
    with index.writer() as writer:
        writer.add_codes(generate_codes(900), labels=np.arange(900) % 300)
        writer.delete([299])

    for labels, expected in [
        (299, 2),
        ("299", 2),
        (np.arange(20), 60),
        ([np.int8(1), 2.0], 6),
        ([], 0),
        ("cat", 0),
    ]:
        assert index.count_rows(labels=labels) == expected


def test_labels_need_not_be_valid_unicode(index):
    with index.writer() as writer:
        writer.add_codes(generate_codes(2), labels=[["caf\udce9", "b"], []])

    assert index.get([0, 1]).labels == [["b", "caf\udce9"], []]
    assert index.count_rows(labels="caf\udce9") == 1
