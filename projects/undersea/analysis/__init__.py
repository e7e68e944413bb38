"""The tables and figures of ``undersea analyze``, with one module for each subcommand.

Nothing is imported here, because ``scores`` needs neither torch nor Detectron2.
"""
