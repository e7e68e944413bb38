"""Time the review page on 10,000 tracks: ``python -m benchmarks.speed.review_latency``.

It needs Playwright and Chromium. The times are those that the browser observes.
"""

import shutil
import statistics
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import av
import numpy as np
from playwright.sync_api import sync_playwright

from undersea import predict
from undersea.inference import ModelInfo, Prediction
from undersea.survey.review import open_review_server

_FRAME_COUNT, _TRACK_LENGTH, _FISH_COUNT = 4000, 10, 25  # 10,000 tracks
_REPEAT_COUNT = 20

_TIME_EDITS = """async (count) => {
    const getJson = async (url) => (await fetch(url)).json(), times = {}, name = "eel";
    const requests = {
        "name a track": ({ animals }) => editTrack("rename", animals[0]),
        "delete a track": ({ animals }) => editTrack("delete", animals[1]),
        "add a box": ({ key }) => ({ action: "add", frame: key, box: [9, 330, 50, 350], name }),
        "confirm a frame": ({ key, animals }) => (
            { action: "confirm", frame: key, targets: animals.map((item) => item.key) }
        ),
    };
    const editTrack = (action, { key }) => ({ action, name, targets: [key], whole_track: true });
    for (let index = 0; index < count; index++) {
        for (const [label, build] of Object.entries(requests)) {
            const frame = await getJson(`frame?deployment=0&row=${100 * index}`);
            const body = JSON.stringify(build(frame)), start = performance.now();
            const headers = { "Content-Type": "application/json" };
            const response = await fetch("correct", { method: "POST", headers, body });
            if (!response.ok) throw new Error(await response.text());
            (times[label] ??= []).push(performance.now() - start);
        }
    }
    return times;
}"""


class _SchoolDetector:
    """Returns a fixed grid of boxes. Their class follows the brightness, which ends the tracks."""

    workers = 1
    info = ModelInfo("school", "0", ["fish", "crab"], [1, 2], 2, has_masks=False)

    def __call__(self, image: np.ndarray, min_score: float) -> Prediction:
        label = int(image[0, 0, 0] > 100)
        corners = np.array([(120 * (i % 5), 64 * (i // 5)) for i in range(_FISH_COUNT)], np.float32)
        boxes = np.hstack([corners + 8, corners + 32])
        return Prediction(boxes, np.full(_FISH_COUNT, 0.9), np.full(_FISH_COUNT, label))


def create_survey(root: Path) -> Path:
    with av.open(str(root / "a.mp4"), "w") as container:
        stream: Any = container.add_stream("h264", 2, {"preset": "ultrafast", "g": "30"})
        stream.codec_context.height, stream.codec_context.width = 360, 640
        for index in range(_FRAME_COUNT):
            image = np.full((360, 640, 3), 80 + index // _TRACK_LENGTH % 2 * 40, np.uint8)
            frame = av.VideoFrame.from_ndarray(image, "bgr24")
            frame.pts = index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    options: dict[str, Any] = {"single_frames": True, "tile": 0, "progress": False}
    predict(root / "a.mp4", root / "survey", detector=_SchoolDetector(), **options)
    return root / "survey"


def time_review(directory: Path) -> None:
    start = time.perf_counter()
    with open_review_server(directory, 0, "benchmark") as server, sync_playwright() as playwright:
        print(f"start the server: {time.perf_counter() - start:.1f} s")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(server.url)
        page.wait_for_selector('body[aria-busy="false"]')
        start = time.perf_counter()
        page.keyboard.press("g")
        page.wait_for_function("() => document.images[0]?.naturalWidth")
        print(f"open a grid of {page.text_content('#title')}: {time.perf_counter() - start:.2f} s")
        page.wait_for_load_state("networkidle")
        page.goto(server.url)
        page.wait_for_selector('body[aria-busy="false"]')
        start = time.process_time()
        times_by_edit = page.evaluate(_TIME_EDITS, _REPEAT_COUNT)
        cpu_time = (time.process_time() - start) / _REPEAT_COUNT / len(times_by_edit)
        print(f"the server's CPU time for an edit and its frame: {1000 * cpu_time:.0f} ms")
        for name, times in times_by_edit.items():
            print(f"{name}: median {statistics.median(times):.0f} ms, maximum {max(times):.0f} ms")
        server.shutdown()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        time_review(create_survey(Path(temporary_directory)))
