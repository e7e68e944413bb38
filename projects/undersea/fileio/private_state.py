"""Keep local paths in the user's state directory, so that an output directory can be shared.

An output directory stores only the key of its record. The key is the hash of the record, so a copy
of the directory can change its own paths without affecting the original's.
"""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import platformdirs

from .atomic_write import write_text_atomically

PRIVATE_RECORD_KEY = "private_record"  # the name under which a JSON file stores a key


def save_private_record(record: dict[str, Any]) -> str:
    """Store ``record`` and return its key. With a read-only home directory, nothing is stored."""
    text = json.dumps(record, indent=1, sort_keys=True)
    key = hashlib.sha256(text.encode()).hexdigest()[:32]
    with suppress(OSError):
        if not (path := _get_record_path(key)).exists():
            with write_text_atomically(path) as file:
                file.write(text)
    return key


def load_private_record(key: object) -> dict[str, Any]:
    """Return the record of ``key``. It is empty for another user, or on another computer."""
    if isinstance(key, str) and key.isalnum():  # the key is read from a shared file
        with suppress(OSError, ValueError):
            return json.loads(_get_record_path(key).read_bytes())
    return {}


def _get_record_path(key: str) -> Path:
    return platformdirs.user_state_path("undersea", appauthor=False) / "paths" / f"{key}.json"
