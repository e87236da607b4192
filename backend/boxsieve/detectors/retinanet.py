"""torchvision's RetinaNet: a network that ends in each level's best candidates, then NMS over all levels."""

import torch
from torch import nn
from torchvision.models.detection.image_list import ImageList

from boxsieve.detectors.pipeline import GraphStep, OperatorStep, Pipeline, tensors_of
from boxsieve.detectors.sources.built_in import NETWORK_INPUTS, built_in_pipeline, example_inputs, trace
from boxsieve.detectors.sources.source import Source
from boxsieve.detectors.sources.torchvision_models import canvas_for, load_model
from boxsieve.detectors.sources.torchvision_ops import clipped_corners
from boxsieve.steps.canvas import Canvas

_STRIDES = (8, 16, 32, 64, 128)


def pipeline(source: Source) -> Pipeline:
    source.allow_only(["weights"], "retinanet")
    canvas = canvas_for(source)
    model, class_names = load_model("retinanet", source)
    graph = trace(RetinaNetPrediction(model, canvas), example_inputs(canvas), ["prediction"])
    parameters = {"conf_thres": model.score_thresh, "iou_thres": model.nms_thresh, "max_det": model.detections_per_img}
    parameters |= source.nms_parameters("conf_thres", "iou_thres", "max_det")
    # Of the served operators this one has torchvision's rules, under which boxes that were clipped to nothing stay.
    nms = OperatorStep("nms", "yolo_nms", parameters, tensors_of("network", "prediction"))
    return built_in_pipeline(canvas, [GraphStep("network", graph, NETWORK_INPUTS)], nms, class_names, source)


class RetinaNetPrediction(nn.Module):
    """Returns `prediction` [N,4+C,R]: each candidate's centre and size, and its score under its one class.

    The top k is taken here because the engine's levels do not suppress each other. It also leaves 2 MB of the 73 MB
    that COCO's scores have on the default canvas.
    """

    def __init__(self, model: nn.Module, canvas: Canvas) -> None:
        super().__init__()
        self.backbone, self.head, self.coder = model.backbone, model.head, model.box_coder
        self.classes, self.top_k = model.head.classification_head.num_classes, model.topk_candidates
        grids = [torch.empty(-(-canvas.height // stride), -(-canvas.width // stride)) for stride in _STRIDES]
        (anchors,) = model.anchor_generator(ImageList(torch.empty(1, *canvas.shape), [canvas.shape[1:]]), grids)
        cells = zip(grids, model.anchor_generator.num_anchors_per_location(), strict=True)
        self.level_sizes = [grid.numel() * count for grid, count in cells]
        self.anchors = anchors.split(self.level_sizes)

    def forward(self, images: torch.Tensor, im_shape: torch.Tensor) -> tuple[torch.Tensor]:
        levels = []
        for level, features in enumerate(self.backbone(images).values()):
            outputs = self.head([features])
            logits, rows, classes = self._best(outputs["cls_logits"], self.level_sizes[level])
            levels.append((logits, classes, self.anchors[level][rows], _take(outputs["bbox_regression"], rows, 4)))
        logits, classes, anchors, deltas = (torch.cat(each, 1) for each in zip(*levels, strict=True))
        low, high = clipped_corners(self.coder, anchors, deltas, im_shape[:, None])
        boxes = torch.cat([(low + high) / 2, high - low], 2).transpose(1, 2)
        scores = logits.sigmoid()[:, None] * (classes[:, None] == torch.arange(self.classes)[:, None]).float()
        return (torch.cat([boxes, scores], 1),)

    def _best(self, logits: torch.Tensor, anchors: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return the top k of `logits` [N,anchors,C], with their anchors and classes.

        They all belong to the k anchors with the highest maxima, so two small searches replace one over millions.
        """
        count = min(self.top_k, anchors)
        rows = logits.amax(2).topk(count).indices
        best, places = _take(logits, rows, self.classes).flatten(1).topk(min(self.top_k, count * self.classes))
        ranks = places.div(self.classes, rounding_mode="trunc")
        return best, rows.gather(1, ranks), places - ranks * self.classes


def _take(table: torch.Tensor, rows: torch.Tensor, columns: int) -> torch.Tensor:
    return table.gather(1, rows[:, :, None].expand(-1, -1, columns))
