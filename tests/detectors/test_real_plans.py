"""Every kind of graph that export writes, through TensorRT's parser and builder. TensorRT-RTX needs no GPU for that."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torchvision.models.detection import fasterrcnn_resnet50_fpn, fasterrcnn_resnet50_fpn_v2

from boxsieve.core.errors import BoxsieveError
from boxsieve.detectors import detr, faster_rcnn
from boxsieve.detectors.graphs import NodeList, Tensor, attributes_of, declared_shape
from boxsieve.detectors.sources.source import Source
from boxsieve.repository.revisions import read_recipes
from boxsieve.tensorrt.build import parsed
from boxsieve.tensorrt.library import import_tensorrt
from boxsieve.tensorrt.runtime import load_plan
from boxsieve.torch import efficient_nms
from tests.detectors.repositories import AS_YOLO, FOR_TENSORRT, ROOT, export, run
from tests.detectors.tiny_detectors import (
    BOXES,
    CLASSES,
    HEIGHT,
    PLUGIN_OUTPUTS,
    WIDTH,
    AnySize,
    TinyHead,
    add_plugin_node,
    corners,
    save,
    save_any_size,
    yolo_columns,
    yolo_rows,
)

PRECISIONS = pytest.mark.parametrize("precision", [[], ["--fp16"]], ids=["fp32", "fp16"])
HAS_GPU = torch.cuda.is_available()
TO_CORNERS = torch.tensor([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]])
NMS = {"score_threshold": 0.6, "iou_threshold": 0.45, "max_output_boxes": 10}
BYTES_LAST = torch.zeros(2, HEIGHT, WIDTH, 3, dtype=torch.uint8)
BYTES_FIRST = BYTES_LAST.permute(0, 3, 1, 2)


class After(nn.Module):
    def __init__(self, prepare, head):
        super().__init__()
        self.prepare, self.head = prepare, head

    def forward(self, pixels):
        return self.head(self.prepare(pixels))


def focus(pixels):
    """As YOLOX's first layer, which slices and joins the pixels before anything computes with them."""
    quarters = torch.cat([pixels[..., y::2, x::2] for x in (0, 1) for y in (0, 1)], 1)
    return nn.functional.pixel_shuffle(quarters.float() / 255, 2)


def pair(centres, sizes, logits, _):
    return corners(centres, sizes), logits.sigmoid()


def by_matrix(centres, sizes, logits, _):
    return torch.cat([centres, sizes], 2) @ TO_CORNERS, logits.sigmoid()


def by_distribution(centres, _, logits, bins):
    chances = bins.transpose(1, 2).reshape(-1, 4, 16, BOXES).transpose(2, 1).softmax(1)
    sides = nn.functional.conv2d(chances, torch.arange(16.0).view(1, 16, 1, 1)).reshape(-1, 4, BOXES).transpose(1, 2)
    return torch.cat([centres - 8 * sides[..., :2], centres + 8 * sides[..., 2:]], 2), logits.sigmoid()


def with_tail(centres, sizes, logits, extras):
    dets, labels = efficient_nms(corners(centres.flip(2), sizes.flip(2)), logits.sigmoid(), keep_top_k=10)
    return dets, dets[..., 4] * extras.flatten(1)[:, :1] + labels, extras


def with_masks(boxes, scores, maps):
    dets, _ = efficient_nms(boxes, scores, keep_top_k=10)
    return dets, maps * dets[:, :1, 4:, None]


def with_byte_masks(*parts):
    return yolo_columns(*parts), (parts[3] > 0).to(torch.uint8).transpose(1, 2).reshape(-1, 2, 8, 12)


def with_anchors(path, **settings):
    head = TinyHead(lambda _, __, logits, deltas: (deltas.reshape(-1, BOXES, CLASSES, 4), logits), extras=12)
    anchors = np.full((1, BOXES, 4), 20, np.float32)
    return add_plugin_node(save(head, path, ["d", "l"], **settings), anchors, box_coding=1, score_activation=1, **NMS)


def in_half(finish):
    head = TinyHead(finish).half()
    head.cells, head.priors = head.cells.half(), head.priors.half()
    return head


def cut_in_half(path):
    outputs = PLUGIN_OUTPUTS | {"boxes": np.float16, "scores": np.float16}
    return add_plugin_node(save(in_half(pair), path, "bs", example=HALF_PIXELS), outputs=outputs, **NMS)


def saved(model, outputs=("output0",), **settings):
    return lambda path: save(model, path, outputs, **settings)


