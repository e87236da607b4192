"""YOLOX's head as its repository exports it: offsets within a cell and log sizes, in units of the cell's stride."""

import numpy as np

from boxsieve.detectors.graphs import NodeList
from boxsieve.detectors.options import PRESETS
from boxsieve.detectors.sources import grids, yolo
from boxsieve.detectors.sources.head import HEAD_FLAGS, Head, HeadLayout, Outputs, with_opset
from boxsieve.detectors.sources.onnx_file import OnnxFile

_THRESHOLDS = {"conf_thres": 0.01, "iou_thres": 0.65}  # `test_conf` and `nmsthre` of its experiments
_FIRST_CLASS = 5
_FOLLOWS_THE_GRID = 0.9  # as a correlation


def _prepare(file: OnnxFile) -> OnnxFile:
    return with_opset(file, 11).knowing("the yolox family", **PRESETS["yolox"])


def _fits(outputs: Outputs) -> bool:
    return len(outputs.tensors) == len(outputs.tables) == 1 and outputs.tables[0].dims[1] > _FIRST_CLASS


def _read(outputs: Outputs) -> Head:
    fixed = ("box_units", "score_format", "size_range")  # the last, since the grids are those of one size
    outputs.source.allow_only([*(name for name in HEAD_FLAGS if name not in fixed), "multi_label"], "YOLOX")
    (table,) = outputs.tables
    rows, channels = table.dims
    classes = channels - _FIRST_CLASS
    if (stated := outputs.stated_classes(classes)) not in (None, classes):
        raise outputs.misfit(f"{stated} classes are named, but YOLOX with {channels} channels has {classes}")
    cells = _cells(outputs, rows)
    places, strides = cells[:, :2], cells[:, 2:]
    if grids.correlation(outputs.samples[table.name][0, :, 0], (places * strides)[:, 0]) > _FOLLOWS_THE_GRID:
        raise outputs.misfit("its boxes are decoded already: pass --layout yolo-objectness --preprocess yolox")

    nodes = NodeList("head")
    values, scale = nodes.cast(table.name, np.float32), nodes.floats(strides[None])
    centres = nodes.add("Mul", nodes.add("Add", nodes.columns(values, 0, 2), nodes.floats(places[None])), scale)
    sizes = nodes.add("Mul", nodes.add("Exp", nodes.columns(values, 2, 4)), scale)
    nodes.add("Concat", centres, sizes, nodes.columns(values, 4, channels), axis=2, output="prediction")
    return Head(nodes, "yolo_nms", ["prediction"], _THRESHOLDS | yolo.parameters(outputs, classes, True), classes)


def _cells(outputs: Outputs, rows: int) -> np.ndarray:
    height, width = outputs.file.canvas.height, outputs.file.canvas.width
    options = [grids.cells(height, width, strides) for strides in grids.STRIDES]
    for cells in options:
        if len(cells) == rows:
            return cells
    raise outputs.misfit(f"YOLOX at {height}x{width} has {len(options[0])} rows, for strides 8, 16 and 32, not {rows}")


YOLOX = HeadLayout("one output [N,B,5+C]   with grid offsets and log sizes", _fits, _read, prepare=_prepare)
