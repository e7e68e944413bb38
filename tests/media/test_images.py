import struct
import zlib

import cv2
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, ImageOps

from helpers.synthetic_media import draw_school, save_image
from undersea import InputError
from undersea.media.exif import read_capture
from undersea.media.images import count_pages, read_image, read_oriented_size, read_page


@pytest.mark.parametrize(
    ("suffix", "mode"),
    [(".jpg", "RGB"), (".png", "RGB"), (".webp", "RGB"), (".tif", "RGB"), (".tif", "RGBA")],
)
@pytest.mark.parametrize("orientation", range(1, 9))
def test_read_image_applies_exif_orientation(suffix, mode, orientation, tmp_path):
    stored, exif = Image.fromarray(cv2.GaussianBlur(draw_school(3), (0, 0), 2)), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored.convert(mode).save(tmp_path / f"a{suffix}", exif=exif)
    stored.getexif().update(exif)
    expected = np.array(ImageOps.exif_transpose(stored))[..., ::-1]
    assert np.abs(read_image(tmp_path / f"a{suffix}") - expected.astype(int)).mean() < 1


@pytest.mark.parametrize(
    ("suffix", "mode"),
    [
        (".jpg", "CMYK"),
        (".tif", "CMYK"),
        (".jpg", "L"),
        (".png", "LA"),
        (".png", "P"),
        (".bmp", "RGB"),
        (".png", "RGBA"),
        (".tif", "RGBA"),
        (".webp", "RGBA"),
        (".tif", "I;16"),
        (".png", "I;16"),
    ],
)
def test_read_image_converts_colour_modes(suffix, mode, tmp_path):
    expected = Image.fromarray(np.tile(np.array([[51, 153, 204]], np.uint8), (16, 24, 1)))
    if mode[0] in "LI":
        expected = expected.convert("L").convert("RGB")
    image = (
        Image.fromarray(np.array(expected)[..., 0] * np.uint16(257))
        if mode == "I;16"
        else expected.convert(mode)
    )
    if "A" in mode:
        image.putalpha(128)
    image.save(tmp_path / f"a{suffix}")
    actual = read_image(tmp_path / f"a{suffix}")[..., ::-1]
    assert np.abs(actual - np.array(expected, int)).max() <= 3


