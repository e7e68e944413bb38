"""The selection of a validation split."""

from pathlib import Path

import numpy as np
import pytest

from undersea import InputError
from undersea.labels import LabelledData, select_validation_records


def select_validation(names, seed=0, label=lambda name: 0, image=str):
    records = [
        {
            "file_name": f"/data/{name}",
            "fingerprint": image(name),
            "annotations": [{"category_id": label(name)}] * (label(name) is not None),
        }
        for name in names
    ]
    selected, method = select_validation_records(
        LabelledData(Path("/data"), "", splits={"train": records}), seed
    )
    return [record["file_name"].removeprefix("/data/") for record in selected], method


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    "pattern",
    [
        "vid_{:06}_frame{:07}.jpg",
        "20190618_{}.mov_5fps_{:06}.jpg",
        "GX01000{}-{}.png",
        "dive {}/{:04}.jpg",
        "frames/bruv{}.mp4/{:06}.jpg",
        "site{}/IMG_{:04}.JPG",
        "cb0618{1:02}-dive{0}_frame{1}.jpg",
        "frame{1:04}_dive{0}.jpg",
        "dive{0}/20230501T1015{1:02}.123Z.png",
        "clip{0}_mp4-{1}_jpg.rf.{1:032x}.jpg",
    ],
)
def test_video_is_never_divided_between_splits(pattern, seed):
    lengths = np.random.default_rng(seed).integers(2, 15, 12)
    videos = [
        {pattern.format(video, frame) for frame in range(length)}
        for video, length in enumerate(lengths)
    ]
    names = sorted(set().union(*videos))
    selected = set(select_validation(names, seed)[0])
    assert all(video <= selected or not video & selected for video in videos)
    assert 0.1 < len(selected) / len(names) <= 0.3


@pytest.mark.parametrize("seed", range(10))
def test_classes_are_balanced(seed):
    names = [f"dive{video}_frame{frame}.jpg" for video in range(10, 20) for frame in range(5)]
    selected, _ = select_validation(names, seed, label=lambda name: int(name[5]) % 2)
    assert sorted(int(name[5]) % 2 for name in selected) == [0] * 5 + [1] * 5


@pytest.mark.parametrize("seed", range(10))
def test_empty_images_are_balanced(seed):
    names = [f"dive{video}_frame{frame}.jpg" for video in range(10, 20) for frame in range(5)]
    selected, _ = select_validation(names, seed, label=lambda name: [0, None][int(name[5]) % 2])
    assert sorted(int(name[5]) % 2 for name in selected) == [0] * 5 + [1] * 5


def test_seed_determines_selection():
    names = [f"L_{index}.jpg" for index in range(50)]
    assert select_validation(names, 1) == select_validation(names, 1) != select_validation(names, 2)
    assert len(select_validation(names)[0]) == 10


def test_two_videos_go_to_different_splits():
    selected, _ = select_validation(
        [f"{video}_frame{frame}.jpg" for video in "ab" for frame in range(10)]
    )
    assert (len(selected), len({name[0] for name in selected})) == (10, 1)


@pytest.mark.parametrize("lengths", [(500, 1), (300, 300, 300, 4)])
def test_tiny_video_is_not_selected_alone(lengths):
    names = [
        f"v{video}_frame{frame}.jpg"
        for video, length in enumerate(lengths)
        for frame in range(length)
    ]
    assert 0.1 < len(select_validation(names)[0]) / len(names) < 0.4


@pytest.mark.parametrize("pattern", ["frame_{0}_.jpg", "frame_{0}_16999{0}.jpg"])
def test_single_video_is_split_into_ranges_with_warning(pattern):
    selected, method = select_validation([pattern.format(frame) for frame in range(50)])
    assert np.diff([int(name.split("_")[1]) for name in selected]).tolist().count(1) >= 8
    assert "too high" in method


def test_directory_per_class_keeps_all_classes_in_training():
    names = [f"{kind}/{index}.jpg" for kind in "abc" for index in range(10)]
    training_names = set(names) - set(select_validation(names, label=lambda name: name[0])[0])
    assert {name[0] for name in training_names} == set("abc")
    assert 21 <= len(training_names) <= 27


@pytest.mark.parametrize("seed", range(5))
def test_duplicates_stay_in_same_split(seed):
    names = [f"{stem}_jpg.rf.{copy}.jpg" for stem in "abcdefghij" for copy in range(3)]
    assert len({name[0] for name in select_validation(names, seed)[0]}) == 2
    names = [f"{stem}{copy}.jpg" for stem in "abcdefghij" for copy in "xyz"]
    assert (
        len({name[0] for name in select_validation(names, seed, image=lambda name: name[0])[0]})
        == 2
    )


def test_single_image_raises():
    with pytest.raises(InputError, match="too few"):
        select_validation(["a.jpg"])
