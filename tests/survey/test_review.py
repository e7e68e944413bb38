"""Review a survey over HTTP, and through a session."""

import http.client
import json
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest

from helpers.review_browser import run_server
from helpers.review_session import confirm_frame, draw_review_frame, open_session, read_maxima
from helpers.stub_detector import CLASS_NAMES, ColourDetector
from helpers.synthetic_media import (
    draw_school,
    encode_video,
    read_csv_rows,
    read_output_files,
    save_image,
)
from undersea import InputError, predict, report
from undersea.labels import select_validation_records
from undersea.survey.training_data import read_training_data


def send_request(server, method, path, body=None, **headers):
    connection = http.client.HTTPConnection(*server.server_address)
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    connection.request(method, path, body, headers)
    return (response := connection.getresponse()).status, response.read()


def test_server_rejects_cross_origin_and_invalid_requests(survey_directory):
    with run_server(survey_directory) as server:
        assert server.server_address[0] == "127.0.0.1"
        assert send_request(server, "GET", "/overview")[0] == 200
        json_headers, undo_body = {"Content_Type": "application/json"}, json.dumps({"change": 1})
        for method, path, body, headers, expected_status in [
            ("GET", "/overview", None, {"Host": "other.example"}, 403),
            ("GET", "/image?file=1&frame=0", None, {"Sec_Fetch_Site": "cross-site"}, 403),
            ("POST", "/undo", undo_body, json_headers | {"Origin": "http://other.example"}, 403),
            ("POST", "/undo", undo_body, {"Content_Type": "text/plain"}, 403),
            ("POST", "/undo", undo_body, json_headers, 400),
            ("POST", "/correct", "[", json_headers, 400),
            ("POST", "/correct", '{"action": "delete"}', json_headers, 409),
            ("POST", "/correct", '{"action": "delete", "targets": [[9, 0, 1]]}', json_headers, 400),
            ("GET", "/frame?deployment=first&row=0", None, {}, 400),
            ("GET", "/../server.py", None, {}, 404),
            ("GET", "/survey.sqlite", None, {}, 404),
            ("GET", "/image?file=1&frame=99", None, {}, 400),
            ("GET", "/frame?deployment=0&row=-1", None, {}, 400),
        ]:
            assert send_request(server, method, path, body, **headers)[0] == expected_status, path


