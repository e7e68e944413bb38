"""Boxes, cropped masks, run-length encoding (RLE), polygons and matching."""

from .annotation_area import AnnotationArea
from .boxes import Box, Window, compute_box_ious, get_box_length
from .masks import RLE, LocalMask, compute_union_area, merge_masks, to_rle
from .matching import find_connected_components, match_greedily
from .polygons import Polygons

__all__ = [
    "RLE",
    "AnnotationArea",
    "Box",
    "LocalMask",
    "Polygons",
    "Window",
    "compute_box_ious",
    "compute_union_area",
    "find_connected_components",
    "get_box_length",
    "match_greedily",
    "merge_masks",
    "to_rle",
]
