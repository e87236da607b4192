"""Tensors that own no plain memory give the right answer or a `TypeError`. Their addresses are never read."""

import contextlib

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import DynamicOutputShapeException, FakeTensor, FakeTensorMode
from torch.distributed import _functional_collectives as collectives
from torch.distributed.tensor import DTensor, Replicate, init_device_mesh
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.flop_counter import FlopCounterMode
from torchvision import tv_tensors

import boxsieve
import boxsieve.torch
from tests.torch_ops.cases import CASES, LARGE, SMALL
from tests.torch_ops.test_custom_ops import Model, assert_same, both_forms, every_case

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # torch calls several of these types prototypes


class Wrapper(torch.Tensor):
    """Passes every op on to the tensor that it holds."""

    @staticmethod
    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, inner.stride(), 64, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda each: each.inner, (args, kwargs or {}))
        return function(*args, **kwargs)


class Opaque(Wrapper):
    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise KeyError(function)


def with_storage_of(size):
    def shrink(tensor):
        view = torch.stack([tensor] * 2)[1]  # its offset keeps its address from being 0
        view.untyped_storage().resize_(size(view.untyped_storage().nbytes()))
        return view

    return shrink


def one_byte_short_and_strided(tensor):
    view = torch.stack([tensor] * 2, dim=-1)[..., 1]
    view.untyped_storage().resize_(view.untyped_storage().nbytes() - 1)
    return view


def escaped_from_vmap(tensor):
    escaped = []
    torch.vmap(lambda each: escaped.append(each) or each)(tensor[None])
    return escaped[0]


UNREADABLE = {
    "meta": lambda tensor: tensor.to("meta"),
    "sparse": torch.Tensor.to_sparse,
    "compressed sparse": lambda tensor: tensor.reshape(1, -1).to_sparse_csr(),
    "oneDNN": lambda tensor: tensor.float().to_mkldnn(),
    "nested": lambda tensor: torch.nested.nested_tensor(list(tensor)),
    "jagged": lambda tensor: torch.nested.nested_tensor([tensor], layout=torch.jagged),
    "masked": lambda tensor: torch.masked.masked_tensor(tensor, torch.ones_like(tensor, dtype=torch.bool)),
    "freed": with_storage_of(lambda size: 0),
    "one byte short": with_storage_of(lambda size: size - 1),
    "one byte short, strided": one_byte_short_and_strided,
    "freed, in a wrapper": lambda tensor: Wrapper(with_storage_of(lambda size: 0)(tensor)),
    "negated": lambda tensor: torch._neg_view(-tensor),
    "uninitialised": lambda tensor: torch.nn.UninitializedParameter(),
    "opaque": Opaque,
    "fake among real ones": lambda tensor: FakeTensorMode().from_tensor(tensor),
    "escaped from vmap": escaped_from_vmap,
}
READABLE = {
    "asynchronous": lambda tensor: collectives.AsyncCollectiveTensor(tensor),
    "functional": torch._to_functional_tensor,
    "wrapper": Wrapper,
    "parameter": lambda tensor: torch.nn.Parameter(tensor, requires_grad=False),
    "subclass": lambda tensor: tensor.as_subclass(tv_tensors.TVTensor),
}


def each_replaced(inputs, convert):
    """Yield an argument's name, and the inputs with that argument, or one level of it, converted."""
    for name, value in inputs.items():
        if not isinstance(value, list):
            yield name, inputs | {name: convert(value)}
            continue
        for level, tensor in enumerate(value):
            yield name, inputs | {name: [*value[:level], convert(tensor), *value[level + 1 :]]}


def plain(result):
    def unwrap(tensor):
        return torch._from_functional_tensor(tensor) if torch._is_functional_tensor(tensor) else tensor

    return tree_map(unwrap, result)


