"""The edges of masks, traced column by column from the prototypes, so that no mask ever exists as pixels.

A pixel is inside if it is within the box and its logit is positive. `cuda/kernels/mask_edges.cu` repeats the CPU's
arithmetic step for step: change them together.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numba
import numpy as np

from boxsieve.cpu.compiler import cached_on_disk
from boxsieve.cuda.device import Strided
from boxsieve.cuda.schedule import mask_edges_launch
from boxsieve.steps.finish.mask_taps import TAPS
from boxsieve.steps.instance_gpu import InstanceGpu

USUAL_EDGES = 1 << 17  # of a photo. More are traced again, once their number is known
_PLACE_BITS = 32  # on a GPU, an edge carries its detection's index above its place

CheckCount = Callable[[int], None]


def _trace(
    prototypes: np.ndarray,
    coefficients: np.ndarray,
    box: np.ndarray,
    columns: np.ndarray,
    rows: np.ndarray,
    edges: np.ndarray,
) -> int:
    """Return the number of edges, of which `edges` gets as many as it holds."""
    channels, cell_rows, cell_columns = prototypes.shape
    if not (box[0] < box[2] and box[1] < box[3]):
        return 0
    left, right = math.ceil(min(max(box[0], 0), len(columns))), math.ceil(min(max(box[2], 0), len(columns)))
    top, bottom = math.ceil(min(max(box[1], 0), len(rows))), math.ceil(min(max(box[3], 0), len(rows)))
    if left == right or top == bottom:
        return 0
    first_row, first_column = rows[top].first, columns[left].first
    # Taps reach two cells beyond their first. Those beyond the prototypes have no weight, and stay 0.
    logits = np.zeros((rows[bottom - 1].first + 3 - first_row, columns[right - 1].first + 3 - first_column), np.float32)
    for row in range(min(len(logits), cell_rows - first_row)):
        sums = logits[row]
        for channel in range(channels):
            cells = prototypes[channel, first_row + row, first_column : min(first_column + len(sums), cell_columns)]
            for cell in range(len(cells)):
                sums[cell] += coefficients[channel] * cells[cell]

    found, profile = 0, np.empty(len(logits), np.float32)
    for x in range(left, right):
        cell, weights = columns[x].first - first_column, columns[x].weights
        for row in range(len(logits)):
            two = weights[0] * logits[row, cell] + weights[1] * logits[row, cell + 1]
            profile[row] = two + weights[2] * logits[row, cell + 2]
        y, was_inside = top, False
        while y < bottom or was_inside:
            inside, next_y = False, y
            if y < bottom:
                row, weights = rows[y].first - first_row, rows[y].weights
                a, b, c = profile[row], profile[row + 1], profile[row + 2]
                if (a > 0) == (b > 0) == (c > 0):  # no pixel between these cells can differ
                    inside, next_y = a > 0, min(rows[y].until, bottom)
                else:
                    inside, next_y = weights[0] * a + weights[1] * b + weights[2] * c > 0, y + 1
            if inside != was_inside:
                if found < len(edges):
                    edges[found] = x * len(rows) + y
                found += 1
            y, was_inside = next_y, inside
    return found


class CpuTracer:
    def __init__(self) -> None:
        def given(kind: object, axes: int) -> object:
            return numba.types.Array(kind, axes, "C", readonly=True)

        floats, taps = numba.float32, given(numba.from_dtype(TAPS), 1)
        arguments = given(floats, 3), given(floats, 1), given(floats, 1), taps, taps, numba.uint32[::1]
        self._trace = cached_on_disk(_trace, numba.int64(*arguments))

    def edges(self, arrays: Sequence[np.ndarray], taps: list[np.ndarray], check: CheckCount) -> Iterator[np.ndarray]:
        """`arrays` are one image's prototypes, coefficients and boxes. Each result is valid until the next."""
        prototypes, coefficients, boxes = (np.ascontiguousarray(each, np.float32) for each in arrays)
        edges, total = np.empty(USUAL_EDGES, np.uint32), 0
        for detection in zip(coefficients, boxes, strict=True):
            found = self._trace(prototypes, *detection, *taps, edges)
            check(total := total + found)
            if found > len(edges):
                edges = np.empty(found, np.uint32)
                self._trace(prototypes, *detection, *taps, edges)
            yield edges[:found]


class GpuTrace:
    """One image's edges. Making it queues the kernel, and the copy to the host."""

    def __init__(
        self, gpu: InstanceGpu, arrays: Sequence[Strided | np.ndarray], image: int, taps: list[np.ndarray]
    ) -> None:
        """`arrays` are a request's prototypes, coefficients, boxes and counts, in C order."""
        self._device, self._owners, self._addresses = gpu.device, [], []
        for array, index in [*((each, image) for each in arrays), *((each, 0) for each in taps)]:
            owner, address = gpu.join([array], alignment=4)
            self._owners.append(owner)
            self._addresses.append(address + index * _item_size(array) * math.prod(array.shape[1:]))
        self._sizes = arrays[2].shape[1], _item_size(arrays[0]), *arrays[0].shape[1:], *map(len, taps)
        self._fetched = self._queue(USUAL_EDGES)

    def edges(self, count: int, check: CheckCount) -> list[np.ndarray]:
        """Call this after the wait. It waits again only if there are more edges than usual."""
        found = int(self._fetched[0])
        check(found)
        if found > USUAL_EDGES:
            self._fetched = self._queue(found)
            self._device.synchronize()
        keys = self._fetched[1 : 1 + found]
        keys.sort()  # threads append in any order
        starts = np.searchsorted(keys, np.arange(count + 1, dtype=np.uint64) << np.uint64(_PLACE_BITS))
        return np.split(keys.view(np.uint32)[::2], starts[1:])[:count]

    def _queue(self, capacity: int) -> np.ndarray:
        """Return the number of edges, followed by the first `capacity` of them."""
        size, zero = 8 * (1 + capacity), np.zeros(1, np.uint64)
        owner, address = self._device.allocate(size)
        self._device.copy(address, zero.ctypes.data, zero.nbytes, zero)
        self._device.launch([mask_edges_launch([*self._addresses, address], capacity, *self._sizes)], owner)
        return self._device.fetch(address, size).view(np.uint64)


def _item_size(array: Strided | np.ndarray) -> int:
    return array.item_size if isinstance(array, Strided) else array.itemsize
