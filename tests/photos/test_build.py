import os
import shutil
from datetime import datetime

import numpy as np
import pytest
from PIL import ExifTags
from support.photos import (
    COLORS,
    Letters,
    Pixels,
    assert_indexes_exactly,
    build_library_index,
    create_exif,
    create_image,
    create_library,
    encode_image,
    read_directory,
    save_image,
)
from xxhash import xxh3_128_hexdigest

import streamhash as sh
from streamhash.photos import update


def test_build_indexes_each_photo_and_lists_the_skipped(tmp_path, monkeypatch, caplog):
    names = ["a.PNG", "corrupt.png", "odd\udca4/odd\udca4.png", "line\nbreak,.png", "trips/rome/e.png"]
    paths = [save_image(create_image(seed), tmp_path / "photos" / name) for seed, name in enumerate(names)]
    os.truncate(corrupt_path := paths.pop(1), 300)
    library_before = read_directory(tmp_path / "photos")
    monkeypatch.chdir(tmp_path)

    index = sh.build_photos("index", "photos", encoder=Pixels(), bits=16)

    assert_indexes_exactly(index, paths)
    query = sh.embed(index, create_image(0), encoder=Pixels())
    assert index.search(query, labels=["rome"]).ids.tolist() == [paths[3:]]
    assert (index.model.method, index.bits, index.metric) == ("itq", 16, "cosine")
    assert list(sh.skipped_photos(index)) == [corrupt_path]
    assert f"{corrupt_path}': damaged" in caplog.text
    assert read_directory(tmp_path / "photos") == library_before
    assert sorted(os.listdir(tmp_path)) == ["index", "photos"]


def test_build_accepts_a_single_photo(tmp_path):
    paths = create_library(tmp_path / "photos", 1)

    assert_indexes_exactly(build_library_index(tmp_path), paths)


def test_build_stores_filterable_columns(tmp_path):
    create_library(tmp_path / "photos", 3)
    exif = create_exif(Make="Canon", Model="Canon EOS R5", Orientation=6, DateTime="2021:06:05 14:30:09")
    exif.get_ifd(ExifTags.IFD.GPSInfo).update({1: "N", 2: (41.0, 54.0, 0.0), 3: "E", 4: (12.0, 30.0, 0.0)})
    path = tmp_path / "photos/rome/a.jpg"
    save_image(create_image(9, (1200, 800)), path, exif=exif)
    os.utime(path, (86_400, 86_400))

    table = build_library_index(tmp_path).to_arrow("height >= 1000 and taken_at >= '2020-01-01'")

    assert table.drop_columns("signature").to_pylist() == [
        {
            "id": str(path),
            "width": 800,
            "height": 1200,
            "file_size": path.stat().st_size,
            "directory": str(path.parent),
            "taken_at": datetime(2021, 6, 5, 14, 30, 9),
            "modified_at": datetime(1970, 1, 2),
            "camera": "Canon EOS R5",
            "latitude": 41.9,
            "longitude": 12.5,
            "content_hash": xxh3_128_hexdigest(path.read_bytes()),
        }
    ]


def test_identical_files_are_encoded_once(tmp_path):
    paths = create_library(tmp_path / "photos", 10)
    copies = [shutil.copy(paths[0], tmp_path / f"photos/album1/copy{number}.png") for number in range(3)]
    for name in ("corrupt1.png", "corrupt2.png"):
        (tmp_path / "photos" / name).write_bytes(b"not an image")

    index = build_library_index(tmp_path, encoder=(encoder := Pixels()))

    assert encoder.count == 10
    assert_indexes_exactly(index, paths + copies)
    rows = index.get(str(copies[0]))
    assert (rows.labels, rows.columns["width"][0]) == ([["album1"]], 96)
    assert len(sh.skipped_photos(index)) == 2


def test_index_is_searchable_during_the_build(tmp_path, monkeypatch):
    monkeypatch.setattr(update, "_FIRST_COMMIT_SECONDS", 0)
    paths = create_library(tmp_path / "photos", 12)
    early_hits = []

    class Searching(Pixels):
        def encode_images(self, prepared):
            if self.count:
                index = sh.open(tmp_path / "index")
                early_hits.append(index.search(sh.embed(index, paths[0], encoder=Pixels()), 1).ids[0, 0])
            return super().encode_images(prepared)

    build_library_index(tmp_path, encoder=Searching())

    assert early_hits == [paths[0]]