@every_case
@both_forms
def test_fake_tensors_give_the_shapes_and_types_of_the_answer(case, padded):
    model, inputs, mode = Model(case, padded), case.inputs(SMALL), FakeTensorMode(shape_env=ShapeEnv())
    expected, fakes = model(inputs), tree_map(mode.from_tensor, inputs)

    for context in (mode, contextlib.nullcontext()):
        with context:
            answer = model(fakes)
        assert type(answer) in (type(expected), FakeTensor)
        for fake, real in zip(tree_leaves(answer), tree_leaves(expected), strict=True):
            assert (type(fake), fake.dtype, fake.device) == (FakeTensor, real.dtype, real.device)
            sizes = zip(fake.shape, real.shape, strict=True)
            assert all(isinstance(ours, torch.SymInt) or ours == theirs for ours, theirs in sizes)


def test_a_size_that_depends_on_the_data_needs_a_shape_environment_as_torchs_own_do():
    with FakeTensorMode(), pytest.raises(DynamicOutputShapeException):
        boxsieve.nms(torch.rand(9, 4), torch.rand(9), 0.5)


def test_fake_gpu_tensors_open_no_gpu():
    with FakeTensorMode():
        found = boxsieve.padded.nms(torch.empty(9, 4, device="cuda"), torch.empty(9, device="cuda"), 0.5)

    assert {each.device.type for each in found} == {"cuda"}


@every_case
@both_forms
def test_functionalize_gives_the_answer(case, padded):
    model, inputs = Model(case, padded), case.inputs(SMALL)

    def after_a_write(tensors):
        return model(tree_map(lambda each: torch.zeros_like(each).add_(each), tensors))

    assert_same(torch.func.functionalize(after_a_write)(inputs), model(inputs))
    assert_same(torch.func.functionalize(lambda: model(inputs))(), model(inputs))  # only the outputs are wrapped


@every_case
@both_forms
@pytest.mark.parametrize("mode", ["real", "fake", "symbolic", "pre_dispatch"])
def test_make_fx_records_the_call_and_not_its_result(case, padded, mode):
    model, inputs = Model(case, padded), case.inputs(SMALL)
    options = {"pre_dispatch": True} if mode == "pre_dispatch" else {"tracing_mode": mode}
    graph = make_fx(lambda tensors: model(tensors), **options)(tree_map(torch.ones_like, inputs))

    assert_same(graph(inputs), model(inputs))


def test_make_fx_takes_other_arrays_and_lists_of_tensors():
    case = CASES["generate_fpn_proposals"]
    model, inputs = Model(case, padded=True), case.inputs(SMALL)
    model.options = case.parameters | {"anchor_strides": np.float32(case.parameters["anchor_strides"])}
    constants = {"anchors": [each.numpy() for each in inputs["anchors"]]}

    def call(scores, deltas, size):
        return model({"scores": scores, "bbox_deltas": deltas, "im_shape": [list(size)] * SMALL.N, **constants})

    given = inputs["scores"], inputs["bbox_deltas"], inputs["im_shape"][0]
    assert_same(make_fx(call)(*tree_map(torch.ones_like, given))(*given), model(inputs))


def test_a_dispatch_mode_changes_no_answer():
    inputs = CASES["nms"].inputs(LARGE)
    arrays, expected = tree_map(torch.Tensor.numpy, inputs), boxsieve.nms(**inputs, iou_threshold=0.5)

    with FlopCounterMode(display=False):
        assert_same(boxsieve.nms(**inputs, iou_threshold=torch.tensor(0.5)), expected)
        assert_same(boxsieve.nms(**arrays, iou_threshold=0.5), expected.numpy())


@every_case
@both_forms
@pytest.mark.parametrize("kind", READABLE)
def test_a_tensor_that_passes_ops_on_gives_the_answer_in_any_position(case, padded, kind):
    model, inputs = Model(case, padded), case.inputs(SMALL)
    changed = [tree_map(READABLE[kind], inputs), *(each for _, each in each_replaced(inputs, READABLE[kind]))]

    for each in changed:
        assert_same(plain(model(each)), model(inputs))


