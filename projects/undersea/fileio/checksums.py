"""Compute and verify the SHA-256 checksums of files and model weights."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ..errors import InputError

# Placeholder for the checksum that an ONNX file embeds. The SHA-256 is computed with the
# placeholder in the file, and then replaces it.
CHECKSUM_PLACEHOLDER = "sha256" + "0" * 58


def compute_file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_file_hash(path: Path) -> str:
    """Return the first 12 hexadecimal digits of a file's SHA-256."""
    return compute_file_sha256(path)[:12]


def compute_array_checksum(arrays: Mapping[str, np.ndarray]) -> str:
    """Return the SHA-256 of the arrays' bytes, in the order of their names."""
    hasher = hashlib.sha256()
    for key in sorted(arrays):
        hasher.update(arrays[key].data)
    return hasher.hexdigest()


def embed_checksum(data: bytes) -> bytes:
    """Return ``data`` with its checksum substituted for the placeholder."""
    return data.replace(CHECKSUM_PLACEHOLDER.encode(), hashlib.sha256(data).hexdigest().encode())


def verify_embedded_checksum(data: bytes, expected: str, path: Path) -> None:
    """Raise ``InputError`` unless ``data`` matches the ``expected`` checksum that it embeds."""
    original = data.replace(expected.encode(), CHECKSUM_PLACEHOLDER.encode())
    verify_checksum(hashlib.sha256(original).hexdigest(), expected, path)


def verify_checksum(actual: str, expected: str, path: Path) -> None:
    if actual != expected:
        raise InputError(f"{path} is damaged: it does not match its checksum. Copy it again")
