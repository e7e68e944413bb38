"""Decode the text files that editors and spreadsheet programs save."""

from pathlib import Path

import charset_normalizer

from ..errors import InputError

# In order of preference. Without this limit, short files are read in unrelated code pages.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def require_max_size(path: Path, max_bytes: int) -> None:
    """Raise ``InputError`` if ``path`` is too large to be read into memory."""
    if path.stat().st_size > max_bytes:
        raise InputError(f"{path} is larger than the limit of {max_bytes // 10**6:,} MB")


def read_text(path: Path) -> str:
    """Return the text of a UTF-8, UTF-16 or Windows-1252 file, without its byte-order mark."""
    # Plausibility scores mean little on a short file: they reject "12°S" in Windows-1252, and
    # misread it in UTF-8. So there is no threshold, and matches are ranked by `_ENCODINGS`.
    matches = charset_normalizer.from_bytes(
        path.read_bytes(),
        cp_isolation=_ENCODINGS,
        threshold=float("inf"),
        preemptive_behaviour=False,
    )
    if not matches:
        raise InputError(f"{path} is not UTF-8, UTF-16 or Windows-1252 text: save it as UTF-8")
    return str(min(matches, key=lambda match: _ENCODINGS.index(match.encoding)))


def read_lines(path: Path) -> list[str]:
    """Return the non-empty lines of a text file, stripped of surrounding whitespace."""
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]
