"""Parse the requests of the review page's API, and build the URLs of its images."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlencode

from ...errors import InputError
from ...geometry import Box
from ..store import File

Json = dict[str, Any]


class RequestError(InputError):
    """A request is malformed, or refers to something that is not in the survey."""


@contextmanager
def translate_parse_errors() -> Iterator[None]:
    """Raise ``RequestError`` for a bad value. Wrap only parsing, or a bug would be hidden."""
    try:
        yield
    except (LookupError, OverflowError, TypeError, ValueError) as error:
        raise RequestError(f"invalid request for this survey ({error}): reload the page") from error


def parse_finite(value: str | float) -> float:
    if not math.isfinite(number := float(value)):
        raise ValueError(f"{value} is not finite")
    return number


def parse_box(values: Sequence[str | float]) -> Box:
    x1, y1, x2, y2 = map(parse_finite, values)
    return x1, y1, x2, y2


def make_image_url(path: str, file: File, frame_index: float, **query: object) -> str:
    """Return a URL that includes the file's fingerprint, so that the browser may cache it."""
    query |= {"file": file.id, "frame": frame_index, "content": file.content_key}
    return f"{path}?{urlencode(query)}"


def make_thumbnail_url(file: File, frame_index: float, box: Box, animal_id: int = 0) -> str:
    return make_image_url("thumbnail", file, frame_index, box=",".join(map(str, box)), id=animal_id)
