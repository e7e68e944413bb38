"""Training samples made from a mixture's records: crops, mosaics and pasted schools."""

from .distractors import DrawDebris, DrawEquipment, DrawInvertebrates
from .mapper import SceneMapper
from .schools import PasteSchool

__all__ = ["DrawDebris", "DrawEquipment", "DrawInvertebrates", "PasteSchool", "SceneMapper"]
