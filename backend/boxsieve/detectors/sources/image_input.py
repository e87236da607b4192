"""The inputs of a user's graph, and the canvas that photos are put on for it."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import onnx

from boxsieve.detectors.graphs import Tensor, declared_shape, in_words
from boxsieve.detectors.options import PRESETS, YOLO_GREY
from boxsieve.detectors.sources.source import Source
from boxsieve.steps.canvas import Canvas
from boxsieve.steps.further_inputs import FURTHER_INPUTS

INPUT_FLAGS = ("preprocess", "size_range", "resize", "pad_value", "channel_order", "pixel_range", "mean", "std")
_PRESET_ADVICE = """Say how its photos were prepared in training, with those flags or with --preprocess:
  --preprocess yolo      letterbox, RGB, 0 to 1
  --preprocess yolox     top left corner, BGR, 0 to 255
  --preprocess imagenet  stretched, RGB, 0 to 1 with ImageNet's mean and deviation
A flag beside it changes one part, as in --preprocess yolo --resize stretch."""
_INPUT_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.UINT8)


class GraphInputs(NamedTuple):
    image: onnx.ValueInfoProto
    further: Sequence[Tensor]
    channel_axis: int  # of `shape`

    @property
    def lacks_batch_axis(self) -> bool:
        return len(declared_shape(self.image)) == 3

    @property
    def shape(self) -> tuple[int, ...]:
        """The image's, with a batch axis."""
        return (1, *declared_shape(self.image))[-4:]

    @property
    def channels(self) -> int:
        return self.shape[self.channel_axis]

    @property
    def dtype(self) -> str:
        return Tensor.declared_by(self.image).dtype.name

    @property
    def size(self) -> tuple[int, ...]:
        return self.shape[1:3] if self.channel_axis == 3 else self.shape[2:]

    def fixed_at(self, canvas: Canvas) -> "GraphInputs":
        image = copy.deepcopy(self.image)
        axes = image.type.tensor_type.shape.dim
        height, width = axes[-3:-1] if canvas.channels_last else axes[-2:]
        height.dim_value, width.dim_value = canvas.height, canvas.width
        return self._replace(image=image)


def inputs_of(graph: onnx.GraphProto) -> GraphInputs:
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [info for info in graph.input if info.name not in weights]
    others = [info for info in inputs if info.name not in FURTHER_INPUTS]
    for image in sorted(others, key=lambda info: -len(declared_shape(info))):
        if axis := _channel_axis(image):
            return GraphInputs(image, [_further(info) for info in inputs if info.name != image.name], axis)
    found = ", ".join(map(in_words, inputs))
    raise ValueError(
        f"expected one input, [N,3,H,W] or [N,H,W,3] of float32, float16 or uint8, or with one channel, got {found}"
    )


def _channel_axis(info: onnx.ValueInfoProto) -> int | None:
    shape = declared_shape(info)
    if len(shape) not in (3, 4) or info.type.tensor_type.elem_type not in _INPUT_TYPES:
        return None
    last_is_named = info.type.tensor_type.shape.dim[-1].dim_param.lower() in (
        "c",
        "channel",
        "channels",
        "num_channels",
    )
    for count in (3, 1, -1):
        for axis in (3, 1) if last_is_named else (1, 3):
            if shape[axis - 4] == count and (count != -1 or len(shape) == 4):
                return axis
    return None


def _further(info: onnx.ValueInfoProto) -> Tensor:
    if info.name not in FURTHER_INPUTS:
        raise ValueError(
            f"nothing fills its input {in_words(info)}: expected one image and {', '.join(FURTHER_INPUTS)}"
        )
    known, tensor = FURTHER_INPUTS[info.name], Tensor.declared_by(info)
    if not known.is_map and tensor.dims == (-1,):
        tensor = tensor._replace(dims=(2,))
    if not known.takes(tensor.dims) or (info.name == "scale_factor" and tensor.dtype.kind != "f"):
        raise ValueError(
            f"expected its input {info.name!r} to be {known.form} as toolkits write it, got {in_words(info)}"
        )
    return tensor


