"""`python -m tests.cuda.pair_counts` prints the manual's table of the wide route's pair tests. It needs no GPU."""

import numpy as np

import boxsieve
from boxsieve.cuda.declarations import WAVE
from tests import emulator
from tests.cuda.workload_calls import crowd


def table_row(count):
    (boxes, scores), device = crowd(count), emulator.device()
    device.reset_counts()
    kept = emulator.download(boxsieve.nms(emulator.upload(boxes), emulator.upload(scores), 0.5))
    tested = sum(launch.pair_tests for launch in device.launches)
    kept_ranks = np.flatnonzero(np.isin(np.argsort(-scores, kind="stable"), kept))
    scanned = np.searchsorted(kept_ranks, np.arange(count) // WAVE * WAVE).mean()
    return f"| {count:,} | {len(kept):,} | {tested / count:,.0f} | {scanned:,.0f} |"


if __name__ == "__main__":
    for size in (30_000, 100_000, 300_000, 1_000_000):
        print(table_row(size), flush=True)
