"""Calls of each plugin with attributes that are not the defaults, so that a lost one changes the result."""

from typing import NamedTuple

import numpy as np

import boxsieve

ROWS, CLASSES = 70, 4


class Case(NamedTuple):
    plugin: str
    parameters: dict
    dtype: type = np.float32

    @property
    def operator(self):
        return self.plugin.removesuffix("_with_anchors")

    def inputs(self, images):
        random = np.random.default_rng(images).random
        boxes = random((images, ROWS, 4)) * 20 + [0, 0, 20, 20]
        if self.plugin == "retinanet_nms":
            if self.parameters.get("rotated"):
                angles = random((images, ROWS, 1))
                boxes = np.concatenate([boxes, np.sin(angles), np.cos(angles)], axis=2)
            inputs = [
                random((images, ROWS, 1, 1)),
                boxes.reshape(images, -1, 1, 1),
                random((images, ROWS, 1, 1)) // 0.4,
            ]
        elif self.plugin == "efficient_nms":
            inputs = [boxes, random((images, ROWS, CLASSES))]
        else:
            inputs = [random((images, ROWS, 4)) - 0.5, random((images, ROWS, CLASSES)) - 0.5, boxes[:1]]
        return [array.astype(self.dtype) for array in inputs]

    def assert_right(self, outputs, images):
        expected = getattr(boxsieve, self.operator)(*self.inputs(images), **self.parameters)
        assert all(array.any() for array in expected[:3])
        for actual, wanted in zip(outputs, expected, strict=True):
            np.testing.assert_array_equal(actual, wanted, strict=True)


CASES = {
    "efficient_nms, defaults": Case("efficient_nms", {}),
    "efficient_nms, half": Case(
        "efficient_nms",
        {"score_threshold": 0.9, "iou_threshold": 1, "background_class": 3, "max_output_boxes_per_class": 4},
        np.float16,
    ),
    "efficient_nms, anchors": Case(
        "efficient_nms_with_anchors",
        {"box_coding": 1, "score_activation": 1, "class_agnostic": True, "pre_top_k": 9, "max_output_boxes": 12},
    ),
    "retinanet_nms": Case("retinanet_nms", {"nms_thresh": 0.4, "detections_per_im": 50}),
    "retinanet_nms, rotated": Case("retinanet_nms", {"detections_per_im": 9, "rotated": True, "nms_thresh": 0.3}),
}
