"""Small photos and videos whose content is known."""

import csv
from fractions import Fraction

import av
import cv2
import numpy as np


def draw_school(count, size=(64, 160)):
    """Return an image of ``count`` blue squares of 8×8 pixels in a row."""
    image = np.zeros((*size, 3), np.uint8)
    for index in range(count):
        image[8:16, 16 * index + 4 : 16 * index + 12, 0] = 255
    return image


def save_image(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imencode(path.suffix.lower(), image)[1].tofile(path)
    return path


def write_video(path, images, milliseconds, rotation=0, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(
            "h264", 10, {"g": "4", "crf": "5"}, time_base=Fraction(1, 1000)
        )
        stream.codec_context.height, stream.codec_context.width = images[0].shape[:2]
        stream.codec_context.time_base = Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(rotation)
        for image, time in zip(images, milliseconds, strict=True):
            frame = av.VideoFrame.from_ndarray(image, "bgr24")
            frame.pts, frame.time_base = time, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def draw_indexed_frame(index):
    """Return a frame of a moving texture, with ``index`` in binary along the top."""
    texture = np.random.default_rng(0).integers(255, size=(12, 20, 3), dtype=np.uint8)
    image = np.roll(cv2.resize(texture, (160, 96)), 2 * index, axis=1)
    image[:16] = np.repeat([255 * (index >> bit & 1) for bit in range(10)], 16)[:, None]
    return image


def read_frame_index(image):
    return sum(int(image[8, 16 * bit + 8, 1] > 127) << bit for bit in range(10))


def encode_video(path, images, codec="h264", rate=25, format=None, prepare=None, **options):
    """Write a video at a constant rate, with a key frame every second."""
    path.parent.mkdir(parents=True, exist_ok=True)
    flags = {"movflags": "faststart"} if path.suffix in (".mp4", ".mov") else {}
    with av.open(str(path), "w", format, options=flags) as container:
        stream = container.add_stream(codec, rate, {"g": str(rate), **options})
        stream.codec_context.height, stream.codec_context.width = images[0].shape[:2]
        stream.codec_context.bit_rate = 250_000
        if prepare:
            prepare(stream)
        for index, image in enumerate(images):
            frame = av.VideoFrame.from_ndarray(image, "bgr24")
            frame.pts = index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def zero_out(path, start, end):
    """Overwrite a file with zeros from the fraction ``start`` to ``end``, like a failed copy."""
    data = bytearray(path.read_bytes())
    first, last = int(start * len(data)), int(end * len(data))
    data[first:last] = bytes(last - first)
    path.write_bytes(data)
    return path


def read_csv_cells(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def read_csv_rows(path):
    header, *body = read_csv_cells(path)
    return [dict(zip(header, row, strict=True)) for row in body]


def read_output_files(directory, pattern="[!.]*"):
    """Return the bytes of a survey's outputs, by relative path."""
    paths = (path for path in directory.rglob(pattern) if path.suffix != ".sqlite")
    return {
        path.relative_to(directory).as_posix(): path.read_bytes()
        for path in paths
        if path.is_file()
    }
