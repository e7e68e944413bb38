import json

import cv2
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from detectron2.evaluation.coco_evaluation import instances_to_coco_json
from detectron2.structures import Boxes, Instances
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scipy.ndimage import binary_erosion

from undersea import InputError
from undersea.data import InstanceMapper, load_dataset
from undersea.evaluation import InstanceEvaluator, SemanticEvaluator
from undersea.evaluation.instance_evaluator import extract_boundary
from undersea.labels.label_maps import read_label_map
from undersea.modeling.masks import paste_masks


def make_noisy_detections(record):
    truth = InstanceMapper([])(record)["instances"]
    boxes = truth.gt_boxes.tensor
    masks = truth.gt_masks.crop_and_resize(boxes, 28)[:, None].float()
    detections = Instances(
        truth.image_size,
        pred_boxes=Boxes(
            boxes + 0.06 * torch.randn_like(boxes) * (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
        ),
        pred_classes=torch.where(torch.rand(len(truth)) < 0.8, truth.gt_classes, 0),
        scores=torch.rand(len(truth)),
        pred_masks=masks * 0.99,
    )
    detections.pred_boxes.clip(truth.image_size)
    return detections[detections.pred_boxes.nonempty()]


def test_average_precision_matches_pycocotools(real_datasets):
    evaluator, results = InstanceEvaluator("uiis_val"), []
    names = evaluator.class_names
    evaluator.set_model_classes([name.upper() for name in reversed(names)])
    for record in load_dataset("uiis_val")[::3]:
        detections = make_noisy_detections(record)
        reordered = detections[:]
        reordered.pred_classes = 6 - detections.pred_classes
        evaluator.process([record], [{"instances": reordered}])
        detections.pred_masks, detections.pred_classes = (
            paste_masks(detections),
            detections.pred_classes + 1,
        )
        results += instances_to_coco_json(detections, record["image_id"])
    scores = evaluator.evaluate()

    truth = COCO(real_datasets / "UIIS/UDW/annotations/val.json")
    for task, dropped_key in (("bbox", "segmentation"), ("segm", "bbox")):
        task_results = [{key: item[key] for key in item if key != dropped_key} for item in results]
        reference = COCOeval(truth, truth.loadRes(json.loads(json.dumps(task_results))), task)
        for categories, keys in (([*range(1, 8)], list(scores[task])[:6]), ([2], ["AP-reefs"])):
            reference.params.catIds = categories
            reference.evaluate()
            reference.accumulate()
            reference.summarize()
            actual = [scores[task][key] for key in keys]
            assert actual == pytest.approx(100 * reference.stats[: len(keys)])
            assert 5 < actual[0] < 30


@pytest.mark.parametrize("seed", range(5))
def test_extract_boundary_matches_erosion(seed):
    noise = cv2.GaussianBlur(np.random.default_rng(seed).normal(size=(90, 120)), (0, 0), 8)
    mask = np.asfortranarray(noise > 0, np.uint8)
    core = binary_erosion(mask, np.ones((3, 3)), iterations=3)  # 2% of a diagonal of 150
    assert (rle.decode(extract_boundary(rle.encode(mask))) == mask - core).all()


def test_boundary_ap_is_stricter_and_results_are_saved(datasets, tmp_path):
    def compute_ap(shift):
        evaluator = InstanceEvaluator("uiis_val", tmp_path, boundary=True)
        for record in load_dataset("uiis_val"):
            truth = InstanceMapper([])(record)["instances"]
            fields = {"pred_boxes": truth.gt_boxes, "pred_classes": truth.gt_classes}
            detections = Instances(truth.image_size, scores=torch.rand(len(truth)), **fields)
            detections.pred_masks = truth.gt_masks.tensor.roll(shift, 2)
            evaluator.process([record], [{"instances": detections}])
        return {task: metrics["AP"] for task, metrics in evaluator.evaluate().items()}

    assert compute_ap(0) == pytest.approx({"bbox": 100, "segm": 100, "boundary": 100})
    shifted = compute_ap(1)
    assert 0 < shifted["boundary"] < shifted["segm"] - 5
    truth = COCO(datasets / "UIIS/UDW/annotations/val.json")
    saved = truth.loadRes(str(tmp_path / "coco_instances_results.json"))
    reference = COCOeval(truth, saved, "segm")
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    assert 100 * reference.stats[0] == pytest.approx(shifted["segm"])


def test_no_detections_score_zero(datasets):
    evaluator, record = InstanceEvaluator("uiis_val"), load_dataset("uiis_val")[0]
    evaluator.process([record], [{"instances": make_noisy_detections(record)[:0]}])
    assert [task["AP"] for task in evaluator.evaluate().values()] == [0, 0]


def test_model_without_matching_class_raises(datasets):
    with pytest.raises(InputError, match="include none"):
        InstanceEvaluator("uiis_val").set_model_classes(["car"])


def test_iou_sums_pixels_before_dividing(real_datasets):
    evaluator, intersection, union = SemanticEvaluator("suim_test"), np.zeros(8), np.zeros(8)
    for record in load_dataset("suim_test")[::2]:
        truth = read_label_map(record)
        predicted = np.roll(truth, 20, axis=1)
        logits = F.one_hot(torch.from_numpy(predicted).long(), 8).permute(2, 0, 1)
        evaluator.process([record], [{"sem_seg": logits}])
        intersection += [((truth == label) & (predicted == label)).sum() for label in range(8)]
        union += [((truth == label) | (predicted == label)).sum() for label in range(8)]
    scores, present = evaluator.evaluate()["sem_seg"], union > 0
    assert scores["mIoU"] == pytest.approx(100 * (intersection[present] / union[present]).mean())
    assert scores["IoU-FV"] == pytest.approx(100 * intersection[6] / union[6])
