"""A proposal head's maps as a level whose rows are cells and whose classes are anchors, so in (H,W,A) order."""

from boxsieve.core.job import Level
from boxsieve.core.operand import Operand, View
from boxsieve.ops.checks import expect_floats, expect_shape


def head_level(scores: Operand, deltas: Operand, box_width: int = 4, **known: int) -> Level:
    expect_shape(scores, "N,A,H,W", name="scores", **known)
    images, anchors, height, width = scores.shape
    expect_shape(deltas, f"N,{box_width}A,H,W", name="bbox_deltas", N=images, A=anchors, H=height, W=width)
    expect_floats(scores, deltas)
    boxes = deltas.merge(2).split(1, anchors, box_width).view("ncir")
    return Level(height * width, anchors, scores.merge(2).view("ncr"), boxes)


def per_anchor(values: Operand | None, scores: Operand, name: str) -> View:
    """Four numbers for each anchor of each cell."""
    images, anchors, height, width = scores.shape
    patterns = ("H,W,A,4", "HWA,4", "N,H,W,A,4")
    pattern = expect_shape(values, *patterns, name=name, N=images, A=anchors, H=height, W=width)
    assert values is not None
    if pattern == "HWA,4":
        return values.split(0, height * width, anchors).view("rci")
    return values.merge(0).view("rci") if pattern == "H,W,A,4" else values.merge(1).view("nrci")


def with_anchors(
    level: Level, scores: Operand, anchors: Operand, strides: tuple[float, ...] | None, box_width: int = 4
) -> Level:
    """Anchors are given for every cell or, with `strides` (x, y), for the first."""
    if strides is None:
        return level._replace(anchors=per_anchor(anchors, scores, "anchors"))
    patterns = (f"A,{box_width}", f"N,A,{box_width}")
    expect_shape(anchors, *patterns, name="anchors", N=scores.shape[0], A=level.classes)
    view = anchors.view("nci"[-anchors.ndim :])
    return level._replace(anchors=view, grid_width=scores.shape[3], grid_stride=(strides[0], strides[1]))
