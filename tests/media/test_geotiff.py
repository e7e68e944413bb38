"""Georeferences and no-data pixels of TIFF files."""

import numpy as np
import pytest
import tifffile

from undersea.media.geotiff import Georeference, write_class_geotiff
from undersea.media.images import read_georeference, read_page


def make_keys(values):
    entries = (number for key, value in values.items() for number in (key, 0, 1, value))
    return [1, 1, 0, len(values), *entries]


@pytest.mark.parametrize(
    ("keys", "northing", "expected"),
    [
        ({1024: 1, 3072: 32706}, 8e6, (1, 1)),
        ({1024: 1, 3072: 2236, 3076: 9002}, 5e5, (0.3048, 0.3048)),
        ({1024: 2}, 60, (55_800, 111_412)),  # the length of a degree on WGS 84
        ({1024: 1, 3072: 3857, 3076: 9001}, 8_399_738, (0.50126, 0.50042)),  # at 60° N
        ({}, 0, None),
    ],
)
def test_pixel_size_is_in_metres_on_the_ground(keys, northing, expected):
    position = Georeference([1, 0, 0, 0, -1, northing], make_keys(keys), [], "")
    assert position.compute_pixel_size() == (expected and pytest.approx(expected, rel=1e-4))


@pytest.mark.parametrize("transform", [[2, 0, 100, 0, -2, 500], [2, 1, 100, 1, -2, 500]])
def test_tags_that_refer_to_pixel_centres_round_trip(transform, tmp_path):
    position = Georeference(transform, make_keys({1024: 1, 1025: 2}), [], "")
    write_class_geotiff(path := tmp_path / "a.tif", np.zeros((4, 4), np.uint8), {}, 255, position)
    assert read_georeference(path) == position
    with tifffile.TiffFile(path) as file:
        tiepoint = file.geotiff_metadata.get("ModelTiepoint")
    assert tiepoint == (None if transform[1] else [0, 0, 0, 101, 499, 0])


@pytest.mark.parametrize(("dtype", "no_data"), [("u1", 0), ("u2", 65535), ("f4", np.nan)])
def test_pixel_has_no_data_only_if_every_band_says_so(dtype, no_data, tmp_path):
    image = np.ones((2, 3, 3), dtype)
    image[0, 0] = image[1, 1, 2] = no_data
    tags = [(42113, "s", 0, str(no_data))]
    tifffile.imwrite(tmp_path / "a.tif", image, photometric="rgb", extratags=tags)
    assert np.argwhere(~read_page(tmp_path / "a.tif").opaque).tolist() == [[0, 0]]
