"""The inputs of a user's graph, and the canvas that photos are put on for it."""

from collections.abc import Sequence
from typing import NamedTuple

import onnx

from boxsieve.detectors.graphs import Tensor, declared_shape, in_words
from boxsieve.detectors.options import Options
from boxsieve.steps.canvas import Canvas
from boxsieve.steps.further_inputs import FURTHER_INPUTS

INPUT_OPTIONS = ("size_range", "resize", "pad_value", "channel_order", "pixel_range", "mean", "std")
_YOLO_GREY = 114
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
    def size(self) -> tuple[int, ...]:
        return self.shape[1:3] if self.channel_axis == 3 else self.shape[2:]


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


def canvas_for(inputs: GraphInputs, options: Options, usual_size: tuple[int, int] | None) -> Canvas:
    dtype, further = Tensor.declared_by(inputs.image).dtype.name, {tensor.name for tensor in inputs.further}
    height, width = _size(inputs.size, options, usual_size)
    pixel_range = options.pixel_range or (255 if dtype == "uint8" else 1)
    mean, std = tuple(options.mean or (0.0,) * 3), tuple(options.std or (1.0,) * 3)
    if options.pixel_range is None and max(*mean, *std) > pixel_range:
        raise ValueError("--mean or --std is above 1: add --pixel-range 255 if they are for pixels of 0 to 255")
    if inputs.shape[inputs.channel_axis] == 1:
        if len(set(mean)) > 1 or len(set(std)) > 1:
            raise ValueError("its input has one channel: give --mean and --std the same value three times")
        mean, std = mean[:1], std[:1]
    stretches = any(FURTHER_INPUTS[name].tells_photo_size for name in further)  # PaddleDetection and RT-DETR
    return Canvas(
        height,
        width,
        resize=options.resize or ("stretch" if stretches else "pad" if further else "letterbox"),
        pad_value=_YOLO_GREY if options.pad_value is None else options.pad_value,
        channel_order=options.channel_order or "rgb",
        channels_last=inputs.channel_axis == 3,
        pixel_range=pixel_range,
        mean=mean,
        std=std,
        normalized_boxes=options.box_units == "normalized",
        photo_boxes=options.box_units == "normalized" and "pixel_mask" in further,  # as DETR's: of what the mask leaves
        dtype=dtype,
        filter=options.filter or ("pillow" if "orig_target_sizes" in further else "opencv"),
    )


def as_flags(canvas: Canvas) -> str:
    return f"--size {canvas.height}x{canvas.width} --resize {canvas.resize} {value_flags(canvas)}"


def value_flags(canvas: Canvas) -> str:
    mean, std = (" ".join(f"{x:g}" for x in (values * 3)[:3]) for values in (canvas.mean, canvas.std))
    return (
        f"--filter {canvas.filter} --channel-order {canvas.channel_order} --pixel-range {canvas.pixel_range:g} "
        f"--mean {mean} --std {std}{', in grey' if canvas.channels == 1 else ''}"
    )


def _size(declared: tuple[int, ...], options: Options, usual_size: tuple[int, int] | None) -> tuple[int, ...]:
    if options.size is not None:
        if any(fixed not in (-1, given) for fixed, given in zip(declared, options.size, strict=True)):
            raise ValueError(f"--size differs from the graph's own {'x'.join(map(str, declared))}")
        return options.size
    if -1 not in declared:
        return declared
    if usual_size is not None:
        return usual_size
    raise ValueError("the input's height and width are dynamic: choose them with --size, such as --size 640x640")
