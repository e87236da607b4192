"""Ultralytics' nano models with seeded weights, through its own exporter, and what its `predict` finds with them."""

import warnings

import numpy as np
import torch
from torch import nn

from tests.detectors.samples import photo

SIZE = (96, 128)
# Wide, tall, enlarged, and with a border of an odd number of pixels.
PHOTOS = [photo("coffee"), photo("astronaut", 301, 517), photo("astronaut", 70, 70), photo("coffee", 640, 373)]
_LIKELY_CLASSES = [0, 1, -1]  # few, so that neighbours share a class and suppress each other


FAMILIES = {  # a model, and the exporter's settings
    "detect": ("yolo11n.yaml", {}),
    "segment": ("yolo11n-seg.yaml", {"dynamic": True}),
    "pose": ("yolo11n-pose.yaml", {}),
    "obb": ("yolo11n-obb.yaml", {}),
    "v10": ("yolov10n.yaml", {"nms": False}),
    "free_detect": ("yolo26n.yaml", {"nms": False, "dynamic": True, "max_det": 80}),
    "free_segment": ("yolo26n-seg.yaml", {"nms": False}),
    "free_pose": ("yolo26n-pose.yaml", {"nms": False}),
    "free_obb": ("yolo26n-obb.yaml", {"nms": False}),
    "rtdetr": ("yolov8n-rtdetr.yaml", {}),
    "nms_detect": ("yolov8n.yaml", {"nms": True, "dynamic": True, "batch": 2, "conf": 0.4, "iou": 0.5}),
    "nms_segment": ("yolov8n-seg.yaml", {"nms": True, "agnostic_nms": True, "conf": 0.1}),
    "nms_pose": ("yolov8n-pose.yaml", {"nms": True, "max_det": 12}),
    "nms_obb": ("yolov8n-obb.yaml", {"nms": True, "dynamic": True, "batch": 2}),
}


def save_family(ultralytics, name, folder):
    yaml, settings = FAMILIES[name]
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = ultralytics.RTDETR(yaml) if "rtdetr" in yaml else ultralytics.YOLO(yaml)
        if "rtdetr" in yaml:
            head = model.model.model[-1]
            del head.decoder.layers[1:]  # of six, which would be most of the tests' time
            head.decoder.eval_idx, head.num_queries = 0, 100
        onto_canvas = ultralytics.data.augment.LetterBox(SIZE, scale_fill="rtdetr" in yaml)
        canvases = np.stack([onto_canvas(image=np.asarray(each)) for each in PHOTOS])
        _calibrate(model.model.eval(), torch.tensor(canvases).permute(0, 3, 1, 2) / 255)
    model.model.pt_path = folder / f"{name}.pt"  # the exporter writes beside it
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.export(format="onnx", **{"imgsz": SIZE, "simplify": False, "verbose": False} | settings)
    return folder / f"{name}.onnx"


def _calibrate(network, pixels):
    """Fresh weights give every photo the same scores. Give each layer's output a useful spread on real photos."""
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.train().momentum = 1
    network(pixels)
    network.eval()
    hooks = []
    for name, layer in network.model[-1].named_modules():
        if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None and (spread := _spread(name, layer)):
            layer.reset_parameters()
            hooks.append(layer.register_forward_hook(_rescaling(*spread)))
    network(pixels)
    for hook in hooks:
        hook.remove()


def _spread(name, layer):
    """Return the mean and the deviation for a last layer of the head."""
    channels = len(layer.bias)
    if "cv3" in name or name == "dec_score_head.0":
        means = torch.full((channels,), -12.0)
        means[_LIKELY_CLASSES if channels > 1 else 0] = -2.5
        return means, 1.5
    if name == "dec_bbox_head.0.layers.2":
        return torch.tensor([0, 0, 1.5, 1.5]), 0.5
    if "cv2" in name:  # distances of about three cells, as they are or as distributions over 16
        return (torch.full((4,), 3.0), 0.4) if channels == 4 else (-((torch.arange(64) % 16 - 3.0) ** 2) / 2, 0.7)
    return (torch.zeros(channels), 1) if "cv4" in name else None


def _rescaling(means, deviation):
    def hook(layer, _, output):
        values = output.movedim(1 if isinstance(layer, nn.Conv2d) else -1, 0).flatten(1)
        gains = deviation / values.std(1)
        layer.weight *= gains.view(-1, *[1] * (layer.weight.ndim - 1))
        layer.bias.copy_(means + (layer.bias - values.mean(1)) * gains)

    return hook
