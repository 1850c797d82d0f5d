import io
import json
import os
import shutil
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.photos import Pixels, assert_indexes_exactly, create_image, encode_image, read_directory

import streamhash as sh
from streamhash.photos.access import open_photo, read_photo_bytes
from streamhash.photos.decode import BadImageError
from streamhash.photos.queries import list_query_photos
from streamhash.photos.walk import is_photo_input


def write_shard(path, seeds, get_fields=lambda seed: {}):
    """Write a shard as img2dataset does, and return the ids of its images."""
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for seed in seeds:
            fields = {"url": f"https://example.com/{seed}", "width": 256, "error_message": None}
            sample = {
                "jpg": encode_image(create_image(seed)),
                "json": json.dumps(fields | get_fields(seed)).encode(),
                "txt": f"caption {seed}".encode(),
            }
            for suffix, content in sample.items():
                entry = tarfile.TarInfo(f"{seed:09}.{suffix}")
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
    pq.write_table(pa.table({"key": list(seeds)}), path.with_suffix(".parquet"))
    return [f"{path}#{seed:09}.jpg" for seed in seeds]


@pytest.fixture
def photo_ids(tmp_path):
    return write_shard(tmp_path / "shards/0.tar", range(6)) + write_shard(
        tmp_path / "shards/1.tar", range(6, 20)
    )


@pytest.fixture
def index(tmp_path, photo_ids):
    return sh.build_photos(tmp_path / "index", tmp_path / "shards", encoder=Pixels())


@pytest.mark.parametrize("pattern", ["shards", "shards/*.tar", "shards/{0..1}.tar"])
def test_tar_shards_are_read_in_place_with_their_fields(tmp_path, photo_ids, pattern):
    shards_before = read_directory(tmp_path / "shards")

    index = sh.build_photos(tmp_path / "index", tmp_path / pattern, encoder=Pixels())

    assert_indexes_exactly(index, photo_ids)
    (row,) = index.to_arrow("caption = 'caption 7'", ["url", "width", "source_width"]).to_pylist()
    assert row == {"id": photo_ids[7], "url": "https://example.com/7", "width": 96, "source_width": 256}
    assert read_photo_bytes(photo_ids[7]) == encode_image(create_image(7))
    assert list_query_photos([str(tmp_path / pattern)]) == photo_ids
    assert read_directory(tmp_path / "shards") == shards_before


def test_json_field_that_changes_type_loses_no_value(tmp_path):
    write_shard(tmp_path / "shards/0.tar", [0], lambda _: {"score": 1, "boxes": [[1, 2]], "year": 2001})
    index = sh.build_photos(tmp_path / "index", tmp_path / "shards", encoder=Pixels())
    write_shard(tmp_path / "shards/1.tar", [0, 1], lambda seed: {"score": seed + 0.5, "year": "unknown"})

    sh.sync(index, encoder=Pixels())

    table = index.to_arrow(columns=["score", "boxes", "year", "year_string"]).sort_by("id")
    assert table.drop_columns("id").to_pydict() == {
        "score": [1, 0.5, 1.5],
        "boxes": ["[[1, 2]]", None, None],
        "year": [2001, None, None],
        "year_string": [None, "unknown", "unknown"],
    }


def test_sync_follows_a_rewritten_shard(tmp_path, index, photo_ids):
    new_ids = write_shard(tmp_path / "shards/0.tar", [1, 2, 3, 4, 5, 30], lambda _: {"url": "changed"})

    result = sh.sync(index, encoder=(encoder := Pixels()))

    assert (result, encoder.count) == ((1, 0, 1, 19, {}), 1)
    assert_indexes_exactly(index, new_ids + photo_ids[6:])
    assert index.count_rows("url = 'changed'") == 6
    assert sh.sync(index) == (0, 0, 0, 20, {})


def test_sync_follows_renamed_and_relocated_shards_without_an_encoder(tmp_path, index, photo_ids):
    os.rename(tmp_path / "shards/1.tar", tmp_path / "shards/2.tar")
    assert sh.sync(index).moved == 14
    shutil.move(tmp_path / "shards", tmp_path / "moved")

    assert sh.sync(index, tmp_path / "moved").moved == 20

    moved_ids = [photo_id.replace("/shards/", "/moved/").replace("1.tar", "2.tar") for photo_id in photo_ids]
    assert_indexes_exactly(index, moved_ids)
    assert index.get(moved_ids[7]).columns["caption"][0] == "caption 7"
    assert sh.sync(index) == (0, 0, 0, 20, {})


@pytest.mark.parametrize("size", [0, 700])
def test_truncated_shard_counts_toward_the_mass_removal_guard(tmp_path, index, size):
    os.truncate(tmp_path / "shards/1.tar", size)

    with pytest.raises(sh.InputError, match="14 of the 20"):
        sh.sync(index, encoder=Pixels())

    assert len(index.refresh()) == 20


def test_truncated_shard_contributes_its_complete_samples(tmp_path, photo_ids):
    with tarfile.open(path := tmp_path / "shards/1.tar") as archive:
        offset = archive.getmember("000000010.jpg").offset_data
    os.truncate(path, offset + 100)

    index = sh.build_photos(tmp_path / "index", tmp_path / "shards", encoder=Pixels())

    assert_indexes_exactly(index, photo_ids[:10])
    assert list(sh.skipped_photos(index)) == [str(path)]


def test_interrupted_build_resumes_within_a_shard(tmp_path, photo_ids):
    with pytest.raises(KeyboardInterrupt):
        sh.build_photos(tmp_path / "index", tmp_path / "shards", encoder=Pixels(limit=8))

    index = sh.build_photos(tmp_path / "index", tmp_path / "shards", encoder=(encoder := Pixels()))

    assert encoder.count == 12
    assert_indexes_exactly(index, photo_ids)


def test_hugging_face_parquet_is_read_with_labels_and_columns(tmp_path):
    images = [{"bytes": encode_image(create_image(seed)), "path": f"{seed}.jpg"} for seed in range(7)]
    table = pa.table({"image": [*images, None], "label": [0, 1] * 4, "id": range(100, 108)})
    features = {"image": {"_type": "Image"}, "label": {"names": ["cat", "dog"], "_type": "ClassLabel"}}
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    pq.write_table(table, path := tmp_path / "train.parquet", row_group_size=3)

    index = sh.build_photos(tmp_path / "index", path, encoder=Pixels())

    assert_indexes_exactly(index, [f"{path}#{row}" for row in range(7)])
    rows = index.get(f"{path}#5")
    assert (rows.labels, rows.columns["source_id"][0], rows.columns["path"][0]) == ([["dog"]], 105, "5.jpg")
    assert list(sh.skipped_photos(index)) == [f"{path}#7"]
    assert open_photo(f"{path}#5", 32).size == (48, 32)
    with pytest.raises(BadImageError, match="no such image"):
        read_photo_bytes(f"{path}#8")


def test_parquet_with_embeddings_is_read_as_features(tmp_path):
    columns = {"jpg": [b"\xff"], "box": [[0.0, 0.0, 0.5, 0.5]]}
    pq.write_table(pa.table(columns), tmp_path / "images.parquet")
    pq.write_table(pa.table(columns | {"clip": [[0.5] * 16]}), tmp_path / "features.parquet")

    assert is_photo_input(tmp_path / "images.parquet")
    assert not is_photo_input(tmp_path / "features.parquet")
