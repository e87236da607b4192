"""A tiny function whose compile, like LLVM's, cannot be interrupted. It lasts while the file `hold` exists."""

import contextlib
import os
import time
from pathlib import Path

import numba
from numba.extending import overload

from boxsieve.cpu.compiler import cached_on_disk


def gate():
    pass


@overload(gate)
def _compile_gate():
    with open("compilers", "a") as file:
        print(os.getpid(), file=file)
    print("noise on the standard output")
    while Path("hold").exists():
        with contextlib.suppress(KeyboardInterrupt):
            time.sleep(0.01)
    return lambda: None


def times(factor):
    def multiply(value):
        gate()
        return factor * value

    return cached_on_disk(multiply, numba.int64(numba.int64))


def wait_for_the_compile():
    while not Path("compilers").exists():
        time.sleep(0.01)
