"""The launches of one engine call, and where its records lie in the scratch memory.

Every kernel loops over what its grid's y axis leaves, so that axis only sets how far the work spreads.
"""

import math
import struct
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from boxsieve.core.errors import BadValueError
from boxsieve.core.table import ROW
from boxsieve.cuda.device import Launch, Strided
from boxsieve.cuda.footprint import DECODE_TILE, LEVEL_BUFFERS, STRIP, WAVE, Footprint, Route, aligned, tiles, triangle

THREADS = {
    "set_up": 256,
    "select_candidates": 256,
    "narrow_plain": 256,
    "narrow_general": 256,
    "wide_sort": 1024,
    "wide_link_plain": STRIP,
    "wide_link_general": STRIP,
    "wide_settle": 512,
    "soft_plain": 256,
    "soft_general": 256,
    "pack_outputs": 512,
    "decode_every_box": DECODE_TILE,
    "copy_strided": 256,
    "normalize_canvas": 256,
    "mask_edges": 128,
}
KERNEL_NAMES = tuple(THREADS)

SEGMENT_BYTES, GROUP_BYTES = 48, 112
IMAGE = np.dtype({"names": ["survivors", "selected"], "formats": ["i4", "i4"], "offsets": [0, 4], "itemsize": 48})
INLINE_TABLE_BYTES = 8064  # a table up to this size travels as a kernel argument, which a CUDA graph records
MAX_AXES = 64

ORIGIN = struct.Struct("qiii4x")  # a plan's scratch offset, and its first group, segment and image
WORK = struct.Struct("qqqqi4x")  # addresses of images, segments, groups and rows; the first rank of the wave
SET_UP = struct.Struct(f"{WORK.size}sqqii{INLINE_TABLE_BYTES}s")  # work, scratch, upload, count, table only, table
COPY = struct.Struct(f"qqqii{MAX_AXES}q{MAX_AXES}q")  # source, target, count, item size, axes, shape, strides
NORMALIZE = struct.Struct("3q10i")  # see `normalize_launch`
MASK_EDGES = struct.Struct("8q6i")  # see `mask_edges_launch`

LaunchConfig: TypeAlias = tuple[str, int, int, int]  # a launch without its argument
WaveLaunch: TypeAlias = tuple[LaunchConfig, int]  # and the first rank of its wave

_MAX_BLOCKS = 4096  # enough to fill any GPU several times


def spread(name: str, units: int, blocks_per_unit: int) -> LaunchConfig:
    return name, units, max(1, min(blocks_per_unit, _MAX_BLOCKS // units)), THREADS[name]


class Schedule:
    """The scratch holds images, segments, groups and table rows, then each plan's own arrays."""

    def __init__(self, footprints: Sequence[Footprint]) -> None:
        origins, size, images, segments, groups, rows = [], 0, 0, 0, 0, 0
        for each in footprints:
            origins.append(ORIGIN.pack(size, groups, segments, images) * each.levels)
            size += each.scratch_bytes
            images += each.images
            segments += each.images * each.levels
            groups += each.groups
            rows += each.levels
        if groups >= 2**31:
            raise BadValueError("images times classes", f"expected less than {2**31:,}, got {groups:,}")
        self.images, self.rows = images, rows
        self.table_suffix = b"".join([each.buffers for each in footprints] + origins)
        self.is_inline = rows * (ROW.itemsize + LEVEL_BUFFERS.itemsize + ORIGIN.size) <= INLINE_TABLE_BYTES
        self.segments_at = aligned(images * IMAGE.itemsize)
        self.groups_at = self.segments_at + aligned(segments * SEGMENT_BYTES)
        self.rows_at = self.groups_at + aligned(groups * GROUP_BYTES)
        self.plans_at = self.rows_at + aligned(rows * ROW.itemsize)
        self.scratch_bytes = self.plans_at + size
        self.set_up = spread("set_up", rows, 1)
        self.search = _search(footprints, segments, groups) if groups else []
        output_tiles = max(each.output_tiles for each in footprints)
        self.pack = [(spread("pack_outputs", images, output_tiles), 0)] if images else []
        self.decode = [(spread("decode_every_box", rows, output_tiles), 0)]


def _search(footprints: Sequence[Footprint], segments: int, groups: int) -> list[WaveLaunch]:
    routes = set().union(*[each.routes for each in footprints])
    variant = "plain" if all(each.is_plain for each in footprints) else "general"
    launches = [(spread("select_candidates", segments, max(each.select_tiles for each in footprints)), 0)]
    if Route.NARROW in routes:
        launches.append((spread(f"narrow_{variant}", groups, 1), 0))
    if Route.SOFT in routes:
        launches.append((spread(f"soft_{variant}", groups, 1), 0))
    if Route.WIDE in routes:
        ranks, kept = max(each.wide_ranks for each in footprints), max(each.wide_kept for each in footprints)
        launches.append((spread("wide_sort", groups, tiles(ranks, THREADS["wide_sort"])), 0))
        for first in range(0, ranks, WAVE):
            strips = tiles(min(ranks - first, WAVE), STRIP)
            squares = triangle(strips) + strips * tiles(min(first, kept), STRIP)
            launches.append((spread(f"wide_link_{variant}", groups, squares), first))
            launches.append((spread("wide_settle", groups, 1), first))
    return launches


def copy_launch(source: Strided, target: int) -> Launch:
    count, unused = math.prod(source.shape), (0,) * (MAX_AXES - len(source.shape))
    axes = (len(source.shape), *source.shape, *unused, *source.byte_strides, *unused)
    argument = COPY.pack(source.address, target, count, source.item_size, *axes)
    return (*spread("copy_strided", 1, tiles(count, THREADS["copy_strided"])), argument)


def normalize_launch(
    addresses: tuple[int, int, int], width: int, height: int, placement: Sequence[int], form: tuple[int, ...]
) -> Launch:
    """`addresses` are of the pixels, the table and the image. `form`: item size, channels last, BGR, channels."""
    config = spread("normalize_canvas", tiles(width, THREADS["normalize_canvas"]), height)
    return (*config, NORMALIZE.pack(*addresses, width, height, *placement, *form))


def mask_edges_launch(addresses: Sequence[int], capacity: int, detections: int, *sizes: int) -> Launch:
    """`addresses` and `sizes` are in the order of the kernel's `MaskJob`, whose sizes end in the width and height."""
    config = spread("mask_edges", detections, tiles(sizes[-2], THREADS["mask_edges"]))
    return (*config, MASK_EDGES.pack(*addresses, capacity, *sizes))
