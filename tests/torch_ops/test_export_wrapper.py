"""MMYOLO's wrapper: what it returns when run, and the node that each of torch's ONNX exporters writes."""

import warnings

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

import boxsieve
from boxsieve.torch import efficient_nms

BOXES = torch.tensor([[[0.0, 0, 10, 10], [1, 0, 11, 10], [20, 20, 30, 30]]])
SCORES = torch.tensor([[[0.875, 0.0], [0.75, 0.625], [0.5, 0.0]]])


class Head(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.options = options

    def forward(self, boxes, logits):
        return efficient_nms(boxes, logits.sigmoid(), **self.options)


class EfficientNMS_TRT(OpRun):
    """Runs the exported node from its attributes alone."""

    op_domain = "TRT"

    def _run(self, boxes, scores, plugin_version, **attributes):
        return boxsieve.efficient_nms(boxes, scores, **attributes)[:4]


def head_inputs(images):
    generator = torch.Generator().manual_seed(images)
    return torch.rand(images, 60, 4, generator=generator) * 40 + 5, torch.randn(images, 60, 3, generator=generator)


def export(model, inputs, path, dynamo):
    if dynamo:
        dynamic = {"dynamic_shapes": [{0: torch.export.Dim.DYNAMIC}] * 2, "verbose": False}
    else:
        dynamic = {"dynamic_axes": {name: {0: "images"} for name in ("boxes", "logits", "dets", "labels")}}
    names = {"input_names": ["boxes", "logits"], "output_names": ["dets", "labels"]}
    torch.onnx.export(model.eval(), inputs, path, dynamo=dynamo, **names, **dynamic)
    return onnx.load(path)


def test_returns_real_detections():
    dets, labels = efficient_nms(BOXES, SCORES, keep_top_k=4)

    assert dets.tolist() == [[[0, 0, 10, 10, 0.875], [1, 0, 11, 10, 0.625], [20, 20, 30, 30, 0.5], [0] * 5]]
    assert (labels.tolist(), labels.dtype) == ([[0, 1, 0, 0]], torch.int32)


def test_takes_its_arguments_in_mmyolos_order():
    dets, _ = efficient_nms(BOXES, SCORES, 1000, 0.95, 0.7, -1, 3, 1)

    assert dets.tolist() == [[[-5, -5, 5, 5, 0.875], [-4.5, -5, 6.5, 5, 0.75], [0] * 5]]


def test_keeps_half_precision_as_the_plugin_does():
    assert efficient_nms(BOXES.half(), SCORES.half())[0].dtype == torch.float16


@pytest.mark.parametrize("limit", ["max_output_boxes_per_class", "pre_top_k"])
def test_a_limit_that_the_node_lacks_warns_and_does_nothing(limit):
    with warnings.catch_warnings(action="error"):
        expected = efficient_nms(BOXES, SCORES)
    with pytest.warns(UserWarning, match=f"{limit}=1 has no effect"):
        torch.testing.assert_close(efficient_nms(BOXES, SCORES, **{limit: 1}), expected, rtol=0, atol=0)


def test_compiles_without_a_graph_break():
    model = Head(pre_top_k=1000)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")(*head_inputs(2))

    with pytest.warns(UserWarning, match="pre_top_k"):
        torch.testing.assert_close(compiled, model(*head_inputs(2)), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
class TestExport:
    def test_writes_the_plugins_node(self, dynamo, tmp_path):
        model = Head(iou_threshold=0.25, score_threshold=0.75, keep_top_k=7, box_coding=1)
        exported = export(model, head_inputs(2), tmp_path / "head.onnx", dynamo)

        onnx.checker.check_model(exported)
        [node] = [node for node in exported.graph.node if node.domain]
        assert (node.domain, node.op_type, len(node.input), len(node.output)) == ("TRT", "EfficientNMS_TRT", 2, 4)
        assert {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute} == {
            "background_class": -1,
            "box_coding": 1,
            "iou_threshold": 0.25,
            "max_output_boxes": 7,
            "plugin_version": b"1",
            "score_activation": 0,
            "score_threshold": 0.75,
        }
        types = [output.type.tensor_type for output in exported.graph.output]
        assert [each.elem_type for each in types] == [onnx.TensorProto.FLOAT, onnx.TensorProto.INT32]
        assert [[axis.dim_value for axis in each.shape.dim] for each in types] == [[0, 7, 5], [0, 7]]

    def test_agrees_with_the_eager_model_whatever_the_two_limits(self, dynamo, tmp_path):
        model = Head(max_output_boxes_per_class=2, pre_top_k=5, keep_top_k=20, box_coding=1)
        exported = export(model, head_inputs(2), tmp_path / "head.onnx", dynamo)
        boxes, logits = head_inputs(3)

        evaluator = ReferenceEvaluator(exported, new_ops=[EfficientNMS_TRT])
        dets, labels = evaluator.run(None, {"boxes": boxes.numpy(), "logits": logits.numpy()})

        expected_dets, expected_labels = model(boxes, logits)
        assert expected_dets[:, :, 4].min() > 0
        np.testing.assert_allclose(dets, expected_dets, rtol=1e-6)
        np.testing.assert_array_equal(labels, expected_labels)

    def test_refuses_inputs_that_the_plugin_would(self, dynamo, tmp_path):
        boxes, logits = head_inputs(2)
        with pytest.raises(Exception, match=r"boxes: expected shape"):
            export(Head(), (boxes, logits.transpose(1, 2)), tmp_path / "head.onnx", dynamo)
