"""COCO's compressed run lengths. A mask is read column by column, and its first run is of zeros.

An *edge* is a place in that order, `x * height + y`, at which the mask's value changes.
"""

import numpy as np

_BITS, _SIGN, _MORE, _FIRST_LETTER = 5, 16, 32, ord("0")
_LETTER_BOUNDS = _SIGN << _BITS * np.arange(11)  # a number of n letters lies within plus and minus the nth


def encode_edges(edges: np.ndarray, pixels: int) -> bytes:
    """`edges` ascend. Two at one place cancel, as where a column ends inside the mask and the next starts inside."""
    doubled = np.flatnonzero(edges[1:] == edges[:-1])
    edges = np.delete(edges, np.concatenate([doubled, doubled + 1])) if doubled.size else edges
    runs = np.diff(np.concatenate([[0], edges[edges < pixels], [pixels]], dtype=np.int64, casting="unsafe"))
    numbers = runs.copy()
    numbers[3:] -= runs[1:-2]
    lengths = 1 + np.searchsorted(_LETTER_BOUNDS, np.maximum(numbers, ~numbers), "right")
    letters, places = np.empty(lengths.sum(), np.uint8), np.cumsum(lengths) - lengths
    while numbers.size:
        more = lengths > 1
        letters[places] = _FIRST_LETTER + (numbers & (_MORE - 1)) + _MORE * more
        numbers, lengths, places = numbers[more] >> _BITS, lengths[more] - 1, places[more] + 1
    return letters.tobytes()


def encode_patch(patch: np.ndarray, left: int, top: int, height: int, width: int) -> bytes:
    """Encode a mask of `height` by `width` that is empty but for a boolean patch, which lies within it."""
    columns, rows = np.nonzero(np.diff(patch.T, axis=1, prepend=False, append=False))
    return encode_edges((left + columns) * height + top + rows, height * width)


def decode_runs(counts: bytes) -> np.ndarray:
    letters = np.frombuffer(counts, np.uint8).astype(np.int64) - _FIRST_LETTER
    is_last = letters < _MORE
    starts = np.flatnonzero(np.r_[True, is_last[:-1]])
    digits = (letters & (_MORE - 1)) - 2 * (letters & _SIGN) * is_last
    powers = np.arange(len(letters)) - starts[np.cumsum(is_last) - is_last]
    runs = np.add.reduceat(digits << _BITS * powers, starts)
    runs[1::2], runs[2::2] = np.cumsum(runs[1::2]), np.cumsum(runs[2::2])
    return runs


def decode_patch(counts: bytes, height: int) -> tuple[np.ndarray, int]:
    """Return the columns that hold the mask, as booleans [height,columns], and the x of the first."""
    edges = np.cumsum(decode_runs(counts))
    edges = edges[: len(edges) // 2 * 2]
    if not edges.size:
        return np.zeros((height, 0), bool), 0
    left, right = edges[0] // height, -(-edges[-1] // height)
    runs = np.diff(edges, prepend=left * height, append=right * height)
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(-1, height).T, int(left)
