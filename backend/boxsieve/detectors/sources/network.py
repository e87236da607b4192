"""Parts of a user's graph as steps, with the sizes at which they work."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx

from boxsieve.core.errors import BoxsieveError
from boxsieve.detectors.graphs import Tensor, extract
from boxsieve.detectors.pipeline import PREPROCESS, GraphStep, tensors_of
from boxsieve.detectors.sources.image_input import as_flags, value_flags
from boxsieve.detectors.sources.onnx_file import OnnxFile, Samples
from boxsieve.steps.canvas import Canvas

NETWORK = "network"
_SHORTEST_SIDE = 32  # of a scaled photo that a plan takes without padding


class Network(NamedTuple):
    step: GraphStep
    samples: list[Samples]  # its outputs on each canvas that was tried
    notes: list[str]
    canvas: Canvas


def network_of(file: OnnxFile, outputs: Sequence[str]) -> Network:
    """Return the graph from the image to `outputs`. By now the preprocessing must be known."""
    canvas = file.known_canvas()
    if canvas.resize == "fit":
        return _for_unpadded_photos(file, outputs)
    if canvas.stride is not None:
        return _for_photos_own_sizes(file, outputs, canvas.stride)
    notes = [f"Photos are prepared as with {as_flags(canvas)}, by {_origins_of_pixels(file)}"]
    if file.fixed_batch == 1:
        notes.append("The graph takes one image at a time: give it a dynamic batch axis to let Triton batch it")
    feeds = [file.noise(each) for each in _canvases_to_try(file)]
    try:
        samples = [file.run(each, outputs) for each in feeds]
        for run in samples:  # a traced reshape can turn a larger image into a larger batch
            for name, value in run.items():
                file.batch_first(name, value)
    except BoxsieveError:
        if file.source.size_range or len(feeds) == 1:
            raise
        feeds = feeds[:1]  # tracing often fixes the size inside a graph, as it does the batch
        samples = [file.run(feeds[0], outputs)]
        notes.append("The graph does not work at twice this size, so the tensor ensemble takes only this one")
    step = graph_step(file, NETWORK, tensors_of(PREPROCESS, *feeds[0]), feeds, samples)
    if step.plan_graph is not None:
        step = step._replace(
            plan_notes=["The plan takes only this size: give --size-range if tensor clients send others"]
        )
    return Network(step, samples, notes, canvas)


def _origins_of_pixels(file: OnnxFile) -> str:
    origins = (file.source.origins.get(name) for name in ("resize", "channel_order", "pixel_range", "mean", "std"))
    return ", ".join(dict.fromkeys(filter(None, origins)))


def _for_photos_own_sizes(file: OnnxFile, outputs: Sequence[str], stride: int) -> Network:
    """Each photo is padded only to multiples of the stride, so the step takes all those up to the canvas's size."""
    canvas = file.canvas

    def noise(width: int, height: int) -> Samples:
        return file.noise(dataclasses.replace(canvas, height=height, width=width, stride=None))

    for side in range(stride, max(canvas.largest_size), stride):  # a traced top k needs enough candidates
        smallest = noise(min(side, canvas.width), min(side, canvas.height))
        with contextlib.suppress(BoxsieveError):
            result = file.run(smallest, outputs)
            if all(len(value) == file.sample_batch for value in result.values()):
                break
    else:
        fixed = network_of(file.taking("", stride=None), outputs)
        return fixed._replace(notes=[*fixed.notes, "The graph fails at smaller sizes, so each photo is padded to this"])

    full = noise(*canvas.largest_size)
    samples, bounds = [file.run(full, outputs), result], (smallest, full, noise(canvas.width, canvas.height))
    step = graph_step(file, NETWORK, tensors_of(PREPROCESS, *full), [full, smallest], samples)._replace(
        ranges={name: [each[name].shape[1:] for each in bounds] for name in full},
        plan_graph=None,
        plan_notes=[f"The plan refuses a photo that is scaled to a side below {side}"] if side > stride else (),
    )
    note = (
        f"Photos are prepared as with {as_flags(canvas)}, by {_origins_of_pixels(file)}, "
        f"but padded only to multiples of {stride}. With --size, all are padded to one canvas"
    )
    return Network(step, samples, [note], canvas)


