"""Keep a survey's tables current during a review."""

import logging
import time
from pathlib import Path
from threading import Lock, Timer

from ...errors import InputError
from ..api import report

logger = logging.getLogger(__name__)

_MIN_IDLE_SECONDS = 5.0
_IDLE_RATIO = 5  # to the duration of the last export, so that a large one rarely slows the page


class TableUpdater:
    """Exports the survey whenever the reviewer pauses after a change."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.idle_seconds = directory, _MIN_IDLE_SECONDS
        self._timer: Timer | None = None
        self._export_lock = Lock()

    def schedule_export(self) -> None:
        self._cancel_timer()
        self._timer = Timer(self.idle_seconds, self._export_in_background)
        self._timer.daemon = True
        self._timer.start()

    def export_tables(self) -> list[str]:
        """Export now, and return the notes for the user."""
        with self._export_lock:
            start = time.monotonic()
            notes = report(self.directory).notes
            self.idle_seconds = max(_IDLE_RATIO * (time.monotonic() - start), _MIN_IDLE_SECONDS)
        return notes

    def close(self) -> None:
        """Cancel the next export, and wait for one that is running."""
        self._cancel_timer()
        with self._export_lock:
            pass

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _export_in_background(self) -> None:
        try:
            self.export_tables()
        except (InputError, OSError) as error:
            logger.warning("The tables are not up to date yet: %s", error)
