"""The meta-architecture that joins the detector and the cover head."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..rcnn import RCNN, Records, ensure_pasted_masks, rescale_instances
from ..tta import has_views
from .batch import TrainingBatch, collate_inputs
from .cover_head import CoverHead
from .species_head import SpeciesHead, embed_crops


class JointRCNN(RCNN):
    """An R-CNN whose outputs have ``"instances"`` and, with a ``cover_head``, ``"sem_seg"``.

    In training it takes the inputs of :func:`collate_inputs`, or that function's result.

    A ``species_head`` runs separately, since it needs crops of the image at full resolution.
    """

    def __init__(
        self,
        *,
        cover_head: CoverHead | None = None,
        species_head: SpeciesHead | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.cover_head = cover_head
        self.species_head = species_head

    def forward(self, batched_inputs: Records | TrainingBatch) -> Any:
        if self.training or isinstance(batched_inputs, TrainingBatch):
            return self.losses(*self.collate(batched_inputs))
        results = self.predict_compact(batched_inputs)
        for result in results:
            size = list(map(int, ensure_pasted_masks(result["instances"]).image_size))
            if "sem_seg" in result:
                result["sem_seg"] = F.interpolate(result["sem_seg"][None], size, mode="bilinear")[0]
        return results

    def _predict_dynamically(self, batched_inputs: Records) -> Records:
        """Predict, with unpasted masks and ``"sem_seg"`` at the size of the model's input."""
        images = self.preprocess_image(batched_inputs)
        features = self.backbone(images.tensor)
        if has_views(batched_inputs[0], self.flip):
            detections = [self.detect_in_views(request) for request in batched_inputs]
        else:
            proposals, _ = self.proposal_generator(images, features)
            detections, _ = self.roi_heads(images, features, proposals)
        rescaled = map(rescale_instances, detections, batched_inputs)
        results = [{"instances": instances} for instances in rescaled]
        if self.cover_head is not None:
            logits = self.cover_head(list(features.values())).float()
            logits = F.interpolate(logits, images.tensor.shape[2:], mode="bilinear")
            for result, image_logits, size in zip(results, logits, images.image_sizes, strict=True):
                result["sem_seg"] = image_logits[:, : size[0], : size[1]]
        return results

    def embed_crops(self, crops: Tensor) -> Tensor:
        """Return the input features of a species head for RGB ``crops`` (N, 3, side, side)."""
        return embed_crops(self.backbone.vit, (crops - self.pixel_mean) / self.pixel_std)

    def collate(self, inputs: Records | TrainingBatch) -> list[Tensor]:
        """Return the arguments of :meth:`losses`, on the model's device."""
        if not isinstance(inputs, TrainingBatch):
            inputs = collate_inputs(inputs, self.roi_heads.num_classes)
        return inputs.upload_tensors(self.device)

    def losses(self, *tensors: Tensor) -> dict[str, Tensor]:
        batch = TrainingBatch([], *tensors)
        features = self.backbone(self.normalize_images(batch.images, batch.image_sizes))
        cells = self.proposal_generator.predict(features)
        losses = self.proposal_generator.compute_losses(cells, batch)
        proposals = self.proposal_generator.select_training_proposals(cells, batch)
        losses |= self.roi_heads.compute_losses(features, *proposals, batch)
        if self.cover_head is not None:
            losses |= self.cover_head.compute_partial_losses(list(features.values()), batch)
        return losses