def test_server_logs_traceback_of_programming_error_only(survey_directory, monkeypatch, caplog):
    monkeypatch.setattr(
        "undersea.survey.review.counts.compute_nonzero_maxn", lambda *_: {}["missing_key"]
    )
    with run_server(survey_directory) as server:
        assert send_request(server, "GET", "/frame?deployment=9&row=0")[0] == 400
        assert not caplog.records
        status, body = send_request(server, "GET", "/overview")
    assert (status, b"reload" in body) == (500, False)
    assert "Traceback" in caplog.text
    assert "KeyError: 'missing_key'" in caplog.text


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGHUP])
def test_change_persists_after_server_is_terminated(survey_directory, signal_number):
    command = [
        sys.executable,
        "-c",
        "from undersea.cli import main; main()",
        "review",
        survey_directory,
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        port = int(process.stdout.readline().split()[1].rstrip("/").rpartition(":")[2])
        server = SimpleNamespace(server_address=("127.0.0.1", port))
        fin = json.loads(send_request(server, "GET", "/frame?deployment=0&row=4")[1])["animals"][1]
        request = json.dumps({"action": "delete", "targets": [fin["key"]], "whole_track": True})
        assert (
            send_request(server, "POST", "/correct", request, Content_Type="application/json")[0]
            == 200
        )
        process.send_signal(signal_number)
        process.stdout.read()
    if signal_number == signal.SIGKILL:
        report(survey_directory)
    assert read_maxima(survey_directory)["a.mp4", "fish"] == (2, "no")


def test_tables_are_updated_when_reviewer_pauses(survey_directory):
    with run_server(survey_directory) as server:
        server.tables.idle_seconds = 0
        request = json.dumps(
            {"action": "add", "frame": [1, 4], "box": [5, 100, 30, 115], "name": "fish"}
        )
        send_request(server, "POST", "/correct", request, Content_Type="application/json")
        deadline = time.monotonic() + 20
        while read_maxima(survey_directory)["a.mp4", "fish"] != (4, "no"):
            assert time.monotonic() < deadline
            time.sleep(0.02)


def test_corrections_persist_after_new_threshold_and_new_inputs(survey_directory, survey, tmp_path):
    original_files = read_output_files(survey_directory)
    with open_session(survey_directory) as session:
        fin = session.get_frame(0, 4)["animals"][1]["key"]
        changes = [
            session.apply_action("delete", targets=[fin], whole_track=True),
            confirm_frame(session, 0, 0),
        ]
    report(survey_directory, threshold=0.2)
    counts = [int(row["count_fish"]) for row in read_csv_rows(survey_directory / "counts.csv")]
    assert counts[:12] == [2] + [3] * 11  # the low-score fish, except in the confirmed frame
    assert read_maxima(survey_directory)["a.mp4", "fish"] == (3, "no")

    report(survey_directory, threshold=0.5)
    with open_session(survey_directory) as session:
        for change in changes:
            session.undo_change(change["change"])
    report(survey_directory)
    assert read_output_files(survey_directory) == original_files

    with open_session(survey_directory) as session:
        confirm_frame(session, 0, 4)
        survey("out", save_image(tmp_path / "more/0.png", draw_school(2)))
        session.refresh()
        assert len(session.get_overview()["deployments"]) == 3
    assert read_maxima(survey_directory)["study/a.mp4", "fish"] == (3, "yes")


@pytest.mark.parametrize("seed", range(6))
def test_session_maxn_matches_tables_after_random_changes(survey_directory, seed):
    rng, changes = np.random.default_rng(seed), []
    with open_session(survey_directory) as session:
        for _ in range(25):
            row = int(rng.integers(12))
            frame = session.get_frame(0, row)
            detections = frame["animals"]
            action = rng.choice(["delete", "accept", "rename", "add", "confirm", "undo"])
            request = {"name": f"s{rng.integers(4)}", "whole_track": rng.random() < 0.5}
            if action == "undo" and changes:
                session.undo_change(changes.pop(rng.integers(len(changes)))["change"])
            elif action == "confirm":
                changes.append(confirm_frame(session, 0, row))
            elif action == "add":
                request |= {"box": [5, 5, 30, 15], "frame": frame["key"]}
                changes.append(session.apply_action("add", **request))
            elif action != "undo" and detections:
                targets = [detections[rng.integers(len(detections))]["key"]]
                changes.append(session.apply_action(action, targets=targets, **request))
        peaks = [peak for peak in session.get_overview()["deployments"][0]["peaks"] if peak["maxn"]]
    report(survey_directory)
    expected = {
        ("a.mp4", peak["name"]): (peak["maxn"], "yes" if peak["confirmed"] else "no")
        for peak in peaks
    }
    assert {
        key: value for key, value in read_maxima(survey_directory).items() if key[0] == "a.mp4"
    } == expected


def test_training_data_uses_confirmed_frames_split_by_deployment(survey, tmp_path):
    for name, offset in (("GX010001", 0), ("GX020001", 3), ("GX010002", 6)):
        frames = [draw_review_frame(offset + index) for index in range(3)]
        encode_video(tmp_path / f"study/{name}.MP4", frames, rate=2)
    directory = survey("out", tmp_path / "study")
    with pytest.raises(InputError, match="has no confirmed frames"):
        read_training_data(directory, requires_review=True)
    with open_session(directory) as session:
        session.apply_action(
            "add", frame=session.get_frame(0, 0)["key"], box=[230, 129, 270, 151], name="eel"
        )
        for position in ((0, 0), (0, 1), (0, 4), (0, 5), (1, 0)):
            confirm_frame(session, *position)

    data = read_training_data(directory, "instances", requires_review=True)
    assert (data.classes, len(data.splits["train"]), data.problems) == (["fish", "eel"], 5, [])
    (eel,) = (item for item in data.splits["train"][0]["annotations"] if item["category_id"] == 1)
    assert eel["bbox"] == [230, 129, 40, 22]
    assert not any(
        "segmentation" in item for record in data.records for item in record["annotations"]
    )
    (record,), method = select_validation_records(data, seed=0)
    assert ("GX010002" in record["file_name"], method) == (True, "as entire directories")


def test_confirmation_excludes_hidden_classes(survey, tmp_path):
    image = draw_school(1)
    image[30:50, 30:50, 1] = image[30:50, 80:140, 2] = 255
    options = {"detector": ColourDetector(cover_classes=[2]), "classes": ["fish"]}
    directory = survey("out", save_image(tmp_path / "a.png", image), **options)
    with open_session(directory) as session:
        confirm_frame(session, 0, 0)
    report(directory, classes=[])
    assert sorted(read_maxima(directory).values()) == [(1, "no"), (1, "no")]
    with open_session(directory) as session:
        confirm_frame(session, 0, 0)
    report(directory)
    assert sorted(read_maxima(directory).values()) == [(1, "yes"), (1, "yes")]
    assert float(read_csv_rows(directory / "counts.csv")[0][f"cover_{CLASS_NAMES[2]}"]) > 10


def test_class_names_use_latest_spelling_and_zero_maxn_is_confirmed_last(survey_directory):
    def read_added_class_maxima():
        report(survey_directory)
        video_rows = (
            row
            for row in read_csv_rows(survey_directory / "maxn.csv")
            if row["deployment"] == "a.mp4"
        )
        return {row["class"]: (row["maxn"], row["confirmed"]) for row in list(video_rows)[3:]}

    with open_session(survey_directory) as session:
        first, second = (
            item["key"][:3] for item in session.get_frame(0, 0)["animals"] if item["counts"]
        )
        for key, name in [(first, "Lbrus"), (first, "labrus ♂"), (second, "Labrus ♀")]:
            session.apply_action("rename", targets=[key], name=name)
        session.apply_action("rename", targets=[first], name="Labrus ♂")
        confirm_frame(session, 0, 0)
        assert read_added_class_maxima() == {"Labrus ♂": ("1", "yes"), "Labrus ♀": ("1", "yes")}
        assert (
            read_csv_rows(survey_directory / "maxn.csv")[1]["confirmed"] == "no"
        )  # the three fish are unconfirmed
        confirm_frame(session, 0, 4)
        report(survey_directory)
        assert read_csv_rows(survey_directory / "maxn.csv")[1]["confirmed"] == "yes"
        with pytest.raises(InputError, match="no change by Ben"):
            session.undo_change(reviewer="Ben")


def test_change_is_saved_during_concurrent_predict(survey_directory, tmp_path):
    class ReviewingDetector(ColourDetector):
        def __call__(self, image, min_score):
            if self.call_count == 6:
                with open_session(survey_directory) as session:
                    session.store.connection.execute("PRAGMA busy_timeout = 500")
                    confirm_frame(session, 1, 1)
            return super().__call__(image, min_score)

    for index in range(12):
        save_image(tmp_path / f"study/z/{index}.png", draw_school(1, (70 + index, 160)))
    predict(tmp_path / "study", survey_directory, detector=ReviewingDetector(), progress=False)
    assert read_maxima(survey_directory)["photos", "fish"] == (3, "yes")
