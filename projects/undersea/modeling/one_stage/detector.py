"""The meta-architecture around a one-stage head, and the top of its pyramid."""

from typing import Any

from detectron2.modeling.meta_arch.dense_detector import DenseDetector
from detectron2.structures import ImageList, Instances
from torch import Tensor, nn

from vit_uwa.tracing import pin_size

from ..rcnn import rescale_instances
from ..tta import has_views, make_views, merge_detections
from .head import Outputs


class OneStageDetector(DenseDetector):
    """Detectron2's dense detector, for a head that computes the losses and the detections.

    Args:
        flip: in inference, also run on the flipped image. See :func:`make_views` for multi-scale.
    """

    def __init__(self, *, flip: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.flip = flip

    def forward(self, batched_inputs: list[dict[str, Any]]) -> Any:
        if self.training or not has_views(batched_inputs[0], self.flip):
            return super().forward(batched_inputs)

        def detect(image: Tensor) -> Instances:
            return DenseDetector.forward(self, [{"image": image}])[0]["instances"]

        results = []
        for request in batched_inputs:
            views, size = make_views(request, self.flip), request["image"].shape[1:]
            detections = merge_detections(views, detect, size, self.head)
            results.append({"instances": rescale_instances(detections, request)})
        return results

    def preprocess_image(self, batched_inputs: list[dict[str, Any]]) -> ImageList:
        images = [{"image": pin_size(request["image"])} for request in batched_inputs]
        return super().preprocess_image(images)

    def forward_training(
        self, images: ImageList, features: list[Tensor], outputs: Outputs, targets: list[Instances]
    ) -> dict[str, Tensor]:
        return self.head.losses(outputs, self.head.anchors(features), targets)

    def forward_inference(
        self, images: ImageList, features: list[Tensor], outputs: Outputs
    ) -> list[Instances]:
        anchors = self.head.anchors(features)
        return [
            self.head.detect(outputs.select(index), anchors, size)
            for index, size in enumerate(images.image_sizes)
        ]


class ExtraLevels(nn.Module):
    """P6 and P7 from P5, as the top block of an FPN. Detectron2's has a ReLU between them."""

    num_levels = 2
    in_feature = "p5"

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.p6 = nn.Conv2d(channels, channels, 3, stride=2, padding=1)
        self.p7 = nn.Conv2d(channels, channels, 3, stride=2, padding=1)
        for name, parameter in self.named_parameters():
            (nn.init.zeros_ if name.endswith("bias") else nn.init.xavier_uniform_)(parameter)

    def forward(self, p5: Tensor) -> list[Tensor]:
        p6 = self.p6(p5)
        return [p6, self.p7(p6)]
