"""Tensors that reach a live Triton in shared memory. Those in CUDA's stay on the GPU; the host's check this test."""

import contextlib
import os
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import pytest
from tritonclient import grpc

from boxsieve import padded
from boxsieve.bench import workloads
from boxsieve.configs.config_text import write_model
from boxsieve.configs.operator_config import operator_config
from boxsieve.launcher.server import Server
from tests.devices import gpu_device
from tests.serving.live import Client, assert_same, metric, wait_for

MODEL = "efficient_nms"


def in_host_memory(client, cleanup, name, array):
    region = SharedMemory(f"boxsieve-test-{os.getpid()}-{name}", create=True, size=array.nbytes)
    cleanup.callback(region.unlink)
    region.buf[: array.nbytes] = array.tobytes()
    client.register_system_shared_memory(name, f"/{region.name}", array.nbytes)
    cleanup.callback(client.unregister_system_shared_memory, name)


def in_gpu_memory(client, cleanup, name, array):
    from tritonclient.utils import cuda_shared_memory

    region = cuda_shared_memory.create_shared_memory_region(name, array.nbytes, 0)
    cleanup.callback(cuda_shared_memory.destroy_shared_memory_region, region)
    cuda_shared_memory.set_shared_memory_region(region, [array])
    client.register_cuda_shared_memory(name, cuda_shared_memory.get_raw_handle(region), 0, array.nbytes)
    cleanup.callback(client.unregister_cuda_shared_memory, name)


def ask_through_shared_memory(client, model, tensors, place):
    """Return the outputs by name. `place` puts an input in a region of its name."""
    with contextlib.ExitStack() as cleanup:
        inputs = []
        for name, array in tensors.items():
            place(client, cleanup, name, array)
            inputs.append(grpc.InferInput(name, array.shape, "FP32").set_shared_memory(name, array.nbytes))
        result = client.infer(model, inputs)
    return {each.name: np.array(result.as_numpy(each.name)) for each in result.get_response().outputs}


@pytest.mark.parametrize("place", [in_host_memory, in_gpu_memory])
def test_shared_memory_inputs_give_the_cpu_result(tmp_path, place):
    if place is in_gpu_memory:
        gpu_device()
    write_model(tmp_path, operator_config(MODEL, MODEL))
    with Server([tmp_path]) as server, Client(server.grpc_url) as client:
        for seed in range(2):
            tensors = workloads.dense(1, seed)
            answer = ask_through_shared_memory(client, MODEL, tensors, place)
            assert_same(answer, padded.efficient_nms(**tensors)._asdict())
        if place is in_gpu_memory:
            wait_for(lambda: metric(server.metrics_url, "boxsieve_images_total", MODEL) == 2)
            assert metric(server.metrics_url, "boxsieve_host_inputs_total", MODEL) == 0
