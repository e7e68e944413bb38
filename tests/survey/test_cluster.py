"""Surveys on a real Dask scheduler and worker processes, on the loopback interface."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from distributed import Client, LocalCluster

from helpers.stub_detector import ColourDetector
from helpers.synthetic_media import (
    draw_indexed_frame,
    draw_school,
    encode_video,
    read_output_files,
    save_image,
    zero_out,
)
from undersea import InputError, predict
from undersea.survey import cluster, pipeline

pytestmark = pytest.mark.slow

SEGMENT_LENGTH = 10


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    directory = tmp_path_factory.mktemp("dask")
    with LocalCluster(n_workers=2, local_directory=directory, **options) as local_cluster:
        yield local_cluster.scheduler_address


@pytest.fixture(autouse=True)
def _use_small_jobs(monkeypatch):
    monkeypatch.setattr(cluster, "SEGMENT_LENGTH", SEGMENT_LENGTH)
    monkeypatch.setattr(cluster, "PHOTO_BATCH_SIZE", 2)


def write_clip(path, seed=0):
    """Write 20 s of fish with varying scores, above a static texture that rescoring relies on."""
    images = []
    for index in range(100):
        image = draw_school((index // 4 + seed) % 6, size=(96, 160))
        image[:, 36:] //= 1 + index // 10 % 3
        image[32:] = draw_indexed_frame(0)[32:] // 5
        images.append(image)
    return encode_video(path, images, rate=5)


def make_detector(log_path, kill_at=0, kills_client=False):
    """Return a detector that logs its calls, and kills its worker or the client in one call."""
    client_pid = os.getpid()

    class LoggingDetector:  # local, so that it is pickled by value
        info, workers = ColourDetector().info, 0

        def __call__(self, image, min_score):
            with log_path.open("ab", buffering=0) as log:
                log.write(b".")
                if log.tell() == kill_at:
                    os.kill(client_pid if kills_client else os.getpid(), 9)
            return ColourDetector()(image, min_score)

    return LoggingDetector()


def test_outputs_equal_those_of_local_run(survey, footage, address, tmp_path):
    write_clip(footage / "a.mp4")
    write_clip(footage / "b.mts", seed=1)
    zero_out(write_clip(footage / "damaged.mp4", seed=2), 0.5, 0.6)
    data = write_clip(footage / "truncated.mp4", seed=3).read_bytes()
    (footage / "truncated.mp4").write_bytes(data[: len(data) * 2 // 3])
    (footage / "bad.jpg").write_text("nothing")
    rows = "A,in/a.mp4,1 s,7 s\nB,in/a.mp4,9 s,18 s"
    (sheet := tmp_path / "sheet.csv").write_text(f"deployment,path,start,end\n{rows}")
    expected = read_output_files(survey("local", deployments=sheet))
    assert b"is damaged from" in expected["skipped.csv"]
    assert b"is truncated at" in expected["skipped.csv"]
    detector = make_detector(tmp_path / "log")
    actual = survey("remote", detector=detector, deployments=sheet, scheduler=address)
    assert read_output_files(actual) == expected


def test_killed_worker_costs_only_its_segment(survey, address, tmp_path):
    video, log = write_clip(tmp_path / "a.mp4"), tmp_path / "log"
    actual = survey("remote", video, detector=make_detector(log, kill_at=15), scheduler=address)
    assert read_output_files(actual) == read_output_files(survey("local", video))
    assert 40 < log.stat().st_size <= 40 + 2 * SEGMENT_LENGTH  # and a result that was in transit


def test_killed_client_resumes(survey, address, tmp_path):
    video, log = write_clip(tmp_path / "a.mp4"), tmp_path / "log"
    command = [sys.executable, __file__, video, tmp_path / "remote", log, address]
    assert subprocess.run(command, capture_output=True).returncode == -9
    second_log = tmp_path / "second_log"
    actual = survey("remote", video, detector=make_detector(second_log), scheduler=address)
    assert read_output_files(actual) == read_output_files(survey("local", video))
    assert 10 <= second_log.stat().st_size < 40


def test_worker_with_other_model_is_refused(footage, address, tmp_path):
    class ReplacedDetector:
        info, workers = ColourDetector().info, 1

        def __reduce__(self):  # as if the worker had another file at the path of the weights
            return SimpleNamespace, (), {"info": replace(self.info, digest="other")}

    with pytest.raises(InputError, match=r"the worker tcp://127\.0\.0\.1.* \(SHA-256 other\)"):
        predict(footage, tmp_path / "out", detector=ReplacedDetector(), scheduler=address)


def test_worker_with_other_version_is_refused(survey, address, monkeypatch):
    monkeypatch.setattr(cluster, "__version__", "0.0.1")
    message = r"the worker tcp://.* but this computer has undersea 0\.0\.1"
    with pytest.raises(InputError, match=message):
        survey(scheduler=address)
    # A worker that joins later checks each job itself.
    with Client(address, set_as_default=False) as client, pytest.raises(InputError, match=message):
        client.submit(cluster.run_job, "0.0.1", b"", b"").result()


def test_detector_that_cannot_be_pickled_is_refused(survey, address, tmp_path):
    with pytest.raises(InputError, match="cannot be sent to the workers"):
        survey(inputs=save_image(tmp_path / "a.png", draw_school(1)), scheduler=address)


def test_address_without_port_is_refused(survey):
    with pytest.raises(InputError, match=r"cannot connect .* missing port"):
        survey(scheduler="127.0.0.1")


def run_client_until_killed(video, output, log, address):
    cluster.SEGMENT_LENGTH, pipeline.COMMIT_PERIOD = 2, 0
    detector = make_detector(Path(log), kill_at=30, kills_client=True)
    predict(video, output, detector=detector, scheduler=address)


if __name__ == "__main__":
    run_client_until_killed(*sys.argv[1:])
