"""`--head FILE.py`: the user's own decoding, traced once and appended to the graph."""

import io
import warnings
from dataclasses import replace

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import nn

from boxsieve.core.errors import BoxsieveError
from boxsieve.detectors.finish import with_keypoints
from boxsieve.detectors.graphs import BATCH_AXIS, NodeList, opset_of, with_prefix
from boxsieve.detectors.pipeline import Pipeline
from boxsieve.detectors.sources import yolo
from boxsieve.detectors.sources.head import HEAD_FLAGS, Head, Outputs, head_pipeline, with_opset
from boxsieve.detectors.sources.head_file import HeadFile
from boxsieve.detectors.sources.onnx_file import OnnxFile, Samples, original_name

_OLDEST_OPSET, _NEWEST_OPSET = 13, 20  # torch's tracer writes no newer one, and too few operators in older ones
_PREFIX = "decode/"
_VALUE_DEPENDENT = {"NonZero", "NonMaxSuppression", "Compress", "Unique"}
_TOLERANCE = 1e-3


def prepare(file: OnnxFile) -> OnnxFile:
    fixed = ("layout", "box_units", "score_format", "size_range")
    allowed = [name for name in HEAD_FLAGS if name not in fixed]
    file.source.allow_only([*allowed, "head", "multi_label", "background_class"], "--head")
    file = with_opset(file, _OLDEST_OPSET)
    # A head's anchors and factors are those of one size, so the tensor model takes no other.
    return replace(file, inputs=file.inputs.fixed_at(file.canvas))


def pipeline(outputs: Outputs) -> Pipeline:
    file, source = outputs.file, outputs.source
    assert source.head is not None
    head_file = HeadFile(source.head)
    samples = {name: _as_given(value) for name, value in outputs.samples.items()}
    expected = head_file.results({original_name(name): value for name, value in samples.items()})
    classes = expected["scores"].shape[2]
    if (stated := outputs.stated_classes(classes)) not in (None, classes):
        raise head_file.error(f"{stated} classes are named, but 'scores' has {classes}")
    if (source.background_class or 0) >= classes:
        raise head_file.error(f"--background-class: expected less than {classes}, got {source.background_class}")

    nodes = NodeList("head")
    traced = _trace(head_file, samples, list(expected), opset_of(file.model))
    _check_trace(head_file, traced, file, samples, list(expected))
    for index, (name, value) in enumerate(samples.items()):
        nodes.cast(name, value.dtype, output=f"{_PREFIX}input_{index}")
    nodes.nodes += traced
    _add_prediction(nodes, expected, source.background_class)
    head = Head(nodes, "yolo_nms", ["prediction"], yolo.parameters(outputs, classes, False), classes)
    result = head_pipeline(file, head)
    if "keypoints" not in expected:
        return result
    points, values = expected["keypoints"].shape[2:]
    return with_keypoints(result, f"{result.detection_step}.detection_extras", points, 3 if values == 3 else 2)


def _as_given(value: np.ndarray) -> np.ndarray:
    return value.astype(np.float32) if value.dtype.kind == "f" else value


