"""Accuracy on real data sets: ``tools/score_field.py`` and ``tools/compare_miou.py``."""
