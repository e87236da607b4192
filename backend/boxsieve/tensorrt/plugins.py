"""NMS as layers of a TensorRT engine. Import this module before building such an engine, and before loading one.

It registers the plugins of `plugins_core` through TensorRT's Python plugin API, in the namespace `boxsieve`.
"""

import inspect
from types import GenericAlias
from typing import Any

import tensorrt as trt
import tensorrt.plugin as trtp

from boxsieve.core.errors import import_extra
from boxsieve.cuda.spaces import cupy_space
from boxsieve.ops.odtk import RetinaNetDetections
from boxsieve.ops.results import Detections
from boxsieve.tensorrt.plugins_core import PLUGINS, Buffer, Plugin

cupy = import_extra("cupy", "cuda13")

_TYPES = {
    "float32": trt.DataType.FLOAT,
    "float16": trt.DataType.HALF,
    "bfloat16": trt.DataType.BF16,
    "int32": trt.DataType.INT32,
    "int64": trt.DataType.INT64,
}
_TYPE_NAMES = {dtype: name for name, dtype in _TYPES.items()}


def add_efficient_nms(
    network: trt.INetworkDefinition,
    boxes: trt.ITensor,
    scores: trt.ITensor,
    anchors: trt.ITensor | None = None,
    **parameters: Any,
) -> Detections:
    """Add `boxsieve.efficient_nms`, with that function's keywords, and return its output tensors."""
    if anchors is None:
        return Detections(*_add(network, "efficient_nms", (boxes, scores), parameters))
    return Detections(*_add(network, "efficient_nms_with_anchors", (boxes, scores, anchors), parameters))


def add_retinanet_nms(
    network: trt.INetworkDefinition, scores: trt.ITensor, boxes: trt.ITensor, classes: trt.ITensor, **parameters: Any
) -> RetinaNetDetections:
    """Add `boxsieve.retinanet_nms`, with that function's keywords, and return its output tensors."""
    return RetinaNetDetections(*_add(network, "retinanet_nms", (scores, boxes, classes), parameters))


def _add(network: Any, name: str, inputs: tuple[Any, ...], parameters: dict[str, Any]) -> list[Any]:
    layer = network.add_plugin(getattr(trtp.op.boxsieve, name)(*inputs, **PLUGINS[name].attributes(parameters)))
    return [layer.get_output(index) for index in range(layer.num_outputs)]


def _register(name: str, plugin: Plugin) -> None:
    count = len(plugin.inputs)

    def describe(*inputs: Any, **attributes: Any) -> tuple[Any, ...]:
        images, specs = inputs[0].shape_expr[0], plugin.output_specs(attributes)
        return tuple(trtp.from_shape_expr((images, *each.tail), _TYPES[each.dtype]) for each in specs)

    def enqueue(*arguments: Any, stream: int) -> None:
        inputs, values, outputs = arguments[:count], arguments[count:-1], arguments[-1]
        attributes = dict(zip(plugin.attribute_types, values, strict=True))
        with cupy.cuda.ExternalStream(stream):
            plugin.run(cupy_space(cupy.cuda.runtime.getDevice()), _buffers(inputs), attributes, _buffers(outputs))

    # TensorRT reads a plugin's inputs, attributes and output count from these two signatures.
    # It serialises the attributes that the second one names.
    describe.__signature__ = _signature(  # type: ignore[attr-defined]
        {**dict.fromkeys(plugin.inputs, trtp.TensorDesc), **plugin.attribute_types},
        GenericAlias(tuple, (trtp.TensorDesc,) * len(plugin.outputs)),
    )
    enqueue.__signature__ = _signature(  # type: ignore[attr-defined]
        {
            **dict.fromkeys(plugin.inputs, trtp.Tensor),
            **plugin.attribute_types,
            "outputs": tuple[trtp.Tensor],
            "stream": int,
        },
        None,
    )
    trtp.register(f"boxsieve::{name}")(describe)
    trtp.impl(f"boxsieve::{name}")(enqueue)


def _signature(annotations: dict[str, Any], returns: Any) -> inspect.Signature:
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(name, kind, annotation=each) for name, each in annotations.items()]
    return inspect.Signature(parameters, return_annotation=returns)


def _buffers(tensors: Any) -> list[Buffer]:
    return [Buffer(each.data_ptr, tuple(each.shape), _TYPE_NAMES.get(each.dtype, each.dtype.name)) for each in tensors]


for _name, _plugin in PLUGINS.items():
    _register(_name, _plugin)
