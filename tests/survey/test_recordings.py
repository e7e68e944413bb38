"""Recordings and cameras, from the clocks, durations and names of videos."""

import random
from itertools import accumulate

import pytest

from undersea.survey.deployments.cameras import (
    AmbiguousCamerasError,
    ListedRecording,
    split_cameras,
)
from undersea.survey.deployments.clocks import compute_layout
from undersea.survey.deployments.recordings import group_recordings
from undersea.survey.store import File, FileType

NOON = 1_714_910_400


def make_videos(*specs):
    """Each spec is a name, or a name with its clock after noon, its duration and its size."""

    def make_video(index, name, clock=None, duration=600, size=1000):
        clock_start = None if clock is None else NOON + clock
        metadata = {"size": size, "duration": duration, "clock_start": clock_start}
        return File(index, 0, name, FileType.VIDEO, name=name, **metadata)

    return [
        make_video(index, *([spec] if isinstance(spec, str) else spec))
        for index, spec in enumerate(specs)
    ]


def get_ids(groups):
    return [[file.id for file in group] for group in groups]


def split_directory(videos, has_span=True):
    return split_cameras([ListedRecording(item, 2) for item in group_recordings(videos)], has_span)


@pytest.mark.parametrize(
    ("specs", "expected"),
    [
        (["GX010042.MP4", "GX010043.MP4", "GX020042.MP4", "b/GX030042.MP4"], [[0, 2], [1], [3]]),
        (["GOPR0007.MP4", "GP010007.MP4", "gp020007.mp4", "GH010007.MP4"], [[0, 1, 2], [3]]),
        (["DJI_0005_001.MP4", "DJI_0005_002.MP4", "DJI_0006_001.MP4"], [[0, 1], [2]]),
        (["DJI_20240101120000_0001_D.MP4", "DJI_20240101121000_0002_D.MP4"], [[0, 1]]),
        (["DJI_20240101120000_0001_D.MP4", "DJI_20240101121500_0002_D.MP4"], [[0], [1]]),
        (["rov 2024-01-01T23.55.00.mkv", "rov 2024-01-02T00.05.01.mkv"], [[0, 1]]),
        ([("DJI_0001.MP4", None, 600, 4 * 10**9), "DJI_0002.MP4", "DJI_0003.MP4"], [[0, 1], [2]]),
        ([("drop1.mp4", None, 600, 4 * 10**9), "drop2.mp4"], [[0], [1]]),
        (["a_GX010001.MP4", "b_GX020001.MP4", "a_GX020001.MP4"], [[0, 2], [1]]),
        ([("1_GX010001.MP4", 0), ("2_GX020001.MP4", 0)], [[0, 1]]),
        (["100GOPRO/GX010001.MP4", "101GOPRO/GX020001.MP4"], [[0, 1]]),
        ([("card1/C0007.MP4", 0), ("card2/C0008.MP4", 600), ("x/C0009.MP4", 9000)], [[0, 1], [2]]),
        ([("zebra.mov", 0), ("apple.mov", 601), ("mango.mov", 1300)], [[0, 1], [2]]),
        ([("VID_7.mp4", 600), ("VID_8.mp4", 700, 100)], [[0, 1]]),  # the clocks are end times
        ([("MAH00354.MP4", 0), ("MAH00356.MP4", 1200), ("MAH00358.MP4", 9000)], [[0, 1], [2]]),
        ([("GX010042.MP4", 0), ("GX010043.MP4", 600)], [[0], [1]]),
        ([("L_1.mp4", 0), ("R_2.mp4", 600)], [[0], [1]]),
        ([("a.mp4", 0), ("b.mp4", 300), ("c.mp4", 600)], [[0], [1], [2]]),  # several cameras
    ],
)
def test_group_recordings_joins_chapters(specs, expected):
    assert sorted(get_ids(group_recordings(make_videos(*specs)))) == expected


NAME_FORMATS = [
    "{directory}/{view}_MAH{counter:05}.MP4",
    "{directory}/{view}/DCIM/100MEDIA/DJI_{counter:04}.MP4",
    "{directory}/C{counter:04}.MP4",
    "{directory}/{view}GX{chapter:02}{first:04}.MP4",
    "{directory}/GHAA{counter:04}.MP4",
    "{directory}/op7 {view} part {chapter}.mov",
]


