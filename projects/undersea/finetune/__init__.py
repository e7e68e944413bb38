"""Fine-tune and evaluate models on a user's labels."""

from .api import fine_tune
from .evaluation import evaluate

__all__ = ["evaluate", "fine_tune"]
