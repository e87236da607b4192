"""What one plan needs on the GPU: a route for each level, and its part of the scratch memory."""

from boxsieve.core.job import Grouping, Method, Placement
from boxsieve.core.metric import Metric
from boxsieve.core.plan import Plan
from boxsieve.core.records import dtype_of, packed
from boxsieve.core.table import JobRecord
from boxsieve.cuda.declarations import (
    BOX_BYTES,
    DECODE_THREADS,
    KEY_BYTES,
    PACK_TILE,
    PICK_BYTES,
    RANKED_BYTES,
    SELECT_ROWS,
    SELECT_TILE,
    STRIP,
    WAVE,
    LevelBuffers,
    Route,
)

_NARROW_KEPT = 512  # the most boxes that one block keeps as quickly as the whole GPU would
_WIDE_CLASSES = 8  # more classes than this keep the GPU busy with a block each
_WIDE_MASK_BYTES = 2**30


def tiles(size: int, tile: int) -> int:
    return -(-size // tile)


def triangle(strips: int) -> int:
    return strips * (strips + 1) // 2


def aligned(size: int) -> int:
    return tiles(size, 256) * 256


class Footprint:
    """A group holds the candidates of one level of one image, or of one class of it if `split`."""

    def __init__(self, plan: Plan) -> None:
        job, layout = plan.job, plan.layout
        self.images, self.levels = job.images, len(job.levels)
        self.is_plain = job.metric is Metric.IOU and job.suppress.method is not Method.FAST
        self.routes: set[Route] = set()
        self.scratch_bytes = self.groups = self.select_tiles = self.wide_ranks = 0
        self.image_limit = plan.records[0].image_limit
        if layout.placement is Placement.EVERY_BOX:  # needs nothing but its record
            self.images, self.buffers = 0, bytes(dtype_of(LevelBuffers).itemsize)
            self.output_tiles = tiles(job.images * plan.pairs, DECODE_THREADS)
            return
        output_rows = self.image_limit if layout.placement is Placement.TRIMMED else layout.capacity
        self.output_tiles = tiles(output_rows, PACK_TILE)
        self._survivors = self._ties = 0
        levels = [self._add_level(record) for record in plan.records]
        slots = sum(level.groups * level.kept_slots for level in levels)
        survivors = self._reserve(self._survivors * KEY_BYTES)
        ranks = self._reserve(self._survivors * 4 * (layout.placement is Placement.AT_RANK))
        self.buffers = packed(x._replace(survivor_slots=slots, survivors=survivors, ranks=ranks) for x in levels)

    def _add_level(self, record: JobRecord) -> LevelBuffers:
        select, suppress, images = record.select, record.suppress, self.images
        rows, classes = record.level.rows, record.level.classes
        top_k, class_limit, method = select.top_k, record.class_limit, suppress.method
        keys_per_row = min(classes, 1) if select.best_class_only else classes
        soft, fast = method.is_soft, method is Method.FAST
        # A top-k that cuts across classes needs them in one order. Boxes then carry their class as a label.
        split = suppress.grouping is Grouping.CLASS and top_k == rows * keys_per_row and not fast
        groups, keys_per_row = (classes, 1) if split else (1, keys_per_row)
        ranks = min(rows * keys_per_row, top_k)
        counts_classes = not split and classes > 1 and class_limit < min(rows, self.image_limit)
        limit = min(self.image_limit, class_limit) if split or classes == 1 else self.image_limit
        kept_slots = ranks if soft or counts_classes else min(ranks, limit)
        squares = triangle(tiles(min(ranks, WAVE), STRIP)) if method is Method.GREEDY else 0
        mask_bytes = images * groups * squares * STRIP * STRIP // 8
        shares_rows = select.rows_end_to_end and images > 1

        worth_wide = min(ranks, limit) > _NARROW_KEPT or ranks <= WAVE < rows * keys_per_row
        fits_wide = groups <= _WIDE_CLASSES and mask_bytes <= _WIDE_MASK_BYTES and not shares_rows
        # No comparison of Fast NMS waits for another. It needs no mask, and its ranks stand for the kept boxes.
        wide = fast or (worth_wide and fits_wide and not soft and suppress.eta >= 1)
        route = Route.SOFT if soft else Route.WIDE if wide else Route.NARROW

        all_rows = rows if shares_rows else images * rows
        all_kept = groups * min(images * kept_slots, all_rows * keys_per_row)
        buffers = LevelBuffers(
            keys=self._reserve(groups * all_rows * keys_per_row * KEY_BYTES),
            kept=self._reserve(all_kept * BOX_BYTES * (method is not Method.NONE and not fast)),
            ranked=self._reserve(images * groups * ranks * RANKED_BYTES * wide),
            masks=self._reserve(mask_bytes * wide),
            class_counts=self._reserve(images * classes * 4 * counts_classes),
            picks=self._reserve(all_kept * PICK_BYTES * soft),
            route=route,
            groups=groups,
            first_group=self.groups,
            keys_per_row=keys_per_row,
            kept_slots=kept_slots,
            ranked_slots=ranks * wide,
            mask_squares=squares * wide,
            counted_classes=classes * counts_classes,
            limit=limit,
            first_tie=self._ties,
            split=split,
        )
        self._survivors += all_kept
        self._ties += rows * classes
        self.groups += images * groups
        self.routes.add(route)
        if wide:
            self.wide_ranks = max(self.wide_ranks, ranks)
        usual_rows = min(rows, tiles(2 * all_rows, max(images, 1)))  # blocks loop over what the grid leaves
        blocks = tiles(usual_rows, SELECT_ROWS) if select.best_class_only else tiles(usual_rows * classes, SELECT_TILE)
        self.select_tiles = max(self.select_tiles, blocks)
        return buffers

    def _reserve(self, size: int) -> int:
        offset = self.scratch_bytes
        self.scratch_bytes += aligned(size)
        return offset
