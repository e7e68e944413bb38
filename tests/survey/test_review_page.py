"""Drive the review page in Chromium, with a fast server and with a slow one."""

import faulthandler
import os
import shutil
import sys
import time

import numpy as np
import pytest

from helpers.review_browser import Tab, run_server
from helpers.review_session import read_maxima
from helpers.synthetic_media import draw_school, encode_video, save_image
from undersea import report
from undersea.survey.review import ReviewSession

pytestmark = pytest.mark.slow

SPECIES = "<img src=x> Coris julis"
FIN, FAINT_FISH = (58, 140), (158, 140)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or shutil.which("google-chrome")
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-quic"])


@pytest.fixture
def open_tab(browser):
    """Return a function that opens a tab. No tab may raise an error or contact another server."""
    tabs = []
    with browser.new_context(viewport={"width": 800, "height": 640}) as context:
        context.set_default_timeout(15_000)
        yield lambda server: tabs.append((Tab(context, server.url), server.url)) or tabs[-1][0]
        # pytest cancels its timeout when a test fails, and again after the teardown.
        faulthandler.dump_traceback_later(60, exit=True, file=sys.__stderr__)
    for tab, url in tabs:
        assert not tab.errors
        assert all(request.startswith(url) for request in tab.requests)


@pytest.fixture(params=[0, 0.08], ids=["fast", "slow"])
def server_delay(request, monkeypatch):
    refresh = ReviewSession.refresh
    monkeypatch.setattr(
        ReviewSession, "refresh", lambda self: time.sleep(request.param) or refresh(self)
    )


def list_summaries(server):
    return [change.summary for change in server.session.layer.active_changes]


def test_page_supports_complete_review(survey_directory, open_tab):
    with run_server(survey_directory) as server:
        tab = open_tab(server)
        assert (tab.get_counts(), tab["progress"]) == (["3 fish"], "0 of 2 MaxN confirmed")

        # The fin is deleted from this frame only, so its next frame becomes the MaxN frame.
        tab.click_point(*FIN)
        tab.press_keys("d", "Enter")
        assert (tab.get_counts(), tab["subtitle"][:6]) == (["3 fish"], "0:02.5")
        assert tab.page.get_attribute("#timeline .confirmed", "d").startswith("M4.5 ")
        tab.press_keys("Tab", "Tab", "Shift+D", "f")
        tab.click_point(*FAINT_FISH)
        tab.press_keys("Shift+A")

        # A tracked box counts in other frames only once its proposals are accepted.
        tab.page.keyboard.down("Shift")
        tab.drag_pointer((235, 128), (278, 152))
        tab.page.keyboard.up("Shift")
        tab.enter_name("eel")
        assert list_summaries(server)[-1] == "added eel"
        tab.page.locator("#proposals .tile").last.click()
        tab.press_keys("Enter", "ArrowRight")
        assert (tab.get_counts(), list_summaries(server)[-1]) == (
            ["3 fish"],
            "added eel to 1 frame",
        )

        tab.press_keys("ArrowLeft")
        tab.click_point(255, 140)
        tab.drag_pointer((255, 140), (245, 130))
        tab.wait_until_idle()
        tab.drag_pointer((268.5, 142.5), (278.5, 152.5))  # a corner
        tab.wait_until_idle()
        box = server.session.get_frame(0, 5)["animals"][-1]["box"]
        assert box == pytest.approx((225, 118, 278, 152), abs=1.5)
        tab.page.locator("#brightness").fill("2")
        assert "brightness(2)" in tab.page.get_attribute("#image", "style")

        # Two tracks are named at once, and a third by completion.
        tab.press_keys("g", " ", "ArrowRight", " ")
        tab.page.wait_for_function("() => document.images[0].naturalWidth")
        tab.page.select_option("#deployment-filter", label="a.mp4")
        tab.enter_name("Coris", "r")
        tab.page.locator("#grid .tile:not(.named)").first.click()
        tab.page.keyboard.press("r")
        tab.page.keyboard.type("cor")
        tab.press_keys("Tab", "Enter")
        tab.page.select_option("#name-filter", "Coris")
        tab.wait_until_idle()
        tab.enter_name(SPECIES, "Shift+R")
        assert sorted(tab.get_texts("#grid span")) == [SPECIES] * 3 + ["eel"]

        tab.press_keys("g")
        while tab["title"].startswith("a.mp4"):
            tab.confirm_frame()
        tab.press_keys("n", "ArrowDown", "Shift+ArrowRight")
        tab.enter_name("fish", "Enter")
        tab.confirm_frame()
        assert tab["status"] == "Every MaxN is confirmed, and the tables are up to date."
        assert tab.page.locator("aside img, header img").count() == 0

    expected = {("a.mp4", SPECIES): (3, "yes"), ("a.mp4", "eel"): (1, "yes")}
    assert read_maxima(survey_directory) == expected | {("photos", "fish"): (4, "yes")}
    assert "<img src=x>" not in (survey_directory / "report.html").read_text("utf-8")


