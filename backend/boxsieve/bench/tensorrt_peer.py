"""TensorRT's EfficientNMS plugin as a contender, in an engine of its own."""

import functools
import tempfile
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import TensorProto, helper

from boxsieve.bench import answers, inputs
from boxsieve.bench.cases import Case, Peer
from boxsieve.tensorrt.build import build_plans
from boxsieve.tensorrt.loaded_plan import LoadedPlan
from boxsieve.tensorrt.recipes import GRAPH_FILE, PLAN_FILE, PlanRecipe
from boxsieve.tensorrt.runtime import load_plan

_THRESHOLD, _LIMIT = 0.25, 300
_OUTPUTS = {
    "num_detections": (TensorProto.INT32, (1,)),
    "detection_boxes": (TensorProto.FLOAT, (_LIMIT, 4)),
    "detection_scores": (TensorProto.FLOAT, (_LIMIT,)),
    "detection_classes": (TensorProto.INT32, (_LIMIT,)),
}


def plugin_model(batch: int, rows: int, classes: int) -> onnx.ModelProto:
    attributes: dict[str, Any] = {"score_threshold": _THRESHOLD, "iou_threshold": 0.5, "max_output_boxes": _LIMIT}
    attributes |= {"background_class": -1, "score_activation": 0, "box_coding": 0, "plugin_version": "1"}
    graph = helper.make_graph(
        [helper.make_node("EfficientNMS_TRT", ["boxes", "scores"], list(_OUTPUTS), domain="TRT", **attributes)],
        "nms",
        [
            helper.make_tensor_value_info("boxes", TensorProto.FLOAT, (batch, rows, 4)),
            helper.make_tensor_value_info("scores", TensorProto.FLOAT, (batch, rows, classes)),
        ],
        [helper.make_tensor_value_info(name, kind, (batch, *shape)) for name, (kind, shape) in _OUTPUTS.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17), helper.make_opsetid("TRT", 1)])


@functools.cache
def _plan(batch: int, rows: int, classes: int) -> LoadedPlan:
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(plugin_model(batch, rows, classes), Path(folder, GRAPH_FILE))
        build_plans(Path(folder), [PlanRecipe(".", {}, batch)])
        return load_plan(Path(folder, PLAN_FILE))


def _run(boxes: Any, scores: Any) -> dict[str, Any]:
    plan, dtypes = _plan(*scores.shape), {TensorProto.INT32: torch.int32, TensorProto.FLOAT: torch.float32}
    outputs = {
        name: scores.new_empty((len(scores), *shape), dtype=dtypes[kind]) for name, (kind, shape) in _OUTPUTS.items()
    }
    addresses = {name: tensor.data_ptr() for name, tensor in {"boxes": boxes, "scores": scores, **outputs}.items()}
    plan.enqueue(addresses, torch.cuda.current_stream().cuda_stream)
    return outputs


CASE = Case(
    f"dense {_THRESHOLD}",
    "efficient_nms",
    inputs.dense,
    {"score_threshold": _THRESHOLD, "max_output_boxes": _LIMIT},
    lambda result: answers.detected_boxes(result._asdict()),
    Peer("EfficientNMS", _run, answers.detected_boxes),
)
