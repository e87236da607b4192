"""Tensors that reach a live Triton in shared memory. Those in CUDA's stay on the GPU; the host's check this test."""

import contextlib

import numpy as np
import pytest

from boxsieve import padded
from boxsieve.bench import workloads
from boxsieve.bench.shared_memory import in_gpu_memory, in_host_memory
from boxsieve.configs.config_text import write_model
from boxsieve.configs.operator_config import operator_config
from boxsieve.launcher.server import Server
from tests.devices import gpu_device
from tests.serving.live import Client, assert_same, metric, wait_for

MODEL = "efficient_nms"


def ask_through_shared_memory(client, model, tensors, place):
    """Return the outputs by name."""
    with contextlib.ExitStack() as regions:
        inputs = [regions.enter_context(place(client, name, array)) for name, array in tensors.items()]
        result = client.infer(model, inputs)
    return {each.name: np.array(result.as_numpy(each.name)) for each in result.get_response().outputs}


@pytest.mark.parametrize("place", [in_host_memory, in_gpu_memory])
def test_shared_memory_inputs_give_the_cpu_result(tmp_path, place):
    if place is in_gpu_memory:
        gpu_device()
    write_model(tmp_path, operator_config(MODEL, MODEL))
    with Server([tmp_path], client_shared_memory=True) as server, Client(server.grpc_url) as client:
        for seed in range(2):
            tensors = workloads.dense(1, seed)
            answer = ask_through_shared_memory(client, MODEL, tensors, place)
            assert_same(answer, padded.efficient_nms(**tensors)._asdict())
        if place is in_gpu_memory:
            wait_for(lambda: metric(server.metrics_url, "boxsieve_images_total", MODEL) == 2)
            assert metric(server.metrics_url, "boxsieve_host_inputs_total", MODEL) == 0