class _Decode(nn.Module):
    def __init__(self, head_file: HeadFile, names: list[str], keys: list[str]) -> None:
        super().__init__()
        self.head_file, self.names, self.keys = head_file, names, keys

    def forward(self, *values: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results = self.head_file.call({name: x.clone() for name, x in zip(self.names, values, strict=True)})
        return tuple(results[key].float() for key in self.keys)


def _trace(head_file: HeadFile, samples: Samples, keys: list[str], opset: int) -> list[onnx.NodeProto]:
    """Return nodes from `input_0` and so on to the keys, all behind `_PREFIX`."""
    inputs, written = [f"input_{index}" for index in range(len(samples))], io.BytesIO()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the sizes that tracing fixes, which are fixed on purpose
            torch.onnx.export(
                _Decode(head_file, [original_name(name) for name in samples], keys),
                tuple(map(torch.tensor, samples.values())),
                written,
                input_names=inputs,
                output_names=keys,
                dynamic_axes={name: {0: BATCH_AXIS} for name in inputs},
                opset_version=min(opset, _NEWEST_OPSET),
                dynamo=False,
            )
        model = onnx.load_from_string(written.getvalue())
        if opset > _NEWEST_OPSET:
            model = onnx.version_converter.convert_version(model, opset)
    except BoxsieveError:
        raise
    except Exception as error:  # torch's exporter raises many types
        raise head_file.error(f"torch cannot write decode() as ONNX: {str(error).strip().splitlines()[0]}") from error
    graph = with_prefix(model, _PREFIX).graph
    if not _VALUE_DEPENDENT.isdisjoint(node.op_type for node in graph.node):
        raise head_file.error("decode() picks values by a mask or by NMS: return every box, and use torch.where")
    nodes = [*(onnx.helper.make_node("Constant", [], [x.name], value=x) for x in graph.initializer), *graph.node]
    for node in nodes:
        node.name = node.name and _PREFIX + node.name  # torch may have named the file's nodes alike
        _use_single_precision(node)
    return nodes


def _use_single_precision(node: onnx.NodeProto) -> None:
    """Anchors from NumPy are float64, which TensorRT lacks."""
    for attribute in node.attribute:
        if attribute.t.data_type == onnx.TensorProto.DOUBLE:
            attribute.t.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(attribute.t).astype(np.float32)))
        elif node.op_type == "Cast" and attribute.name == "to" and attribute.i == onnx.TensorProto.DOUBLE:
            attribute.i = onnx.TensorProto.FLOAT


def _check_trace(
    head_file: HeadFile, traced: list[onnx.NodeProto], file: OnnxFile, samples: Samples, keys: list[str]
) -> None:
    """Compare the nodes with the function on other values, and where the graph allows it on another batch size."""
    others = {name: np.roll(value, 1, 1)[: file.fixed_batch or 1] for name, value in samples.items()}
    expected = head_file.results({original_name(name): value for name, value in others.items()})
    feeds = {f"{_PREFIX}input_{index}": value for index, value in enumerate(others.values())}
    advice = "take the batch size from x.shape[0] and not len(x), and build new tensors in place of changing views"
    try:
        actual = file.with_nodes(traced).run(feeds, [_PREFIX + key for key in keys])
    except BoxsieveError as error:
        raise head_file.error(f"decode() does not run once it is traced: {advice} ({error.__cause__})") from error
    for key, value in zip(keys, actual.values(), strict=True):
        if value.shape != expected[key].shape or not np.allclose(value, expected[key], _TOLERANCE, _TOLERANCE, True):
            raise head_file.error(f"{key!r} comes out differently once decode() is traced: {advice}")


def _add_prediction(nodes: NodeList, results: Samples, background: int | None) -> None:
    """Arrange the results as a YOLO head, whose further channels follow each box through NMS."""
    starts, ends = nodes.columns(f"{_PREFIX}boxes", 0, 2), nodes.columns(f"{_PREFIX}boxes", 2, 4)
    scores = f"{_PREFIX}scores"
    if background is not None:  # a score passes only above the threshold, so 0 never does
        scores = nodes.add("Mul", scores, nodes.floats(np.arange(results["scores"].shape[2]) != background))
    parts = [
        nodes.add("Mul", nodes.add("Add", starts, ends), nodes.floats(0.5)),
        nodes.add("Sub", ends, starts),
        scores,
    ]
    if "keypoints" in results:
        parts.append(
            nodes.add("Reshape", f"{_PREFIX}keypoints", nodes.integers([0, 0, results["keypoints"][0, 0].size]))
        )
    nodes.add("Transpose", nodes.add("Concat", *parts, axis=2), perm=[0, 2, 1], output="prediction")
