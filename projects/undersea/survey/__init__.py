"""Compute a survey's counts, cover, MaxN and overlays from photos and video.

``predict`` writes the model's output to a store, from which every other output is derived.
"""

from .api import SurveyResult, predict, report
from .options import Options
from .plan import Plan, plan_survey

__all__ = ["Options", "Plan", "SurveyResult", "plan_survey", "predict", "report"]
