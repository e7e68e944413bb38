"""The base class of the evaluators, which matches a model's classes to a data set's by name."""

import logging
from collections.abc import Iterable, Sequence

from detectron2.evaluation import DatasetEvaluator

from ..data import class_names, load_dataset
from ..errors import InputError
from ..labels.class_names import match_classes
from ..labels.formats import suim

Scores = dict[str, dict[str, float]]  # by task, then by metric

logger = logging.getLogger(__name__)


class Evaluator(DatasetEvaluator):
    def __init__(self, dataset_name: str) -> None:
        self.dataset_name = dataset_name
        self.class_names = class_names(dataset_name)
        self.records = load_dataset(dataset_name)
        self.set_model_classes(self.class_names)
        self.reset()

    def set_model_classes(self, model_classes: Sequence[str]) -> None:
        """Set ``self.labels``, which maps each model label to a data set label or to None."""
        self.labels = match_classes(model_classes, self.class_names)
        if self.class_names == suim.CLASSES and all(label is None for label in self.labels):
            self.labels = match_classes(model_classes, list(suim.UIIS_NAMES.values()))
        unmatched = [
            name for label, name in enumerate(self.class_names) if label not in self.labels
        ]
        if unmatched == self.class_names:
            raise InputError(
                f"the model's classes {list(model_classes)} include none of "
                f"{self.dataset_name}'s {self.class_names}"
            )
        if unmatched:
            logger.warning("The model has no class for %s, which will score 0", unmatched)

    def map_class_scores(self, metric: str, values: Iterable[float]) -> dict[str, float]:
        """Return one value for each class under Detectron2's keys, such as ``AP-fish``."""
        keys = (f"{metric}-{name}" for name in self.class_names)
        return dict(zip(keys, values, strict=True))
