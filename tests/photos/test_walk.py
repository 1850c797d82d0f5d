import os

import numpy as np
import pytest

from streamhash.photos.walk import Walk, get_directory_labels, is_photo_input, read_caption


def create_files(directory, names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def list_relative_paths(listings, root):
    paths = (os.path.join(directory, name) for directory, stats in listings for name in stats)
    return sorted(os.path.relpath(path, root) for path in paths)


def test_walk_lists_each_photo_once(tmp_path):
    root = tmp_path / "root"
    expected = ["A.JPG", "a,b.png", "line\nbreak.png", "odd\udca4.png", "z/deep/c.HEIC", "dir.jpg/d.png"]
    create_files(root, [*expected, "._A.JPG", ".hidden/e.png", "notes.txt"])
    create_files(tmp_path, ["other/f.png", "g.png", "h.png"])
    os.mkfifo(root / "pipe.jpg")
    links = {
        "z/loop": root,
        "up": tmp_path,
        "alias": root / "z",
        "self": root / "self",
        "0.jpg": root / "A.JPG",
    }
    links |= {name: tmp_path / name for name in ("other", "g.png", "missing.png")}
    for name, target in links.items():
        (root / name).symlink_to(target)
    walk = Walk(str(root))

    assert list_relative_paths(walk.list_photos(), root) == sorted([*expected, "other/f.png", "g.png"])
    assert set(walk.errors) == {str(root / "self"), str(root / "missing.png")}
    assert not walk.inaccessible


def test_walk_skips_thumbnail_and_recycle_directories(tmp_path):
    expected = ["#1 hits/a.jpg", "@home/a.jpg", "Photos.photoslibrary/originals/a.jpg", "resources/a.jpg"]
    skipped = ["x/@eaDir/a.jpg", "#recycle", "$Recycle.Bin/S-1", "@Recycle", "Photos.photoslibrary/resources"]
    create_files(tmp_path, [*expected, *(f"{directory}/b.jpg" for directory in skipped)])

    assert list_relative_paths(Walk(str(tmp_path)).list_photos(), tmp_path) == expected
    assert len(list(Walk(str(tmp_path / "#recycle")).list_photos())) == 1


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.tar", ["08.tar", "09.tar", "10.tar", "[a].tar"]),
        ("{09..10}.tar", ["09.tar", "10.tar"]),
        ("[a].tar", ["[a].tar"]),
    ],
)
def test_walk_expands_patterns(tmp_path, pattern, expected):
    create_files(tmp_path, ["08.tar", "09.tar", "10.tar", "[a].tar", "10.json"])

    assert list_relative_paths(Walk(str(tmp_path / pattern)).list_files((".tar",)), tmp_path) == expected


def test_caption_comes_from_a_sidecar_file_or_the_name(tmp_path):
    (tmp_path / "a.txt").write_bytes("\ufeffa café\r\n".encode())
    (tmp_path / "b.jpg.caption").write_text("a dog")

    captions = [read_caption(str(tmp_path / name)) for name in ("a.jpg", "b.jpg", "red_bus-02.jpg", "7.jpg")]

    assert captions == ["a café", "a dog", "red bus", "7"]


def test_labels_are_the_subdirectory_names():
    assert get_directory_labels("/photos/animals/birds", "/photos") == ["animals", "birds"]
    assert get_directory_labels("/photos", "/photos") == []


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["2020/trip/a.JPG"], True),
        (["stray.npy", "x/a.jpg", "x/b.jpg"], True),
        (["0.tar", "0.parquet", "0_stats.json"], True),
        (["0.npy", "1.npy", "plot.png"], False),
        (["0.npy", "1.npy", "backup.tar"], False),
        (["zarr.json", "plot.png"], False),
        (["._a.jpg", "notes.txt"], False),
    ],
)
def test_is_photo_input_distinguishes_photos_from_features(tmp_path, names, expected):
    create_files(tmp_path, names)

    assert is_photo_input(tmp_path) == expected
    assert not is_photo_input(np.zeros(3))
