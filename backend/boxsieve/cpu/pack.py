"""Pack: writing a job's outputs, a column at a time."""

import numpy as np
from numba import int64

from boxsieve.core.job import Field, Placement, Shape
from boxsieve.core.operand import DType
from boxsieve.cpu.arithmetic import sigmoid
from boxsieve.cpu.chunk import CHUNK, Chunk, Image, decode_chunk, image_info, new_chunk, slot
from boxsieve.cpu.compiler import compiled, inlined
from boxsieve.cpu.deadline import check_deadline
from boxsieve.cpu.decode import OUTPUT_FIELDS
from boxsieve.cpu.intrinsics import WIDTH, Pointer, first_lane, out_of_line, pointer, splat
from boxsieve.cpu.memory import Record
from boxsieve.cpu.survivors import SURVIVOR
from boxsieve.cpu.views import read_float, read_integer, read_item, row_offset


@inlined
def _write_integer(column: Record, offset: int, value: int) -> None:
    if column.dtype == DType.INT32:
        pointer(column.address, np.int32)[offset] = value
    elif column.dtype == DType.INT64:
        pointer(column.address, np.int64)[offset] = value
    else:
        pointer(column.address, np.float32)[offset] = value


@inlined
def _add_one(column: Record, offset: int) -> None:
    if column.dtype == DType.INT32:
        pointer(column.address, np.int32)[offset] += 1
    else:
        pointer(column.address, np.float32)[offset] += np.float32(1)


@inlined
def _fill_with(target: Pointer, start: int, stop: int, value: int) -> None:
    for offset in range(start, stop):
        target[offset] = value


@compiled
def _fill(column: Record, start: int, stop: int) -> None:
    """Fill whole rows of the output that this column begins."""
    out_of_line()
    start, stop = start * column.row_stride, stop * column.row_stride
    if column.dtype == DType.INT32:
        _fill_with(pointer(column.address, np.int32), start, stop, column.fill)
    elif column.dtype == DType.INT64:
        _fill_with(pointer(column.address, np.int64), start, stop, column.fill)
    else:
        _fill_with(pointer(column.address, np.float32), start, stop, column.fill)


@inlined
def _hold(value: np.float32, high: np.float32) -> np.float32:
    value = high if high < value else value
    return np.float32(0) if value < 0 else value


@inlined
def _transform_box(job: Record, image: int, box: Pointer) -> None:
    transform, size, upright = job.pack.output_transform, job.pack.output_size, job.decode.box_shape == Shape.UPRIGHT
    for item in range(4):
        value, axis = box[item], item & 1
        if job.pack.clip_to_unit:
            value = _hold(value, np.float32(1))
        if transform.address:
            value *= read_item(transform, image, axis)
            if upright or item < 2:
                value += read_item(transform, image, 2 + axis)
        if size.address and upright:
            value = _hold(value, read_item(size, image, 1 - axis))
        box[item] = value


@inlined
def _copy_row(column: Record, offset: int, source: Record, image: int, row: int) -> None:
    origin, step, floats = row_offset(source, image, row), source.item_stride, pointer(column.address, np.float32)
    if column.dtype != DType.FLOAT32:
        for item in range(column.width):
            _write_integer(column, offset + item, read_integer(source, origin + item * step))
    else:
        for item in range(column.width):
            floats[offset + item] = read_float(source, origin + item * step)


@inlined
def _place(column: Record, survivors: Pointer, index: int, start: int, at_rank: bool) -> int:
    return (start + (survivors[index].rank if at_rank else index)) * column.row_stride


