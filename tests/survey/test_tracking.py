import csv
import itertools
import json
from collections import defaultdict

import cv2
import numpy as np
import pytest

from helpers.synthetic_media import encode_video, read_csv_cells
from undersea.geometry import LocalMask, Window
from undersea.inference import Detection, ModelInfo
from undersea.media.video import VideoReader
from undersea.survey.store import Frame
from undersea.survey.temporal_rescoring import make_thumbnail
from undersea.survey.tracking import compute_mean_colour, estimate_camera_shift, link_tracks
from undersea.survey.video_detections import VideoDetections

MODEL = ModelInfo("", "", ["fish"], [1], 1)


def make_detection(detection_id, box, colour=0):
    return Detection(0, 1, box, id=detection_id, colour=colour)


def link_frames(*frames):
    return link_tracks(VideoDetections.from_frames(frames, MODEL), 2).tolist()


def test_link_tracks_on_lifeclef_ground_truth(shared):
    directory, labels = shared / "data/LifeCLEF", defaultdict(list)
    for row in csv.DictReader((directory / "boxes.csv").read_text().splitlines()):
        x, y, width, height = (float(row[key]) for key in ("x", "y", "width", "height"))
        labels[row["video"], int(row["frame"])].append(
            (row["species"], (x, y, x + width, y + height))
        )

    species, tracks = [], defaultdict(list)
    for path in sorted((directory / "videos").iterdir()):
        frames, previous = [], None
        with VideoReader(path, 2) as reader:
            for index in itertools.count():
                try:
                    image, index_in_video = reader.read(index)
                except EOFError:
                    break
                frames.append(frame := Frame(index, *image.shape[:2]))
                thumbnail = make_thumbnail(image)
                if previous is not None:
                    frame.shift = estimate_camera_shift(previous, thumbnail, 320)
                previous = thumbnail
                for name, box in labels[path.name, index_in_video]:
                    mask = LocalMask.from_window(
                        Window.from_box(box).intersect(Window.from_origin(0, 0, image.shape))
                    )
                    frame.detections.append(
                        make_detection(len(species), box, compute_mean_colour(image, mask))
                    )
                    species.append(name)
        video = VideoDetections.from_frames(frames, MODEL)
        for track, detection_id in zip(link_tracks(video, 2), video.ids, strict=True):
            tracks[path, track].append(species[detection_id])
    links = [a == b for names in tracks.values() for a, b in itertools.pairwise(names)]
    print(f"{len(tracks)} tracks, and {np.mean(links):.1%} of {len(links)} links are correct")
    assert len(species) == 249
    # docs/results.md gives 98 tracks, and 2 wrong links of 151. Decoders may differ in colour.
    assert len(tracks) == pytest.approx(98, abs=2)
    assert links.count(False) <= 2


def test_link_tracks_rejects_ambiguous_link():
    before = Frame(
        0, 99, 99, detections=[make_detection(1, (0, 0, 20, 9)), make_detection(2, (0, 20, 20, 29))]
    )
    after = Frame(1, 99, 99, detections=[make_detection(3, (5, 10, 25, 19))])
    assert link_frames(before, after) == [1, 2, 3]


def test_cheaper_link_resolves_ambiguity():
    def make_frame(index, tops):
        return Frame(index, 99, 99, detections=[make_detection(0, (0, y, 20, y + 9)) for y in tops])

    # The detection at 10 is equally far from both tracks, but the one at 0 continues the first.
    assert link_frames(make_frame(0, [0, 20]), make_frame(1, [10, 0])) == [1, 2, 2, 1]
    assert link_frames(make_frame(0, [0]), make_frame(1, []), make_frame(2, [0])) == [1, 1]
    assert link_frames(make_frame(0, [0]), make_frame(3, [0])) == [1, 2]
    assert link_frames() == []


def test_exported_tracks_compensate_for_camera_pan(survey, tmp_path):
    noise = np.random.default_rng(0).integers(50, size=(40, 120, 3), dtype=np.uint8)
    scene = cv2.resize(noise, (480, 160))
    for left in (180, 220, 260):  # the spacing equals the camera's shift per frame
        scene[70:78, left : left + 10, 0] = 255
    path = encode_video(
        tmp_path / "a.mp4", [scene[:, 40 * index :][:, :300] for index in range(5)], rate=2
    )
    directory, positions = survey("out", path), defaultdict(set)
    for row in read_csv_cells(directory / "detections.csv")[2:]:
        positions[row[0]].add(round((float(row[3]) + 40 * int(row[2])) / 20) * 20)
    assert sorted(map(sorted, positions.values())) == [[180], [220], [260]]
    annotations = json.loads((directory / "annotations.json").read_bytes())["annotations"]
    assert [item["track_id"] for item in annotations] == [
        int(item[0]) for item in read_csv_cells(directory / "detections.csv")[2:]
    ]
