"""A detector with known output: each connected patch of a primary colour is one animal.

Its score is the patch's brightness. This module imports neither torch nor Detectron2.
"""

import threading
from dataclasses import replace

import cv2
import numpy as np

from undersea.inference import ModelInfo, Prediction

CLASS_NAMES = ["fish", "=cmd|' /C calc'!A0", '<b>récif</b>, "red"']  # blue, green and red
_MASK_SHAPE = 240, 240


class ColourDetector:
    """Detects the patches that are at least ``min_length`` pixels long at the model's resolution.

    Set ``interrupt_at`` to a call count to raise ``KeyboardInterrupt`` in that call.
    """

    def __init__(self, min_length=0, workers=1, **info):
        defaults = ModelInfo("colours", "0123456789ab", CLASS_NAMES, [1, 2, 3], object_classes=3)
        self.info, self.workers, self.min_length = replace(defaults, **info), workers, min_length
        self.call_count, self.interrupt_at, self.lock = 0, None, threading.Lock()

    def __call__(self, image, min_score):
        with self.lock:
            self.call_count += 1
            if self.call_count == self.interrupt_at:
                raise KeyboardInterrupt
        scale, objects = self.info.short_side / min(image.shape[:2]), []
        for label in range(3):
            foreground = (image[..., label] > 60).astype(np.uint8)
            patch_count, patches, stats, _ = cv2.connectedComponentsWithStats(foreground)
            for index in range(1, patch_count):
                x, y, width, height, area = stats[index]
                window = np.s_[y : y + height, x : x + width]
                if max(width, height) * scale >= self.min_length and area > 3:
                    mask = (patches[window] == index).astype(np.float32)
                    score = round(float(np.median(image[window][..., label][mask > 0])) / 255, 1)
                    mask = cv2.resize(mask, _MASK_SHAPE, interpolation=cv2.INTER_NEAREST_EXACT)
                    objects.append(((x, y, x + width, y + height), min(score, 0.9), label, mask))
        objects = sorted(objects, key=lambda item: -item[1])[: self.info.capacity]
        prediction = Prediction(*map(np.array, zip(*objects, strict=True)))
        if self.info.has_class_map:  # the last class is the background
            planes = [*image.transpose(2, 0, 1), np.full(image.shape[:2], 127)]
            prediction = prediction._replace(class_logits=np.array(planes, np.float32) / 16)
        return prediction


def make_joint_detector(**options):
    """Return a stub like the bundled model: red is a cover class, and the class map has water."""
    info = {"classes": [*CLASS_NAMES, "water"], "class_ids": [1, 2, 3, 4], "cover_classes": [2]}
    return ColourDetector(has_class_map=True, **info, **options)
