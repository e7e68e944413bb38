from detectron2.config import LazyCall as L
from detectron2.data import build_detection_test_loader, build_detection_train_loader
from detectron2.data import transforms as T

from undersea.data import ColourJitter, InferenceMapper, Resize, SemanticMapper, load_dataset
from undersea.engine import SemanticEvaluator
from undersea.labels.formats import suim
from undersea.labels.label_maps import IGNORE

dataloader = dict(
    train=L(build_detection_train_loader)(
        dataset=L(load_dataset)(names="suim_train"),
        mapper=L(SemanticMapper)(
            augmentations=[
                L(Resize)(min_size="${model.window_size}", max_size=2048, jitter=[0.5, 2.0]),
                L(T.RandomCrop_CategoryAreaConstraint)(
                    crop_type="absolute",
                    crop_size=["${model.window_size}", "${model.window_size}"],
                    single_category_max_area=0.75,
                    ignored_category=IGNORE,
                ),
                L(T.RandomFlip)(),
                L(ColourJitter)(),
            ]
        ),
        total_batch_size="${per_process:2}",
        aspect_ratio_grouping=False,
        num_workers=2,
    ),
    test=L(build_detection_test_loader)(
        dataset=L(load_dataset)(names="suim_test"),
        # For the paper's multi-scale figures: scales=[1,1,1,1.25,1.5,1.75].
        mapper=L(InferenceMapper)(min_size="${model.window_size}", max_size=2048, size_multiple=32),
        num_workers=2,
    ),
    evaluator=L(SemanticEvaluator)(dataset_name="${..test.dataset.names}"),
    class_names=suim.CLASSES,
)
