"""A small request within the sizes that a config fixes, with which a load finds out whether any could be served."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from boxsieve.steps.model_config import TensorConfig
from boxsieve.steps.tensors import TensorSpec

_TIES = [("DA", "A", "D"), ("KD", "C", "D"), ("DR", "R")]  # a product, and the sizes that it follows from


class SmallRequest(NamedTuple):
    shapes: dict[str, tuple[int, ...]]  # of one image
    is_exact: bool  # the config admits no other shapes
    is_telling: bool  # if these shapes do not fit, none do. Not so where only some of the tied sizes are fixed


def small_request(
    tensors: Sequence[TensorSpec], declared: Mapping[str, TensorConfig], sample: Mapping[str, int]
) -> SmallRequest:
    """`sample` has the sizes for axes that the config leaves free."""
    if not any(-1 in declared[tensor.name].dims for tensor in tensors):
        return SmallRequest({tensor.name: (1, *declared[tensor.name].dims) for tensor in tensors}, True, True)
    # An input in another of the operator's forms, such as boxes for each class, is tried in the usual one.
    given = {
        tensor.name: dims if len(dims := declared[tensor.name].dims) == len(tensor.shape) else (-1,) * len(tensor.shape)
        for tensor in tensors
    }
    axes = [pair for tensor in tensors for pair in zip(tensor.shape, given[tensor.name], strict=True)]
    fixed = {axis: size for axis, size in axes if isinstance(axis, str) and size != -1}
    shapes = {}
    for tensor in tensors:
        pairs = zip(given[tensor.name], tensor.sized({**sample, **fixed}), strict=True)
        shapes[tensor.name] = (1, *(other if size == -1 else size for size, other in pairs))
    letters = {axis: axis.partition("_")[0] for axis, _ in axes if isinstance(axis, str)}  # without a pyramid's level
    tied = {axis for tie in _TIES if tie[0] in letters.values() for axis in letters if letters[axis] in tie}
    return SmallRequest(shapes, False, tied <= fixed.keys() or tied.isdisjoint(fixed))
