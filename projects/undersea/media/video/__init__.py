"""Sampling video frames by timestamp, as a player would display them."""

from .reader import Sample, VideoReader, read_frame_times, read_timing

__all__ = ["Sample", "VideoReader", "read_frame_times", "read_timing"]
