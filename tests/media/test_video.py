import itertools
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest

from helpers.synthetic_media import (
    draw_indexed_frame,
    draw_school,
    encode_video,
    read_frame_index,
    write_video,
    zero_out,
)
from undersea import InputError
from undersea.media.video import VideoReader

FRAMES = [draw_indexed_frame(index) for index in range(500)]
FORMATS = {
    "a.mp4": ("h264", {}),
    "a.mov": ("hevc", {"x265-params": "log-level=none", "preset": "ultrafast"}),
    "a.mkv": ("h264", {}),
    "a.mts": ("h264", {}),
    "a.ts": ("mpeg2video", {"bf": "2"}),
    "a.mpg": ("mpeg2video", {"bf": "2"}),
    "a.wmv": ("wmv2", {}),
    "a.avi": ("mpeg4", {}),
    "b_frames.avi": ("mpeg4", {"bf": "2"}),
    "h264.avi": ("h264", {}),
    "a.flv": ("flv", {}),
}


def read_samples(path, fps=2, first=0):
    """Yield each sample's image, or None, and then raise if the video is truncated."""
    with VideoReader(path, fps) as reader:
        for sample_index in itertools.count(first):
            try:
                sample = reader.read(sample_index)
            except EOFError:
                reader.check_ending()
                return
            yield sample and sample.image


def read_indices(path, first=0):
    return [
        None if image is None else read_frame_index(image)
        for image in read_samples(path, first=first)
    ]


@pytest.fixture(scope="module")
def encoded(tmp_path_factory):
    directory = tmp_path_factory.mktemp("videos")
    return {
        name: encode_video(directory / name, FRAMES, codec, **options).read_bytes()
        for name, (codec, options) in FORMATS.items()
    }


@pytest.fixture(params=FORMATS)
def video(request, encoded, tmp_path):
    (path := tmp_path / request.param).write_bytes(encoded[request.param])
    return path


def test_reader_supports_random_access(video):
    assert read_indices(video) == [int(12.5 * n) for n in range(40)]
    with VideoReader(video, 2) as reader:
        for sample_index in (30, 3, 4, 39, 0, 17):
            image, index = reader.read(sample_index)
            assert read_frame_index(image) == index == int(12.5 * sample_index)


