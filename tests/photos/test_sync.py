import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import ImageFile
from support.photos import (
    COLORS,
    Letters,
    Pixels,
    assert_indexes_exactly,
    build_library_index,
    create_image,
    create_library,
    read_directory,
    save_image,
)

import streamhash as sh
from streamhash.io import disk
from streamhash.photos.catalog import open_catalog
from streamhash.photos.walk import Walk

FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "compatibility/format_1"


@pytest.fixture
def paths(tmp_path):
    return create_library(tmp_path / "photos", 10)


@pytest.fixture
def index(tmp_path, paths):
    return build_library_index(tmp_path)


def test_sync_encodes_only_new_and_changed_photos(tmp_path, index, paths):
    save_image(create_image(100), tmp_path / "photos/album0/0.png")
    paths.append(save_image(create_image(101), tmp_path / "photos/new/a.png"))
    os.remove(paths.pop(1))
    os.truncate(corrupt_path := paths.pop(1), 100)
    library_before = read_directory(tmp_path / "photos")

    result = sh.sync(index, encoder=(encoder := Pixels()))

    assert result == (1, 1, 2, 7, sh.skipped_photos(index))
    assert (encoder.count, result.moved, list(result.skipped)) == (2, 0, [corrupt_path])
    assert_indexes_exactly(index, paths)
    assert read_directory(tmp_path / "photos") == library_before
    assert len(list(index.path.glob("*.ledger"))) == 1


def test_sync_without_changes_writes_nothing_and_loads_no_large_library(index):
    index_before = read_directory(index.path)
    loaded = "{'torch', 'transformers', 'PIL', 'numba', 'dask', 'pyarrow'} & set(sys.modules)"
    script = f"import sys, streamhash as sh; print(sh.sync(sys.argv[1]).unchanged, {loaded})"

    assert subprocess.check_output([sys.executable, "-c", script, index.path]) == b"10 set()\n"
    assert read_directory(index.path) == index_before


def test_renamed_directory_is_followed_without_an_encoder(tmp_path, index, paths):
    with index.writer() as writer:
        writer.update([paths[0]], columns={"rating": [5]})
    for name in ("album0", "album1"):
        shutil.copytree(
            tmp_path / "photos" / name, tmp_path / "photos/2024" / name, copy_function=shutil.copy
        )
        shutil.rmtree(tmp_path / "photos" / name)

    result = sh.sync(index)

    moved_paths = [path.replace("/photos/", "/photos/2024/") for path in paths]
    assert (result, result.moved) == ((0, 0, 0, 0, {}), 10)
    assert_indexes_exactly(index, moved_paths)
    rows = index.get(moved_paths[0])
    assert (sorted(rows.labels[0]), rows.columns["rating"][0]) == (["2024", "album0"], 5)
    assert rows.columns["directory"][0] == os.path.dirname(moved_paths[0])


@pytest.mark.parametrize("copy_function", [shutil.copy, shutil.copy2])
def test_moved_library_is_followed_when_named(tmp_path, index, paths, copy_function):
    shutil.copytree(tmp_path / "photos", tmp_path / "moved", copy_function=copy_function)
    shutil.rmtree(tmp_path / "photos")
    with pytest.raises(sh.InputError, match="No such file"):
        sh.sync(index, allow_mass_removal=True)

    assert sh.sync(index, tmp_path / "moved").moved == 10

    assert_indexes_exactly(index, [path.replace("/photos/", "/moved/") for path in paths])
    assert index.count_rows(f"directory = '{tmp_path}/moved/album0'", labels=["album0"]) == 5
    assert sh.sync(index).unchanged == 10


def test_random_file_operations_encode_only_unseen_content(tmp_path, index, paths):
    generator = random.Random(0)
    for step in range(6):
        indexed_contents = {Path(path).read_bytes() for path in paths}
        for number in range(100 + 5 * step, 105 + 5 * step):
            first, second = generator.sample(paths, 2)
            new_path = str(tmp_path / f"photos/album{number % 2}/{number}.png")
            match generator.choice(["write", "overwrite", "copy", "rename", "replace", "swap", "touch"]):
                case "write":
                    save_image(create_image(number), Path(new_path))
                case "overwrite":
                    save_image(create_image(number), Path(first))
                case "copy":
                    shutil.copy(first, new_path)
                case "rename":
                    os.rename(first, new_path)
                case "replace":
                    os.replace(first, second)
                case "swap":
                    for source, target in ((first, new_path), (second, first), (new_path, second)):
                        os.rename(source, target)
                case "touch":
                    os.utime(first, (number, number))
            paths = sorted(map(str, (tmp_path / "photos").rglob("*.png")))
        row_count = len(index)

        result = sh.sync(index, encoder=(encoder := Pixels()))

        assert_indexes_exactly(index, paths)
        assert encoder.count == len({Path(path).read_bytes() for path in paths} - indexed_contents)
        assert len(index) == row_count + result.added - result.removed
        assert sh.sync(index) == (0, 0, 0, len(paths), {})


@pytest.mark.parametrize("content", [None, b"", b"not an image"], ids=["missing", "empty", "undecodable"])
def test_mass_removal_needs_the_option(index, paths, content):
    for path in map(Path, paths[2:]):
        path.unlink() if content is None else path.write_bytes(content)

    for _ in range(2):
        with pytest.raises(sh.InputError, match="8 of the 10"):
            sh.sync(index, encoder=Pixels())
        assert len(index.refresh()) == 10

    assert sh.sync(index, encoder=Pixels(), allow_mass_removal=True).removed == 8
    assert_indexes_exactly(index, paths[:2])


