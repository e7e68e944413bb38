from detectron2.config import LazyCall as L

from undersea.modeling import Segmentor, UperNetHead

model = L(Segmentor)(
    backbone={},  # `use_vit_uwa` sets it and the pixel statistics
    head=L(UperNetHead)(in_channels="${..backbone.vit.width}", num_classes=8, channels=512),
    window_size=512,
)
