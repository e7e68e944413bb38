"""The review suggests names from the features of the named tracks."""

import numpy as np
import pytest

from helpers.review_session import open_session, read_maxima
from helpers.synthetic_media import save_image
from undersea import report
from undersea.inference.backends.crop_embedder import CropEmbedder
from undersea.media.transforms import CROP_SIDE
from undersea.survey.review.grid import GridQuery


def embed_colour(crop):
    vector = crop[CROP_SIDE // 2, CROP_SIDE // 2] - np.array([255.0, 0, 0])
    return vector / np.linalg.norm(vector)


def test_suggestions_count_only_once_accepted_and_omit_unlike_animals(
    survey, tmp_path, monkeypatch
):
    monkeypatch.setattr("undersea.survey.review.embeddings.CropEmbedder", lambda: embed_colour)
    image = np.zeros((64, 200, 3), np.uint8)
    for index, colour in enumerate(
        [(255, 50, 0), (255, 0, 50), (255, 5, 50), (255, 50, 5), (200, 0, 0)]
    ):
        image[20 : 36 + index, 40 * index + 8 : 40 * index + 24] = colour
    directory = survey("out", save_image(tmp_path / "photos/a.png", image).parent)

    def list_tracks(**query):
        session.get_tracks(GridQuery(**query))
        session.grid.embeddings.wait_until_idle()
        return session.get_tracks(GridQuery(**query))["tracks"]

    with open_session(directory) as session:
        ids, keys = ([track[name] for track in list_tracks()] for name in ("id", "key"))
        assert [track["id"] for track in list_tracks(order="size")] == ids[::-1]
        similar = list_tracks(order="similarity", reference=ids[0])
        assert [track["id"] for track in similar[:2]] == [ids[0], ids[3]]

        session.apply_action("rename", targets=keys[:2], names=["eel", "ray"])
        tracks = list_tracks(order="suggestion")
        expected = [(ids[4], None), (ids[3], "eel"), (ids[2], "ray")]
        assert [(track["id"], track["suggestion"]) for track in tracks] == expected
        assert len(session.store.get_embeddings()) == 5
    assert read_maxima(report(directory).report.parent)["photos", "fish"] == (3, "no")


@pytest.mark.slow
def test_crop_embedder_matches_torch():
    from undersea import Predictor

    noise = np.random.default_rng(0).integers(
        255, size=(CROP_SIDE // 8,) * 2 + (3,), dtype=np.uint8
    )
    crop = noise.repeat(8, 0).repeat(8, 1)
    expected = Predictor(device="cpu", precision="float32").embed_crops([crop])[0].numpy()
    np.testing.assert_allclose(CropEmbedder("float32")(crop), expected, atol=1e-3)
