"""Drives the search page in Chromium."""

import csv
import io
import os
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright
from support.server import ColorEncoder, create_image, start_server

import streamhash as sh

FIRST_ID = 2**60
PHOTO_COUNT = 77
SEND_FILE_EVENT = """([type, bytes]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], "query.png", {type: "image/png"}));
    const event = type === "drop" ? new DragEvent(type, {dataTransfer: data})
                                  : new ClipboardEvent(type, {clipboardData: data});
    dispatchEvent(event);
}"""


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium")
    if executable is None and not os.environ.get("CI"):
        pytest.skip("The page tests need `chromium` on PATH.")
    expect.set_options(timeout=30_000)  # the first request may compile kernels
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture
def page(browser):
    """Fails the test on a script error, a policy violation or a request to another host."""
    problems = []
    with browser.new_context(viewport={"width": 1100, "height": 500}) as context:
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on(
            "console", lambda message: "Security Policy" in message.text and problems.append(message.text)
        )
        page.on("request", lambda request: "//127.0.0.1:" in request.url or problems.append(request.url))
        yield page
    assert problems == []


def open_page(page, client, query_string=""):
    page.goto(f"{client.base_url}{query_string}")


def get_tile_link(page, name):
    return page.locator(".tile").get_by_role("link", name=name, exact=True)


def test_grid_extends_on_scrolling_and_marks_a_missing_file(page, photo_client):
    open_page(page, photo_client)
    expect(page.locator(".tile")).to_have_count(60)
    expect(get_tile_link(page, "blue-0.png")).to_have_text("File unavailable")
    expect(get_tile_link(page, "blue-1.png").locator("img")).to_have_js_property("naturalWidth", 96)

    page.locator(".tile").last.scroll_into_view_if_needed()

    expect(page.locator(".tile")).to_have_count(PHOTO_COUNT)
    expect(page.get_by_text("End of results")).to_be_attached()


def test_keyboard_searches_and_the_address_restores_each_state(page, photo_client):
    open_page(page, photo_client)
    expect(page.get_by_role("heading", name="All photos")).to_be_visible()
    page.keyboard.press("/")
    page.keyboard.type("green\n")
    links = page.locator(".tile .row-link")
    expect(links.first).to_have_attribute("aria-label", re.compile("^green"))
    second_name, third_name = (links.nth(index).get_attribute("aria-label") for index in (1, 2))

    links.first.focus()
    page.keyboard.press("ArrowRight")
    page.keyboard.press("Enter")
    expect(page.locator("#detail h2")).to_have_text(second_name)
    page.keyboard.press("ArrowRight")
    expect(page.locator("#detail h2")).to_have_text(third_name)
    page.keyboard.press("Escape")
    expect(links.nth(1)).to_be_focused()

    page.go_back()
    page.reload()
    expect(page.locator("#detail h2")).to_have_text(third_name)
    expect(page.locator("#detail .neighbor-grid li")).to_have_count(9)
    expect(page.locator("#detail dl")).to_contain_text("width96")
    page.locator("#detail").get_by_role("link", name="More like this").click()
    expect(links.first).to_have_attribute("aria-label", third_name)
    page.go_back()
    expect(page.locator("#search-input")).to_have_value("green")


@pytest.mark.parametrize("event_type", ["drop", "paste"])
def test_image_query_finds_its_original_also_after_a_reload(page, photo_client, photo_directory, event_type):
    open_page(page, photo_client)
    expect(page.get_by_role("button", name="Search by image")).to_be_visible()
    first_link = page.locator(".tile .row-link").first

    page.evaluate(SEND_FILE_EVENT, [event_type, list((photo_directory / "green-7.png").read_bytes())])

    expect(first_link).to_have_attribute("aria-label", "green-7.png")
    page.reload()
    expect(first_link).to_have_attribute("aria-label", "green-7.png")


