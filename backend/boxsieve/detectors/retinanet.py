"""torchvision's RetinaNet: a network that ends in each level's best candidates, then NMS over all levels."""

import torch
from torch import nn

from boxsieve.detectors.pipeline import OperatorStep, Pipeline, tensors_of
from boxsieve.detectors.sources.built_in import NETWORK_INPUTS, built_in_pipeline, example_inputs, traced_step
from boxsieve.detectors.sources.source import Source
from boxsieve.detectors.sources.torchvision_models import canvas_for, load_model
from boxsieve.detectors.sources.torchvision_ops import clipped_corners

_NEVER = -1e4  # a logit whose sigmoid is 0


def pipeline(source: Source) -> Pipeline:
    source.allow_only(["weights"], "retinanet")
    canvas = canvas_for(source)
    model, class_names = load_model("retinanet", source)
    network = traced_step(
        "network", RetinaNetPrediction(model), canvas, example_inputs(canvas), NETWORK_INPUTS, ["prediction"]
    )
    parameters = {"conf_thres": model.score_thresh, "iou_thres": model.nms_thresh, "max_det": model.detections_per_img}
    parameters |= source.nms_parameters("conf_thres", "iou_thres", "max_det")
    # Of the served operators this one has torchvision's rules, under which boxes that were clipped to nothing stay.
    nms = OperatorStep("nms", "yolo_nms", parameters, tensors_of("network", "prediction"))
    return built_in_pipeline(canvas, [network], nms, class_names, source)


class RetinaNetPrediction(nn.Module):
    """Returns `prediction` [N,4+C,R]: each candidate's centre and size, and its score under its one class.

    The top k is taken here because the engine's levels do not suppress each other. It also leaves 2 MB of the 73 MB
    that COCO's scores have at 800 x 1344.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.backbone, self.head, self.coder = model.backbone, model.head, model.box_coder
        self.classes, self.top_k = model.head.classification_head.num_classes, model.topk_candidates
        self.cell_anchors = model.anchor_generator.cell_anchors

    def forward(self, images: torch.Tensor, im_shape: torch.Tensor) -> tuple[torch.Tensor]:
        levels = []
        for cell, features in zip(self.cell_anchors, self.backbone(images).values(), strict=True):
            outputs = self.head([features])
            logits, rows, classes = self._best(outputs["cls_logits"])
            anchors = _anchors_at(rows, cell, images, features)
            levels.append((logits, classes, anchors, _take(outputs["bbox_regression"], rows, 4)))
        logits, classes, anchors, deltas = (torch.cat(each, 1) for each in zip(*levels, strict=True))
        low, high = clipped_corners(self.coder, anchors, deltas, im_shape[:, None])
        boxes = torch.cat([(low + high) / 2, high - low], 2).transpose(1, 2)
        scores = logits.sigmoid()[:, None] * (classes[:, None] == torch.arange(self.classes)[:, None]).float()
        return (torch.cat([boxes, scores], 1),)

    def _best(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return the top k of `logits` [N,anchors,C], with their anchors and classes.

        They all belong to the k anchors with the highest maxima, so two small searches replace one over millions.
        """
        # A small level has fewer than k anchors. Spare rows, which can never pass, keep the result's size fixed.
        maxima, last = logits.amax(2), logits.shape[1] - 1
        rows = torch.cat([maxima, maxima[:, :1] * 0 + torch.full((1, self.top_k), _NEVER)], 1).topk(self.top_k).indices
        is_spare = rows > last
        rows = rows.masked_fill(is_spare, 0)
        candidates = _take(logits, rows, self.classes).masked_fill(is_spare[:, :, None], _NEVER)
        best, places = candidates.flatten(1).topk(self.top_k)
        ranks = places.div(self.classes, rounding_mode="trunc")
        return best, rows.gather(1, ranks), places - ranks * self.classes


def _anchors_at(rows: torch.Tensor, cell: torch.Tensor, images: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
    """Return [N,k,4] for `rows` [N,k] of a level. torchvision's strides are the image's sides over the level's."""
    stride_y, stride_x = (images.shape[axis] // features.shape[axis] for axis in (2, 3))
    places = rows.div(len(cell), rounding_mode="trunc")
    y = places.div(features.shape[3], rounding_mode="trunc")
    corner = torch.stack([(places - y * features.shape[3]) * stride_x, y * stride_y], 2).float()
    return cell[rows - places * len(cell)] + torch.cat([corner, corner], 2)


def _take(table: torch.Tensor, rows: torch.Tensor, columns: int) -> torch.Tensor:
    return table.gather(1, rows[:, :, None].expand(-1, -1, columns))
