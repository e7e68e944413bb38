"""The review's point view: its random points, and its page in Chromium."""

import numpy as np
import pytest
from test_review_page import browser, open_tab, server_delay  # noqa: F401 (fixtures)

from helpers.benthic_scenes import COLOURS, TRUE_NAMES, ChannelSegmentor, read_cover, save_quadrats
from helpers.review_browser import run_server
from helpers.review_session import open_session
from helpers.synthetic_media import read_csv_rows
from undersea import predict, report
from undersea.media.duplicates import compute_signature, encode_hashes

READ_CENTRE = """() => {
    const canvas = document.getElementById("close-up");
    const centre = canvas.width / 2;
    return [...canvas.getContext("2d").getImageData(centre, centre, 1, 1).data];
}"""
PRESS_TWICE = """key => {
    const press = () => new KeyboardEvent("keydown", { key, bubbles: true });
    [press(), press()].forEach((event) => document.body.dispatchEvent(event));
}"""


@pytest.fixture
def labels(tmp_path):
    return save_quadrats(tmp_path / "in", range(4))


@pytest.fixture
def directory(labels, tmp_path):
    """A survey whose model was trained on all its photos, which must not affect new points."""
    hashes = encode_hashes(compute_signature(COLOURS[item]) for item in labels.values())
    detector, area = ChannelSegmentor(point_image_hashes=hashes), (25, 0, 100, 75)
    predict(
        tmp_path / "in", tmp_path / "out", detector=detector, annotation_area=area, progress=False
    )
    return tmp_path / "out"


def test_points_are_spread_over_the_area_and_narrow_the_interval(directory, labels):
    points, widths = [], []
    with open_session(directory) as session:
        for _ in range(81):
            point = (state := session.get_points(0))["point"]
            pixel = {"row": point["row"], "column": point["column"]}
            name = TRUE_NAMES[labels[point["source"]][*pixel.values()]]
            session.apply_action("label_point", frame=point["frame"], name=name, **pixel)
            points.append(point)
            if state["point_count"] in (12, 80):
                widths.append(np.ptp(state["cover"][2]["corrected"][1:]))
        session.undo_change()
        assert session.get_points(0)["point"] == points.pop()
    assert [point["source"] for point in points].count("q0.png") == 20
    pixels = np.array([(point["row"], point["column"] - 20) for point in points])
    assert np.histogram2d(*pixels.T, 2, [(0, 59.5)] * 2)[0].sum() == 80
    assert np.histogram2d(*pixels.T, 2, [(0, 59.5)] * 2)[0].min() > 10
    assert widths[1] < 0.6 * widths[0]
    report(directory)
    assert read_cover(directory, "corrected_cover")["coral"] == pytest.approx(
        state["cover"][2]["corrected"].value, abs=1e-3
    )
    notes = report(directory, annotation_area="0,0,100,100").notes
    assert notes == ["Cover is not corrected by 80 points: drawn from a smaller annotation area."]


@pytest.mark.slow
def test_page_labels_the_displayed_point(directory, labels, open_tab, server_delay):  # noqa: F811
    with run_server(directory) as server:
        tab = open_tab(server)
        assert tab.get_texts("#tabs button")[0] == "Points"
        assert tab["cover-summary"].endswith("unchecked")
        for _ in range(6):  # each is labelled by the colour under the cross
            tab.page.wait_for_timeout(160)
            tab.press_keys(str(1 + np.argmax(tab.page.evaluate(READ_CENTRE)[2::-1])))
        assert tab["cover-summary"].startswith("6 points")
        assert len(tab.get_texts("#cover small")) == 3

        tab.enter_name("<b>sponge</b>", "n")
        assert tab.get_texts("#view-commands button")[3] == "<b>sponge</b>4"
        tab.page.wait_for_timeout(160)
        tab.page.evaluate(PRESS_TWICE, "4")
        tab.wait_until_idle()
        assert (tab["cover-summary"][:8], "labelled nothing" in tab["status"]) == ("8 points", True)
        tab.press_keys("n", "Escape", "z", "z", "u")
        assert tab["cover-summary"].startswith("6 points")
    rows = read_csv_rows(directory / "points.csv")
    assert [(row["label"], row["reviewer"]) for row in rows] == [
        (row["model_label"], "Ana") for row in rows
    ]
    assert len(rows) == 6


@pytest.mark.slow
def test_survey_of_animals_also_has_points(survey_directory, open_tab):  # noqa: F811
    with run_server(survey_directory) as server:
        tab = open_tab(server)
        tab.page.click("#tabs >> text=Points")
        tab.press_keys(".")
        assert (tab["title"], tab.page.is_visible("#peaks")) == ("photos", False)
        tab.enter_name("sand", "n")
        assert tab.get_texts("#cover li > b")[-1] == "100.0"
        tab.press_keys("g")
        assert (tab.get_counts(), tab.page.is_visible("#cover")) == (["3 fish"], False)
