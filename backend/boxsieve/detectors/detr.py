"""DETR: one network, then `box_with_nms_limit` for the threshold and the order.

It gives what transformers gives for the photo alone: padding has no effect, and nothing is clipped. Nothing is
suppressed either, unless export is given `--iou-threshold`.
"""

import contextlib
import functools
from pathlib import Path

import torch
from torch import nn

from boxsieve.core.class_names import names_by_class
from boxsieve.core.errors import BoxsieveError, import_extra
from boxsieve.detectors.pipeline import Pipeline, tensors_of
from boxsieve.detectors.sources.built_in import (
    NETWORK_INPUTS,
    box_nms_step,
    built_in_pipeline,
    example_inputs,
    imagenet_canvas,
    traced_step,
)
from boxsieve.detectors.sources.hugging_face_configs import CONFIG, PROCESSOR, processor_of
from boxsieve.detectors.sources.source import Source
from boxsieve.steps.canvas import Canvas

HUB_MODEL = "facebook/detr-resnet-50"
HUB_REVISION = "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b"
_MASK_STRIDE = 16  # DETR samples its mask at stride 32, or at 16 with a dilated backbone
_NMS_PARAMETERS = {
    "cls_agnostic_bbox_reg": True,
    "input_boxes_include_bg_cls": False,  # "no object" is the last column
    "output_classes_include_bg_cls": False,
}


def pipeline(source: Source) -> Pipeline:
    source.allow_only(["weights", "no_nms"], "detr")
    canvas, outputs = canvas_for(source), ["scores", "boxes"]
    nms = box_nms_step(tensors_of("network", *outputs), _NMS_PARAMETERS, source.needing_no_nms("the detr family"))
    model = load_model(source.weights)
    labels = model.config.id2label
    class_names = names_by_class(source.class_names or [labels[index] for index in range(len(labels))], len(labels))
    _make_batch_norms_foldable(model)
    network = traced_step("network", _Network(model), canvas, example_inputs(canvas), NETWORK_INPUTS, outputs)
    return built_in_pipeline(canvas, [network], nms, class_names, source)._replace(clips_boxes=False)


def canvas_for(source: Source) -> Canvas:
    """A saved folder's image processor says how its photos were prepared."""
    if source.weights is not None:
        saved = processor_of(source.weights / CONFIG)
        for fact, refusal in saved.obstacles.items():
            if getattr(source, fact) is None:
                raise BoxsieveError(refusal)
        facts = {name: getattr(saved, name) for name in ("short_edge", "long_edge", "pixel_range", "mean", "std")}
        if saved.pixel_range and saved.mean is None:  # it does not normalise
            facts |= {"mean": (0.0,) * 3, "std": (1.0,) * 3}
        if saved.resize == "stretch":
            facts |= {"resize": saved.resize, "size": saved.size}
        source = source.knowing(f"its {PROCESSOR}", **facts)
    return imagenet_canvas(source, "pillow", "detr")


def load_model(folder: Path | None = None) -> nn.Module:
    """`folder` is what `save_pretrained` wrote."""
    transformers = import_extra("transformers", "export")
    import_extra("timm", "export")
    if folder is not None and not (folder / "config.json").is_file():
        raise BoxsieveError(f"--weights: expected a folder with a DETR model's config.json and weights, got {folder}")
    location, revision = (HUB_MODEL, HUB_REVISION) if folder is None else (str(folder), None)
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        # Eager attention exports as plain products and a softmax.
        model, report = transformers.DetrForObjectDetection.from_pretrained(
            location, revision=revision, attn_implementation="eager", output_loading_info=True
        )
    except (OSError, RuntimeError, ValueError) as error:
        raise BoxsieveError(f"cannot load {location}: {str(error).splitlines()[0]}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)
    if missing := sorted(report["missing_keys"]):  # transformers would fill them with random numbers
        raise BoxsieveError(f"{location} is not a DETR detector: it lacks {len(missing)} weights, such as {missing[0]}")
    return model.float().eval()


class _Network(nn.Module):
    """Returns `scores` [N,Q,C+1], zero but for each query's best class, and `boxes` [N,Q,4] in canvas pixels."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: torch.Tensor, im_shape: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        height, width = im_shape[:, 0:1, None], im_shape[:, 1:2, None]

        @functools.cache
        def mask(stride: int) -> torch.Tensor:
            rows, columns = (torch.arange(0, side, stride).float() for side in images.shape[2:])
            return ((rows.view(1, -1, 1) < height) & (columns.view(1, 1, -1) < width)).float()

        def zero_padding(_: nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
            """DETR's own mask reaches only its attention. Beside a photo alone, the backbone's layers read zeros."""
            stride = int(images.shape[2]) // int(inputs[0].shape[2])
            return inputs[0] * mask(stride)[:, None] if stride > 1 else inputs[0]

        with contextlib.ExitStack() as hooks:
            for layer in filter(_reads_neighbours, self.model.modules()):
                hooks.enter_context(layer.register_forward_pre_hook(zero_padding))
            result = self.model(pixel_values=images, pixel_mask=mask(_MASK_STRIDE))

        probabilities = result.logits.softmax(-1)
        objects, no_object = probabilities[..., :-1], probabilities[..., -1:]
        best = objects * (objects == objects.amax(-1, keepdim=True)).float()

        centres, sizes = result.pred_boxes[..., :2], result.pred_boxes[..., 2:]
        corners = torch.cat([centres - sizes / 2, centres + sizes / 2], -1)
        return torch.cat([best, no_object], -1), corners * torch.cat([width, height, width, height], -1)


def _reads_neighbours(layer: nn.Module) -> bool:
    return isinstance(layer, nn.MaxPool2d) or (isinstance(layer, nn.Conv2d) and layer.kernel_size != (1, 1))


def _make_batch_norms_foldable(module: nn.Module) -> None:
    """The exporter folds torch's own batch norm into the convolution before it, but not DETR's frozen one."""
    for name, child in module.named_children():
        if type(child).__name__ == "DetrFrozenBatchNorm2d":
            foldable = nn.BatchNorm2d(len(child.weight))
            foldable.load_state_dict(dict(child.state_dict()))
            setattr(module, name, foldable)
        else:
            _make_batch_norms_foldable(child)
