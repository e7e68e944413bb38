"""Deployments: the camera drops, dives and transects for which a study reports one result each."""

from .assignment import apply_sheet
from .deployment import Deployment, Segment, Span, build_deployments
from .sheet import read_sheet

__all__ = ["Deployment", "Segment", "Span", "apply_sheet", "build_deployments", "read_sheet"]
