"""torchvision's detectors with a ResNet-50 FPN, from a checkpoint or with the weights that it publishes."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torchvision import models

from boxsieve.core.class_names import names_by_class
from boxsieve.core.errors import BoxsieveError
from boxsieve.detectors.sources.built_in import imagenet_canvas
from boxsieve.detectors.sources.source import Source
from boxsieve.steps.canvas import Canvas

State = Mapping[str, torch.Tensor]

_ROI_CLASSIFIER = "roi_heads.box_predictor.cls_score.weight"
_DENSE_CLASSIFIER = "head.classification_head.cls_logits.weight"
_KEYPOINT_PREDICTOR = "roi_heads.keypoint_predictor.kps_score_lowres.weight"
_ONLY_IN_FCOS = "head.regression_head.bbox_ctrness.weight"  # which has RetinaNet's other keys
_ONLY_IN_RCNN_V2 = "rpn.head.conv.1.0.weight"
_RETINANET_ANCHORS = 9  # at each position


class _Architecture(NamedTuple):
    builder: str  # torchvision's name for the first version
    mark: str  # a key that no architecture listed later has
    only_in_v2: str | None
    sizes: Callable[[State], dict[str, int]]  # the builder's keywords


def _roi_classes(state: State) -> dict[str, int]:
    return {"num_classes": len(state[_ROI_CLASSIFIER])}


_ARCHITECTURES = {
    "retinanet": _Architecture(
        "retinanet_resnet50_fpn",
        _DENSE_CLASSIFIER,
        "head.classification_head.conv.0.1.weight",
        lambda state: {"num_classes": len(state[_DENSE_CLASSIFIER]) // _RETINANET_ANCHORS},
    ),
    "keypoint_rcnn": _Architecture(
        "keypointrcnn_resnet50_fpn",
        _KEYPOINT_PREDICTOR,
        None,
        lambda state: _roi_classes(state) | {"num_keypoints": state[_KEYPOINT_PREDICTOR].shape[1]},
    ),
    "mask_rcnn": _Architecture(
        "maskrcnn_resnet50_fpn", "roi_heads.mask_predictor.mask_fcn_logits.weight", _ONLY_IN_RCNN_V2, _roi_classes
    ),
    "faster_rcnn": _Architecture("fasterrcnn_resnet50_fpn", _ROI_CLASSIFIER, _ONLY_IN_RCNN_V2, _roi_classes),
}


def canvas_for(source: Source) -> Canvas:
    """torchvision's transform samples as OpenCV does, without averaging."""
    return imagenet_canvas(source, "opencv", "torchvision")


def load_model(detector: str, source: Source) -> tuple[nn.Module, Sequence[str] | None]:
    """Return the model and its class names."""
    architecture, path = _ARCHITECTURES[detector], source.weights
    coco = models.get_model_weights(architecture.builder).COCO_V1
    state = _download(coco) if path is None else _read_checkpoint(path, detector)
    builder = architecture.builder + ("_v2" if architecture.only_in_v2 in state else "")
    sizes = architecture.sizes(state)
    # Built without weights, the model has torch's own batch norms, which the exporter folds into the convolutions.
    model = models.get_model(builder, weights=None, weights_backbone=None, **sizes).eval()
    try:
        model.load_state_dict(dict(state))
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()[:160]
        raise BoxsieveError(f"{path} does not fit torchvision's {builder}: {cause}") from error
    if path is None:
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eps = torch.finfo(torch.float32).tiny  # these weights were trained with none

    names, classes = source.class_names, sizes["num_classes"]
    if names is None:
        return model, coco.meta["categories"] if path is None else None
    if len(names) == classes - 1 and "background" not in names[0].lower():
        return model, ("__background__", *names)
    advice = f": list the {classes - 1} objects, with or without the background first"
    return model, names_by_class(names, classes, advice)


def _download(weights: Any) -> State:
    try:
        return weights.get_state_dict(progress=True, check_hash=True)
    except (OSError, RuntimeError) as error:
        raise BoxsieveError(f"cannot download {weights.url} ({error}): pass a checkpoint with --weights") from error


def _read_checkpoint(path: Path, detector: str) -> State:
    """Take a state dict, alone or in a training checkpoint. Pickled code is never run."""
    wanted = _ARCHITECTURES[detector]
    expected = f"expected the state dict of torchvision's {wanted.builder}, as torch.save(model.state_dict()) writes"
    # torchvision's training script saves its flags too.
    with path.open("rb") as file, torch.serialization.safe_globals([argparse.Namespace]):
        try:
            saved = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # unpickling fails in many ways
            raise BoxsieveError(f"{path} is not a checkpoint of plain tensors: {expected}") from error
    state = _detector_state(saved)
    if _ONLY_IN_FCOS in state:
        raise BoxsieveError(f"{path} holds torchvision's FCOS, which is not built in: {expected}")
    found = next((name for name, each in _ARCHITECTURES.items() if each.mark in state), None)
    if found is None:
        raise BoxsieveError(f"{path} holds no {wanted.mark}: {expected}")
    if found != detector:
        raise BoxsieveError(f"{path} holds a {found}, not a {detector}: name {found} as the detector")
    return state


def _detector_state(saved: Any) -> State:
    """Return the tensors beside the first classifier that is found, or none."""
    for state in [saved, *saved.values()] if isinstance(saved, Mapping) else []:
        for key in state if isinstance(state, Mapping) else []:
            for classifier in (_ROI_CLASSIFIER, _DENSE_CLASSIFIER):
                if isinstance(key, str) and key.endswith(classifier):
                    prefix = key.removesuffix(classifier)  # such as DistributedDataParallel's "module."
                    return {name.removeprefix(prefix): x for name, x in state.items() if name.startswith(prefix)}
    return {}
