"""COCO's run lengths, against pycocotools."""

import numpy as np
import pytest
from pycocotools import mask as coco

from boxsieve.photos.run_lengths import decode_patch, decode_runs, encode_edges, encode_patch


@pytest.mark.parametrize("density", [0, 0.002, 0.5, 0.998, 1])
def test_patches_encode_and_decode_as_in_pycocotools(density):
    random = np.random.default_rng(0)
    for _ in range(100):
        height, width = random.choice([1, 2, 7, 300], 2)
        (top, bottom), (left, right) = (
            sorted(random.choice([0, side, random.integers(side)], 2)) for side in (height, width)
        )
        mask = np.zeros((height, width), np.uint8, "F")
        mask[top:bottom, left:right] = patch = random.random((bottom - top, right - left)) < density

        counts = encode_patch(patch, left, top, height, width)
        columns, x = decode_patch(counts, height)

        assert counts == coco.encode(mask)["counts"]
        assert columns.sum() == mask.sum()
        np.testing.assert_array_equal(columns, mask[:, x : x + columns.shape[1]])


def test_numbers_of_every_length_and_sign():
    sizes = [2**bits + step for bits in range(1, 28) for step in (-1, 0, 1)]
    runs = [run for size in sizes for run in (size + 1, 1, 1, 1)]
    pixels = sum(runs)

    counts = encode_edges(np.cumsum(runs[:-1]).astype(np.uint32), pixels)

    assert counts == coco.frPyObjects({"size": [1, pixels], "counts": runs}, 1, pixels)["counts"]
    assert decode_runs(counts).tolist() == runs
