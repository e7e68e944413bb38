"""The ``undersea`` command.

Each subcommand imports its implementation when it runs, so that ``--help`` imports no heavy module.
"""

from .parser import main

__all__ = ["main"]
