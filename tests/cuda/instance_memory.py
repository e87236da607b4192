"""Prints the GPU memory that one model instance holds: `python -m tests.cuda.instance_memory`, on an idle GPU."""

import tempfile
from pathlib import Path

import cupy

from boxsieve.bench import workloads
from boxsieve.bench.shared_memory import in_gpu_memory
from boxsieve.configs.config_text import write_model
from boxsieve.configs.operator_config import operator_config
from boxsieve.launcher.server import Server
from tests.cuda.test_live_triton import MODEL, ask_through_shared_memory
from tests.serving.live import Client


def main():
    with tempfile.TemporaryDirectory() as repository:
        write_model(Path(repository), operator_config(MODEL, MODEL, instances=1))
        server = Server([repository], client_shared_memory=True, triton_arguments=["--model-control-mode=explicit"])
        with server, Client(server.grpc_url) as client:
            free_before = cupy.cuda.runtime.memGetInfo()[0]

            def report(moment):
                print(f"{MODEL}, {moment}: {(free_before - cupy.cuda.runtime.memGetInfo()[0]) / 2**20:.0f} MiB")

            client.load_model(MODEL)
            report("loaded")
            for batch in (1, 8, 32):
                tensors = {name: array.repeat(batch, 0) for name, array in workloads.dense().items()}
                ask_through_shared_memory(client, MODEL, tensors, in_gpu_memory)
                report(f"after `dense` at batch {batch}")


if __name__ == "__main__":
    main()
