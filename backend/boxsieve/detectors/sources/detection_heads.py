"""The heads that an R-CNN runs on its detections, after NMS.

N counts images, K proposals, C classes with the background, and M the most detections that an image can have.
"""

from collections.abc import Sequence

import numpy as np
import onnx
import torch
from torch import nn

from boxsieve.detectors.graphs import NodeList, Tensor, with_nodes
from boxsieve.detectors.pipeline import GraphStep, OperatorStep, Pipeline, tensors_of
from boxsieve.detectors.sources.built_in import traced_step
from boxsieve.detectors.sources.rcnn import FEATURES, example_features
from boxsieve.detectors.sources.torchvision_ops import pool_rois


class DetectionHead(nn.Module):
    """Returns each detection's `maps` [N,M,...], and its box on the canvas [N,M,4]. Padding rows hold any values."""

    def __init__(self, pooler: nn.Module, layers: Sequence[nn.Module], masks: bool) -> None:
        """With `masks`, the layers give a map of logits for each class, and a detection gets its own class's."""
        super().__init__()
        self.pooler, self.layers, self.masks = pooler, nn.Sequential(*layers), masks

    def forward(
        self,
        counts: torch.Tensor,
        indices: torch.Tensor,
        classes: torch.Tensor,
        boxes: torch.Tensor,
        *features: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        # NMS has taken its own boxes to the photo, so these come from the box head's [N,K,4C].
        limit, proposals, class_count = int(indices.shape[1]), int(boxes.shape[1]), int(boxes.shape[2]) // 4
        places = (indices.long() * class_count + classes.long()).clamp(min=0)
        rois = boxes.reshape(-1, proposals * class_count, 4).gather(1, places[:, :, None].expand(-1, -1, 4))

        rows = counts.max().long().clamp(1, limit)  # the graph's only ReduceMax: see `_with_every_row`
        maps = self.layers(pool_rois(self.pooler, rois[:, :rows], features))
        if self.masks:
            own = classes[:, :rows].long().reshape(-1)
            maps = maps.flatten(0, 1)[torch.arange(own.shape[0]) * class_count + own].sigmoid()
        every_row = torch.arange(counts.shape[0])[:, None] * rows + torch.minimum(torch.arange(limit), rows - 1)
        return maps[every_row], rois


def with_head(pipeline: Pipeline, name: str, head: DetectionHead, maps: str) -> Pipeline:
    """Add the step `name`, whose outputs are called `maps` and `rois`."""
    *_, box_head, nms = pipeline.steps
    assert isinstance(box_head, GraphStep) and isinstance(nms, OperatorStep)
    _, boxes = map(Tensor.declared_by, box_head.graph.graph.output)
    limit = nms.parameters["detections_per_im"]
    found = {"num_detections": 1, "detection_indices": limit, "detection_classes": limit}
    inputs = {key: torch.ones(1, size, dtype=torch.int32) for key, size in found.items()}
    inputs |= {"boxes": torch.zeros(1, *boxes.dims)} | example_features(pipeline.canvas)
    sources = tensors_of(nms.name, *found) | tensors_of("box_head", "boxes") | tensors_of("backbone", *FEATURES)
    step = traced_step(name, head, pipeline.canvas, inputs, sources, [maps, "rois"], FEATURES)
    return pipeline._replace(steps=[*pipeline.steps, step._replace(plan_graph=_with_every_row(step.graph, limit))])


def _with_every_row(model: onnx.ModelProto, limit: int) -> onnx.ModelProto:
    """ONNX Runtime computes only as many rows as the fullest image needs. A plan's sizes cannot depend on values."""
    (fullest,) = (node for node in model.graph.node if node.op_type == "ReduceMax")
    constant = NodeList("every_row")
    constant.add("Identity", constant.constant(np.int32(limit)), output=fullest.output[0])
    return with_nodes(model, [*constant.nodes, *(node for node in model.graph.node if node != fullest)])
