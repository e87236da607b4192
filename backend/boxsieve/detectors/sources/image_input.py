"""The image input of a user's graph, and the canvas that photos are put on for it."""

import onnx

from boxsieve.detectors.graphs import Tensor, declared_shape, in_words
from boxsieve.detectors.options import Options
from boxsieve.steps.canvas import Canvas

INPUT_OPTIONS = ("size_range", "resize", "pad_value", "channel_order", "pixel_range", "mean", "std")
_YOLO_GREY = 114
_INPUT_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.UINT8)


def image_input(graph: onnx.GraphProto) -> onnx.ValueInfoProto:
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [info for info in graph.input if info.name not in weights]
    if len(inputs) == 1 and inputs[0].type.tensor_type.elem_type in _INPUT_TYPES:
        shape = declared_shape(inputs[0])
        if len(shape) == 4 and 3 in (shape[1], shape[3]):
            return inputs[0]
    found = ", ".join(map(in_words, inputs))
    raise ValueError(f"expected one input, [N,3,H,W] or [N,H,W,3] of float32, float16 or uint8, got {found}")


def canvas_for(image: onnx.ValueInfoProto, options: Options, usual_size: tuple[int, int] | None) -> Canvas:
    shape = declared_shape(image)
    dtype, channels_last = Tensor.declared_by(image).dtype.name, shape[1] != 3
    height, width = _size(shape[1:3] if channels_last else shape[2:], options, usual_size)
    pixel_range = options.pixel_range or (255 if dtype == "uint8" else 1)
    mean, std = tuple(options.mean or (0.0,) * 3), tuple(options.std or (1.0,) * 3)
    if options.pixel_range is None and max(*mean, *std) > pixel_range:
        raise ValueError("--mean or --std is above 1: add --pixel-range 255 if they are for pixels of 0 to 255")
    return Canvas(
        height,
        width,
        resize=options.resize or "letterbox",
        pad_value=_YOLO_GREY if options.pad_value is None else options.pad_value,
        channel_order=options.channel_order or "rgb",
        channels_last=channels_last,
        pixel_range=pixel_range,
        mean=mean,
        std=std,
        normalized_boxes=options.box_units == "normalized",
        dtype=dtype,
        filter=options.filter or "opencv",
    )


def as_flags(canvas: Canvas) -> str:
    return (
        f"--size {canvas.height}x{canvas.width} --resize {canvas.resize} "
        f"--filter {canvas.filter} --channel-order {canvas.channel_order} --pixel-range {canvas.pixel_range:g} "
        f"--mean {' '.join(f'{x:g}' for x in canvas.mean)} --std {' '.join(f'{x:g}' for x in canvas.std)}"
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
