"""Decoding, resizing, comparing and drawing on images and video."""
