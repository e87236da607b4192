"""Reading an ONNX file whole. An export holds the weights of other files itself, so that it can be moved."""

import ast
import contextlib
import shlex
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

import onnx
import onnx_ir

from boxsieve.core.errors import BoxsieveError
from boxsieve.detectors.graphs import subgraphs

_LARGEST_MODEL = 2**31 - 1  # protobuf's limit
_ULTRALYTICS_TASKS = ("detect", "segment", "pose", "obb", "classify", "semantic", "depth")
_ULTRALYTICS_KEYS = {
    *("description", "author", "date", "version", "license", "docs", "stride", "task", "head", "batch", "imgsz"),
    *("names", "args", "channels", "end2end", "kpt_shape", "kpt_names"),
}
_CHECKPOINT_ENDINGS = (".pt", ".pth", ".ckpt", ".torchscript")
_LONGEST_INDEX = 2**24  # bytes of a checkpoint's pickle that are searched
# By a name that only that toolkit's checkpoints hold. The first that is found counts.
_EXPORT_COMMANDS = {
    b"ultralytics.nn": ("Ultralytics", "yolo export model={} format=onnx dynamic=True"),
    b"models.yolo": ("YOLOv5 and YOLOv7, in their repositories", "python export.py --weights {}"),
    b"refpoint_embed": ("RF-DETR", "python -c 'import rfdetr, sys; rfdetr.from_checkpoint(sys.argv[1]).export()' {}"),
    b"roi_heads.mask_predictor": ("Mask R-CNN", "boxsieve export mask_rcnn --weights {} --out DIR"),
    b"roi_heads.keypoint_predictor": ("Keypoint R-CNN", "boxsieve export keypoint_rcnn --weights {} --out DIR"),
    b"roi_heads.box_predictor": ("Faster R-CNN", "boxsieve export faster_rcnn --weights {} --out DIR"),
    b"classification_head.cls_logits": ("RetinaNet", "boxsieve export retinanet --weights {} --out DIR"),
}


def read_model(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        if not model.graph.node:
            raise ValueError("it holds no graph")
        _read_linked_weights(model, path)
        return _sorted(model)
    except Exception as error:  # protobuf's errors share no narrower base
        advice = _export_commands(path) if path.suffix.lower() in _CHECKPOINT_ENDINGS else ""
        raise BoxsieveError(f"{path} cannot be read as ONNX: {error}{advice}") from error


def _export_commands(checkpoint: Path) -> str:
    """Unpickling would run the file's code, so its pickle is only searched."""
    index = b""
    with contextlib.suppress(zipfile.BadZipFile, StopIteration), zipfile.ZipFile(checkpoint) as archive:
        index = archive.open(next(x for x in archive.namelist() if x.endswith("data.pkl"))).read(_LONGEST_INDEX)
    found = [each for mark, each in _EXPORT_COMMANDS.items() if mark in index][:1] or _EXPORT_COMMANDS.values()
    lines = [f"  {command.format(shlex.quote(str(checkpoint)))}  # {toolkit}" for toolkit, command in found]
    return "\n".join(["", "A PyTorch checkpoint is exported by its own toolkit's command:", *lines])


def metadata_of(model: onnx.ModelProto) -> dict[str, Any]:
    return {entry.key: _literal(entry.value) for entry in model.metadata_props}


def is_from_ultralytics(metadata: Mapping[str, Any]) -> bool:
    """Other toolkits state a `task` too, beside keys of their own, for networks that take other pixels."""
    if "task" not in metadata and "end2end" not in metadata:
        return False
    is_in_its_form = metadata.keys() <= _ULTRALYTICS_KEYS and metadata.get("task", "detect") in _ULTRALYTICS_TASKS
    return is_in_its_form or metadata.get("author") == "Ultralytics"


def _literal(text: str) -> Any:
    """Ultralytics writes its metadata as Python literals, and words as they are."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return text


def _sorted(model: onnx.ModelProto) -> onnx.ModelProto:
    """Converters append their casts at the end. ONNX Runtime takes that, but our edits need the nodes in order."""
    editable = onnx_ir.from_proto(model)
    editable.graph.sort()
    return onnx_ir.to_proto(editable)


def _read_linked_weights(model: onnx.ModelProto, path: Path) -> None:
    """ONNX's own loader refuses symbolic links, of which Hugging Face's cache is made."""
    size = path.stat().st_size
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    for tensor in (*model.graph.initializer, *_tensors_in(nodes)):
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            continue
        entries = {entry.key: entry.value for entry in tensor.external_data}
        source, offset = _weights_file(path, entries.get("location", "")), int(entries.get("offset", 0))
        available = source.stat().st_size - offset
        length = int(entries.get("length", available))
        if not 0 <= length <= available:
            raise ValueError(f"{source} ends before the weights {tensor.name!r} do")
        if (size := size + length) > _LARGEST_MODEL:
            raise ValueError("with its weights it is over 2 GiB, the most that export takes")
        with source.open("rb") as file:
            file.seek(offset)
            tensor.raw_data = file.read(length)
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")


def _weights_file(path: Path, location: str) -> Path:
    if PurePath(location).is_absolute() or ".." in PurePath(location).parts:
        raise ValueError(f"expected its weights within its own folder, got {location!r}")
    for folder in (path.parent, path.resolve().parent):
        if (folder / location).is_file():
            return folder / location
    raise ValueError(f"its weights are in {location!r}, which is not beside it")


def _tensors_in(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.TensorProto]:
    for node in nodes:
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))
        for graph in subgraphs(node):
            yield from graph.initializer
            yield from _tensors_in(graph.node)
