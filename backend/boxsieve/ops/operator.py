"""From an operator's description to a function that takes arrays.

An operator is written as a function with its public signature that returns a `Job`. It sees each array
as an `Operand`, so its checks and its plan are paid once per combination of shapes and parameters.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, ParamSpec, TypeVar, overload

import numpy as np

from boxsieve.core.engine import Array, ArrayKey, Space, Survivors
from boxsieve.core.errors import BadTypeError, BadValueError
from boxsieve.core.job import Job, Layout, Placement, output_shapes
from boxsieve.core.operand import DTYPES_BY_NAME, NeedsCopy, Operand
from boxsieve.core.plan import Plan
from boxsieve.core.table import MAX_PAIRS
from boxsieve.ops.checks import expect_shape, image_sizes
from boxsieve.ops.overrides import Overrides, overridden
from boxsieve.ops.spaces import gather
from boxsieve.ops.torch_tensors import NeedsDispatcher, expect_plain_memory, torch_is_watching

P = ParamSpec("P")
R = TypeVar("R")

_PLAIN_TYPES = frozenset({int, float, bool, str, type(None)})
_OUTPUT_TENSORS = frozenset({"output_transform", "output_size"})
_CACHED_PLANS = 1024
_ROWS_PER_PLAN = 256  # the CUDA engine's tiles are multiples of it, so rounding up adds no block to a launch


class Call(NamedTuple):
    """A checked call that is ready to run, alone or with others of the same space."""

    plan: Plan
    space: Space
    table: bytearray
    arrays: list[Array]  # keeps the memory behind the table's addresses alive
    unchecked: list[tuple[Array, Callable[[np.ndarray], None]]]  # value checks on device arrays


class Operator(Generic[P]):
    """`tensors` names the array arguments, and `level_tensors` those that are lists with an array per level.

    `box_list` says that each array's first axis is the rows of the job's one level and image, that any number
    of them is accepted, and that the exact result is `Placement.TRIMMED`. One plan then serves a range of counts.
    """

    # For calls that only torch can serve. Its custom ops are made from the operators, so the package joins the two.
    call_custom_op: ClassVar[Callable[[str, bool, Any, Mapping[str, Any]], Any]]

    def __init__(
        self,
        describe: Callable[P, Job],
        tensors: Sequence[str],
        level_tensors: Sequence[str] = (),
        *,
        box_list: bool = False,
    ) -> None:
        self.describe, self.name = describe, describe.__name__
        self.signature = inspect.signature(describe)
        self.tensors, self.level_tensors = tuple(tensors), tuple(level_tensors)
        self._single, self._box_list = frozenset(tensors) | _OUTPUT_TENSORS, box_list
        self._positional = [name for name, p in self.signature.parameters.items() if p.kind is not p.KEYWORD_ONLY]
        self._plans: dict[Hashable, Plan] = {}

    @overload
    def function(self, result: type[R], *, padded: bool = False) -> Callable[P, R]: ...

    @overload
    def function(self) -> Callable[P, Any]: ...

    def function(self, result: Any = Any, *, padded: bool = False) -> Callable[P, Any]:
        """Return the public function. `result` only tells readers and type checkers what it returns."""

        @functools.wraps(self.describe)
        def function(*args: P.args, **kwargs: P.kwargs) -> Any:
            arguments = dict(zip(self._positional, args), **kwargs)  # noqa: B905 (the keyword costs 1% of a small call)
            if len(arguments) != len(args) + len(kwargs) or not _OUTPUT_TENSORS.isdisjoint(kwargs):
                self.describe(*args, **kwargs)  # raises Python's own TypeError
            if not torch_is_watching():
                try:
                    return run_alone(self.prepare(arguments, padded=padded))
                except NeedsDispatcher:
                    pass
            return Operator.call_custom_op(self.name, padded, result, arguments)

        function.__signature__ = self.signature.replace(return_annotation=result)  # type: ignore[attr-defined]
        function.__module__ = "boxsieve.padded" if padded else "boxsieve"  # where pickle finds it
        return function

    def prepare(
        self,
        arguments: Mapping[str, Any],
        *,
        padded: bool = True,
        overrides: Overrides | None = None,
        space: Space | None = None,
    ) -> Call:
        """Check a call and bind its inputs, allocating nothing large.

        Beside the operator's own arguments it takes `output_transform` [N,4] and `output_size` [N,2].
        """
        given: list[Array] = []
        names: list[str] = []
        key: list[object] = [padded, overrides and repr(overrides)]  # 1, 1.0 and True are equal, but not as text
        for name, value in arguments.items():
            if value is None:
                key.append((name,))
            elif name in self._single:
                given.append(value)
                names.append(name)
                key.append(name)
            elif name in self.level_tensors:
                if not isinstance(value, list | tuple):
                    raise BadTypeError(name, f"expected a list with one array per level, got {type(value).__name__}")
                given += value
                names += [name] * len(value)
                key.append((name, len(value)))
            elif type(value) in _PLAIN_TYPES:
                key.append((name, type(value), value))
            else:
                key.append((name, repr(freeze(name, value))))
        space, homes, arrays = gather(names, given, space)
        try:
            plan, addresses, rows = self._plan(key, arguments, space, arrays, padded, overrides)
        except NeedsCopy:
            arrays = [space.contiguous(array) for array in arrays]
            plan, addresses, rows = self._plan(key, arguments, space, arrays, padded, overrides)

        unchecked = []
        for operand, check in plan.job.value_checks:
            home = homes[operand.source]
            if home.is_host:
                check(home.to_numpy(home.adopt(given[operand.source])))
            else:
                unchecked.append((arrays[operand.source], check))
        if plan.constants:
            if space not in plan.cache:
                plan.cache[space] = [space.constant(values) for values in plan.constants]
            addresses += [space.inspect(array)[1] for array in plan.cache[space]]
        return Call(plan, space, plan.bind_inputs(addresses, rows), arrays, unchecked)

    def trace(
        self, arguments: Mapping[str, Any], *, padded: bool = True, overrides: Overrides | None = None
    ) -> tuple[Job, Layout]:
        """Describe a call whose arrays are `Operand`s. Its result's shapes follow by `output_shapes`."""
        job = self.describe(**{name: value for name, value in arguments.items() if name not in _OUTPUT_TENSORS})  # type: ignore[call-arg]
        if (transform := arguments.get("output_transform")) is not None:
            expect_shape(transform, "N,4", N=job.images)
            job = job._replace(output_transform=transform.view("ni"))
        if (size := arguments.get("output_size")) is not None:
            expect_shape(size, "N,2", N=job.images)
            job = job._replace(output_size=size.view("ni"), value_checks=(*job.value_checks, image_sizes(size)))
        if overrides is not None:
            job = overridden(job, overrides)
        return job, (job.padded_layout or job.layout) if padded else job.layout

    def forget_plans(self) -> None:
        self._plans = {}  # one assignment, so threads need no lock

    def _plan(
        self,
        key: list[object],
        arguments: Mapping[str, Any],
        space: Space,
        arrays: list[Array],
        padded: bool,
        overrides: Overrides | None,
    ) -> tuple[Plan, list[int], int | None]:
        """Return the plan, the arrays' addresses, and the call's row count if the plan may be for more."""
        layouts, addresses = [], []
        for array in arrays:
            layout, address = space.inspect(array)
            layouts.append(layout)
            addresses.append(address)
        rows = _shared_rows(layouts) if self._box_list and not padded else None
        if rows:
            most_rows = -(-rows // _ROWS_PER_PLAN) * _ROWS_PER_PLAN
            full_key = (*key, space, most_rows, *[(layout[0][1:], layout[1:]) for layout in layouts])
        else:
            full_key = (*key, space, *layouts)
        plan = self._plans.get(full_key)
        if plan is None:
            symbolic = self._symbolic(arguments, space, arrays)
            job, result_layout = self.trace(symbolic, padded=padded, overrides=overrides)
            _check_capacity(result_layout.capacity, symbolic)
            if rows:  # the first trace has checked the call, and any refusal has named its true shapes
                job, result_layout = self.trace(_with_rows(symbolic, most_rows), padded=padded, overrides=overrides)
            plan = Plan(job, result_layout, len(arrays))
            if len(self._plans) >= _CACHED_PLANS:
                self.forget_plans()
            self._plans[full_key] = plan
        return plan, addresses, rows

    def _symbolic(self, arguments: Mapping[str, Any], space: Space, arrays: list[Array]) -> dict[str, Any]:
        sources = iter(enumerate(arrays))

        def operand(name: str) -> Operand:
            source, array = next(sources)
            shape, strides, dtype = space.describe(array)
            if dtype not in DTYPES_BY_NAME:
                raise BadTypeError(name, f"expected an array of {', '.join(DTYPES_BY_NAME)}, got {dtype}")
            return Operand(name, source, shape, strides, DTYPES_BY_NAME[dtype])

        symbolic: dict[str, Any] = {}
        for name, value in arguments.items():
            if value is not None and name in self._single:
                symbolic[name] = operand(name)
            elif value is not None and name in self.level_tensors:
                symbolic[name] = [operand(f"{name}[{index}]") for index in range(len(value))]
            else:
                symbolic[name] = freeze(name, value)
        return symbolic


def operator(
    *tensors: str, per_level: Sequence[str] = (), box_list: bool = False
) -> Callable[[Callable[P, Job]], Operator[P]]:
    return lambda describe: Operator(describe, tensors, per_level, box_list=box_list)


def _shared_rows(layouts: Sequence[ArrayKey]) -> int | None:
    """Return the length that all first axes have, if a plan for more rows can stand in.

    An empty list of boxes may lack an axis, and a single row's stride may be anything.
    """
    rows = None
    for layout in layouts:
        shape = layout[0]
        if not shape or rows not in (None, shape[0]):
            return None
        rows = shape[0]
    return rows if rows and 1 < rows <= MAX_PAIRS else None


def _with_rows(arguments: Mapping[str, Any], rows: int) -> dict[str, Any]:
    return {
        name: value._replace(shape=(rows, *value.shape[1:])) if isinstance(value, Operand) else value
        for name, value in arguments.items()
    }


def freeze(name: str, value: Any) -> Hashable:
    """Turn a parameter into plain, hashable Python: array scalars to numbers, and sequences to tuples."""
    if hasattr(value, "tolist"):
        if (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.Tensor):
            expect_plain_memory(torch, value, name)
        value = value.tolist()
    if isinstance(value, list | tuple | range | set):
        return tuple(freeze(name, each) for each in value)
    if value is None or isinstance(value, int | float | str):
        return value
    raise BadTypeError(name, f"expected a number, a string or a sequence, got {type(value).__name__}")


def run_alone(call: Call) -> Any:
    plan, space = call.plan, call.space
    if plan.layout.placement is not Placement.TRIMMED:
        result = _allocate(call, plan.shapes)
        (space.engine.decode if plan.layout.placement is Placement.EVERY_BOX else space.engine.run)((plan,), call.table)
        return result
    survivors = space.engine.search((plan,), call.table)
    shapes = output_shapes(plan.layout, plan.job.images, survivors.total())
    for array, check in call.unchecked:  # the device is idle by now
        check(space.to_numpy(array))
    result = _allocate(call, shapes)
    survivors.pack(call.table)
    return result


def run_together(calls: Sequence[Call]) -> tuple[list[Any], Survivors | None]:
    """Run padded calls of one operator and one space as one engine call. Each gets its own outputs."""
    first = calls[0]
    results = [_allocate(call, call.plan.shapes) for call in calls]
    plans = [call.plan for call in calls]
    table = first.table if len(calls) == 1 else bytearray().join(call.table for call in calls)
    if first.plan.layout.placement is Placement.EVERY_BOX:
        first.space.engine.decode(plans, table)
        return results, None
    return results, first.space.engine.run(plans, table)


def _allocate(call: Call, shapes: list[tuple[int, ...]]) -> Any:
    arrays, addresses = [], []
    for array, address in map(call.space.empty, shapes, call.plan.dtypes):
        arrays.append(array)
        addresses.append(address)
    call.plan.bind_outputs(call.table, addresses)
    return call.plan.layout.result(*arrays)


def _check_capacity(capacity: int, arguments: Mapping[str, Any]) -> None:
    """A limit may be of any size until it becomes the length of an output."""
    if capacity > MAX_PAIRS:
        for name, value in arguments.items():
            if value in (capacity, (capacity,)):
                raise BadValueError(name, f"expected at most {MAX_PAIRS} rows in a padded output, got {capacity}")