YOLO, THREE, XYXY = TinyHead(yolo_columns), "--num-classes 3", "--box-format xyxy"
HALF_PIXELS, RANGE = BYTES_FIRST.half(), "--size 32x48 --size-range 16 64x96"
KINDS = {
    "yolo": (saved(YOLO), THREE),
    "yolo by dynamo": (saved(YOLO, dynamo=True), THREE),
    "objectness, one image": (saved(TinyHead(yolo_rows, channels=4), batch=1), THREE),
    "fixed batch": (saved(YOLO, batch=3), THREE),
    "uint8 masks": (saved(TinyHead(with_byte_masks, extras=2), ["output0", "masks"]), THREE),
    "boxes and scores": (saved(TinyHead(pair), "bs"), XYXY),
    "y first, classes first": (
        saved(TinyHead(lambda xy, wh, logits, _: (corners(xy, wh)[:, :, None], logits.transpose(1, 2))), "bs"),
        "--box-format yxyx --score-format logits",
    ),
    "corners by a matrix": (saved(TinyHead(by_matrix), "bs"), XYXY),
    "distributions": (saved(TinyHead(by_distribution, extras=64), "bs"), XYXY),
    "channels last": (saved(After(lambda x: x.permute(0, 3, 1, 2), YOLO), example=BYTES_LAST.float()), THREE),
    "uint8, channels last": (saved(After(lambda x: x.permute(0, 3, 1, 2) / 255, YOLO), example=BYTES_LAST), THREE),
    "uint8, focus": (saved(After(focus, YOLO), example=BYTES_FIRST), THREE),
    "uint8, fixed batch": (saved(After(focus, YOLO), example=BYTES_FIRST, batch=2), THREE),
    "FP16 input": (saved(in_half(yolo_columns), example=HALF_PIXELS), THREE),
    "size range": (lambda path: save_any_size(AnySize(lambda b, s, _: (b, s)), path, ["b", "s"]), f"{XYXY} {RANGE}"),
    "cut": (lambda path: add_plugin_node(save(TinyHead(pair), path, "bs"), **NMS), ""),
    "cut, tail, FP16 input": (cut_in_half, ""),
    "cut, anchors": (with_anchors, ""),
    "cut, tail": (saved(TinyHead(with_tail, extras=2), "dme"), "--box-format yxyx"),
    "cut, tail, fused": (saved(TinyHead(with_tail, extras=2), "dme"), "--box-format yxyx --fuse"),
    "cut, tail, fixed batch": (saved(TinyHead(with_tail, extras=2), "dme", batch=3), "--box-format yxyx"),
    "cut, tail, size range": (lambda path: save_any_size(AnySize(with_masks), path, ["d", "m"]), RANGE),
}


def layer_types(repository, recipe):
    """Also checks that TensorRT sees the inputs and outputs that the graph declares, and so the config."""
    tensorrt, graph = import_tensorrt(), onnx.load(repository / recipe.folder / "model.onnx").graph
    with parsed(tensorrt, repository, recipe.folder) as (_, network):
        tensors = [*map(network.get_input, range(network.num_inputs))]
        tensors += map(network.get_output, range(network.num_outputs))
        for tensor, info in zip(tensors, (*graph.input, *graph.output), strict=True):
            assert (tensor.name, tensorrt.nptype(tensor.dtype)) == (info.name, Tensor.declared_by(info).dtype)
            sizes = zip(tensor.shape, declared_shape(info), strict=True)
            assert all(-1 in (size, declared) or size == declared for size, declared in sizes)
        return [network.get_layer(index).type.name for index in range(network.num_layers)]


def check_plan(repository, recipe):
    layer_types(repository, recipe)
    path = repository / recipe.folder / "model.plan"
    assert path.stat().st_size > 0
    if HAS_GPU:
        run_once(load_plan(path), recipe, onnx.load(path.with_name("model.onnx")).graph)


def run_once(plan, recipe, graph):
    def on_gpu(shape, dtype):
        return torch.from_numpy(np.ones(shape, dtype)).cuda()

    assert {*plan.inputs, *plan.outputs} == {info.name for info in (*graph.input, *graph.output)}
    for name in recipe.dynamic_inputs:
        assert [plan.inputs[name].smallest, plan.inputs[name].largest] == recipe.profile(name)[::2]
    shapes = plan.set_input_shapes({name: each.largest for name, each in plan.inputs.items()})
    tensors = {name: on_gpu(each.largest, each.dtype) for name, each in plan.inputs.items()}
    tensors |= {name: on_gpu(shapes[name], dtype) for name, dtype in plan.outputs.items()}
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    plan.enqueue({name: tensor.data_ptr() for name, tensor in tensors.items()}, stream.cuda_stream)
    stream.synchronize()
    assert any((tensors[name] != 1).any() for name in plan.outputs)


