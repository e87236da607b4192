"""An R-tree of kept boxes, for those that no one cell size suits. It stays balanced for any sizes, places and order.

It is a B-tree by size class and then by Z-order. The keys only put like boxes together: a search goes by the `Reach`
that a node stores for each child.

A node has up to eight entries, in no order. Its fields are the children's reaches, or in a leaf a block of boxes.
Before them lie the keys, and before those the children. A link is its address, plus `_LEAF` and the count of entries.
"""

import math

import numpy as np
from numba import int64

from boxsieve.core.metric import Metric
from boxsieve.cpu.chunk import CHUNK, slot
from boxsieve.cpu.compiler import compiled, inlined
from boxsieve.cpu.intrinsics import (
    WIDTH,
    Pointer,
    address_of,
    bit_length,
    first_lane,
    lowest_bit,
    out_of_line,
    pointer,
    prefetch,
    reinterpret,
    splat,
)
from boxsieve.cpu.memory import ALIGNMENT, Record, lanes_at, take, take_zeros
from boxsieve.cpu.metric import Geometry, block_suppresses
from boxsieve.cpu.overlap import ROTATED_FIELDS, UPRIGHT_FIELDS, block_bounds, box_bounds
from boxsieve.cpu.reach import LOW_FIELDS, REACH_FIELDS, Reach, least_common_area, may_suppress, reach_of

_USED, _LEAF = 15, 16
_LANE = WIDTH - 1  # a key's lowest bits are its lane, which makes a node's keys distinct
_NO_KEY = -1  # the highest, as an unsigned number
_FEWEST_ENTRIES = 2  # that a split leaves in a node
_TALLEST = 32  # so, for fewer than 2**31 boxes
_OCTAVES_PER_CLASS = 4
_LEAST_EXPONENT = 80  # biased: the classes begin below the least regular size


@inlined
def _fields(link: int) -> Pointer:
    return pointer(link & -ALIGNMENT, np.float32)


@inlined
def _keys(link: int) -> Pointer:
    return pointer(link & -ALIGNMENT, np.int64) + -WIDTH


@inlined
def _children(link: int) -> Pointer:
    return pointer(link & -ALIGNMENT, np.int64) + -2 * WIDTH


@inlined
def _field_count(link: int, shape: Geometry) -> int:
    return (ROTATED_FIELDS if shape.rotated else UPRIGHT_FIELDS) if link & _LEAF else REACH_FIELDS


