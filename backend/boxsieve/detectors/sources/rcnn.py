"""What torchvision's R-CNNs share: two networks, with proposals between them and NMS after."""

import torch
from torch import nn

from boxsieve.detectors.graphs import Tensor
from boxsieve.detectors.pipeline import PREPROCESS, GraphStep, OperatorStep, Pipeline, tensors_of
from boxsieve.detectors.sources.built_in import box_nms_step, built_in_pipeline, example_inputs, trace
from boxsieve.detectors.sources.rcnn_graphs import LEVELS, POOLED_LEVELS, Backbone, BoxHead
from boxsieve.detectors.sources.source import Source
from boxsieve.detectors.sources.torchvision_models import canvas_for, load_model

FEATURES = [f"features_{level}" for level in POOLED_LEVELS]
_RPN_OUTPUTS = [f"{kind}_{level}" for kind in ("scores", "bbox_deltas") for level in LEVELS]


def box_pipeline(detector: str, source: Source) -> tuple[Pipeline, nn.Module]:
    """Return the steps up to NMS, and the model, which may have further heads."""
    source.allow_only(["weights"], detector)
    canvas = canvas_for(source)
    model, class_names = load_model(detector, source)
    rpn, inputs = model.rpn, example_inputs(canvas)

    backbone = trace(Backbone(model), {"images": inputs["images"]}, [*FEATURES, *_RPN_OUTPUTS])
    dims = {info.name: Tensor.declared_by(info).dims for info in backbone.graph.output}
    grids = [dims[f"scores_{level}"][1:] for level in LEVELS]
    proposal_parameters = {
        "anchors": [anchors.tolist() for anchors in rpn.anchor_generator.cell_anchors],
        "anchor_strides": [(canvas.width // columns, canvas.height // rows) for rows, columns in grids],
        "pre_nms_top_n": rpn.pre_nms_top_n(),
        "post_nms_top_n": rpn.post_nms_top_n(),
        "nms_thresh": rpn.nms_thresh,
        "min_size": rpn.min_size,
        "score_thresh": rpn.score_thresh,
    }

    head_inputs = {"rpn_rois": torch.zeros(1, rpn.post_nms_top_n(), 4), "im_shape": inputs["im_shape"]}
    head_inputs |= {name: torch.zeros(1, *dims[name]) for name in FEATURES}
    box_head = trace(BoxHead(model, rpn.post_nms_top_n()), head_inputs, ["scores", "boxes"])

    im_shape = tensors_of(PREPROCESS, "im_shape")
    rpn_sources = tensors_of("backbone", *_RPN_OUTPUTS) | im_shape
    steps: list[GraphStep | OperatorStep] = [
        GraphStep("backbone", backbone, tensors_of(PREPROCESS, "images")),
        OperatorStep("proposals", "generate_fpn_proposals", proposal_parameters, rpn_sources),
        GraphStep(
            "box_head", box_head, tensors_of("proposals", "rpn_rois") | im_shape | tensors_of("backbone", *FEATURES)
        ),
    ]
    nms_sources = tensors_of("box_head", "scores", "boxes") | {"num_rois": "proposals.rpn_rois_num"}
    nms = box_nms_step(nms_sources, {"nms": model.roi_heads.nms_thresh}, source)
    return built_in_pipeline(canvas, steps, nms, class_names, source), model