def test_inaccessible_photos_keep_their_rows(tmp_path, index, paths, monkeypatch):
    save_image(create_image(100), tmp_path / "photos/album0/0.png")
    scan_directory = Walk._scan_directory

    def deny_album(walk, directory, suffixes):
        if directory.endswith("album1"):
            raise PermissionError(13, "Permission denied")
        return scan_directory(walk, directory, suffixes)

    with monkeypatch.context() as patch:
        patch.setattr(Walk, "_scan_directory", deny_album)
        patch.setattr(os, "access", lambda path, mode: path != paths[0])
        result = sh.sync(index)

    assert (result.removed, len(index), set(result.skipped)) == (0, 10, {paths[0], os.path.dirname(paths[1])})
    assert sh.sync(index, encoder=Pixels()).updated == 1


def test_photo_is_retried_after_a_failed_allocation(tmp_path, index, paths, monkeypatch):
    paths.append(save_image(create_image(100), tmp_path / "photos/new.png"))

    def fail(_):
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(ImageFile.ImageFile, "load", fail)
        assert sh.sync(index, encoder=Pixels()).skipped == {paths[-1]: "out of memory"}

    assert sh.sync(index, encoder=Pixels()) == (1, 0, 0, 10, {})
    assert sh.skipped_photos(index) == {}


def test_interrupted_sync_keeps_what_it_encoded(tmp_path, index):
    create_library(tmp_path / "photos", 36)
    with pytest.raises(KeyboardInterrupt):
        sh.sync(index, encoder=Pixels(limit=16))

    assert sh.sync(index, encoder=Pixels()).added == 26 - 16


def test_rows_and_catalog_agree_whichever_fsync_fails(tmp_path, index, paths, monkeypatch):
    sync_descriptor = disk._sync_descriptor
    failing_call = 0
    has_failed = True
    while has_failed:
        failing_call += 1
        save_image(create_image(100 + failing_call), tmp_path / "photos/album0/0.png")
        os.rename(paths.pop(), moved_path := tmp_path / f"photos/moved{failing_call}.png")
        paths.append(moved_path)
        remaining_calls = iter(range(failing_call - 1, -1000, -1))

        def fail_once(descriptor, remaining_calls=remaining_calls):
            if next(remaining_calls) == 0:
                raise OSError(28, "No space left on device")
            sync_descriptor(descriptor)

        with monkeypatch.context() as patch:
            patch.setattr(disk, "_sync_descriptor", fail_once)
            try:
                sh.sync(index, encoder=Pixels())
                has_failed = False
            except sh.StorageError:
                has_failed = True
        sh.sync(index, encoder=Pixels())
        assert_indexes_exactly(index, paths)
    assert failing_call > 3


def test_corrupt_catalog_is_reported(index):
    (catalog_path,) = index.path.glob("*.ledger")
    content = bytearray(catalog_path.read_bytes())
    content[70] ^= 1
    catalog_path.write_bytes(content)

    for check in (sh.sync, sh.Index.verify):
        with pytest.raises(sh.DamageError, match=catalog_path.name):
            check(index)


def test_sync_refuses_another_encoder_and_an_index_of_features(tmp_path, index):
    with pytest.raises(sh.InputError, match="pixels, not with letters"):
        sh.sync(index, encoder=Letters())
    with pytest.raises(sh.InputError, match="not built from photos"):
        sh.sync(sh.create(tmp_path / "codes", bits=8))


def test_mesh_sync_follows_captions_and_a_moved_library(tmp_path):
    for seed, color in enumerate([*COLORS] * 6):
        save_image(create_image(seed, color=color), tmp_path / "photos" / color / f"{color}_{seed}.png")
    index = build_library_index(tmp_path, method="mesh", text_encoder=Letters(), bits=16)
    (tmp_path / "photos/red/red_0.txt").write_text("a sunset")
    save_image(create_image(99), tmp_path / "photos/unseen class/new.png")

    result = sh.sync(index, encoder=Pixels(), text_encoder=Letters())
    shutil.copytree(tmp_path / "photos", tmp_path / "moved", copy_function=shutil.copy)

    assert result == (1, 1, 0, 17, {})
    assert sh.sync(index, tmp_path / "moved").moved == 19
    assert index.count_rows("caption = 'a sunset'") == index.count_rows(labels=["unseen class"]) == 1


def test_format_1_index_follows_moves_and_gains_columns_without_an_encoder(tmp_path):
    index = sh.open(shutil.copytree(FORMAT_1_DIRECTORY / "photos", tmp_path / "index"))
    library = shutil.copytree(FORMAT_1_DIRECTORY / "photo_files", tmp_path / "photos")
    _, catalog = open_catalog(index.path, index.user_metadata)
    for directory in catalog.parents:
        for name, (_, modified_ns) in catalog.read_stats(directory).items():
            os.utime(library / os.path.basename(directory) / name, ns=(modified_ns, modified_ns))
    os.rename(library / "green/4.jpg", library / "renamed.jpg")

    assert sh.sync(index, library).moved == 12

    assert_indexes_exactly(index, [path for path in library.rglob("*.jpg") if path.stem != "corrupt"])
    assert index.count_rows("width > 0 and content_hash is not null") == 12
    assert list(sh.skipped_photos(index)) == [str(library / "red/corrupt.jpg")]
