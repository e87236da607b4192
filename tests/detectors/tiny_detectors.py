"""Small seeded one-stage detectors with the outputs of real ones, and graphs that only have their shapes."""

import warnings

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import nn

HEIGHT, WIDTH, STRIDE = 64, 96, 8
BOXES, CLASSES = HEIGHT * WIDTH // STRIDE**2, 3
FREE_AXES = {0: "batch", 2: "height", 3: "width"}
PLUGIN_OUTPUTS = {"num_dets": np.int32, "boxes": np.float32, "scores": np.float32, "det_classes": np.int32}


class TinyHead(nn.Module):
    """`finish(centres, sizes, logits, extras)` arranges the outputs. Each argument is [N,B,channels]."""

    def __init__(self, finish, channels=CLASSES, extras=0):
        super().__init__()
        self.finish, self.split = finish, [2, 2, channels, extras]
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.layers = nn.Sequential(
                nn.Conv2d(3, 16, STRIDE, STRIDE), nn.SiLU(), nn.Conv2d(16, sum(self.split), 3, padding=1)
            )
            self.priors = torch.randn(BOXES, channels)  # or plain areas would give equal scores
        self.layers[2].weight.data *= 12
        cells = torch.cartesian_prod(torch.arange(HEIGHT // STRIDE), torch.arange(WIDTH // STRIDE))
        self.cells = (cells.flip(1) + 0.5) * STRIDE
        self.eval().requires_grad_(False)

    def forward(self, images):
        offsets, sizes, logits, extras = self.layers(images).flatten(2).transpose(1, 2).split(self.split, 2)
        return self.finish(self.cells + offsets * 4, sizes.sigmoid() * 40 + 4, logits + self.priors, extras)


class AnySize(nn.Module):
    """`finish(boxes, scores, maps)` arranges the outputs."""

    def __init__(self, finish):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.finish, self.layer = finish, nn.Conv2d(3, 7, 8, 8).requires_grad_(False)

    def forward(self, images):
        maps = self.layer(images)
        rows = (4 * maps).sigmoid().flatten(2).transpose(1, 2)
        return self.finish(corners(64 * rows[..., :2], 16 * rows[..., 2:4]), rows[..., 4:], maps)


def corners(centres, sizes):
    return torch.cat([centres - sizes / 2, centres + sizes / 2], 2)


def yolo_rows(centres, sizes, logits, extras):
    return torch.cat([centres, sizes, logits.sigmoid(), extras], 2)


def yolo_columns(*parts):
    return yolo_rows(*parts).transpose(1, 2)


def with_prototypes(*parts):
    cells = parts[3].transpose(1, 2).reshape(-1, 2, 8, 12)
    return yolo_columns(*parts), torch.nn.functional.interpolate(cells - 0.3, scale_factor=2.0)


def with_points(centres, sizes, logits, extras):
    return yolo_columns(
        centres, sizes, logits, torch.cat([centres, extras.sigmoid(), centres + sizes, sizes[..., :1]], 2)
    )


def save(model, path, outputs=("output0",), *, batch=None, example=None, metadata=None, dynamo=False):
    """Without `batch`, the batch axis is dynamic."""
    example = torch.zeros(batch or 2, 3, HEIGHT, WIDTH) if example is None else example
    if batch:
        dynamic = {}
    elif dynamo:
        dynamic = {"dynamic_shapes": ({0: torch.export.Dim.DYNAMIC},)}
    else:
        dynamic = {"dynamic_axes": {"pixels": {0: "batch"}}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            model, (example,), path, input_names=["pixels"], output_names=[*outputs], dynamo=dynamo, **dynamic
        )
    graph = onnx.load(path)
    helper.set_model_props(graph, {key: str(value) for key, value in (metadata or {}).items()})
    onnx.save(graph, path)
    return path


def save_any_size(model, path, outputs):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        names = {"input_names": ["pixels"], "output_names": outputs, "dynamic_axes": {"pixels": FREE_AXES}}
        torch.onnx.export(model, (torch.zeros(1, 3, 32, 48),), path, dynamo=False, **names)
    return path


def save_constant_graph(path, outputs, *, input_shape=(1, 3, 32, 32), metadata=None):
    """`outputs` maps names to arrays, which the graph returns whatever its input."""
    nodes = [
        helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.float32(values)))
        for name, values in outputs.items()
    ]
    results = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, x.shape) for name, x in outputs.items()]
    image = helper.make_tensor_value_info("pixels", onnx.TensorProto.FLOAT, input_shape)
    graph = helper.make_graph(nodes, "constant", [image], results)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    helper.set_model_props(model, {key: str(value) for key, value in (metadata or {}).items()})
    onnx.save(model, path)
    return path


def add_plugin_node(path, anchors=None, outputs=PLUGIN_OUTPUTS, **attributes):
    """As graph surgeons do: the node's outputs are the graph's, and nothing declares their sizes."""
    model = onnx.load(path)
    inputs = [info.name for info in model.graph.output]
    if anchors is not None:
        model.graph.initializer.append(numpy_helper.from_array(anchors, "anchors"))
        inputs.append("anchors")
    model.graph.node.append(
        helper.make_node("EfficientNMS_TRT", inputs, list(outputs), plugin_version="1", **attributes)
    )
    model.graph.ClearField("output")
    for name, dtype in outputs.items():
        model.graph.output.append(
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), None)
        )
    onnx.save(model, path)
    return path


def yolo_values(*shape, axis):
    """Boxes in pixels in the first four channels of `axis`, and probabilities in the rest."""
    values = np.full(shape, 0.5)
    np.moveaxis(values, axis, 0)[:4] = 20
    return values