@pytest.mark.usefixtures("server_delay")
def test_typed_names_are_saved_as_typed_and_double_clicks_act_once(survey_directory, open_tab):
    with run_server(survey_directory) as server:
        tab = open_tab(server)
        tab.click_point(*FIN)
        tab.page.keyboard.press("u")
        tab.enter_name("Dascyllus reticulatus", "r")
        tab.enter_name("Dascyllus", "r")
        names = ["named 1 detection Dascyllus reticulatus", "named 1 detection Dascyllus"]
        assert list_summaries(server) == names

        tab.page.get_by_role("button", name="Confirm frame").dblclick(delay=60)
        tab.press_keys("g", " ")
        tab.page.locator("#view-commands button", has_text="Delete").dblclick(delay=60)
        tab.wait_until_idle()
        assert [summary.split()[0] for summary in list_summaries(server)[2:]] == [
            "confirmed",
            "deleted",
        ]


@pytest.mark.usefixtures("server_delay")
def test_edit_during_playback_applies_to_displayed_frame(survey, tmp_path, open_tab):
    video = encode_video(tmp_path / "a.mp4", [draw_school(1)] * 500)
    with run_server(survey("out", video, fps=0.2, single_frames=True)) as server:
        tab = open_tab(server)
        tab.press_keys(" ")
        tab.page.locator("#subtitle", has_text="between samples").wait_for()
        tab.page.mouse.move(*tab.to_screen(60, 30))
        tab.page.mouse.down()
        displayed_time = tab["subtitle"][:6]
        tab.page.wait_for_timeout(300)
        tab.page.mouse.move(*tab.to_screen(80, 45), steps=2)
        tab.page.mouse.up()
        tab.enter_name("fish")
        assert (tab["subtitle"][:6], tab.get_counts()) == (displayed_time, ["2 fish"])

        # Playback continues from there, and Enter confirms the frame on which it stops.
        tab.press_keys(" ")
        tab.page.locator("#title", has_text="1 fish").wait_for()
        script = """() => {
            const event = new KeyboardEvent("keydown", { key: "Enter", bubbles: true });
            document.body.dispatchEvent(event);
            return subtitle.textContent.slice(0, 6);
        }"""
        confirmed_time = tab.page.evaluate(script)
        tab.wait_until_idle()
        frames = [
            server.session.get_frame_by_key(0, item["frame"])
            for item in server.session.get_overview()["history"]
        ]
        assert [frame["time"] for frame in frames] == [confirmed_time, displayed_time]
        assert frames[0]["key"] > frames[1]["key"]

        tab.page.locator("#timeline").click(position={"x": 2, "y": 20})
        tab.press_keys(".", ".", ".", ",")
        assert tab["subtitle"].startswith("0:00.1 · between samples")


