"""The trained YOLOX of ../shared, dressed as the files that other toolkits write, with the right answers.

Unlike the graphs of heads.py, these look at their pixels, so they show a wrong preprocessing. Each one first undoes
its toolkit's normalisation.
"""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper, parser, version_converter

YOLOX = Path(__file__).parents[3] / "shared/models/yolox_nano.onnx"
SIZE, CLASSES, QUERIES = 416, 80, 300
NAMES = [f"thing {index}" for index in range(CLASSES)]
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
_GRID = np.float32([[x, y, s] for s in (8, 16, 32) for y in range(SIZE // s) for x in range(SIZE // s)])
CONSTANTS = {
    "cells": _GRID[:, :2],
    "strides": _GRID[:, 2:],
    "mean": np.float32(MEAN).reshape(3, 1, 1),
    "std": np.float32(STD).reshape(3, 1, 1),
    "reversed": np.int64([2, 1, 0]),
    "parts": np.int64([2, 2, 1, CLASSES]),
    "queries": np.int64([QUERIES]),
    "first": np.int64([0]),
    "last": np.int64([-1]),
    "white": np.float32(255),
    "half": np.float32(0.5),
    "one": np.float32(1),
    "tiny": np.float32(1e-12),
    "side": np.float32(SIZE),
}

# From the input, `image`, to what YOLOX was trained on.
BGR_255 = "seen = Identity(image)"
RGB_UNIT = "bright = Mul(image, white) seen = Gather<axis=1>(bright, reversed)"
IMAGENET = "spread = Mul(image, std) unit = Add(spread, mean) " + RGB_UNIT.replace("image", "unit")
DECODE = """
    raw = Network(seen)
    offsets, logs, objectness, chances = Split<axis=2>(raw, parts)
    places = Add(offsets, cells) centres = Mul(places, strides) spans = Exp(logs) sizes = Mul(spans, strides)
    halves = Mul(sizes, half) starts = Sub(centres, halves) ends = Add(centres, halves)
    centred = Concat<axis=2>(centres, sizes) corners = Concat<axis=2>(starts, ends) products = Mul(objectness, chances)
"""
BEST_QUERIES = """
    tops = ReduceMax<axes=[2], keepdims=0>(products) top_scores, ranks = TopK(tops, queries)
    picks = Squeeze(ranks, first)
    top_centred = Gather<axis=1>(centred, picks) top_corners = Gather<axis=1>(corners, picks)
    top_products = Gather<axis=1>(products, picks) top_classes = ArgMax<axis=2, keepdims=0>(top_products)
"""
IMAGE = f"float[1,3,{SIZE},{SIZE}] image"


class Case(NamedTuple):
    model: onnx.ModelProto
    flags: str  # of `boxsieve export`. With them, the file is served rightly
    silent: str | None = None  # flags that say too little: the right answer or a clear refusal
    beside: Mapping[str, str] = {}  # files that the toolkit writes next to the graph
    stretch: int | None = None  # OpenCV's interpolation, where photos are stretched and not padded
    nms: bool = True

    def save(self, folder: Path) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in self.beside.items():
            (folder / name).write_text(text)
        onnx.save(self.model, folder / "model.onnx")
        return folder / "model.onnx"


def dressed(signature: str, body: str, **constants: np.ndarray) -> onnx.ModelProto:
    """Return a graph in ONNX's text form, with YOLOX in place of its node `Network`."""
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> dressed {signature} {{ {body} }}')
    network = onnx.compose.add_prefix(version_converter.convert_version(onnx.load(YOLOX), 17), "net/").graph
    nodes = []
    for node in model.graph.node:
        if node.op_type != "Network":
            nodes.append(node)
            continue
        nodes.append(helper.make_node("Identity", node.input, [network.input[0].name]))
        nodes += [*network.node, helper.make_node("Identity", [network.output[0].name], node.output)]
    wanted = {each.name for each in model.graph.output}
    kept = []
    for node in reversed(nodes):
        if wanted & set(node.output):
            wanted |= set(node.input)
            kept.insert(0, node)
    weights = [numpy_helper.from_array(np.asarray(v), k) for k, v in (CONSTANTS | constants).items() if k in wanted]
    graph = helper.make_graph(kept, "dressed", model.graph.input, model.graph.output, [*network.initializer, *weights])
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=8)


def right_answer(case: Case, photo: Path, threshold: float = 0.5, rounded: bool = False) -> np.ndarray:
    """Return rows of x1, y1, x2, y2, score and class, best first, clipped to the photo. NMS is at IoU 0.65.

    YOLOX truncates a scaled photo's sides, where others round them. That one row moves scores by over 0.02.
    """
    pixels = cv2.imread(str(photo))
    size = np.float32(pixels.shape[1::-1])
    if case.stretch is None:
        scale = (SIZE / size).min().repeat(2)
        scaled = cv2.resize(pixels, tuple((size * scale + 0.5 * rounded).astype(int)))
        canvas = cv2.copyMakeBorder(scaled, 0, SIZE - len(scaled), 0, SIZE - scaled.shape[1], 0, value=(114,) * 3)
    else:
        scale, canvas = SIZE / size, cv2.resize(pixels, (SIZE, SIZE), interpolation=case.stretch)
    [[raw]] = onnxruntime.InferenceSession(YOLOX).run(None, {"images": np.float32(canvas.transpose(2, 0, 1))[None]})
    centres, sizes = (raw[:, :2] + _GRID[:, :2]) * _GRID[:, 2:], np.exp(raw[:, 2:4]) * _GRID[:, 2:]
    scores = raw[:, 4:5] * raw[:, 5:]
    rows, classes = np.nonzero(scores > threshold)
    boxes, scores = np.hstack([centres - sizes / 2, sizes])[rows], scores[rows, classes]
    kept = np.int64(cv2.dnn.NMSBoxesBatched(boxes, scores, classes, 0, 0.65 if case.nms else 1)).ravel()
    corners = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]) / np.tile(scale, 2)
    return np.column_stack([corners.clip(0, np.tile(size, 2)), scores, classes])[kept]


