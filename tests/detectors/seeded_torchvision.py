"""torchvision's detectors with seeded weights, scaled so that scores spread out and boxes move as a trained model's."""

import contextlib

import pytest
import torch
from torch import nn
from torchvision.models import detection

from tests.detectors.samples import channels_first, photo

FEW_PROPOSALS = {"rpn_post_nms_top_n_test": 50}  # a box head's work does not shrink with the canvas


@contextlib.contextmanager
def _seeded(build, **keywords):
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = build(weights=None, weights_backbone=None, **keywords)
        for name, module in model.backbone.named_modules():
            if isinstance(module, nn.BatchNorm2d):
                module.momentum = 1
                module.weight *= 0.2 if name.endswith("bn3") else 1
        pixels = torch.from_numpy(channels_first(photo("coffee", 256, 256)))
        features = model.backbone.train()(model.transform.normalize(pixels)[None])
        yield model.eval(), list(features.values())


def seeded_rcnn(classes, build=detection.fasterrcnn_resnet50_fpn, **keywords):
    with _seeded(build, num_classes=classes, **keywords) as (model, _):
        model.rpn.head.cls_logits.weight *= 8
        model.rpn.head.bbox_pred.weight *= 2
        predictor = model.roi_heads.box_predictor
        predictor.cls_score.weight *= 12
        predictor.bbox_pred.weight *= 6
    return model


def seeded_retinanet(classes, build):
    with _seeded(build, num_classes=classes) as (model, features):
        head = model.head
        last = {1.2: head.classification_head.cls_logits, 0.2: head.regression_head.bbox_reg}
        for (spread, layer), output in zip(last.items(), head(features[:1]).values(), strict=True):
            layer.weight *= spread / output.std()
        head.classification_head.cls_logits.bias.fill_(-3)
    return model


def on_canvas(images, height, width):
    return torch.stack([nn.functional.pad(x, (0, width - x.shape[2], 0, height - x.shape[1])) for x in images])


def torchvision_result(model, image, canvas, photo_size=None):
    """The whole model, but padding to our canvas. `image` is already scaled, from a photo of this width and height."""
    scaled = torch.from_numpy(channels_first(image))
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(model.transform, "resize", lambda _, target: (model.transform.normalize(scaled), target))
        patch.setattr(model.transform, "batch_images", lambda images, size_divisible: on_canvas(images, *canvas))
        (result,) = model([torch.zeros(3, *(photo_size or image.size)[::-1])])
    return {name: values.numpy() for name, values in result.items()}


def as_detections(result):
    return result["boxes"], result["scores"], result["labels"]
