"""The plugins without TensorRT: their attributes, their outputs, and a run on raw device addresses."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from boxsieve.core.job import output_shapes
from boxsieve.core.operand import DTYPES_BY_NAME, ITEM_SIZES, DType, Operand
from boxsieve.cuda.device import Strided, packed_strides
from boxsieve.cuda.spaces import Adopted, CudaSpace
from boxsieve.ops import odtk, tensorrt
from boxsieve.ops.operator import Operator, freeze
from boxsieve.ops.results import Detections

_NO_LIMIT = -1  # TensorRT cannot serialise None


class Buffer(NamedTuple):
    """One of an engine's tensors, in C order on the device. `dtype` is NumPy's name for its type."""

    address: int
    shape: tuple[int, ...]
    dtype: str


class OutputSpec(NamedTuple):
    tail: tuple[int, ...]  # the shape after the batch axis
    dtype: str


class Plugin(NamedTuple):
    """An operator with a fixed list of inputs. Its outputs depend on the attributes and the batch size alone."""

    operator: Operator[Any]
    inputs: tuple[str, ...]
    attribute_types: dict[str, type]
    outputs: tuple[str, ...]

    def attributes(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Check the operator's keywords, and return all of them in the order and the types that TensorRT wants."""
        values = {name: freeze(name, value) for name, value in given.items()}
        for name, value in values.items():
            if isinstance(value, tuple):
                raise TypeError(f"{name}: expected one number, since the plugin takes no lists, got {value!r}")
        self.output_specs(values)
        attributes = {}
        for name, kind in self.attribute_types.items():
            value = values.get(name, self.operator.signature.parameters[name].default)
            attributes[name] = _NO_LIMIT if value is None else kind(value)
        return attributes

    def output_specs(self, attributes: Mapping[str, Any]) -> list[OutputSpec]:
        """TensorRT asks before it knows any size, so the operator is shown one box."""
        shapes = self._one_box(attributes)
        operands = {
            name: Operand(name, 0, shapes[name], (0,) * len(shapes[name]), DType.FLOAT32) for name in self.inputs
        }
        job, layout = self.operator.trace({**operands, **attributes}, padded=False)
        return [
            OutputSpec(shape[1:], output.dtype.name.lower())
            for shape, output in zip(output_shapes(layout, job.images), layout.outputs, strict=True)
        ]

    def run(
        self, space: CudaSpace, inputs: Sequence[Buffer], attributes: Mapping[str, Any], outputs: Sequence[Buffer]
    ) -> None:
        """Queue the operator on the space's current stream. It writes straight into `outputs`, and does not wait."""
        arrays = {
            name: Adopted(_strided(name, buffer), space) for name, buffer in zip(self.inputs, inputs, strict=True)
        }
        call = self.operator.prepare({**arrays, **attributes}, padded=False, space=space)
        plan = call.plan
        expected = [
            (shape, each.dtype.name.lower()) for shape, each in zip(plan.shapes, plan.layout.outputs, strict=True)
        ]
        if (got := [(each.shape, each.dtype) for each in outputs]) != expected:
            raise ValueError(f"outputs: expected {expected}, got {got}")
        plan.bind_outputs(call.table, [each.address for each in outputs])
        space.engine.run((plan,), call.table)

    def _one_box(self, attributes: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
        if self.operator is odtk.retinanet_nms:
            return {"scores": (1, 1), "boxes": (1, 6 if attributes.get("rotated") else 4), "classes": (1, 1)}
        classes = 2**31  # so that any `background_class` is among them
        return {"boxes": (1, 1, 4), "scores": (1, 1, classes), "anchors": (1, 1, 4)}


def _strided(name: str, buffer: Buffer) -> Strided:
    if buffer.dtype not in DTYPES_BY_NAME:
        raise TypeError(f"{name}: expected a tensor of {', '.join(DTYPES_BY_NAME)}, got {buffer.dtype}")
    item_size = ITEM_SIZES[DTYPES_BY_NAME[buffer.dtype]]
    return Strided(buffer.address, buffer.shape, packed_strides(buffer.shape, item_size), buffer.dtype, item_size, None)


_EFFICIENT_NMS_ATTRIBUTES: dict[str, type] = {
    "score_threshold": float,
    "iou_threshold": float,
    "max_output_boxes": int,
    "background_class": int,
    "score_activation": bool,
    "box_coding": int,
    "class_agnostic": bool,
    "max_output_boxes_per_class": int,
    "pre_top_k": int,
}
# A plugin has no optional inputs, so anchors make a second one.
PLUGINS = {
    "efficient_nms": Plugin(tensorrt.efficient_nms, ("boxes", "scores"), _EFFICIENT_NMS_ATTRIBUTES, Detections._fields),
    "efficient_nms_with_anchors": Plugin(
        tensorrt.efficient_nms, ("boxes", "scores", "anchors"), _EFFICIENT_NMS_ATTRIBUTES, Detections._fields
    ),
    "retinanet_nms": Plugin(
        odtk.retinanet_nms,
        ("scores", "boxes", "classes"),
        {"nms_thresh": float, "detections_per_im": int, "rotated": bool},
        odtk.RetinaNetDetections._fields,
    ),
}
