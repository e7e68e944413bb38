"""Percent cover: the model's, and its correction by points that people labelled."""