@pytest.mark.parametrize("options", [{}, {"codes_only": True}])
def test_interrupted_build_encodes_only_the_remaining_photos(tmp_path, options):
    paths = create_library(tmp_path / "photos", 40)
    with pytest.raises(KeyboardInterrupt):
        build_library_index(tmp_path, encoder=Pixels(limit=24), **options)
    save_image(create_image(100), tmp_path / "photos/album0/0.png")
    os.remove(paths.pop(2))
    with pytest.raises(sh.InputError, match="unfinished build"):
        build_library_index(tmp_path, metric="l2", **options)

    index = build_library_index(tmp_path, encoder=(encoder := Pixels()), **options)

    assert encoder.count == 40 - 24 + 1
    assert index.search(sh.embed(index, paths, encoder=Pixels()), 1).ids[:, 0].tolist() == paths
    assert (len(index), index.has_vectors) == (39, not options)
    assert sorted(os.listdir(tmp_path)) == ["index", "photos"]
    assert sh.sync(index) == (0, 0, 0, 39, {})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "mesh"}, "two or more subdirectories"),
        ({"method": "best"}, "method must be"),
        ({"bits": 0}, "bits must be"),
        ({"metric": "manhattan"}, "metric must be"),
        ({"vector_bits": 9}, "vector_bits must be"),
        ({"vector_bits": 4, "method": "mesh"}, "Omit vector_bits"),
        ({"device": "tpu"}, "device must be"),
        ({"text_encoder": "x"}, "method='mesh'"),
    ],
)
def test_invalid_option_is_refused_before_encoding(tmp_path, options, message):
    save_image(create_image(0), tmp_path / "photos/a.png")

    with pytest.raises(sh.InputError, match=message):
        build_library_index(tmp_path, encoder=Pixels(limit=0), **options)


def test_build_without_usable_photos_leaves_nothing(tmp_path):
    with pytest.raises(sh.InputError, match="No such file"):
        build_library_index(tmp_path)
    os.truncate(save_image(create_image(0), tmp_path / "photos/a.png"), 20)

    with pytest.raises(sh.InputError, match="None of the 1 files"):
        build_library_index(tmp_path)

    assert os.listdir(tmp_path) == ["photos"]


def test_build_does_not_overwrite_an_index_or_directory(tmp_path):
    create_library(tmp_path / "photos", 2)
    build_library_index(tmp_path)

    for name in ("index", "photos"):
        with pytest.raises(sh.InputError, match=name):
            sh.build_photos(tmp_path / name, tmp_path / "photos", encoder=Pixels(limit=0))


def test_mesh_ranks_the_innermost_directory_and_filters_by_the_outer(tmp_path):
    directories = {"red": "warm", "green": "warm/green", "blue": "cool/blue"}
    for seed, color in enumerate([*COLORS] * 10):
        path = tmp_path / "photos" / directories[color] / f"{color}_{seed}.png"
        save_image(create_image(seed, color=color), path)

    index = build_library_index(tmp_path, method="mesh", text_encoder=Letters(), bits=16)

    query = sh.embed(index, text="green", text_encoder=Letters())
    assert list(index.model.classes.names) == ["blue", "green", "warm/"]
    assert set(index.search(query, columns="directory").columns["directory"][0]) == {
        f"{tmp_path}/photos/warm/green"
    }
    assert [index.count_rows(labels=[name]) for name in ("warm", "warm/")] == [20, 10]


def test_embed_accepts_paths_bytes_and_images(tmp_path):
    (path,) = create_library(tmp_path / "photos", 1)
    photos = [path, encode_image(create_image(0), "PNG"), create_image(0)]

    queries = sh.embed(build_library_index(tmp_path), photos, encoder=Pixels())

    np.testing.assert_array_equal(queries[1:], queries[:-1])


def test_embed_refuses_invalid_queries(tmp_path):
    paths = create_library(tmp_path / "photos", 4)
    index = build_library_index(tmp_path)
    os.truncate(paths[1], 0)
    other_encoder = type("Other", (Pixels,), {"name": "other"})()

    for options, message in [
        ({"photos": paths[0], "encoder": other_encoder}, "pixels, not with other"),
        ({"photos": paths[0], "encoder": "someone/else"}, "pixels, not with someone/else"),
        ({"photos": paths[0], "encoder": None}, "your own encoder"),
        ({"photos": paths}, "1.png cannot be used"),
        ({"photos": "missing.png"}, "no photo at missing.png"),
        ({"photos": np.zeros((2, 48))}, "got ndarray"),
        ({"text": "a red bus"}, "does not encode text"),
        ({"text": " "}, "some words"),
        ({}, "photos or text"),
    ]:
        with pytest.raises(sh.InputError, match=message):
            sh.embed(index, **{"encoder": Pixels()} | options)
    with pytest.raises(sh.InputError, match="records no encoder"):
        sh.embed(sh.build(tmp_path / "features", np.eye(48)), paths[0])


def test_embed_reports_skipped_photos(tmp_path):
    paths = create_library(tmp_path / "photos", 3)
    index = build_library_index(tmp_path)
    os.truncate(paths[1], 0)

    queries = sh.embed(index, paths, encoder=Pixels(), skipped=(skipped := {}))

    assert (list(skipped), index.search(queries).ids[:, 0].tolist()) == ([paths[1]], [paths[0], paths[2]])
