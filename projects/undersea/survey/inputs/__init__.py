"""Discover a survey's input files, name them, and track their paths on this computer."""

from .discovery import discover_files
from .paths import Locations, get_image_name, get_named_files
from .registration import compute_fingerprint, register_files

__all__ = [
    "Locations",
    "compute_fingerprint",
    "discover_files",
    "get_image_name",
    "get_named_files",
    "register_files",
]
