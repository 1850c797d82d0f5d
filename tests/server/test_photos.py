import io
import os
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.server import ColorEncoder, create_image, start_server

import streamhash as sh
from streamhash.server.photos import PhotoOptions


def get_image(client, photo_id, **options):
    return client.get("/api/image", params={"id": str(photo_id)}, **options)


def encode_png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def compute_mean_color(response):
    return np.asarray(Image.open(io.BytesIO(response.content))).mean(axis=(0, 1))


def test_text_search_finds_photos_of_that_color(photo_client):
    ids = photo_client.post("/api/search", json={"text": "green", "k": 5}).json()["ids"]
    assert [Path(photo_id).name.partition("-")[0] for photo_id in ids] == ["green"] * 5


def test_uploaded_image_finds_its_original(photo_client, photo_directory):
    original = photo_directory / "green-3.png"
    embedding = photo_client.post("/api/embed", content=original.read_bytes()).json()
    assert photo_client.post("/api/search", json=embedding | {"k": 1}).json()["ids"] == [str(original)]


def test_upload_is_never_read_as_a_path(photo_client, photo_directory):
    assert photo_client.post("/api/embed", content=bytes(photo_directory / "green-3.png")).status_code == 400


def test_upload_with_too_many_pixels_gets_413(photo_client):
    response = photo_client.post("/api/embed", content=encode_png(Image.new("1", (9000, 8000))))
    assert response.status_code == 413
    assert "pixels" in response.json()["error"]


def test_default_columns_exclude_locations_and_signatures(photo_client):
    columns = photo_client.post("/api/search", json={"text": "red", "columns": "*"}).json()["columns"]
    assert "width" in columns
    assert not {"latitude", "longitude", "signature"} & set(columns)


@pytest.mark.parametrize("name", ["blue-0.png", "./red-0.png", "\0.png"])
def test_image_of_a_missing_file_or_unknown_id_gets_404(photo_client, photo_directory, name):
    assert get_image(photo_client, f"{photo_directory}/{name}").status_code == 404


def test_image_outside_the_index_is_not_served(photo_client, tmp_path):
    create_image(0, "red").save(tmp_path / "private.png")
    assert get_image(photo_client, tmp_path / "private.png").status_code == 404


@pytest.mark.parametrize(("ids_are_photos", "status_code"), [(False, 404), (True, 200)])
def test_ids_of_a_feature_index_are_paths_only_on_request(tmp_path, vectors, ids_are_photos, status_code):
    create_image(0, "red").save(tmp_path / "a.png")
    index = sh.build(tmp_path / "index", vectors[:2], ids=[str(tmp_path / "a.png"), "b"])
    with start_server(index.path, photo_options=PhotoOptions(ids_are_photos=ids_are_photos)) as client:
        assert get_image(client, tmp_path / "a.png").status_code == status_code


def test_thumbnail_is_reduced_revalidated_and_follows_the_file(tmp_path):
    photo = tmp_path / "photos" / "a.png"
    photo.parent.mkdir()
    create_image(0, "red", (900, 600)).save(photo)
    create_image(1, "green").save(photo.with_name("b.png"))
    index = sh.build_photos(tmp_path / "index", photo.parent, encoder=ColorEncoder())
    index_files = sorted(os.listdir(index.path))
    with start_server(index.path) as client:
        first = get_image(client, photo)
        revalidation = {"If-None-Match": first.headers["etag"]}
        assert Image.open(io.BytesIO(first.content)).size == (420, 280)
        assert get_image(client, photo, headers=revalidation).status_code == 304

        create_image(0, "blue").save(photo)

        assert compute_mean_color(get_image(client, photo, headers=revalidation)).argmax() == 2
    assert sorted(os.listdir(index.path)) == index_files


def test_thumbnail_is_read_from_a_tar_shard(tmp_path):
    with tarfile.open(tmp_path / "00000.tar", "w") as shard:
        for color in ("red", "green"):
            create_image(0, color).save(tmp_path / f"{color}.png")
            shard.add(tmp_path / f"{color}.png", f"{color}.png")
    index = sh.build_photos(tmp_path / "index", tmp_path / "00000.tar", encoder=ColorEncoder())
    with start_server(index.path) as client:
        ids = client.get("/api/rows").json()["ids"]
        channels = {
            photo_id.rpartition("#")[2]: compute_mean_color(get_image(client, photo_id)).argmax()
            for photo_id in ids
        }
    assert channels == {"red.png": 0, "green.png": 1}
