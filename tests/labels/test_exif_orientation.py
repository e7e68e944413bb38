"""Labels align with their objects, however a tool has handled a photo's EXIF orientation."""

import numpy as np
import pytest
from PIL import Image, ImageOps

from helpers.label_writers import write_json
from undersea.labels import read_labels
from undersea.labels.label_maps import read_label_map
from undersea.media.images import read_image


def save_with_orientation(path, pixels, orientation):
    """Save ``pixels`` with an EXIF ``orientation``, and return the upright image."""
    exif = Image.Exif()
    exif[0x0112] = orientation
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(pixels).save(path, exif=exif)
    return np.array(ImageOps.exif_transpose(Image.open(path)))


def draw_patch(height, width):
    pixels = np.zeros((height, width), np.uint8)
    pixels[3:12, 6:24] = 255
    return pixels


@pytest.mark.parametrize("orientation", range(1, 9))
def test_coralnet_points_refer_to_stored_pixels(orientation, tmp_path):
    stored = np.arange(12, dtype=np.uint8).reshape(3, 4)
    upright = save_with_orientation(tmp_path / "a.png", stored, orientation)
    rows = (f"a.png,{y},{x},kind {value:02}" for (y, x), value in np.ndenumerate(stored))
    (tmp_path / "a.csv").write_text("\n".join(["Name,Row,Column,Label", *rows]))
    assert (read_label_map(read_labels(tmp_path).splits["train"][0]) == upright).all()


@pytest.mark.parametrize("is_upright", [True, False])
@pytest.mark.parametrize(("orientation", "width"), [(3, 40), (2, 40), (6, 30), (6, 40)])
def test_mask_aligns_in_either_orientation(orientation, width, is_upright, tmp_path):
    upright = save_with_orientation(tmp_path / "images/a.png", draw_patch(30, width), orientation)
    save_with_orientation(
        tmp_path / "masks/a.png", upright if is_upright else draw_patch(30, width), 1
    )
    (record,) = read_labels(tmp_path).splits["train"]
    image = read_image(record["file_name"], (record["height"], record["width"]))
    assert (255 * read_label_map(record) == image[..., 0]).all()


def test_mask_with_ambiguous_orientation_is_reported(tmp_path):
    save_with_orientation(tmp_path / "images/a.png", np.zeros((30, 40), np.uint8), 3)
    save_with_orientation(tmp_path / "masks/a.png", draw_patch(30, 40), 1)
    assert "fits both orientations" in str(*read_labels(tmp_path).problems)


def test_label_studio_coordinates_are_rescaled_to_upright_size(tmp_path):
    upright = save_with_orientation(tmp_path / "a.png", draw_patch(30, 40), 6)
    rows, columns = upright.nonzero()
    x1, x2, y1, y2 = columns.min(), columns.max() + 1, rows.min(), rows.max() + 1
    polygon = np.array([[x1, y1], [x2, y1], [x2, y2], [x1, y2]]) / (30, 40) * (40, 30)
    coco = {
        "info": {"contributor": "Label Studio"},
        "images": [{"id": 0, "file_name": "a.png", "height": 30, "width": 40}],
        "categories": [{"id": 0, "name": "fish"}],
        "annotations": [{"image_id": 0, "category_id": 0, "segmentation": [[*polygon.flat]]}],
    }
    (record,) = read_labels(write_json(tmp_path / "result.json", coco)).splits["train"]
    assert (255 * (1 - read_label_map(record | {"background": 1})) == upright).all()