NMS = "--score-threshold 0.5 --iou-threshold 0.65"


def decoded() -> Case:
    """YOLOX exported with its decoding. Nothing in the file says that it takes BGR from 0 to 255."""
    tail = "output = Concat<axis=2>(centred, objectness, chances)"
    model = dressed(f"({IMAGE}) => (float[1,3549,85] output)", f"{BGR_255} {DECODE} {tail}")
    layout = f"--layout yolo-objectness --num-classes {CLASSES} {NMS}"
    return Case(model, f"{layout} --preprocess yolox", silent=layout)


def legacy() -> Case:
    """YOLOX's first weights: today's layout, but RGB with ImageNet's mean and deviation."""
    model = dressed(f"({IMAGE}) => (float[1,3549,85] output)", f"{IMAGENET} output = Network(seen)")
    return Case(model, f"--layout yolox {NMS} --preprocess imagenet --resize pad", silent=f"--layout yolox {NMS}")


def wrong_box_coding() -> Case:
    """The NMS node says centre and size, and gets corners."""
    node = f"""num_dets, det_boxes, det_scores, det_classes = TRT.EfficientNMS_TRT<plugin_version="1", box_coding=1,
        background_class=-1, score_activation=0, max_output_boxes={QUERIES}, score_threshold=0.5, iou_threshold=0.65>"""
    results = "int32[1,1] num_dets, float[1,300,4] det_boxes, float[1,300] det_scores, int32[1,300] det_classes"
    model = dressed(f"({IMAGE}) => ({results})", f"{BGR_255} {DECODE} {node}(corners, products)")
    model.opset_import.append(helper.make_opsetid("TRT", 1))
    pixels = "--resize pad --channel-order bgr --pixel-range 255"
    return Case(model, f"{pixels} --box-format xyxy", silent=pixels)


def rf_detr() -> Case:
    """What rfdetr 1.13 writes: its metadata says everything."""
    tail = """dets = Div(top_centred, side) rest = Sub(one, top_products) odds = Div(top_products, rest)
        positive = Max(odds, tiny) labels = Log(positive)"""
    signature = f"({IMAGE}) => (float[1,300,4] dets, float[1,300,80] labels)"
    model = dressed(signature, f"{IMAGENET} {DECODE} {BEST_QUERIES} {tail}")
    facts = {
        **{"schema_version": 1, "producer_version": "1.13.0", "format": "onnx", "task": "detect"},
        **{"input_name": "image", "input_shape": [1, 3, SIZE, SIZE], "input_layout": "NCHW", "input_dtype": "float32"},
        **{"means": MEAN, "stds": STD, "pixel_scale": 1 / 255, "channel_order": "RGB"},
        **{"resize_interpolation": "bilinear", "resize_antialias": False},
        **{"outputs": {"pred_boxes": "dets", "pred_logits": "labels"}, "box_format": "cxcywh_normalized"},
        **{"class_names": NAMES, "class_id_to_name": dict(enumerate(NAMES)), "num_classes": CLASSES},
        **{"num_select": QUERIES, "selection_policy": "all_logits", "num_keypoints_per_class": []},
        **{"trace_alpha": 0.2, "upsample_masks_to_image_size": True, "patch_size": 16, "num_windows": 2},
    }
    helper.set_model_props(model, {"rfdetr_inference": json.dumps(facts)})
    return Case(model, "", stretch=cv2.INTER_LINEAR, nms=False)


def paddle_rt_detr() -> Case:
    """PaddleDetection's RT-DETR: rows of class, score and box, scaled by the graph; a count; infer_cfg.yml."""
    tail = """photo = Div(im_shape, scale_factor) sides = Gather<axis=1>(photo, xyxy) fractions = Div(top_corners, side)
        scaled = Mul(fractions, sides) ids = Cast<to=1>(top_classes) id_column = Unsqueeze(ids, last)
        score_column = Unsqueeze(top_scores, last) rows = Concat<axis=2>(id_column, score_column, scaled)
        bbox = Squeeze(rows, first) bbox_num = Cast<to=6>(queries)"""
    signature = f"(float[1,2] im_shape, {IMAGE}, float[1,2] scale_factor) => (float[300,6] bbox, int32[1] bbox_num)"
    model = dressed(signature, f"{RGB_UNIT} {DECODE} {BEST_QUERIES} {tail}", xyxy=np.int64([1, 0, 1, 0]))
    config = f"""mode: paddle
draw_threshold: 0.5
metric: COCO
use_dynamic_shape: false
arch: DETR
Preprocess:
- {{type: Resize, target_size: [{SIZE}, {SIZE}], keep_ratio: false, interp: 2}}
- {{type: NormalizeImage, mean: [0.0, 0.0, 0.0], std: [1.0, 1.0, 1.0], norm_type: none}}
- {{type: Permute}}
label_list: {json.dumps(NAMES)}
"""
    return Case(model, "", beside={"infer_cfg.yml": config}, stretch=cv2.INTER_CUBIC, nms=False)


CASES: dict[str, Callable[[], Case]] = {
    each.__name__: each for each in (decoded, legacy, wrong_box_coding, rf_detr, paddle_rt_detr)
}
