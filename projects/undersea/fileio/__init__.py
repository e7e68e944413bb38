"""Paths, directories, atomic writes, checksums, text and tables."""
