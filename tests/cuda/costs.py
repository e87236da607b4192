"""Prints what each workload's padded call costs short of a GPU: `python -m tests.cuda.costs`."""

import functools
import timeit

from boxsieve import padded
from boxsieve.cuda.idle_device import IDLE_DEVICE, idle_array
from tests.cuda.workload_calls import WORKLOADS, workload
from tests.ops.cases import map_arrays


def main():
    print("| Workload | Launches | Scratch, MB | Python, microseconds |\n|---|---|---|---|")
    for name in WORKLOADS:
        operator, arguments = workload(name)
        call = functools.partial(getattr(padded, operator), **map_arrays(idle_array, arguments))
        seconds = min(timeit.repeat(call, number=20, repeat=300)) / 20
        launches, megabytes = len(IDLE_DEVICE.launches), IDLE_DEVICE.scratch_bytes / 1e6
        print(f"| {name} | {launches} | {megabytes:.1f} | {seconds * 1e6:.0f} |")


if __name__ == "__main__":
    main()
