from detectron2.config import LazyCall as L
from detectron2.data import build_detection_test_loader, build_detection_train_loader
from detectron2.data import transforms as T

from undersea.data import InferenceMapper, InstanceMapper, Resize, load_dataset
from undersea.data.builtin import UIIS_CLASSES
from undersea.engine import InstanceEvaluator

dataloader = dict(
    train=L(build_detection_train_loader)(
        dataset=L(load_dataset)(names="uiis_train", filter_empty=True),
        mapper=L(InstanceMapper)(
            augmentations=[L(Resize)(min_size=800, max_size=1333), L(T.RandomFlip)()]
        ),
        total_batch_size="${per_process:2}",
        num_workers=2,
    ),
    test=L(build_detection_test_loader)(
        dataset=L(load_dataset)(names="uiis_val"),
        mapper=L(InferenceMapper)(min_size=800, max_size=1333),
        num_workers=2,
    ),
    evaluator=L(InstanceEvaluator)(
        dataset_name="${..test.dataset.names}", output_dir="${train.output_dir}", boundary=True
    ),
    # Used only for weights without stored class names. Training reads them from the data set.
    class_names=UIIS_CLASSES,
    # These classes are not countable, so a survey reports no MaxN for them.
    cover_classes=["reefs", "aquatic plants", "wrecks/ruins", "sea-floor"],
)