@compiled
def _new_node(leaf_flag: int, shape: Geometry, workspace: Record) -> int:
    before = WIDTH if leaf_flag else 2 * WIDTH
    link = address_of(take(workspace, before + _field_count(leaf_flag, shape) * WIDTH // 2, np.int64) + before)
    for lane in range(WIDTH):
        _keys(link)[lane] = _NO_KEY
    return link | leaf_flag


@inlined
def _new_root(child: int, shape: Geometry, workspace: Record) -> int:
    root = _new_node(int64(0), shape, workspace)
    _keys(root)[0], _children(root)[0] = 0, child
    for field in range(REACH_FIELDS):
        lanes_at(_fields(root))[field] = splat(math.inf if field < LOW_FIELDS else -math.inf)
    return root + 1


@inlined
def new_tree(shape: Geometry, workspace: Record) -> int:
    return _new_root(_new_node(int64(_LEAF), shape, workspace), shape, workspace)


@inlined
def _axis_key(low: np.float32, high: np.float32) -> tuple[int, int]:
    """Return the size class, and 24 bits of the place in quarters of that class's least size, with a 0 between each."""
    exponent = int64(reinterpret(high - low, np.int32)) >> 23 & 0xFF
    size_class = min(max(exponent - _LEAST_EXPONENT, 0), 111) // _OCTAVES_PER_CLASS
    scale = reinterpret(np.int32(256 - _LEAST_EXPONENT - size_class * _OCTAVES_PER_CLASS << 23), np.float32)
    place = low * scale
    place = int64(place if abs(place) < 1e18 else np.float32(0)) & 0xFFFFFF
    place = (place | place << 16) & 0x0000FFFF0000FFFF
    place = (place | place << 8) & 0x00FF00FF00FF00FF
    place = (place | place << 4) & 0x0F0F0F0F0F0F0F0F
    place = (place | place << 2) & 0x3333333333333333
    return size_class, (place | place << 1) & 0x5555555555555555


@inlined
def _key(reach: Reach) -> int:
    class_x, place_x = _axis_key(first_lane(reach.x1), first_lane(reach.x2))
    class_y, place_y = _axis_key(first_lane(reach.y1), first_lane(reach.y2))
    return (class_x << 54 | class_y << 48 | place_y << 1 | place_x) * WIDTH


@inlined
def _lane_for(link: int, key: int) -> int:
    """That of the highest key which is not above this one."""
    even = odd = np.uint64(_NO_KEY)  # two chains of minimums take half as long as one
    for lane in range(0, WIDTH, 2):
        even = min(even, np.uint64((key | _LANE) - _keys(link)[lane]))
        odd = min(odd, np.uint64((key | _LANE) - _keys(link)[lane + 1]))
    return ~int64(min(even, odd)) & _LANE


@compiled
def _write_reaches(target: Pointer, block: Pointer, shape: Geometry) -> None:
    out_of_line()
    reach = reach_of(block_bounds(lanes_at(block)), shape)
    for field in range(REACH_FIELDS):
        lanes_at(target)[field] = reach[field]


@compiled
def _link_child(parent: int, lane: int, child: int, shape: Geometry, spare: Pointer) -> None:
    """Also store the reach of all that lies under the child."""
    _children(parent)[lane], reaches, target = child, _fields(child), _fields(parent) + lane
    if child & _LEAF:
        reaches = spare
        _write_reaches(reaches, _fields(child), shape)
    for field in range(LOW_FIELDS):
        lows, highs = reaches + field * WIDTH, reaches + (LOW_FIELDS + field) * WIDTH
        low, high, entry = lows[0], highs[0], 1
        while entry < child & _USED:
            low, high, entry = min(low, lows[entry]), max(high, highs[entry]), entry + 1
        target[field * WIDTH], target[(LOW_FIELDS + field) * WIDTH] = low, high


@inlined
def _cut(link: int, ordered: Pointer) -> tuple[int, int]:
    """Cut a full node where its keys differ most. Return the first key above the cut, and the parent's key for it."""
    keys, best = _keys(link), -WIDTH * WIDTH
    for lane in range(WIDTH):
        rank = 0
        for other in range(WIDTH):
            rank += keys[other] < keys[lane]
        ordered[rank] = keys[lane]
    for rank in range(_FEWEST_ENTRIES, WIDTH - _FEWEST_ENTRIES + 1):
        differing = bit_length((ordered[rank - 1] ^ ordered[rank]) | _LANE)
        best = max(best, (differing * WIDTH - abs(rank - WIDTH // 2)) * WIDTH + rank)
    below, above = ordered[(best & _LANE) - 1], ordered[best & _LANE]
    ignored_bits = bit_length(below ^ above) - 1 if link & _LEAF else 0  # later keys in the gap go to their own side
    return above, above >> ignored_bits << ignored_bits & ~_LANE


@compiled
def _split(parent: int, lane: int, shape: Geometry, workspace: Record) -> None:
    """Move part of a full child to a new one, in the parent's next lane."""
    out_of_line()
    full, next_lane = _children(parent)[lane], parent & _USED
    lower, upper, fields = full - WIDTH, _new_node(full & _LEAF, shape, workspace), _field_count(full, shape)
    mark, spare = workspace.top, take(workspace, REACH_FIELDS * WIDTH, np.float32)
    first_above, parent_key = _cut(full, pointer(spare, np.int64))
    for field in range(fields):  # a leaf's unused lanes hold kept boxes too, so they need no mask
        lanes_at(_fields(upper))[field] = lanes_at(_fields(full))[field]
    for entry in range(WIDTH):
        key = _keys(full)[entry]
        goes_up = int64(key >= first_above)
        target = lower + (upper - lower) * goes_up
        lower, upper, place = lower + 1 - goes_up, upper + goes_up, target & _USED
        _keys(full)[entry] = _NO_KEY
        _keys(target)[place] = key & ~_LANE | place
        if not full & _LEAF:
            _children(target)[place] = _children(full)[entry]
        _copy_entry(_fields(target) + place, _fields(full) + entry, fields)
    _keys(parent)[next_lane] = parent_key | next_lane
    _link_child(parent, lane, lower, shape, spare)
    _link_child(parent, next_lane, upper, shape, spare)
    workspace.top = mark


@inlined
def _copy_entry(target: Pointer, source: Pointer, fields: int) -> None:
    for field in range(UPRIGHT_FIELDS):
        target[field * WIDTH] = source[field * WIDTH]
    for field in range(UPRIGHT_FIELDS, fields):
        target[field * WIDTH] = source[field * WIDTH]


@compiled
def add_to_tree(root: int, box: Pointer, shape: Geometry, workspace: Record) -> int:
    """Return the new root. Full nodes are split on the way down, so that a parent always has room."""
    out_of_line()
    node = root = _new_root(root, shape, workspace) if root & _USED == WIDTH else root
    reach, link = reach_of(box_bounds(box), shape), pointer(0, np.int64)
    key = _key(reach)
    while not node & _LEAF:
        lane = _lane_for(node, key)
        if _children(node)[lane] & _USED == WIDTH:
            _split(node, lane, shape, workspace)
            lane = _lane_for(node, key)
            if node == root:
                root += 1
            else:
                link[0] += 1
        lows, highs = _fields(node) + lane, _fields(node) + (LOW_FIELDS * WIDTH + lane)
        for field in range(LOW_FIELDS):
            lows[field * WIDTH] = min(lows[field * WIDTH], first_lane(reach[field]))
            highs[field * WIDTH] = max(highs[field * WIDTH], first_lane(reach[LOW_FIELDS + field]))
        link = _children(node) + lane
        node = link[0]
    lane = node & _USED
    link[0], _keys(node)[lane] = node + 1, key | lane
    if lane:
        _copy_entry(_fields(node) + lane, box, _field_count(node, shape))
    else:
        for field in range(_field_count(node, shape)):
            lanes_at(_fields(node))[field] = splat(box[field * WIDTH])
    return root


@compiled
def search_trees(
    candidates: int, links: Pointer, steps: int, boxes: Pointer, bound: np.float32, shape: Geometry, workspace: Record
) -> tuple[int, int]:
    """Search from each candidate's root in `links`. Return the bits that are suppressed, and undecided after `steps`.

    Each goes depth first, and they take a step in turn: their cache misses overlap, and no step needs a branch.
    An entry of a candidate's stack is where a node's children lie, above a bit for each that it has yet to visit.
    """
    out_of_line()
    mark, reaches = workspace.top, take(workspace, CHUNK * REACH_FIELDS, np.float32)
    stacks, tops = take(workspace, CHUNK * (_TALLEST + 2), np.int64), take(workspace, CHUNK, np.int64)
    last_entry = address_of(take_zeros(workspace, 1, np.int64)) << WIDTH | 1  # its child, 0, ends a search
    for first in range(lowest_bit(candidates) & -WIDTH, bit_length(candidates), WIDTH):
        _write_reaches(reaches + first * REACH_FIELDS, boxes + first * ROTATED_FIELDS, shape)
        for index in range(first, first + WIDTH):
            stacks[index], tops[index] = last_entry, address_of(stacks + index)
    share, is_ios, suppressed, at_leaves = least_common_area(bound, shape), shape.metric == Metric.IOS, 0, 0
    while candidates and steps:
        left, steps = candidates & ~at_leaves, steps - 1
        while left:
            index = lowest_bit(left)
            left &= left - 1
            node, top = links[index], pointer(tops[index], np.int64)
            near = may_suppress(lanes_at(_fields(node)), slot(reaches, REACH_FIELDS, index), share, is_ios)
            near &= (1 << (node & _USED)) - 1
            top[CHUNK] = address_of(_children(node)) << WIDTH | near
            tops[index] = address_of(top + CHUNK * int64(near != 0))
        while at_leaves:
            index = lowest_bit(at_leaves)
            at_leaves &= at_leaves - 1
            leaf, box = lanes_at(_fields(links[index])), slot(boxes, ROTATED_FIELDS, index)
            suppressed |= int64(block_suppresses(leaf, box, bound, shape)) << index
        left, candidates = candidates & ~suppressed, 0
        while left:
            index = lowest_bit(left)
            left &= left - 1
            top = pointer(tops[index], np.int64)
            child = links[index] = pointer(top[0] >> WIDTH, np.int64)[lowest_bit(top[0])]
            entry = top[0] = top[0] & (top[0] - 1)
            tops[index] = address_of(top + -CHUNK * int64(entry & 0xFF == 0))
            for cache_line in range(3):
                prefetch(_fields(child) + 16 * cache_line)
            candidates, at_leaves = (
                candidates | int64(child != 0) << index,
                at_leaves | int64(child & _LEAF != 0) << index,
            )
    workspace.top = mark
    return suppressed, candidates
