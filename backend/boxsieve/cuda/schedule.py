"""The launches of one engine call, and where its state lies in the scratch memory.

Every kernel loops over what its grid's y axis leaves, so that axis only sets how far the work spreads.
"""

import math
import struct
from collections.abc import Sequence
from typing import TypeAlias

from boxsieve.core.errors import BadValueError
from boxsieve.core.records import packed
from boxsieve.core.table import JOB_RECORD
from boxsieve.cuda import declarations
from boxsieve.cuda.declarations import (
    GATHER_PIECES,
    GROUP_BYTES,
    IMAGE_BYTES,
    INLINE_RECORDS,
    INLINE_TABLE_BYTES,
    MAX_AXES,
    SCAN_BLOCKS,
    SEGMENT_BYTES,
    STRIP,
    WAVE,
    Origin,
    Route,
)
from boxsieve.cuda.device import Launch, Strided
from boxsieve.cuda.footprint import Footprint, aligned, tiles, triangle

THREADS = {
    "set_up": declarations.SET_UP_THREADS,
    "select_candidates": declarations.SELECT_THREADS,
    "narrow_plain": declarations.NARROW_THREADS,
    "narrow_general": declarations.NARROW_THREADS,
    "wide_sort": declarations.SORT_THREADS,
    "wide_link_plain": STRIP,
    "wide_link_general": STRIP,
    "wide_settle": declarations.SETTLE_THREADS,
    "soft_plain": declarations.SOFT_THREADS,
    "soft_general": declarations.SOFT_THREADS,
    "pack_outputs": declarations.PACK_TILE,
    "decode_every_box": declarations.DECODE_THREADS,
    "copy_strided": declarations.COPY_THREADS,
    "gather_pieces": declarations.COPY_THREADS,
    "normalize_canvas": declarations.NORMALIZE_THREADS,
    "mask_edges": declarations.MASK_THREADS,
}
KERNEL_NAMES = tuple(THREADS)

# Each kernel's one argument.
WORK = struct.Struct("qqqqi4x")  # addresses of images, segments, groups and records; the first rank of the wave
SET_UP = struct.Struct(f"{WORK.size}sqqii{INLINE_TABLE_BYTES}s")  # work, scratch, upload, count, table only, table
COPY = struct.Struct(f"qqqii{MAX_AXES}q{MAX_AXES}q")  # source, target, count, item size, axes, shape, strides
PIECE = struct.Struct("3q")  # see `gather_launches`
NORMALIZE = struct.Struct("3q6i")  # see `normalize_launch`
PLACED_PHOTO = struct.Struct("q4i")  # where its pixels start, and its left, top, width and height
MASK_EDGES = struct.Struct("8q6i")  # see `mask_edges_launch`

LaunchConfig: TypeAlias = tuple[str, int, int, int]  # a launch without its argument
WaveLaunch: TypeAlias = tuple[LaunchConfig, int]  # and the first rank of its wave

_MAX_BLOCKS = 4096  # enough to fill any GPU several times


def spread(name: str, units: int, blocks_per_unit: int) -> LaunchConfig:
    return name, units, max(1, min(blocks_per_unit, _MAX_BLOCKS // units)), THREADS[name]


class Schedule:
    """The scratch holds images, segments, groups and the table's records, then each plan's own arrays."""

    def __init__(self, footprints: Sequence[Footprint]) -> None:
        origins: list[Origin] = []
        size = images = segments = groups = 0
        for each in footprints:
            origin = Origin(scratch=size, first_group=groups, first_segment=segments, first_image=images)
            origins += [origin] * each.levels
            size += each.scratch_bytes
            images += each.images
            segments += each.images * each.levels
            groups += each.groups
        if groups >= 2**31:
            raise BadValueError("images times classes", f"expected less than {2**31:,}, got {groups:,}")
        self.images, self.records = images, len(origins)
        self.table_suffix = b"".join([each.buffers for each in footprints]) + packed(origins)
        self.is_inline = self.records <= INLINE_RECORDS
        self.segments_at = aligned(images * IMAGE_BYTES)
        self.groups_at = self.segments_at + aligned(segments * SEGMENT_BYTES)
        self.records_at = self.groups_at + aligned(groups * GROUP_BYTES)
        self.plans_at = self.records_at + aligned(self.records * JOB_RECORD.itemsize)
        self.scratch_bytes = self.plans_at + size
        self.set_up = spread("set_up", self.records, 1)
        self.search = _search(footprints, segments, groups) if groups else []
        output_tiles = max(each.output_tiles for each in footprints)
        self.pack = [(spread("pack_outputs", images, output_tiles), 0)] if images else []
        self.decode = [(spread("decode_every_box", self.records, output_tiles), 0)]


def _search(footprints: Sequence[Footprint], segments: int, groups: int) -> list[WaveLaunch]:
    routes = set().union(*[each.routes for each in footprints])
    variant = "plain" if all(each.is_plain for each in footprints) else "general"
    launches = [(spread("select_candidates", segments, max(each.select_tiles for each in footprints)), 0)]
    if Route.NARROW in routes:
        launches.append((spread(f"narrow_{variant}", groups, 1), 0))
    if Route.SOFT in routes:
        launches.append((spread(f"soft_{variant}", groups, 1), 0))
    if Route.WIDE in routes:
        ranks = max(each.wide_ranks for each in footprints)
        launches.append((spread("wide_sort", groups, tiles(ranks, THREADS["wide_sort"])), 0))
        for first in range(0, ranks, WAVE):
            strips = tiles(min(ranks - first, WAVE), STRIP)
            blocks = triangle(strips) + (strips * SCAN_BLOCKS if first else 0)
            launches.append((spread(f"wide_link_{variant}", groups, blocks), first))
            launches.append((spread("wide_settle", groups, 1), first))
    return launches


def copy_launch(source: Strided, target: int) -> Launch:
    count, unused = math.prod(source.shape), (0,) * (MAX_AXES - len(source.shape))
    axes = (len(source.shape), *source.shape, *unused, *source.byte_strides, *unused)
    argument = COPY.pack(source.address, target, count, source.item_size, *axes)
    return (*spread("copy_strided", 1, tiles(count, THREADS["copy_strided"])), argument)


def gather_launches(pieces: Sequence[tuple[int, int, int]]) -> list[Launch]:
    """Each piece is a source, a target and a number of bytes."""
    launches = []
    for first in range(0, len(pieces), GATHER_PIECES):
        some = pieces[first : first + GATHER_PIECES]
        config = spread("gather_pieces", len(some), tiles(max(size for *_, size in some), THREADS["gather_pieces"]))
        launches.append(
            (*config, b"".join(PIECE.pack(*each) for each in some).ljust(GATHER_PIECES * PIECE.size, b"\0"))
        )
    return launches


def normalize_launch(
    addresses: tuple[int, int, int], photos: int, width: int, height: int, form: tuple[int, ...]
) -> Launch:
    """`addresses` are of the photos, the table and the images. `form`: item size, channels last, BGR, channels."""
    config = spread("normalize_canvas", photos * tiles(width, THREADS["normalize_canvas"]), height)
    return (*config, NORMALIZE.pack(*addresses, width, height, *form))


def mask_edges_launch(addresses: Sequence[int], capacity: int, detections: int, *sizes: int) -> Launch:
    """`addresses` and `sizes` are in the order of the kernel's `MaskJob`, whose sizes end in the width and height."""
    config = spread("mask_edges", detections, tiles(sizes[-2], THREADS["mask_edges"]))
    return (*config, MASK_EDGES.pack(*addresses, capacity, *sizes))
