"""DETR: one network, then `box_with_nms_limit` for the threshold, the order and the rare duplicate.

With `--no-nms` it gives what transformers gives for the photo alone: nothing is suppressed or clipped, and the canvas's
padding has no effect.
"""

import contextlib
import functools
from pathlib import Path

import torch
from torch import nn

from boxsieve.core.class_names import names_by_class
from boxsieve.core.errors import BoxsieveError, import_extra
from boxsieve.detectors.pipeline import GraphStep, Pipeline, tensors_of
from boxsieve.detectors.sources.built_in import (
    LONG_EDGE,
    NETWORK_INPUTS,
    box_nms_step,
    built_in_pipeline,
    example_inputs,
    imagenet_canvas,
    trace,
)
from boxsieve.detectors.sources.source import Source
from boxsieve.steps.canvas import Canvas

HUB_MODEL = "facebook/detr-resnet-50"
HUB_REVISION = "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b"
_MASK_STRIDE = 16  # DETR samples its mask at stride 32, or at 16 with a dilated backbone
_NMS_PARAMETERS = {
    "nms": 0.7,
    "cls_agnostic_bbox_reg": True,
    "input_boxes_include_bg_cls": False,  # "no object" is the last column
    "output_classes_include_bg_cls": False,
}


def pipeline(source: Source) -> Pipeline:
    source.allow_only(["weights", "no_nms"], "detr")
    canvas = canvas_for(source)
    nms = box_nms_step(tensors_of("network", "scores", "boxes"), _NMS_PARAMETERS, source)
    model = load_model(source.weights)
    labels = model.config.id2label
    class_names = names_by_class(source.class_names or [labels[index] for index in range(len(labels))], len(labels))
    _make_batch_norms_foldable(model)
    graph = trace(
        _Network(model, canvas, hides_padding=bool(source.no_nms)), example_inputs(canvas), ["scores", "boxes"]
    )
    steps = [GraphStep("network", graph, NETWORK_INPUTS)]
    return built_in_pipeline(canvas, steps, nms, class_names, source)._replace(clips_boxes=not source.no_nms)


def canvas_for(source: Source) -> Canvas:
    """DETR has one scale, so upright photos need the room."""
    return imagenet_canvas(source, (LONG_EDGE, LONG_EDGE), "pillow", "detr")


def load_model(folder: Path | None = None) -> nn.Module:
    """`folder` is what `save_pretrained` wrote."""
    transformers = import_extra("transformers", "export")
    import_extra("timm", "export")
    if folder is not None and not (folder / "config.json").is_file():
        raise BoxsieveError(f"--weights: expected a folder with a DETR model's config.json and weights, got {folder}")
    location, revision = (HUB_MODEL, HUB_REVISION) if folder is None else (str(folder), None)
    transformers.logging.set_verbosity_error()
    try:
        # Eager attention exports as plain products and a softmax.
        model, report = transformers.DetrForObjectDetection.from_pretrained(
            location, revision=revision, attn_implementation="eager", output_loading_info=True
        )
    except (OSError, RuntimeError, ValueError) as error:
        raise BoxsieveError(f"cannot load {location}: {str(error).splitlines()[0]}") from error
    if missing := sorted(report["missing_keys"]):  # transformers would fill them with random numbers
        raise BoxsieveError(f"{location} is not a DETR detector: it lacks {len(missing)} weights, such as {missing[0]}")
    return model.float().eval()


class _Network(nn.Module):
    """Returns `scores` [N,Q,C+1], zero but for each query's best class, and `boxes` [N,Q,4] in canvas pixels."""

    def __init__(self, model: nn.Module, canvas: Canvas, hides_padding: bool) -> None:
        super().__init__()
        self.model, self.canvas, self.hides_padding = model, canvas, hides_padding

    def forward(self, images: torch.Tensor, im_shape: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        height, width = im_shape[:, 0:1, None], im_shape[:, 1:2, None]

        @functools.cache
        def mask(stride: int) -> torch.Tensor:
            rows, columns = (torch.arange(0.0, side, stride) for side in (self.canvas.height, self.canvas.width))
            return ((rows.view(1, -1, 1) < height) & (columns.view(1, 1, -1) < width)).float()

        def zero_padding(_: nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
            """DETR's own mask reaches only its attention. Beside a photo alone, the backbone's layers read zeros."""
            stride = self.canvas.height // int(inputs[0].shape[2])
            return inputs[0] * mask(stride)[:, None] if stride > 1 else inputs[0]

        with contextlib.ExitStack() as hooks:
            for layer in filter(_reads_neighbours, self.model.modules()) if self.hides_padding else ():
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
