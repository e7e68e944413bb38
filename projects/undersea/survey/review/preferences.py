"""Remember a review's port and reviewer, outside the survey: a copy of it has another user."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import platformdirs

from ...fileio.atomic_write import write_text_atomically


def load_preferences(directory: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        return json.loads(_get_path(directory).read_bytes())
    return {}


def save_preferences(directory: Path, **values: Any) -> None:
    preferences = load_preferences(directory) | values
    with suppress(OSError), write_text_atomically(_get_path(directory)) as file:
        json.dump(preferences, file)


def _get_path(directory: Path) -> Path:
    name = hashlib.sha256(os.fsencode(directory.resolve())).hexdigest()[:32]
    return platformdirs.user_state_path("undersea", appauthor=False) / "reviews" / f"{name}.json"