@pytest.mark.usefixtures("server_delay")
def test_undo_and_redo_act_on_this_tabs_change(survey, survey_directory, open_tab):
    with run_server(survey_directory) as server:
        first, second = open_tab(server), open_tab(server)
        second.page.evaluate("window.onfocus = null")
        first.click_point(*FIN)
        first.press_keys("d")
        second.press_keys("Enter")
        assert second["status"].startswith("This was changed by another tab")
        second.confirm_frame()

        first.page.fill("#reviewer", "Ben")
        first.press_keys("Enter")
        first.page.reload()
        first.wait_until_idle()
        first.page.route("**/undo", lambda route: route.abort(), times=1)
        first.press_keys("z")
        assert first["status"].startswith("Nothing was saved")
        first.press_keys("z")
        assert list_summaries(server) == ["confirmed a frame"]
        assert first["subtitle"].startswith("0:02.0 · 5 of 12 · reopened")
        assert first.get_texts("#history .undone span") == ["deleted 1 detection"]
        first.press_keys("Shift+Z")
        assert "confirmed by Ana" in first["subtitle"]

    with run_server(survey_directory, reviewer=None) as restarted:
        assert (restarted.url, restarted.session.reviewer) == (server.url, "Ben")
    other_directory = shutil.copytree(survey_directory, survey_directory.with_name("other"))
    with run_server(other_directory, server.server_address[1]) as other:
        first.press_keys("z")
        assert "another survey" in first["status"]
        assert len(list_summaries(other)) == 2


def test_click_does_not_change_target_of_queued_edit(survey_directory, open_tab):
    with run_server(survey_directory) as server:
        tab = open_tab(server)
        with server.session.lock:  # blocks the first request, so that later commands are queued
            tab.page.keyboard.press("p")
            tab.click_point(*FIN)
            tab.page.keyboard.press("d")
            tab.click_point(45, 30)
        tab.wait_until_idle()
        animals = server.session.get_frame(0, 4)["animals"]
        assert sorted(item["box"][1] for item in animals if item["counts"]) == [20, 70]

        tab.press_keys("g")
        with server.session.lock:
            tab.page.keyboard.press(",")
            for index, name in enumerate(["eel", "ray"]):
                tab.page.locator("#grid .tile").nth(index).click()
                tab.page.keyboard.type(f"r{name}\n")
        tab.wait_until_idle()
        assert tab.get_texts("#grid span")[:3] == ["eel", "ray", "fish"]


@pytest.mark.usefixtures("server_delay")
def test_grid_keeps_marks_and_refreshes_before_marking(survey, tmp_path, open_tab, monkeypatch):
    monkeypatch.setattr("undersea.survey.review.grid.TRACKS_PER_PAGE", 4)
    monkeypatch.setattr(
        "undersea.survey.review.embeddings.CropEmbedder", lambda: lambda _: np.ones(1)
    )
    for index, count in enumerate([3, 1, 2]):
        save_image(tmp_path / f"photos/{index}.png", draw_school(count))
    save_image(tmp_path / "reef/0.png", draw_school(4))
    with run_server(directory := survey("out", [tmp_path / "photos", tmp_path / "reef"])) as server:
        tab, stale = open_tab(server), open_tab(server)
        stale.press_keys("g")
        stale.page.evaluate("window.onfocus = null")
        tab.press_keys("Enter")
        assert "2 of 3" in tab["subtitle"]  # the next photo, not the next MaxN

        tab.press_keys("g", " ", ".", " ", "Enter", "g")
        assert tab["subtitle"].startswith("Page 2 of 3 · 2 marked")
        tab.enter_name("eel", "r")
        stale.press_keys("a")
        stale.enter_name("ray", "r")
        assert stale.get_texts("#grid span") == ["eel", "ray", "ray", "ray"]

        stale.page.select_option("#order", "suggestion")
        stale.page.locator("#grid em", has_text="ray?").first.click()
        stale.press_keys("y")
        assert (stale["status"], stale["title"]) == ("Named 1 detection ray.", "4 unnamed tracks")
    assert read_maxima(report(directory).report.parent)["photos", "eel"] == (1, "no")


def test_printed_report_shows_every_class(survey, tmp_path, browser):
    directory = survey("out", save_image(tmp_path / "a.png", draw_school(17, (64, 300))))
    with run_server(directory) as server:
        keys = [animal["key"] for animal in server.session.get_frame(0, 0)["animals"]]
        names = [f"Plectroglyphidodon johnstonianus{index}" for index in range(17)]
        server.session.apply_action("rename", targets=keys, names=names)
    with browser.new_page(viewport={"width": 718, "height": 1000}) as page:  # A4 within margins
        page.emulate_media(media="print")
        page.goto(report(directory).report.as_uri())
        script = "cells => Math.max(...cells.map((cell) => cell.getBoundingClientRect().right))"
        assert page.locator("th").evaluate_all(script) <= 718
        assert set(names) <= set(page.locator("th").all_text_contents())
