"""A synthetic video to review, and helpers for review sessions."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

import cv2
import numpy as np

from helpers.synthetic_media import read_csv_rows
from undersea.survey.review import ReviewSession
from undersea.survey.store import open_store


def draw_review_frame(second):
    """Draw two fish, a fin in seconds 2 and 3, a low-score fish, and an undetected fish."""
    image = np.zeros((180, 320, 3), np.uint8)
    image[20:40, 20 + 4 * second :][:, :36, 0] = image[70:90, 200 - 4 * second :][:, :36, 0] = 255
    image[130:150, 40:76, 0] = 255 * (second in (2, 3))
    image[130:150, 140:176, 0] = 75
    cv2.ellipse(image, (250 + 3 * second, 140), (18, 9), 0, 0, 360, (50, 50, 50), cv2.FILLED)
    return image


@contextmanager
def open_session(directory) -> Iterator[ReviewSession]:
    with open_store(directory) as store, closing(ReviewSession(store, "Ana")) as session:
        yield session


def confirm_frame(session: ReviewSession, deployment_index, row, reviewer=""):
    return confirm_displayed(session, session.get_frame(deployment_index, row), reviewer)


def confirm_displayed(session: ReviewSession, frame, reviewer=""):
    targets = [animal["key"] for animal in frame["animals"] if animal["counts"]]
    return session.apply_action("confirm", reviewer, frame=frame["key"], targets=targets)


def read_maxima(directory):
    """Return each nonzero MaxN and its confirmation status, by deployment and class."""
    return {
        (row["deployment"], row["class"]): (int(row["maxn"]), row["confirmed"])
        for row in read_csv_rows(directory / "maxn.csv")
        if row["maxn"] != "0"
    }