@pytest.mark.parametrize("gap", [(0.4, 0.6), (0.15, 0.75)])
def test_reader_skips_only_damaged_interval(video, gap):
    actual = read_indices(zero_out(video, *gap))
    missing = [n for n, index in enumerate(actual) if index is None]
    assert len(actual) == 40
    assert all(index == int(12.5 * n) for n, index in enumerate(actual) if n not in missing)
    assert len(missing) == pytest.approx(40 * (gap[1] - gap[0]), abs=5)
    for first in (
        missing[0] - 1,
        missing[len(missing) // 2],
        missing[-1] + 2,
    ):  # as a resumed run does
        assert read_indices(video, first) == actual[first:]


def test_damage_does_not_freeze_frames_or_shift_times(video):
    original = video.read_bytes()
    for start, length in np.random.default_rng(0).uniform((0.1, 0.02), (0.6, 0.25), (6, 2)):
        video.write_bytes(original)
        actual = read_indices(zero_out(video, start, start + length))
        lags = [int(12.5 * n) - index for n, index in enumerate(actual) if index is not None]
        # A gap of under a second may be undetected.
        assert np.count_nonzero(lags) <= 2, (start, length)
        assert np.abs(lags).max() <= 25, (start, length)


def test_raw_dv_ends_at_damage(tmp_path):
    """FFmpeg parses zeros as smaller frames, and never resynchronizes."""
    frames, actual = [cv2.resize(frame, (720, 576)) for frame in FRAMES[:50]], []
    with pytest.raises(InputError, match=r"is truncated at 0\.8 s"):
        actual.extend(
            read_samples(zero_out(encode_video(tmp_path / "a.dv", frames, "dvvideo"), 0.4, 0.7))
        )
    assert len(actual) == 2


def test_reader_reports_truncation(video):
    video.write_bytes(video.read_bytes()[: video.stat().st_size // 2 + 101])
    actual = []
    with pytest.raises(InputError, match="is truncated"):
        actual.extend(read_samples(video))
    assert len(actual) > 15


def test_reader_reports_missing_frames_without_timestamps(tmp_path):
    path = encode_video(tmp_path / "a.h264", FRAMES)
    assert read_indices(path, first=30) == [int(12.5 * n) for n in range(30, 40)]
    with pytest.raises(InputError, match="has missing frames"):
        read_indices(zero_out(path, 0.4, 0.6))


@pytest.mark.parametrize("name", ["a.mp4", "a.mts"])
def test_reader_seeks_without_decoding_start(name, encoded, tmp_path, monkeypatch):
    (tmp_path / name).write_bytes(encoded[name])
    decoded, decode = [], VideoReader._decode

    def count_frames(*arguments):
        return (decoded.append(1) or frame for frame in decode(*arguments))

    monkeypatch.setattr(VideoReader, "_decode", count_frames)
    assert read_indices(tmp_path / name, first=38) == [475, 487]
    assert len(decoded) < 75


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".mts"])
@pytest.mark.parametrize("seed", range(4))
def test_sample_is_displayed_frame_at_variable_frame_rate(suffix, seed, tmp_path):
    times = np.cumsum([0, *np.random.default_rng(seed).choice([20, 40, 100, 700], 29)])
    path = write_video(tmp_path / f"a{suffix}", FRAMES[:30], times.tolist())
    fps = [5, 2.5, 30, 1][seed]
    count = int(times[-1] * fps / 1000)
    expected = np.searchsorted(times, 1000 * np.arange(count) / fps + 1, "right") - 1
    for first in (0, count // 2):
        actual = itertools.islice(read_samples(path, fps, first), count - first)
        assert [read_frame_index(image) for image in actual] == expected[first:].tolist()


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_long_frame_duration_is_not_damage(suffix, tmp_path):
    times = [*range(0, 2000, 100), *range(5000, 6000, 100)]
    actual = read_indices(write_video(tmp_path / f"a{suffix}", FRAMES[:30], times))
    assert actual == [0, 5, 10, 15, *[19] * 6, 20, 25]


@pytest.mark.parametrize("restart", [0, 600_000])
def test_concatenated_recordings_are_read_in_sequence(restart, tmp_path):
    clips = [
        write_video(tmp_path / f"{n}.ts", FRAMES[n : n + 30], range(start, start + 3000, 100))
        for n, start in ((0, 0), (30, restart))
    ]
    (tmp_path / "a.ts").write_bytes(b"".join(clip.read_bytes() for clip in clips))
    assert read_indices(tmp_path / "a.ts") == list(range(0, 60, 5))


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("quarter_rotations", range(4))
def test_reader_applies_display_matrix(quarter_rotations, mirrored, tmp_path):
    def prepare(stream):
        stream.set_display_rotation(90 * quarter_rotations, hflip=mirrored)

    (image,) = read_samples(encode_video(tmp_path / "a.mp4", [draw_school(3)] * 2, prepare=prepare))
    expected = np.rot90(draw_school(3), quarter_rotations)[:, :: -1 if mirrored else 1]
    assert np.abs(image - expected.astype(int)).mean() < 1


def test_reader_applies_pixel_aspect_ratio(tmp_path):
    def prepare(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)

    squeezed = cv2.resize(draw_school(3), (120, 64))
    (image,) = read_samples(encode_video(tmp_path / "a.mp4", [squeezed] * 2, prepare=prepare))
    assert np.abs(image - draw_school(3).astype(int)).mean() < 2


def test_reader_deinterlaces_to_first_field(tmp_path):
    first, combed = np.zeros((2, 64, 160, 3), np.uint8)
    first[16:48, 20:40] = combed[16:48:2, 20:40] = combed[17:48:2, 100:120] = 255
    path = encode_video(tmp_path / "a.mts", [combed] * 4, flags="+ildct+ilme", crf="5")
    (image,) = read_samples(path)
    assert np.abs(image - first.astype(int)).mean() < 2


@pytest.mark.parametrize(
    # ITU-R BT.2408 gives the levels of an 18% grey card and of white.
    ("transfer", "grey", "white"),
    [(18, 0.38, 0.75), (16, 0.38, 0.58)],
    ids=["HLG", "PQ"],
)
def test_reader_converts_hdr_to_sdr(transfer, grey, white, tmp_path):
    def prepare(stream):
        stream.codec_context.color_trc = transfer

    levels = np.repeat(np.uint8([0, 255 * grey, 255 * white]), 32)
    image = np.tile(levels[None, :, None], (32, 1, 3))
    (actual,) = read_samples(encode_video(tmp_path / "a.mkv", [image] * 2, prepare=prepare))
    assert actual[16, 16::32, 1] == pytest.approx([0, 255 * (26 / 203) ** (1 / 2.4), 250], abs=6)


@pytest.mark.slow
def test_reader_matches_full_decode_of_real_clip(shared):
    path = shared / "data/video/fish.mp4"
    with av.open(str(path)) as container:
        frame_rate = float(container.streams.video[0].average_rate)
        frames = [frame.to_ndarray(format="bgr24")[::9, ::9] for frame in container.decode(video=0)]
    images = list(read_samples(path, fps=5))
    assert len(images) == 112  # 668 frames at 29.92 per second
    for index, image in enumerate(images):
        assert (image[::9, ::9] == frames[int((index / 5 + 1e-3) * frame_rate)]).all()