@pytest.mark.parametrize("side", [23_000, 60_000])
def test_read_image_rejects_oversized_header(side, tmp_path):
    data = bytearray(save_image(tmp_path / "a.png", draw_school(0)).read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    (tmp_path / "a.png").write_bytes(data)
    with pytest.raises(InputError, match=r"a\.png has more than 500 megapixels"):
        read_image(tmp_path / "a.png")


@pytest.mark.parametrize(
    ("timestamp", "gps", "expected"),
    [
        (
            "2024:03:09 14:05:59",
            {1: "S", 2: (16, 30, 36), 3: "E", 4: (145, 45, 0)},
            ("2024-03-09T14:05:59", -16.51, 145.75),
        ),
        ("0000:00:00 00:00:00", {1: "N", 2: (0, 0, 0), 3: "E", 4: (0, 0, 0)}, (None,) * 3),
        ("", {2: (1, 2, 3)}, (None,) * 3),
    ],
)
def test_read_capture_parses_time_and_position(timestamp, gps, expected, tmp_path):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = timestamp
    exif.get_ifd(ExifTags.IFD.GPSInfo).update(gps)
    Image.fromarray(draw_school(1)).save(tmp_path / "a.jpg", exif=exif)
    assert read_capture(tmp_path / "a.jpg") == expected


@pytest.mark.parametrize("exif", [b"Exif\0\0garbage!garbage", b"Exif\0\0II*"])
@pytest.mark.parametrize("suffix", [".png", ".webp"])
def test_malformed_exif_gives_image_without_capture(exif, suffix, tmp_path):
    Image.fromarray(draw_school(1)).save(tmp_path / f"a{suffix}", exif=exif)
    assert read_image(tmp_path / f"a{suffix}").shape == (64, 160, 3)
    assert read_capture(tmp_path / f"a{suffix}") == (None,) * 3


@pytest.mark.parametrize("suffix", [".tif", ".png"])
@pytest.mark.parametrize("bits", [10, 12, 14, 16])
def test_read_image_scales_bit_depth(bits, suffix, tmp_path):
    expected = np.random.randint(256, size=(8, 8, 3), dtype=np.uint8)
    path = save_image(tmp_path / f"a{suffix}", expected.astype(np.uint16) << (bits - 8))
    assert (read_image(path) == expected).all()


@pytest.mark.parametrize("white", [1, 255, 65535])
def test_read_image_scales_floats(white, tmp_path):
    expected = np.random.randint(256, size=(8, 8, 3), dtype=np.uint8)
    tifffile.imwrite(
        tmp_path / "a.tif", expected[..., ::-1] * np.float32(white / 255), photometric="rgb"
    )
    assert np.abs(read_image(tmp_path / "a.tif") - expected.astype(int)).max() <= 1
    assert read_oriented_size(tmp_path / "a.tif") == (8, 8)


def test_tiff_pages_exclude_overviews(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        for count in (1, 2, 3):
            file.write(draw_school(count)[..., ::-1])
            file.write(draw_school(count)[::2, ::2], subfiletype=tifffile.FILETYPE.REDUCEDIMAGE)
    assert count_pages(tmp_path / "a.tif") == 3
    assert all(
        (read_page(tmp_path / "a.tif", n).image == draw_school(n + 1)).all() for n in range(3)
    )


@pytest.mark.parametrize("suffix", [".png", ".tif", ".webp"])
def test_read_page_returns_opacity_mask(suffix, tmp_path):
    image = np.full((8, 16, 4), 255, np.uint8)
    image[:, 12:, 3] = 0
    Image.fromarray(image).save(tmp_path / f"a{suffix}", lossless=True)
    assert (read_page(tmp_path / f"a{suffix}").opaque == (image[..., 3] > 0)).all()


@pytest.mark.parametrize("progressive", [False, True])
def test_read_image_rejects_jpeg_only_if_pixels_are_missing(progressive, tmp_path):
    path = tmp_path / "a.jpg"
    noise = np.random.randint(256, size=(160, 160, 3), dtype=np.uint8)
    Image.fromarray(noise).save(path, progressive=progressive)
    data, expected = path.read_bytes(), cv2.imread(str(path))
    for harmless in (data[:-2], data + b"trailer", data[:20] + b"\0\0" + data[20:]):
        path.write_bytes(harmless)
        assert (read_image(path) == expected).all()
    for damaged in (data[:9000], data[:5000] + bytes(4096) + data[9096:]):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=r"a\.jpg is damaged"):
            read_image(path)


@pytest.mark.parametrize("fraction", [0, 0.05, 0.8])
def test_read_image_names_truncated_file(fraction, tmp_path):
    encoded = cv2.imencode(".jpg", np.random.randint(256, size=(300, 400, 3), dtype=np.uint8))[1]
    encoded[: int(fraction * len(encoded))].tofile(tmp_path / "truncated.jpg")
    with pytest.raises(InputError, match=r"truncated\.jpg"):
        read_image(tmp_path / "truncated.jpg")


@pytest.mark.parametrize("variant", ["rgb", "alpha", "16-bit", "rotated"])
def test_read_image_decodes_png_variants_exactly(variant, tmp_path):
    image = np.random.randint(256, size=(30, 40, 3), dtype=np.uint8)
    path, rgb = tmp_path / "plongée.PNG", Image.fromarray(image[..., ::-1])
    if variant == "16-bit":
        save_image(path, image.astype(np.uint16) * 257)
    elif variant == "rotated":
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = 6
        rgb.rotate(90, expand=True).save(path, exif=exif)
        assert (read_image(path, size=(40, 30)) == np.rot90(image)).all()
    else:
        rgb.convert("RGBA" if variant == "alpha" else "RGB").save(path)
    assert (read_image(path) == image).all()


def test_read_image_detects_truncation_after_extraneous_bytes(tmp_path):
    noise = np.random.default_rng(0).integers(0, 255, (200, 300, 3), np.uint8)
    data = cv2.imencode(".jpg", noise)[1].tobytes().replace(b"\xff\xdb", b"\0\0\xff\xdb", 1)
    (path := tmp_path / "a.jpg").write_bytes(data)
    assert read_image(path).shape == noise.shape
    path.write_bytes(data[: len(data) // 2])
    with pytest.raises(InputError, match="damaged or truncated"):
        read_image(path)


@pytest.mark.parametrize(("white", "no_data"), [(np.float32(1), 3.4e38), (np.uint16(4095), 65535)])
def test_read_image_excludes_no_data_values_from_scaling(white, no_data, tmp_path):
    mosaic = np.full((8, 8, 3), white)
    mosaic[0] = no_data
    cv2.imwrite(str(tmp_path / "a.tif"), mosaic, [cv2.IMWRITE_TIFF_COMPRESSION, 1])
    assert (read_image(tmp_path / "a.tif")[1:] == 255).all()


def test_header_above_pillow_limit_opens(tmp_path):
    data = bytearray(save_image(tmp_path / "a.jpg", draw_school(0)).read_bytes())
    size_offset = data.index(b"\xff\xc0") + 5
    data[size_offset : size_offset + 4] = struct.pack(">HH", 13_000, 14_000)
    (tmp_path / "a.jpg").write_bytes(data)
    limit = Image.MAX_IMAGE_PIXELS
    assert read_oriented_size(tmp_path / "a.jpg") == (13_000, 14_000)
    assert limit == Image.MAX_IMAGE_PIXELS
