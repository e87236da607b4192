"""The public functions under torch's tracers give what they give eagerly, at sizes that were not traced."""

import io
import subprocess
import sys

import pytest
import torch

import boxsieve
from boxsieve.ops import OPERATORS
from boxsieve.torch.custom_ops import CUSTOM_OPS
from tests.torch_ops.cases import CASES, LARGE, SMALL

every_case = pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
both_forms = pytest.mark.parametrize("padded", [True, False], ids=["padded", "original"])


class Model(torch.nn.Module):
    def __init__(self, case, padded):
        super().__init__()
        self.function = getattr(boxsieve.padded if padded else boxsieve, case.operator)
        self.options = case.parameters

    def forward(self, tensors):
        return self.function(**tensors, **self.options)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_the_cases_cover_every_operator():
    assert {case.operator for case in CASES.values()} == set(OPERATORS)


@every_case
@both_forms
def test_passes_opcheck(case, padded):
    op = CUSTOM_OPS[case.operator, padded]
    torch.library.opcheck(op.overload, tuple(op.encode({**case.inputs(SMALL), **case.parameters})))


@every_case
@both_forms
def test_compiles_once_for_all_sizes(case, padded):
    model = Model(case, padded)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")

    with torch.fx.experimental._config.patch(use_duck_shape=False):  # or sizes that happen to be equal are tied
        assert_same(compiled(case.inputs(SMALL)), model(case.inputs(SMALL)))
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_same(compiled(case.inputs(LARGE)), model(case.inputs(LARGE)))


@every_case
@both_forms
def test_exports_with_dynamic_sizes(case, padded):
    model = Model(case, padded)
    program = torch.export.export(model, (case.inputs(SMALL),), dynamic_shapes=(case.dynamic_shapes(),))

    assert_same(program.module()(case.inputs(LARGE)), model(case.inputs(LARGE)))


def confident_boxes(boxes, scores):
    confident = scores > 0.5
    return boxes[confident][boxsieve.nms(boxes[confident] * 2, scores[confident], 0.5)]


def test_inductor_compiles_sizes_that_depend_on_the_data():
    inputs = CASES["nms"].inputs(LARGE)

    assert_same(torch.compile(confident_boxes, fullgraph=True)(**inputs), confident_boxes(**inputs))


@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.numpy], ids=["torch", "numpy"])
def test_runs_between_two_graphs(convert):
    """Without `fullgraph`, torch breaks the graph at NumPy inputs and at a size that depends on the data."""
    inputs = {name: convert(tensor) for name, tensor in CASES["nms"].inputs(LARGE).items()}
    OPERATORS["nms"]._plans.clear()  # so that the call is planned while the compiler watches

    assert_same(torch.compile(confident_boxes, backend="eager")(**inputs), confident_boxes(**inputs))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_survives_saving(strict):
    class Saved(Model):
        def forward(self, tensors):
            return tuple(super().forward(tensors))

    for case in (CASES["generate_fpn_proposals"], CASES["combined_nms"]):
        model, file = Saved(case, padded=True), io.BytesIO()
        torch.export.save(torch.export.export(model, (case.inputs(SMALL),), strict=strict), file)

        assert_same(torch.export.load(file).module()(case.inputs(SMALL)), model(case.inputs(SMALL)))


@pytest.mark.filterwarnings("ignore")
def test_torchscript_records_the_call_and_not_its_result():
    traced = torch.jit.trace(confident_boxes, tuple(CASES["nms"].inputs(SMALL).values()))
    inputs = CASES["nms"].inputs(LARGE)

    assert_same(traced(**inputs), confident_boxes(**inputs))


def test_outputs_carry_no_gradient():
    inputs = {name: tensor.requires_grad_() for name, tensor in CASES["nms"].inputs(SMALL).items()}
    compiled = torch.compile(lambda: boxsieve.padded.nms(**inputs, iou_threshold=0.5), backend="aot_eager")

    assert not any(output.requires_grad for output in compiled())
    torch.library.opcheck(torch.ops.boxsieve.padded_nms, (*inputs.values(), 0.5))


def test_an_op_may_be_called_without_its_last_flags():
    inputs = CASES["nms"].inputs(LARGE)

    assert_same(torch.ops.boxsieve.nms(*inputs.values(), 0.5)[0], boxsieve.nms(**inputs, iou_threshold=0.5))


def test_shapes_and_types_follow_from_tensors_without_data():
    boxes, scores = torch.empty(8, 300, 4, device="meta"), torch.empty(8, 300, dtype=torch.half, device="meta")
    outputs = torch.ops.boxsieve.retinanet_nms(scores, boxes.flatten(1), scores, 0.5, 20, False)

    assert [(each.shape, each.dtype) for each in outputs] == [((8, size), torch.float32) for size in (20, 80, 20)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda given: {**given, "scores": given["scores"][1:]}, "scores: expected shape"),
        (lambda given: {**given, "scores": given["scores"] > 0}, "scores: expected an array of .* got bool"),
        (lambda given: {**given, "iou": 0.5}, "unexpected keyword argument 'iou'"),
        (lambda given: {"boxes": given["boxes"]}, "missing required argument 'scores'"),
    ],
)
def test_a_bad_call_is_refused_while_tracing(change, message):
    case = CASES["nms"]
    with pytest.raises((ValueError, TypeError), match=message):
        torch.export.export(Model(case, padded=True), (change(case.inputs(SMALL)),))


def test_compiled_code_needs_no_import_but_boxsieve():
    script = """
import sys, boxsieve
assert "torch" not in sys.modules
import torch
keep = torch.compile(lambda boxes, scores: boxsieve.nms(boxes, scores, 0.5), fullgraph=True, backend="eager")
print(keep(torch.tensor([[0.0, 0, 9, 9], [0, 0, 9, 8]]), torch.tensor([0.1, 0.2])).tolist())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[1]\n"