@PRECISIONS
@pytest.mark.parametrize("kind", KINDS)
def test_export_builds_the_plans_of_an_onnx_file(kind, precision, tmp_path):
    write, flags = KINDS[kind]

    out = export(
        write(tmp_path / "own.onnx"), tmp_path / "models", "--target", "tensorrt", *AS_YOLO, *flags.split(), *precision
    )

    recipes = read_recipes(out)
    assert len(recipes) == 1 + ("tail" in kind)
    for recipe in recipes:
        check_plan(out, recipe)


@PRECISIONS
@pytest.mark.parametrize("kind", ["corners by a matrix", "distributions"])
def test_only_features_pass_through_layers_that_can_run_in_tf32(kind, precision, tmp_path):
    write, flags = KINDS[kind]
    out = export(write(tmp_path / "own.onnx"), tmp_path / "models", *FOR_TENSORRT, *AS_YOLO, *flags.split(), *precision)

    types = layer_types(out, *read_recipes(out))

    assert (types.count("CONVOLUTION"), types.count("MATRIX_MULTIPLY")) == (2, 0)


@PRECISIONS
def test_yolox_with_a_uint8_input_builds(precision, tmp_path):
    path = Path(ROOT.parent, "shared", "models", "yolox_nano.onnx")
    if not path.is_file():
        pytest.skip(f"needs {path}")
    model = onnx.load(path)
    model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.UINT8
    model.graph.ClearField("value_info")
    index, joined = next((i, node) for i, node in enumerate(model.graph.node) if node.op_type == "Concat")
    cast = onnx.helper.make_node("Cast", ["joined"], [joined.output[0]], to=onnx.TensorProto.FLOAT)
    joined.output[0] = "joined"
    model.graph.node.insert(index + 1, cast)
    onnx.save(model, tmp_path / "yolox.onnx")
    flags = ["--target", "tensorrt", "--layout", "yolox", *precision]

    out = export(tmp_path / "yolox.onnx", tmp_path / "models", *flags)

    check_plan(out, *read_recipes(out))


@pytest.fixture(scope="module", params=["detr", "faster_rcnn", "faster_rcnn_v2"])
def built_in(request, tmp_path_factory):
    """A detector's name. It is traced once for both precisions."""
    module, weights = detr, None
    if request.param != "detr":
        module, weights = faster_rcnn, tmp_path_factory.mktemp("weights") / "weights.pth"
        make = fasterrcnn_resnet50_fpn if request.param == "faster_rcnn" else fasterrcnn_resnet50_fpn_v2
        torch.save(make(weights_backbone=None, num_classes=3).state_dict(), weights)
    size = (64, 96) if request.param.endswith("_v2") else None  # the others' plans cover every photo's own size
    pipeline = module.pipeline(Source(size=size, max_batch_size=2, weights=weights))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "pipeline", lambda _: pipeline)
        yield request.param.removesuffix("_v2")


def stand_in_for_roi_align(path):
    """Put plain layers with the same inputs and the same output shape in its place."""
    model, nodes = onnx.load(path), NodeList("stand_in")
    for node in model.graph.node:
        if node.op_type != "RoiAlign":
            nodes.nodes.append(node)
            continue
        (features, rois, image_ids), side = node.input, attributes_of(node)["output_height"]
        means = nodes.add("Gather", nodes.add("GlobalAveragePool", features), image_ids)
        places = nodes.add("Unsqueeze", nodes.add("ReduceMean", rois, axes=[1]), nodes.integers([2, 3]))
        bins = nodes.constant(np.ones((1, 1, side, side), np.float32))
        nodes.add("Mul", nodes.add("Add", means, places), bins, output=node.output[0])
    model.graph.ClearField("node")
    model.graph.node.extend(nodes.nodes)
    onnx.save(model, path)


def without_roi_align_unless_on_a_gpu(repository, recipe):
    if not HAS_GPU:
        # The parser accepts the node's inputs and attributes, and then makes a plugin, which asks for the GPU.
        with pytest.raises(BoxsieveError, match=r"only with a GPU.*operator: RoiAlign .* plugin != nullptr"):
            layer_types(repository, recipe)
        stand_in_for_roi_align(repository / recipe.folder / "model.onnx")


@PRECISIONS
def test_the_built_in_detectors_plans_build(built_in, precision, tmp_path):
    out = export(built_in, tmp_path / "models", *FOR_TENSORRT, *precision)
    recipes = read_recipes(out)
    if built_in == "faster_rcnn":
        without_roi_align_unless_on_a_gpu(out, recipes[1])

    assert run("build", out) == 0

    assert len(recipes) == 1 + (built_in == "faster_rcnn")
    for recipe in recipes:
        check_plan(out, recipe)