def canvas_of(source: Source, inputs: GraphInputs, channels: int) -> Canvas:
    """Raise `ValueError` unless the geometry, the channel order and the values are all known."""
    if inputs.dtype == "uint8":
        plain = {"pixel_range": 255, "mean": None, "std": None}
        source = source.taking("its input", **{name: x for name, x in plain.items() if not source.is_told(name)})
    order = source.channel_order or ("rgb" if channels == 1 else None)
    if source.resize is None or order is None or source.pixel_range is None:
        needed = {
            "the geometry (--resize)": source.resize,
            "the channel order (--channel-order)": order,
            "the values (--pixel-range, and any --mean and --std)": source.pixel_range,
        }
        unknown = ", ".join(words for words, value in needed.items() if value is None)
        raise ValueError(f"it does not say how photos become its input. Unknown: {unknown}.\n{_PRESET_ADVICE}")

    mean, std = tuple(source.mean or (0.0,) * 3), tuple(source.std or (1.0,) * 3)
    if source.is_told("mean", "std") and not source.is_told("pixel_range") and max(*mean, *std) > source.pixel_range:
        raise ValueError("--mean or --std is above 1: add --pixel-range 255 if they are for pixels of 0 to 255")
    if channels == 1 and (len(set(mean)) > 1 or len(set(std)) > 1):
        raise ValueError("its input has one channel: give --mean and --std the same value three times")
    has_edges = source.resize != "stretch" and source.short_edge is not None
    height, width = _size(inputs.size, source)
    is_free = inputs.size == (-1, -1) and not source.is_told("size", "size_range")
    if stride := source.stride if is_free and source.resize in ("letterbox", "pad") else None:
        height, width = height + -height % stride, width + -width % stride
    return Canvas(
        height,
        width,
        resize=source.resize,
        short_edge=source.short_edge if has_edges else None,
        long_edge=source.long_edge if has_edges else None,
        rounding=(source.rounding if has_edges or source.resize == "pad" else None) or "nearest",
        pad_value=YOLO_GREY if source.pad_value is None and not source.pads_with_zeros else source.pad_value,
        channel_order=order,
        channels_last=inputs.channel_axis == 3,
        pixel_range=source.pixel_range,
        mean=(mean * 3)[:channels],
        std=(std * 3)[:channels],
        normalized_boxes=source.box_units == "normalized",
        dtype=inputs.dtype,
        filter=source.filter or "opencv",
        stride=stride,
    )


def with_stand_ins(source: Source) -> Source:
    """For runs on noise, which show a graph's shapes whatever its pixels are. Some families are known only by those."""
    return source.knowing("a stand-in", **PRESETS["yolo"])


def as_flags(canvas: Canvas) -> str:
    return f"--size {canvas.height}x{canvas.width} --resize {canvas.resize} {value_flags(canvas)}"


def value_flags(canvas: Canvas) -> str:
    mean, std = (" ".join(f"{x:g}" for x in (values * 3)[:3]) for values in (canvas.mean, canvas.std))
    return (
        f"--filter {canvas.filter} --channel-order {canvas.channel_order} --pixel-range {canvas.pixel_range:g} "
        f"--mean {mean} --std {std}{', in grey' if canvas.channels == 1 else ''}"
    )


def _size(declared: tuple[int, ...], source: Source) -> tuple[int, ...]:
    if source.size is not None and source.is_told("size"):
        if any(fixed not in (-1, given) for fixed, given in zip(declared, source.size, strict=True)):
            raise ValueError(f"--size differs from the graph's own {'x'.join(map(str, declared))}")
        return source.size
    if -1 not in declared:
        return declared
    if source.size is not None:
        return source.size
    raise ValueError("the input's height and width are dynamic: choose them with --size, such as --size 640x640")
