import base64
import io
import os
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image
from support.photos import Pixels, create_image, save_image

import streamhash as sh
from streamhash.api.explain import explain_bits
from streamhash.photos import pages

MARKUP = '"><img src=x onerror="document.title=1"><script>document.title=2<\\script>{{7*7}}'


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    def get_values(self, tag, attribute):
        return [attributes[attribute] for name, attributes in self.tags if name == tag]


def read_page(path):
    return ParsedPage(path.read_text("utf-8"))


@pytest.fixture
def search_results(tmp_path):
    names = [f"<b>label/{MARKUP}.png", "odd\udca4 #?.png", "c.png"]
    paths = [save_image(create_image(seed), tmp_path / "photos" / name) for seed, name in enumerate(names)]
    index = sh.build_photos(tmp_path / "i", tmp_path / "photos", encoder=Pixels())
    hits = index.search(sh.embed(index, paths[:2], encoder=Pixels()))
    sh.search_page(tmp_path / "page.html", index, hits, [paths[0], MARKUP])
    return index, paths, hits


def assert_names_stay_text(page):
    assert page.texts.count(f"{MARKUP}.png") == 4
    assert {MARKUP, "<b>label", "Search of i", "odd\\udca4 #?.png"} <= set(page.texts)
    assert not {"script", "b"} & {tag for tag, _ in page.tags}
    assert [source[:23] for source in page.get_values("img", "src")] == ["data:image/jpeg;base64,"] * 7


def test_search_page_shows_each_photo_and_escapes_names(tmp_path, search_results):
    _, paths, hits = search_results
    page = read_page(tmp_path / "page.html")
    assert_names_stay_text(page)
    for source, path in zip(page.get_values("img", "src"), [paths[0], *hits.ids.ravel()], strict=True):
        thumbnail = Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2])))
        assert np.abs(np.asarray(thumbnail, float) - np.asarray(create_image(paths.index(path)))).mean() < 6
    assert (tmp_path / "photos").as_uri() + "/odd%A4%20%23%3F.png" in page.get_values("a", "href")


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
def test_search_page_in_a_browser_shows_thumbnails_and_runs_no_script(tmp_path, search_results):
    shutil.rmtree(tmp_path / "photos")  # the page must need no other file
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    flags += ["--dump-dom", f"--screenshot={tmp_path / 'screenshot.png'}", "--window-size=900,900"]
    command = ["chromium", *flags, (tmp_path / "page.html").as_uri()]
    assert_names_stay_text(
        ParsedPage(subprocess.run(command, capture_output=True, check=True, timeout=180).stdout.decode())
    )
    screenshot = np.asarray(Image.open(tmp_path / "screenshot.png").convert("RGB"))
    assert (np.ptp(screenshot, axis=2) > 60).sum() > 7 * 120 * 80 / 3  # the page itself is nearly gray


def test_pages_work_when_ids_are_not_photos(tmp_path, monkeypatch):
    rows = np.random.default_rng(0).random((60, 8))
    index = sh.build(tmp_path / "i", rows, labels=np.arange(60) + 100, method="ksph", bits=8)
    (items,) = explain_bits(index, 3, k=2)
    sh.bits_page(tmp_path / "bits.html", index, [items])
    page = read_page(tmp_path / "bits.html")
    assert page.get_values("li", "title") == [str(row_id) for row_id in items.ids]
    assert {f"activation {items.activations[0]:.4g}", str(items.ids[0] + 100)} <= set(page.texts)
    assert not page.get_values("img", "src")

    monkeypatch.setattr(pages, "_MAX_SECTION_CARDS", 5)
    monkeypatch.setattr(pages, "_MAX_CARDS", 8)
    sh.duplicates_page(tmp_path / "groups.html", index, [np.arange(20), [20, 21], [22, 23]])
    page = read_page(tmp_path / "groups.html")
    assert page.get_values("li", "title") == ["0", "1", "2", "3", "4", "20", "21"]
    assert {"15 more are not shown.", "Groups: 3, of which 2 are shown"} <= set(page.texts)


def test_duplicates_page_lists_a_missing_photo_and_never_overwrites_one(tmp_path, search_results):
    index, paths, _ = search_results
    os.remove(paths[2])
    sh.duplicates_page(tmp_path / "page.html", index, [paths])
    assert paths[2] in read_page(tmp_path / "page.html").texts
    with pytest.raises(sh.InputError, match=r"\.html"):
        sh.duplicates_page(paths[0], index, [paths])
    assert Image.open(paths[0]).size == create_image(0).size
