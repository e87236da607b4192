"""torchvision's Faster R-CNN with a ResNet-50 FPN: two networks, with proposals between them and NMS after."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import nn
from torchvision.models import detection

from boxsieve.core.errors import BoxsieveError
from boxsieve.detectors.class_names import check_class_count
from boxsieve.detectors.graphs import Tensor
from boxsieve.detectors.options import Options
from boxsieve.detectors.pipeline import PREPROCESS, GraphStep, OperatorStep, Pipeline, tensors_of
from boxsieve.detectors.sources.built_in import LONG_EDGE, SHORT_EDGE, example_inputs, finish_with_nms, imagenet_canvas
from boxsieve.detectors.sources.faster_rcnn_graphs import LEVELS, POOLED_LEVELS, Backbone, BoxHead
from boxsieve.detectors.sources.tracing import trace
from boxsieve.steps.canvas import Canvas

_FEATURES = [f"features_{level}" for level in POOLED_LEVELS]
_RPN_OUTPUTS = [f"{kind}_{level}" for kind in ("scores", "bbox_deltas") for level in LEVELS]
_CLASSIFIER = "roi_heads.box_predictor.cls_score.weight"
_ONLY_IN_V2 = "rpn.head.conv.1.0.weight"


def pipeline(options: Options) -> Pipeline:
    options.allow_only(["weights"], "faster_rcnn")
    canvas = canvas_for(options)
    model, class_names = _load_model(options)
    rpn, inputs = model.rpn, example_inputs(canvas)

    backbone = trace(Backbone(model), {"images": inputs["images"]}, [*_FEATURES, *_RPN_OUTPUTS])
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
    head_inputs |= {name: torch.zeros(1, *dims[name]) for name in _FEATURES}
    box_head = trace(BoxHead(model, rpn.post_nms_top_n()), head_inputs, ["scores", "boxes"])

    im_shape = tensors_of(PREPROCESS, "im_shape")
    rpn_sources = tensors_of("backbone", *_RPN_OUTPUTS) | im_shape
    steps: list[GraphStep | OperatorStep] = [
        GraphStep("backbone", backbone, tensors_of(PREPROCESS, "images")),
        OperatorStep("proposals", "generate_fpn_proposals", proposal_parameters, rpn_sources),
        GraphStep(
            "box_head", box_head, tensors_of("proposals", "rpn_rois") | im_shape | tensors_of("backbone", *_FEATURES)
        ),
    ]
    nms_sources = tensors_of("box_head", "scores", "boxes") | {"num_rois": "proposals.rpn_rois_num"}
    return finish_with_nms(canvas, steps, nms_sources, {"nms": model.roi_heads.nms_thresh}, class_names, options)


def canvas_for(options: Options) -> Canvas:
    """torchvision's transform samples as OpenCV does, without averaging."""
    return imagenet_canvas(options, (SHORT_EDGE, LONG_EDGE), "opencv", "torchvision")


def _load_model(options: Options) -> tuple[nn.Module, Sequence[str] | None]:
    coco = detection.FasterRCNN_ResNet50_FPN_Weights.COCO_V1
    state = _download(coco) if options.weights is None else _read_checkpoint(options.weights)
    classes = len(state[_CLASSIFIER])
    build = detection.fasterrcnn_resnet50_fpn_v2 if _ONLY_IN_V2 in state else detection.fasterrcnn_resnet50_fpn
    # Built without weights, the model has torch's own batch norms, which the exporter folds into the convolutions.
    model = build(weights=None, weights_backbone=None, num_classes=classes).eval()
    try:
        model.load_state_dict(dict(state))
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()[:160]
        raise BoxsieveError(f"{options.weights} does not fit torchvision's {build.__name__}: {cause}") from error
    if options.weights is None:
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eps = torch.finfo(torch.float32).tiny  # these weights were trained with none

    names = options.class_names
    if names is None:
        return model, coco.meta["categories"] if options.weights is None else None
    if len(names) == classes - 1 and "background" not in names[0].lower():
        return model, ("__background__", *names)
    check_class_count(names, classes, f": list the {classes - 1} objects, with or without the background first")
    return model, names


def _download(weights: detection.FasterRCNN_ResNet50_FPN_Weights) -> Mapping[str, torch.Tensor]:
    try:
        return weights.get_state_dict(progress=True, check_hash=True)
    except (OSError, RuntimeError) as error:
        raise BoxsieveError(f"cannot download {weights.url} ({error}): pass a checkpoint with --weights") from error


def _read_checkpoint(path: Path) -> Mapping[str, torch.Tensor]:
    """Take a state dict, alone or in a training checkpoint. Pickled code is never run."""
    expected = (
        "expected the state dict of torchvision's fasterrcnn_resnet50_fpn, as torch.save(model.state_dict()) writes"
    )
    with path.open("rb") as file:
        try:
            with torch.serialization.safe_globals(
                [argparse.Namespace]
            ):  # torchvision's training script saves its flags
                saved = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # unpickling fails in many ways
            raise BoxsieveError(f"{path} is not a checkpoint of plain tensors: {expected}") from error
    for state in [saved, *saved.values()] if isinstance(saved, Mapping) else []:
        for key in state if isinstance(state, Mapping) else []:
            if isinstance(key, str) and key.endswith(_CLASSIFIER):
                prefix = key.removesuffix(_CLASSIFIER)  # such as DistributedDataParallel's "module."
                return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}
    raise BoxsieveError(f"{path} holds no {_CLASSIFIER}: {expected}")
