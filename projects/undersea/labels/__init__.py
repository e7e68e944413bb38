"""Read, validate and split the labels that annotation tools export."""

from .check_report import summarize_labels
from .dataset import LabelledData, LabelProblem, LabelType
from .loading import convert_to_semantic, read_labels
from .splitting import select_validation_records, split_validation_set

__all__ = [
    "LabelProblem",
    "LabelType",
    "LabelledData",
    "convert_to_semantic",
    "read_labels",
    "select_validation_records",
    "split_validation_set",
    "summarize_labels",
]
