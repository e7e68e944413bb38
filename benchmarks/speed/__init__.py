"""Time and peak memory of the models and their baselines: ``tools/benchmark.py``."""