def test_duplicates_view_downloads_the_plan_with_the_users_choice(page, photo_client):
    open_page(page, photo_client, "?view=duplicates")
    card = page.locator(".card", has_text="red-copy.png")
    card.get_by_role("button", name="Keep this instead").click()
    page.reload()
    expect(card.get_by_role("button")).to_have_text("Kept")

    with page.expect_download() as download:
        page.get_by_role("button", name="Download plan").click()

    rows = csv.DictReader(io.StringIO(Path(download.value.path()).read_text()))
    plan = {Path(row["id"]).name: row["keep"] for row in rows}
    assert plan == {"red-0.png": "False", "red-backup.png": "False", "red-copy.png": "True"}


def test_table_shows_markup_as_text_and_keeps_large_ids(page, shop_client):
    open_page(page, shop_client)
    row = page.locator("tbody tr").nth(3)
    expect(row).to_contain_text("<img src=x onerror=alert(1)>")

    row.get_by_role("link", name="More like this").click()

    expect(page.get_by_role("heading", name=f"Similar to {FIRST_ID + 3}")).to_be_visible()
    expect(page.locator("tbody .row-link").first).to_have_text(str(FIRST_ID + 3))


def test_filter_controls_combine_and_survive_a_reload(page, shop_client):
    open_page(page, shop_client)
    summary = page.locator(".view-title p")
    page.get_by_label("in stock is", exact=True).select_option("Yes")
    expect(summary).to_have_text("100 rows")
    for label, value, expected in [
        ("price min", "50", "75 rows"),
        ("added to", "2024-04-10", "26 rows"),
        ("tags has", "sale", "6 rows"),
        ("Filter expression", "price = 50 or price = 51", "1 row"),
    ]:
        page.get_by_label(label, exact=True).fill(value)
        page.keyboard.press("Enter")
        expect(summary).to_have_text(expected)

    page.reload()

    expect(summary).to_have_text("1 row")
    expect(page.get_by_label("price min", exact=True)).to_have_value("50")


@pytest.mark.parametrize("text", ["%25", "IT'S"])
def test_text_filter_matches_literally(page, shop_client, text):
    open_page(page, shop_client, f"?contains.title={text}")
    expect(page.locator(".view-title p")).to_have_text("1 row")


def test_empty_and_error_states_offer_a_way_out(page, shop_client):
    open_page(page, shop_client, "?where=size+>+1")
    expect(page.get_by_role("alert")).to_contain_text("unknown column 'size'")
    page.get_by_label("Filter expression").fill("price < 0")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="No rows match")).to_be_visible()

    page.route("**/api/rows*", lambda route: route.abort(), times=1)
    page.locator("main").get_by_role("button", name="Clear filters").click()
    page.get_by_role("button", name="Try again").click()

    expect(page.locator(".view-title p")).to_have_text("200 rows")


def test_page_fits_a_phone_in_dark_mode(page, photo_client):
    page.set_viewport_size({"width": 360, "height": 640})
    page.emulate_media(color_scheme="dark")
    for query_string, selector in [("", ".tile"), ("?view=duplicates", ".card")]:
        open_page(page, photo_client, query_string)
        expect(page.locator(selector).first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == 360
    expect(page.locator("body")).to_have_css("background-color", "rgb(17, 18, 22)")
    page.get_by_role("button", name="Filters").click()
    expect(page.get_by_label("width min")).to_be_visible()


def test_unusual_file_name_is_displayed_and_searched_behind_a_token(page, tmp_path):
    directory = tmp_path / "photos"
    directory.mkdir()
    create_image(0, "red").save(directory / "<b>caf\udce9 \\0041 #&%.png")
    create_image(1, "blue").save(directory / "other.png")
    index = sh.build_photos(tmp_path / "index", directory, encoder=ColorEncoder())
    with start_server(index.path, token="secret") as client:
        open_page(page, client, "?token=secret")
        page.locator(".tile", has_text="<b>caf").get_by_role("link", name="More like this").click()
        page.reload()

        expect(page.locator(".tile")).to_have_count(2)
        expect(page.locator(".tile").first).to_contain_text("<b>caf")
        expect(page.locator(".query-preview img")).to_have_js_property("naturalWidth", 96)
