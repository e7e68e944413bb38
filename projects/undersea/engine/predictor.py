"""Run a model on one image at a time."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from detectron2.data import Metadata
from detectron2.engine import DefaultPredictor
from detectron2.structures import Instances

from ..checkpoint import load_model
from ..config.loading import ConfigSource
from ..data.mappers import InferenceMapper, to_tensor
from ..errors import InputError
from ..geometry.duplicates import DuplicateFilter
from ..labels.class_names import match_classes
from ..media.transforms import crop_square
from ..model_zoo.metadata import deserialize_sizing, serialize_sizing
from ..modeling import JointRCNN
from ..modeling.introspection import (
    get_output_types,
    is_semantic,
    limit_detections,
    predict_compact,
)
from ..modeling.masks import remove_duplicate_instances
from ..modeling.rcnn import ensure_pasted_masks
from ..score_scale import shift_thresholds
from ..speed import prepare_for_inference
from .environment import autocast, choose_device, choose_precision

_CROP_BATCH_SIZE = 8


class Predictor(DefaultPredictor):
    """A ``DefaultPredictor`` for model files and lazy configs.

    Example::

        predictor = Predictor()
        instances = predictor(cv2.imread("dive.jpg"))["instances"]

    Args:
        weights: a model file, or another checkpoint together with its ``config``. By default,
            the bundled model.
        config: a config's short name or path.
        min_size, max_size: the image is scaled to this short side, or less to fit this long
            side. Here and below, ``None`` means the model's setting. A ``min_size`` alone
            removes the model's limit on the long side.
        score_threshold: detections that score no higher are dropped. For the bundled model and
            fine-tuned ones, 0.5 counts best.
        max_detections: the maximum number of detections in an image.
        remove_duplicates: keep one detection of each object, by their masks, as a survey does.
            By default this is on for the bundled model and fine-tuned ones, and off for others.
        device: by default a GPU if there is one.
        precision: "float32", "bfloat16", "float16", or "auto" for the fastest on this hardware.
        cuda_graphs: on a GPU, replay the model as a CUDA graph for image sizes that recur.
        compile: also run ``torch.compile`` for each such size, which can take minutes.

    Attributes:
        metadata: the class names by label, as ``thing_classes`` for the instances and as
            ``stuff_classes`` for the class map, and their ``class_ids`` in the training data.
            A fine-tuned model also has ``count_thresholds``, which are 0.5, and any stricter
            ``maxn_thresholds``.
        fish_label: the label of the class "fish", if the model has it.
    """

    def __init__(
        self,
        weights: str | Path | None = None,
        config: ConfigSource | None = None,
        *,
        min_size: int | None = None,
        max_size: int | None = None,
        score_threshold: float | None = None,
        max_detections: int | None = None,
        remove_duplicates: bool | None = None,
        device: str | torch.device | None = None,
        precision: str = "auto",
        cuda_graphs: bool = True,
        compile: bool = False,
    ) -> None:
        # The base class's constructor accepts only yacs configs, so it is not called.
        if not 0 <= (score_threshold or 0) <= 1:
            raise InputError(f"score_threshold must be from 0 to 1, got {score_threshold}")
        if max_detections is not None and max_detections < 1:
            raise InputError(f"max_detections must be >= 1, got {max_detections}")
        self.device = choose_device(device)
        self.precision = choose_precision(precision, self.device)

        model, info = load_model(weights, config)
        self.info = info
        limit_detections(model, score_threshold, max_detections)
        self.model = prepare_for_inference(model.to(self.device), cuda_graphs, compile)
        sizing = deserialize_sizing(info.preprocessing).override_sizes(min_size, max_size)
        self.input_format = info.architecture.get("input_format") or "RGB"
        self.mapper = InferenceMapper(**serialize_sizing(sizing), image_format=self.input_format)
        self.metadata = Metadata(
            thing_classes=info.classes if info.species else info.class_names,
            stuff_classes=[*info.class_names, *get_output_types(model).other_classes],
            class_ids=info.class_ids,
            **shift_thresholds(info.count_thresholds, info.maxn_thresholds),
        )
        (self.fish_label,) = match_classes(["fish"], info.class_names)

        if remove_duplicates is None:
            is_fine_tuned = bool(info.count_thresholds)
            remove_duplicates = is_fine_tuned or isinstance(model, JointRCNN)
        self._duplicate_filter = None
        if remove_duplicates and info.object_classes:
            self._duplicate_filter = DuplicateFilter(info.has_masks, info.cover_classes)

    def __call__(self, original_image: np.ndarray) -> dict[str, Any]:
        """Return ``"instances"``, ``"sem_seg"`` or both for a BGR image, at the image's size."""
        if self._duplicate_filter is not None:
            result = self._predict_without_duplicates(original_image, self._duplicate_filter)
        else:
            with torch.no_grad(), autocast(self.device, self.precision):
                result = self.model([self.prepare_input(original_image)])[0]
        if self.info.species:
            self.assign_species(result["instances"], np.asarray(original_image))
        return result

    def predict_compact(self, images: Sequence[np.ndarray]) -> list[dict[str, Any]]:
        """Predict for a batch of BGR images, without creating any full-size output.

        Boxes are in each image's pixels. ``pred_masks`` are (R, 1, M, M) probabilities that span
        their boxes, and ``"sem_seg"`` spans the image at the model's resolution. Species are
        not classified: see :meth:`assign_species`.
        """
        return self.run_model([self.prepare_input(image) for image in images])

    def run_model(self, inputs: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Return :meth:`predict_compact`'s results, for those of :meth:`prepare_input`."""
        if is_semantic(type(self.model)):
            for record in inputs:
                record["height"], record["width"] = record["image"].shape[1:]
        with torch.no_grad(), autocast(self.device, self.precision):
            return predict_compact(self.model, inputs)

    def set_score_threshold(self, min_score: float) -> None:
        limit_detections(self.model, min_score, None)

    def assign_species(self, instances: Instances, image: np.ndarray) -> None:
        """Replace the label of each fish in the ``instances`` of a BGR image with its species."""
        is_fish = instances.pred_classes == self.fish_label
        crops = [crop_square(image, box) for box in instances.pred_boxes.tensor[is_fish].tolist()]
        species_labels = self.classify_crops(crops)
        instances.pred_classes[is_fish] = instances.pred_classes.new_tensor(species_labels)

    def classify_crops(self, crops: Sequence[np.ndarray]) -> list[int]:
        """Return a label for each square crop, or ``fish_label`` for an unknown species."""
        if not crops:
            return []
        scores = self.model.get_submodule("species_head")(self.embed_crops(crops))
        return [self.info.species[output] for output in scores.argmax(1).tolist()]

    def embed_crops(self, crops: Sequence[np.ndarray]) -> torch.Tensor:
        assert isinstance(self.model, JointRCNN)
        batches = torch.stack([to_tensor(crop) for crop in crops]).split(_CROP_BATCH_SIZE)
        with torch.no_grad(), autocast(self.device, self.precision):
            features = [self.model.embed_crops(batch.to(self.device)) for batch in batches]
            return torch.cat(features)

    def _predict_without_duplicates(
        self, image: np.ndarray, duplicate_filter: DuplicateFilter
    ) -> dict[str, Any]:
        """Remove duplicates before masks are pasted, since indexing pasted masks copies them."""
        (result,) = self.predict_compact([image])
        instances = remove_duplicate_instances(result["instances"], duplicate_filter)
        result["instances"] = ensure_pasted_masks(instances)
        if "sem_seg" in result:
            logits = result["sem_seg"][None]
            result["sem_seg"] = F.interpolate(logits, instances.image_size, mode="bilinear")[0]
        return result

    def prepare_input(self, original: np.ndarray) -> dict[str, Any]:
        image = np.asarray(original)
        if image.ndim != 3 or image.shape[2] != 3 or image.dtype != np.uint8 or not image.size:
            actual = f"{image.dtype} {image.shape}" if image.ndim else repr(original)
            raise InputError(f"expected a BGR array of uint8 and shape (H, W, 3), got {actual}")
        return self.mapper.prepare(image)
