"""Match class names between data sets and models."""

import re
import unicodedata
from collections.abc import Sequence

DIVER_AND_ROBOT_CLASSES = {
    "diver",
    "divers",
    "humandivers",
    "robot",
    "robots",
}  # normalized, and not animals


def normalize_class_name(name: str) -> str:
    """Normalize a class name: drop its case and punctuation, except <>=+ as in "fish <10cm"."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"[^\w<>=+]|_", "", folded) or folded


def match_classes(names: Sequence[str], target_names: Sequence[str]) -> list[int | None]:
    """Return the index of each name in ``target_names``, by exact or else by normalized match."""
    by_name = {name: index for index, name in enumerate(target_names)}
    by_key = {
        normalize_class_name(name): index for name, index in by_name.items() if name not in names
    }
    return [by_name.get(name, by_key.get(normalize_class_name(name))) for name in names]