def simulate_rig(rng, directory, name_format, start):
    """Return the specs of each camera. Their clocks are coarse, and a few seconds apart."""
    durations = [rng.uniform(690, 710) for _ in range(rng.randint(0, 4))] + [rng.uniform(30, 600)]
    has_static_clock = "GX" in name_format and rng.random() < 0.5
    cameras = []
    for index, view in enumerate(rng.choice([("L", "R"), ("cam1", "cam2"), ("Left", "Right")])):
        first, clock = 1000 * index + rng.randint(1, 900), start + rng.uniform(-20, 20)
        offsets = [0] * len(durations) if has_static_clock else accumulate([0, *durations[:-1]])
        fields = {"directory": directory, "view": view, "first": first}
        cameras.append(
            [
                (name_format.format(**fields, counter=first + n, chapter=n + 1), int(clock + t), d)
                for n, (t, d) in enumerate(zip(offsets, durations, strict=True))
            ]
        )
    return cameras


@pytest.mark.parametrize("seed", range(10))
def test_simulated_campaign_is_recovered(seed):
    rng = random.Random(seed)
    rigs = [
        simulate_rig(rng, f"drop{index}", rng.choice(NAME_FORMATS), 300 * index)
        for index in range(30)
    ]
    specs = [spec for rig in rigs for camera in rig for spec in camera]
    rng.shuffle(specs)
    videos = make_videos(*specs)
    expected = [[[spec[0] for spec in camera] for camera in rig] for rig in rigs]
    recordings = [[file.name for file in group] for group in group_recordings(videos)]
    assert sorted(recordings) == sorted(camera for rig in expected for camera in rig)
    for index, rig in enumerate(expected):
        cameras = split_directory([it for it in videos if it.name.startswith(f"drop{index}/")])
        assert [[file.name for file in camera] for camera in cameras] == rig
        assert compute_layout(cameras[0]).gaps == []


@pytest.mark.parametrize(
    ("specs", "expected"),
    [
        (["R/GX010001.MP4", "L/GX010007.MP4"], [[1], [0]]),
        ([("back.mp4", 0), ("front.mp4", 3600)], [[1], [0]]),  # the clocks were never set
        ([("A/x.mp4", 0), ("B/x.mp4", 5)], [[0], [1]]),
        ([("A/7.mp4", 50), ("B/1.mp4", 0, 5), ("B/2.mp4", 52)], [[0], [1, 2]]),
        ([("GX010042.MP4", 0), ("GX010043.MP4", 900)], [[0, 1]]),
        (["00000.MTS", "00001.MTS", "00002.MTS"], [[0, 1, 2]]),
        (["00000.MTS", ("00001.MTS", None, 100)], [[0, 1]]),
        (["Port Stephens/L/C0001.MP4", "Port Stephens/R/C0041.MP4"], [[0], [1]]),
        (["Port Stephens/back.mp4", "Port Stephens/front.mp4"], [[1], [0]]),
        (["RCAM/0001.MOV", "LCAM/0041.MOV"], [[1], [0]]),
        (["7_camR.mp4", "7_camL.mp4"], [[1], [0]]),
        (["20240101_120000.mp4", "20240101_120004.mp4"], [[0], [1]]),
    ],
)
def test_split_cameras(specs, expected):
    assert get_ids(split_directory(make_videos(*specs))) == expected


@pytest.mark.parametrize(
    ("specs", "reason"),
    [
        (["A/GX010001.MP4", "B/GX010007.MP4"], "have no clocks"),
        (["A_1.MTS", ("B_1.MTS", None, 100)], "have no clocks"),
        ([("A/x.mp4", 0), ("B/x.mp4", 3600)], "about equally long"),
        (["007_1.mp4", "007_2.mp4"], "about equally long"),
        ([("part1.mp4", 0), ("part2.mp4", 9)], "numbered consecutively, but overlap"),
    ],
)
def test_ambiguous_cameras_raise(specs, reason):
    with pytest.raises(AmbiguousCamerasError, match=reason):
        split_directory(make_videos(*specs))


@pytest.mark.parametrize(
    ("specs", "offsets", "gaps"),
    [
        (["GX010001.MP4", "GX030001.MP4"], [0, 600], [(600, 600, True)]),
        ([("GX010001.MP4", 0), ("GX030001.MP4", 1200)], [0, 1200], [(600, 1200, True)]),
        (
            [("GX010001.MP4", 0), ("GX020001.MP4", 0), ("GX010002.MP4", 1230)],
            [0, 600, 1230],
            [(1200, 1230, False)],
        ),
        ([("C0001.MP4", 0), ("C0003.MP4", 602)], [0, 600], []),  # a photo took the number 2
    ],
)
def test_layout_has_gaps(specs, offsets, gaps):
    layout = compute_layout(make_videos(*specs))
    assert (layout.offsets, [gap[1:] for gap in layout.gaps]) == (offsets, gaps)