@compiled
def _write_rows(job: Record, column: Record, image: int, survivors: Pointer, count: int, start: int) -> None:
    rule, field, floats = job.pack, column.field, pointer(column.address, np.float32)
    at_rank = rule.placement == Placement.AT_RANK
    if field == Field.BOX:
        transformed = rule.clip_to_unit or rule.output_transform.address != 0 or rule.output_size.address != 0
        for index in range(count):
            box, source = (
                floats + _place(column, survivors, index, start, at_rank),
                pointer(survivors + index, np.float32),
            )
            box[0], box[1], box[2], box[3] = source[0], source[1], source[2], source[3]
            if column.width == 5:
                box[4] = source[4]
            if transformed:
                _transform_box(job, image, box)
    elif field == Field.SCORE:
        for index in range(count):
            score = survivors[index].score
            floats[_place(column, survivors, index, start, at_rank)] = (
                first_lane(sigmoid(splat(score))) if rule.sigmoid else score
            )
    elif field == Field.LABEL or field == Field.EXTRAS:
        view = job.suppress.labels if field == Field.LABEL else rule.extras
        for index in range(count):
            _copy_row(
                column, _place(column, survivors, index, start, at_rank), view, image, int64(survivors[index].row)
            )
    else:
        for index in range(count):
            survivor = survivors[index]
            value = (
                survivor.row
                if field == Field.ROW
                else survivor.class_ + column.shift
                if field == Field.CLASS
                else image
            )
            _write_integer(column, _place(column, survivors, index, start, at_rank), value)


@inlined
def _write_class_counts(column: Record, image: int, survivors: Pointer, count: int) -> None:
    _fill(column, image, image + 1)
    for index in range(count):
        _add_one(column, image * column.row_stride + survivors[index].class_ + column.shift)


@compiled
def pack_job(job: Record, found: Pointer) -> None:
    rule = job.pack
    end_to_end = rule.placement == Placement.PACKED or rule.placement == Placement.TRIMMED
    filled_width = 0  # of the output that the last column belonged to
    for index in range(rule.column_count):
        column, total, begins_output = rule.columns[index], 0, filled_width == 0
        filled_width = 0 if filled_width + column.width == column.row_stride else filled_width + column.width
        for image in range(job.images):
            survivors, count = pointer(found[image].survivors, SURVIVOR), found[image].count
            counted = max(count, int64(rule.placeholder))
            if column.field == Field.COUNT:
                _write_integer(column, image * column.row_stride, counted)
            elif column.field == Field.CLASS_COUNTS:
                _write_class_counts(column, image, survivors, count)
            elif column.field != Field.TOTAL:
                start = total if end_to_end else image * rule.capacity
                stop = start + (counted if end_to_end else rule.capacity)
                if begins_output:
                    _fill(column, start if rule.placement == Placement.AT_RANK else start + count, stop)
                _write_rows(job, column, image, survivors, count, start)
            total += counted
        if column.field == Field.TOTAL:
            _write_integer(column, 0, total)
        elif begins_output and column.field < Field.COUNT and rule.placement == Placement.PACKED:
            _fill(column, total, job.images * rule.capacity)


@inlined
def _write_decoded(job: Record, image: Image, entry: int, chunk: Chunk, count: int, boxes: Pointer) -> Pointer:
    width = job.pack.columns[0].width
    decode_chunk(job, image, image_info(job.decode, entry), chunk, count)
    for index in range(count):
        decoded = slot(chunk.outputs, OUTPUT_FIELDS, index)
        for item in range(width):
            boxes[index * width + item] = decoded[item * WIDTH]
    return boxes + count * width


@compiled
def pack_every_box(job: Record, workspace: Record) -> None:
    """See `Engine.decode`. A chunk ends early where the next row uses another image's info."""
    boxes, counts, labels = pointer(job.pack.columns[0].address, np.float32), job.pack.columns[1], job.suppress.labels
    chunk = new_chunk(workspace)
    _fill(counts, int64(0), int64(1))
    for number in range(job.images):
        check_deadline(workspace)
        image, entry, count = Image(number, int64(0), int64(job.level.rows)), number, 0
        for row in range(image.rows):
            wanted = number
            if labels.address:
                wanted = min(max(read_integer(labels, row_offset(labels, number, row)), 0), counts.width - 1)
            _add_one(counts, wanted)
            for class_ in range(job.level.classes):
                if count == CHUNK or (count and wanted != entry):
                    boxes, count = _write_decoded(job, image, entry, chunk, count, boxes), 0
                chunk.rows[count], chunk.classes[count], entry = row, class_, wanted
                count += 1
        if count:
            boxes = _write_decoded(job, image, entry, chunk, count, boxes)
