"""``undersea review``: a local web page for checking and correcting a survey."""

from .server import open_review_server
from .session import ReviewSession

__all__ = ["ReviewSession", "open_review_server"]