@pytest.mark.parametrize("kind", UNREADABLE)
@pytest.mark.parametrize("others", [torch.Tensor.numpy, torch.clone], ids=["numpy", "torch"])
def test_an_unreadable_tensor_is_refused_by_name_in_any_position(kind, others):
    for case in CASES.values():
        inputs = tree_map(others, case.inputs(SMALL))
        if len(inputs) == 1 and kind == "fake among real ones":
            continue
        for padded in (False, True):
            for name, changed in each_replaced(inputs, lambda each: UNREADABLE[kind](torch.as_tensor(each))):
                with pytest.raises(TypeError, match=rf"^{name}(\[\d\])?: expected"):
                    Model(case, padded)(changed)


@pytest.mark.parametrize("kind", UNREADABLE)
def test_an_unreadable_tensor_is_refused_beside_any_engines_arrays(device, kind):
    boxes, scores = CASES["nms"].inputs(SMALL).values()

    with pytest.raises(TypeError, match=r"^scores: expected"):
        boxsieve.nms(device.upload(boxes.numpy()), UNREADABLE[kind](scores), 0.5)


@pytest.mark.parametrize("kind", UNREADABLE)
def test_an_unreadable_tensor_is_refused_as_a_parameter_or_a_row(kind):
    boxes, scores = CASES["nms"].inputs(SMALL).values()

    with pytest.raises(TypeError, match=r"^iou_threshold: "):
        boxsieve.nms(boxes, scores, UNREADABLE[kind](torch.tensor([0.5])))
    with pytest.raises(TypeError, match=r"^boxes: "):
        boxsieve.nms([UNREADABLE[kind](row) for row in boxes], scores, 0.5)


@pytest.mark.parametrize("kind", ["freed", "one byte short", "sparse", "opaque"])
def test_the_export_wrapper_refuses_them_too(kind):
    with pytest.raises(TypeError, match=r"^scores: expected"):
        boxsieve.torch.efficient_nms(torch.rand(1, 9, 4), UNREADABLE[kind](torch.rand(1, 9, 2)))


def test_a_tensor_of_zeros_that_has_no_memory_gives_the_answer():
    boxes = CASES["nms"].inputs(SMALL)["boxes"]
    zeros = torch._efficientzerotensor(2 * SMALL.R)[SMALL.R :]

    assert_same(boxsieve.nms(boxes, zeros, 0.5), boxsieve.nms(boxes, torch.zeros(SMALL.R), 0.5))


def test_an_op_that_is_called_directly_reads_no_freed_memory():
    boxes, scores = CASES["nms"].inputs(SMALL).values()

    with pytest.raises(TypeError, match="scores: expected a tensor that owns its memory"):
        torch.ops.boxsieve.nms(boxes, UNREADABLE["freed"](scores), 0.5)


def test_vmap_is_refused_and_grad_sees_a_constant_selection():
    boxes, scores = CASES["nms"].inputs(LARGE).values()
    kept = torch.zeros_like(scores).index_fill(0, boxsieve.nms(boxes, scores, 0.5), 1)

    def kept_sum(scores):
        return scores[boxsieve.nms(boxes, scores, 0.5)].sum()

    assert_same(torch.func.grad(kept_sum)(scores), kept)
    assert_same(torch.func.jvp(kept_sum, (scores,), (torch.ones_like(scores),))[1], kept.sum())
    with pytest.raises(TypeError, match=r"^scores: expected .* got a wrapper, as of torch\.vmap"):
        torch.vmap(kept_sum)(scores[None])


@pytest.fixture
def process_group():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield torch.distributed.group.WORLD
    torch.distributed.destroy_process_group()


def test_a_collectives_result_is_awaited_and_a_distributed_tensor_is_refused(process_group):
    boxes, scores = CASES["nms"].inputs(LARGE).values()
    pending = collectives.all_reduce(scores, "sum", process_group)
    assert type(pending) is collectives.AsyncCollectiveTensor

    assert_same(boxsieve.nms(boxes, pending, 0.5), boxsieve.nms(boxes, scores, 0.5))
    mesh = init_device_mesh("cpu", (1,))
    with pytest.raises(TypeError, match=r"^boxes: expected .* got a DTensor"):
        boxsieve.nms(*(DTensor.from_local(each, mesh, [Replicate()]) for each in (boxes, scores)), 0.5)
