"""Talking to a live Triton, and looking at its processes."""

import contextlib
import itertools
import re
import time
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import tritonclient.grpc as grpc
from tritonclient.utils import np_to_triton_dtype

from boxsieve.launcher.probes import fetch, metric_sum

PATIENCE = 300  # seconds; reached only when something hangs


class Client(grpc.InferenceServerClient):
    def send(self, model, tensors, parameters=None, **options):
        """Return a future of the outputs by name."""
        inputs = [
            grpc.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
            for name, array in tensors.items()
        ]
        future = Future()

        def finish(result, error):
            if error:
                future.set_exception(error)
            else:
                future.set_result({each.name: result.as_numpy(each.name) for each in result.get_response().outputs})

        self.async_infer(model, inputs, finish, parameters=parameters, client_timeout=PATIENCE, **options)
        return future

    def ask(self, model, tensors, parameters=None, **options):
        return self.send(model, tensors, parameters, **options).result()


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


def metric(metrics_url, name, model, next_label=""):
    page = fetch(metrics_url.split("/")[2], "/metrics")
    return metric_sum(page, f'{name}{{model="{model}",{next_label}')


def assert_same(answer, expected):
    assert answer.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(answer[name], array, name, strict=True)


def processes(group):
    """Return the command line of each living process of a process group, by process id."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # it ended meanwhile
            state, _, process_group = (folder / "stat").read_text().rpartition(")")[2].split()[:3]
            if int(process_group) == group and state != "Z":
                found[int(folder.name)] = (folder / "cmdline").read_text().split("\0")
    return found


def model_processes(server, model):
    """Return the process id of each of its instances."""
    instance = re.compile(rf"{model}_0_\d+")
    pids = [pid for pid, words in processes(server.pid).items() if any(map(instance.fullmatch, words))]
    assert pids
    return pids


def regions(server):
    """Return the files of shared memory that its models have."""
    return set(Path("/dev/shm").glob(f"{server._scratch.name}_*"))


def memory_bytes(pid, field):
    """Return a figure from the process's status page, such as VmRSS."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:"))


def assert_gives_any_subset(client, model, tensors):
    whole = client.ask(model, tensors)
    for count in range(1, len(whole)):
        for names in itertools.combinations(whole, count):
            answer = client.ask(model, tensors, outputs=list(map(grpc.InferRequestedOutput, names)))
            assert_same(answer, {name: whole[name] for name in names})


def memory_in_use(server):
    """Add up the private and shared memory of Triton and its models, leaving out mapped files."""
    return sum(memory_bytes(pid, field) for pid in processes(server.pid) for field in ("RssAnon", "RssShmem"))