def _for_unpadded_photos(file: OnnxFile, outputs: Sequence[str]) -> Network:
    """Each photo has its own size, so the step takes all up to the canvas's."""
    canvas = file.canvas
    feeds = [file.noise(canvas, photo) for photo in ((3, 1), (1, 3))]
    try:
        samples = [file.run(each, outputs) for each in feeds]
    except BoxsieveError as error:
        raise BoxsieveError(f"{error}\nIf it works only at the size of its export, give that with --size") from error
    step = graph_step(file, NETWORK, tensors_of(PREPROCESS, *feeds[0]), feeds, samples)
    sides = [min(side, canvas.height) for side in (_SHORTEST_SIDE, canvas.short_edge or canvas.height, canvas.height)]
    ranges = {
        tensor.name: [tuple(side if size == -1 else size for size in tensor.dims) for side in sides]
        for tensor in _tensors_of(feeds)
    }
    note = (
        f"Photos are scaled to a short edge of {canvas.short_edge} and a long one of at most {canvas.long_edge}, "
        f"and run one at a time without padding, with {value_flags(canvas)}"
    )
    return Network(step._replace(ranges=ranges, plan_graph=None), samples, [note], canvas)


def graph_step(
    file: OnnxFile, name: str, sources: Mapping[str, str], feeds: Sequence[Samples], results: Sequence[Samples]
) -> GraphStep:
    """Return the graph between the tensors of some runs. Without bounds, a plan takes only the first's sizes."""
    batch, has_range = file.fixed_batch, bool(file.source.size_range)

    def between(*ends: Sequence[Samples]) -> onnx.ModelProto:
        return extract(file.model, *([x.declaration(batch) for x in _tensors_of(runs)] for runs in ends))

    ranges = {key: [run[key].shape[1:] for run in feeds] for key in feeds[0]} if has_range else None
    largest = {key: value.shape[1:] for key, value in results[-1 if has_range else 0].items()}
    for_plan = between(feeds[:1], results[:1]) if len(feeds) > 1 and not has_range else None
    graph = between(feeds, results)
    return GraphStep(name, graph, sources, ranges, largest, from_file=True, fixed_batch=batch, plan_graph=for_plan)


def _canvases_to_try(file: OnnxFile) -> list[Canvas]:
    """Return the canvas and any other sizes, in order. A tensor's size stays free if it differs between them."""
    declared, size = file.inputs.size, (file.canvas.height, file.canvas.width)
    sizes: list[Sequence[int]] = [size]
    if file.source.size_range:
        smallest, largest = file.source.size_range
        sizes = [smallest, size, largest]
        for fixed, low, usual, high in zip(declared, *sizes, strict=True):
            if not low <= usual <= high or (fixed != -1 and low != high):
                raise file.error(
                    f"--size-range: expected a smaller and a larger size than {size[0]}x{size[1]}, "
                    f"where the input {list(file.inputs.shape)} is dynamic"
                )
    elif -1 in declared:  # twice the size is still a multiple of the network's stride
        sizes.append([2 * usual if fixed == -1 else usual for fixed, usual in zip(declared, size, strict=True)])
    return [dataclasses.replace(file.canvas, height=height, width=width) for height, width in sizes]


def _tensors_of(runs: Sequence[Samples]) -> list[Tensor]:
    tensors = []
    for name, value in runs[0].items():
        axes = zip(*(run[name].shape[1:] for run in runs), strict=True)
        tensors.append(Tensor(name, value.dtype, tuple(sizes[0] if len(set(sizes)) == 1 else -1 for sizes in axes)))
    return tensors
