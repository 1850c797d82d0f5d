import os
import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageOps
from support.cli import run_command
from support.photos import Pixels, build_library_index, create_exif, create_image, read_directory, save_image

import streamhash as sh
from streamhash.duplicates.signature import THUMBNAIL_SIZE, compute_signatures
from streamhash.duplicates.verification import verify_pairs
from streamhash.photos.decode import create_thumbnail


def create_scene(seed, size=(320, 240)):
    """Return noise with detail at several scales, as a photograph has."""
    rng = np.random.default_rng(seed)
    layers = [
        Image.fromarray(rng.integers(0, 256, (3 * scale, 4 * scale, 3), np.uint8)).resize(size)
        for scale in (1, 3, 8)
    ]
    return Image.fromarray(np.mean(layers, axis=0).astype(np.uint8))


def create_gradient(top, bottom):
    return Image.fromarray(np.linspace([top] * 320, [bottom] * 320, 240).astype(np.uint8))


def add_caption(image):
    image = image.copy()
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 205, 320, 240), "black")
    draw.text((20, 208), "A caption here", "white", font_size=26)
    return image


def replace_subject(image, seed):
    image = image.copy()
    image.paste(create_scene(seed).crop((0, 0, 160, 130)), (80, 55))
    return image


def is_verified(first, second):
    thumbnails = np.stack([create_thumbnail(image, THUMBNAIL_SIZE) for image in (first, second)])
    aspect_ratios = np.array([image.width / image.height for image in (first, second)], np.float32)
    return verify_pairs(compute_signatures(thumbnails), aspect_ratios, np.array([[0, 1], [1, 0]])).tolist()


def get_name_groups(groups):
    return sorted(sorted(map(os.path.basename, group)) for group in groups)


ALTERATIONS = {
    "thumbnail": lambda image: image.resize((64, 48)),
    "stretched": lambda image: image.resize((200, 200)),
    "cropped": lambda image: image.crop((70, 10, 310, 180)),
    "border": lambda image: ImageOps.expand(image, (30, 20), "white"),
    "mirrored": ImageOps.mirror,
    "rotated": lambda image: image.rotate(90, expand=True),
    "rotated crop": lambda image: image.rotate(270, expand=True).crop((10, 40, 200, 300)),
    "grayscale": lambda image: image.convert("L").convert("RGB"),
    "brighter": lambda image: ImageEnhance.Brightness(image).enhance(1.4),
    "caption": add_caption,
}


@pytest.mark.parametrize("alteration", ALTERATIONS)
def test_verify_pairs_confirms_a_copy_and_not_another_scene(alteration):
    altered = ALTERATIONS[alteration](create_scene(0))
    assert is_verified(create_scene(0), altered) == [True, True]
    assert is_verified(ALTERATIONS[alteration](create_scene(1)), altered) == [False, False]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (create_scene(0).crop((0, 0, 200, 240)), create_scene(0).crop((100, 0, 300, 240))),
        (replace_subject(create_scene(0), 1), replace_subject(create_scene(0), 2)),
        (Image.new("RGB", (99, 99), (200, 0, 0)), Image.new("RGB", (99, 99), (0, 102, 0))),
        (create_gradient((0, 0, 90), (90, 120, 250)), create_gradient((40, 20, 90), (250, 120, 90))),
        (
            add_caption(create_gradient((0, 0, 0), (90, 90, 90))),
            add_caption(Image.new("RGB", (320, 240), "red")),
        ),
    ],
    ids=["overlapping crops", "other subject", "flat colors", "gradients", "shared caption"],
)
def test_verify_pairs_rejects_similar_images(first, second):
    assert is_verified(first, second) == [False, False]


def test_duplicates_does_not_join_unrelated_blurry_images(tmp_path):
    for seed, color in [(18, "red"), (218, "blue"), (18, None), (218, None)]:
        save_image(create_image(seed, color=color), tmp_path / "photos" / f"{seed}-{color}.png")
    groups = get_name_groups(build_library_index(tmp_path).duplicates())
    assert groups == [["18-None.png", "18-red.png"], ["218-None.png", "218-blue.png"]]


def test_verify_pairs_confirms_a_resized_image_without_detail():
    image = create_gradient((0, 0, 90), (90, 120, 250))
    assert is_verified(image, image.resize((100, 75))) == [True, True]


@pytest.fixture
def library(tmp_path):
    directory = tmp_path / "photos"
    for seed in range(8):
        save_image(create_scene(seed), directory / f"scene{seed}.png")
    save_image(create_scene(0).resize((80, 60)), directory / "a-small.jpg")
    save_image(create_scene(0).crop((20, 20, 300, 220)).rotate(90, expand=True), directory / "b-rotated.jpg")
    shutil.copy(directory / "scene1.png", directory / "z-same.png")
    os.utime(directory / "b-rotated.jpg", (1e9, 1e9))
    return directory


EXPECTED_GROUPS = [["a-small.jpg", "b-rotated.jpg", "scene0.png"], ["scene1.png", "z-same.png"]]


@pytest.mark.parametrize("codes_only", [False, True])
def test_duplicates_verifies_photos_without_reading_them(tmp_path, library, codes_only):
    index = build_library_index(tmp_path, codes_only=codes_only)
    shutil.rmtree(library)
    assert get_name_groups(index.duplicates()) == EXPECTED_GROUPS


