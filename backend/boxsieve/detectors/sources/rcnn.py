"""What torchvision's R-CNNs share: two networks, with proposals between them and NMS after."""

import torch
from torch import nn

from boxsieve.detectors.pipeline import PREPROCESS, OperatorStep, Pipeline, tensors_of
from boxsieve.detectors.sources.built_in import (
    box_nms_step,
    built_in_pipeline,
    example_inputs,
    example_map,
    traced_step,
)
from boxsieve.detectors.sources.rcnn_graphs import LEVELS, POOLED_LEVELS, STRIDES, Backbone, BoxHead
from boxsieve.detectors.sources.source import Source
from boxsieve.detectors.sources.torchvision_models import canvas_for, load_model
from boxsieve.steps.canvas import Canvas

FEATURES = {f"features_{level}": STRIDES[level] for level in POOLED_LEVELS}  # with their strides
_RPN_OUTPUTS = {f"{kind}_{level}": STRIDES[level] for kind in ("scores", "bbox_deltas") for level in LEVELS}
_FEATURE_CHANNELS = 256


def box_pipeline(detector: str, source: Source) -> tuple[Pipeline, nn.Module]:
    """Return the steps up to NMS, and the model, which may have further heads."""
    source.allow_only(["weights"], detector)
    canvas = canvas_for(source)
    model, class_names = load_model(detector, source)
    rpn, inputs = model.rpn, example_inputs(canvas)

    maps, images = FEATURES | _RPN_OUTPUTS, tensors_of(PREPROCESS, "images")
    backbone = traced_step("backbone", Backbone(model), canvas, {"images": inputs["images"]}, images, [*maps], maps)
    proposal_parameters = {
        "anchors": [anchors.tolist() for anchors in rpn.anchor_generator.cell_anchors],
        "anchor_strides": [(stride, stride) for stride in STRIDES],
        "pre_nms_top_n": rpn.pre_nms_top_n(),
        "post_nms_top_n": rpn.post_nms_top_n(),
        "nms_thresh": rpn.nms_thresh,
        "min_size": rpn.min_size,
        "score_thresh": rpn.score_thresh,
    }

    im_shape = tensors_of(PREPROCESS, "im_shape")
    proposal_sources = tensors_of("backbone", *_RPN_OUTPUTS) | im_shape
    proposals = OperatorStep("proposals", "generate_fpn_proposals", proposal_parameters, proposal_sources)

    head_inputs = {"rpn_rois": torch.zeros(1, rpn.post_nms_top_n(), 4), "im_shape": inputs["im_shape"]}
    box_head = traced_step(
        "box_head",
        BoxHead(model, rpn.post_nms_top_n()),
        canvas,
        head_inputs | example_features(canvas),
        tensors_of("proposals", "rpn_rois") | im_shape | tensors_of("backbone", *FEATURES),
        ["scores", "boxes"],
        FEATURES,
    )
    nms_sources = tensors_of("box_head", "scores", "boxes") | {"num_rois": "proposals.rpn_rois_num"}
    nms = box_nms_step(nms_sources, {"nms": model.roi_heads.nms_thresh}, source)
    return built_in_pipeline(canvas, [backbone, proposals, box_head], nms, class_names, source), model


def example_features(canvas: Canvas) -> dict[str, torch.Tensor]:
    return {name: example_map(canvas, _FEATURE_CHANNELS, stride) for name, stride in FEATURES.items()}
