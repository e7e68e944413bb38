import pytest

from helpers.review_session import draw_review_frame
from helpers.stub_detector import ColourDetector
from helpers.synthetic_media import draw_school, encode_video, save_image, write_video
from undersea import predict

COUNTS = [1, 1, 3, 3, 0, 0, 5, 2, 5, 5]  # fish in each of the video's frames, half a second apart


@pytest.fixture
def model():
    return ColourDetector()


@pytest.fixture
def counts():
    return COUNTS


@pytest.fixture
def footage(tmp_path):
    ring = draw_school(2)
    ring[20:60, 20:60, 2], ring[30:50, 30:50, 2], ring[40:64, 50:70, 1] = 255, 0, 255
    save_image(tmp_path / "in/a/=1+1.png", ring)
    save_image(tmp_path / "in/a/x.png", draw_school(0))
    save_image(tmp_path / "in/<img src=x>/x.png", draw_school(4))
    write_video(
        tmp_path / "in/dive.mp4", [draw_school(count) for count in COUNTS], range(0, 5000, 500)
    )
    return tmp_path / "in"


@pytest.fixture
def survey(model, footage, tmp_path):
    def run_survey(output="out", inputs=footage, **options):
        predict(inputs, tmp_path / output, **{"detector": model, "progress": False} | options)
        return tmp_path / output

    return run_survey


@pytest.fixture
def survey_directory(survey, tmp_path):
    encode_video(
        tmp_path / "study/a.mp4", [draw_review_frame(index // 2) for index in range(12)], rate=2
    )
    for index, count in enumerate([1, 3]):
        save_image(tmp_path / f"study/photos/{index}.png", draw_school(count))
    return survey("out", tmp_path / "study", single_frames=True)