def test_plan_marks_each_match_and_changes_no_file(tmp_path, library):
    index = build_library_index(tmp_path)
    files = read_directory(library)
    plan = sh.plan_deduplication(index, keep="largest").to_pylist()
    assert [(row["group"], os.path.basename(row["id"]), row["keep"], row["match"]) for row in plan] == [
        (0, "scene0.png", True, None),
        (0, "a-small.jpg", False, "copy"),
        (0, "b-rotated.jpg", False, "copy"),
        (1, "scene1.png", True, None),
        (1, "z-same.png", False, "identical"),
    ]
    assert all(row["reclaimable_bytes"] == (0 if row["keep"] else os.path.getsize(row["id"])) for row in plan)
    assert read_directory(library) == files


@pytest.mark.parametrize(("keep", "expected"), [("oldest", "b-rotated.jpg"), ("first", "a-small.jpg")])
def test_plan_keeps_the_requested_photo(tmp_path, library, keep, expected):
    plan = sh.plan_deduplication(build_library_index(tmp_path), keep)
    assert plan["id"][0].as_py() == str(library / expected)


def test_max_distance_marks_unconfirmed_photos_as_similar(tmp_path, library):
    plan = sh.plan_deduplication(build_library_index(tmp_path), max_distance=2)
    assert len(plan) == 11
    assert plan["match"].to_pylist().count("similar") >= 8


def test_plan_never_keeps_a_link_or_counts_it_as_saved(tmp_path, library):
    os.link(library / "scene2.png", library / "z-hard.png")
    shutil.copy(library / "scene3.png", library / "a-link.png")
    index = build_library_index(tmp_path)
    (library / "a-link.png").unlink()
    (library / "a-link.png").symlink_to(library / "scene3.png")
    rows = {os.path.basename(row["id"]): row for row in sh.plan_deduplication(index, "first").to_pylist()}
    assert rows["scene3.png"]["keep"]
    assert (
        rows["a-link.png"]["reclaimable_bytes"]
        == rows.get("z-hard.png", rows["a-link.png"])["reclaimable_bytes"]
        == 0
    )


def test_plan_omits_a_path_that_is_the_kept_file_through_a_linked_directory(tmp_path):
    for name in ("a", "b"):
        save_image(create_scene(0), tmp_path / "photos" / name / "scene.png")
    index = build_library_index(tmp_path)
    shutil.rmtree(tmp_path / "photos" / "b")
    (tmp_path / "photos" / "b").symlink_to(tmp_path / "photos" / "a")
    assert len(sh.plan_deduplication(index)) == 0


def test_plan_keeps_no_missing_file_and_omits_a_changed_one(tmp_path, library):
    index = build_library_index(tmp_path)
    (library / "scene0.png").unlink()
    save_image(create_scene(99, (50, 50)), library / "z-same.png")
    plan = sh.plan_deduplication(index)
    assert list(map(os.path.basename, plan["id"].to_pylist())) == [
        "b-rotated.jpg",
        "a-small.jpg",
        "scene0.png",
    ]


def test_plan_omits_a_file_that_was_edited_without_changing_size(tmp_path):
    for name in ("a.bmp", "b.bmp"):
        save_image(create_scene(0), tmp_path / "photos" / name)
    index = build_library_index(tmp_path)
    edited_path = tmp_path / "photos" / "b.bmp"
    status = edited_path.stat()
    os.utime(edited_path, (0, 0))
    assert len(sh.plan_deduplication(index)) == 2
    save_image(create_scene(1), edited_path)
    os.utime(edited_path, ns=(status.st_atime_ns, status.st_mtime_ns + 1000))
    assert edited_path.stat().st_size == status.st_size
    assert len(sh.plan_deduplication(index)) == 0


def test_photos_with_different_capture_times_are_not_copies(tmp_path):
    for name, second in [("a", 1), ("b", 2)]:
        exif = create_exif(DateTime=f"2020:01:01 10:00:0{second}")
        save_image(create_scene(0), tmp_path / "photos" / f"{name}.jpg", exif=exif)
    assert build_library_index(tmp_path).duplicates() == []


def test_copies_of_new_photos_are_verified(tmp_path, library):
    index = build_library_index(tmp_path)
    save_image(ImageOps.mirror(create_scene(4)), tmp_path / "new" / "mirrored.jpg")
    save_image(create_scene(50), tmp_path / "new" / "other.jpg")
    shutil.copy(library / "scene5.png", tmp_path / "new" / "same.png")
    other_index = sh.build_photos(tmp_path / "new.idx", tmp_path / "new", encoder=Pixels())
    for hits in (
        index.copies_of(other_index),
        sh.find_photo_copies(index, tmp_path / "new", encoder=Pixels()),
    ):
        assert hits.to_arrow().select(["query_id", "id", "match"]).to_pydict() == {
            "query_id": [str(tmp_path / "new" / name) for name in ("mirrored.jpg", "same.png")],
            "id": [str(library / name) for name in ("scene4.png", "scene5.png")],
            "match": ["copy", "identical"],
        }


def test_copies_of_refuses_an_index_with_another_encoder(tmp_path, library):
    encoder = Pixels()
    encoder.name = "other"
    with pytest.raises(sh.InputError, match="encoders differ"):
        build_library_index(tmp_path).copies_of(sh.build_photos(tmp_path / "other", library, encoder=encoder))


def test_duplicates_command_writes_a_page_with_the_kept_file_first(tmp_path, library):
    index = build_library_index(tmp_path)
    records = run_command(f"duplicates {index.path} --html {tmp_path}/page.html")
    assert get_name_groups(record["ids"] for record in records) == EXPECTED_GROUPS
    page = (tmp_path / "page.html").read_text()
    assert page.index("scene0.png") < page.index("a-small.jpg")
    saved_bytes = sum(
        os.path.getsize(library / name) for name in ("a-small.jpg", "b-rotated.jpg", "z-same.png")
    )
    assert f"would save {saved_bytes / 1024:.2f} kiB" in page
    assert "320 \N{MULTIPLICATION SIGN} 240" in page
