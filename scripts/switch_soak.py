"""Switch a watched server between revisions again and again, under load. Check every answer, and memory.

The revisions differ in their size, tensors and classes, and are ensembles and fused models by turns. Exports and
rollbacks alternate. It starts its own Triton on loopback, needs the `test` extra, and exits with 1 on any fault.
"""

import argparse
import contextlib
import io
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from boxsieve.launcher import snapshot
from boxsieve.launcher.server import Server
from boxsieve.repository.changes import roll_back
from tests.serving.live import memory_in_use, processes, wait_for
from tests.serving.revisions import Load, TinyRevisions, tune_to_one_instance

NAME = "detector"
# Each is exported, or else the server goes back by one. A round ends as it began, so that memory can be compared.
ROUND = [("poses", "--fuse"), None, ("poses",), ("boxes",), None, ("boxes", "--fuse"), None, ("poses", "--fuse")]
ROUND += [None, ("boxes", "--fuse")]
ALLOWED_GROWTH = 0.02  # over the second half


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20, help=f"of {len(ROUND)} switches each")
    parser.add_argument("--clients", type=int, default=4)
    parser.add_argument("--pause", type=float, default=0, metavar="SECONDS", help="before each of a client's requests")
    parser.add_argument("--one-instance", action="store_true", help="of each model, which spares a small machine")
    arguments = parser.parse_args()
    seconds, memory = [], []

    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))  # what export reports
        if arguments.one_instance:
            stack.enter_context(mock.patch.object(snapshot, "tune", tune_to_one_instance))
        revisions = TinyRevisions(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        revisions.export(NAME, "boxes", "--fuse")
        server = stack.enter_context(Server([revisions.repository], models=[NAME], watch=True))
        first_triton, first_count = server.pid, len(processes(server.pid))
        load = Load(revisions, server.grpc_url, [(NAME, NAME)] * arguments.clients, arguments.pause)
        stack.enter_context(load.running())
        for _ in tqdm(range(arguments.rounds), disable=None):
            for export in ROUND:
                number = revisions.export(NAME, *export) if export else roll_back(revisions.repository, NAME).number
                started = time.monotonic()
                wait_for(lambda number=number: load.latest.get(NAME) == number)
                seconds.append(time.monotonic() - started)
            wait_for(lambda: len(processes(server.pid)) == first_count)
            memory.append(memory_in_use(server))
            tqdm.write(f"{len(seconds)} switches, {len(load.faults)} faults, {memory[-1] / 1e6:.0f} MB", sys.stderr)
        has_restarted = server.pid != first_triton

    growth = memory[-1] / memory[(len(memory) - 1) // 2] - 1
    for fault in dict.fromkeys(load.faults):
        print(fault)
    print(f"{len(seconds)} switches, {load.answers:,} requests, {len(load.faults):,} failed or answered wrongly")
    print(
        f"seconds from a change to its first answer: median {statistics.median(seconds):.1f}, most {max(seconds):.1f}"
    )
    print("memory of Triton and its models in MB after each round:", *(round(size / 1e6) for size in memory))
    print(f"growth over the second half: {growth:.2%} (allowed: {ALLOWED_GROWTH:.0%})")
    return int(bool(load.faults) or has_restarted or growth > ALLOWED_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
