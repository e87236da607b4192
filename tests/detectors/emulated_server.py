"""A repository's models in this process, with the emulated device as their GPU and ONNX Runtime as TensorRT."""

import json

import numpy as np
from google.protobuf.json_format import MessageToDict
from tritonclient.grpc.model_config_pb2 import ModelInstanceGroup

from boxsieve.backend.triton_config import read_config
from boxsieve.steps.model import Model
from boxsieve.steps.step import Request
from boxsieve.steps.totals import Totals
from tests import emulator
from tests.detectors.repositories import read_configs
from tests.emulator.plan import OnnxPlan

GPU = 1


class EmulatedServer:
    """Use it while the emulator is installed. Models load on first use, and `plans` lists the plans they loaded."""

    def __init__(self, repository):
        self._repository, self.configs = repository, read_configs(repository)
        self._models, self.plans, self.totals = {}, [], Totals()

    def model(self, name):
        if name not in self._models:
            config = MessageToDict(self.configs[name], preserving_proto_field_name=True)
            arguments = {
                "model_config": json.dumps(config),
                "model_name": name,
                "model_repository": self._repository / name,
                "model_version": "1",
                "model_instance_kind": config["instance_group"][0].get("kind", "KIND_GPU").removeprefix("KIND_"),
                "model_instance_device_id": GPU,
            }
            self._models[name] = Model(read_config(arguments), self.totals, print, self._load_plan)
        return self._models[name]

    def ask(self, name, tensors, parameters=None):
        """Return host arrays. An ensemble's steps get each other's outputs where those lie."""
        config, tensors = self.configs[name], dict(tensors)
        if config.platform != "ensemble":
            return on_host(self._execute(name, Request(tensors, parameters or {})))
        for step in config.ensemble_scheduling.step:
            inputs = {key: tensors[source] for key, source in step.input_map.items()}
            if self.configs[step.model_name].instance_group[0].kind == ModelInstanceGroup.KIND_CPU:
                inputs = on_host(inputs)  # as Triton copies them
            answer = self._execute(step.model_name, Request(inputs, parameters or {}, list(step.output_map)))
            tensors |= {target: answer[key] for key, target in step.output_map.items()}
        return on_host({output.name: tensors[output.name] for output in config.output})

    def _execute(self, name, request):
        (answer,) = self.model(name).execute([request])
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _load_plan(self, path):
        self.plans.append(OnnxPlan(path))
        return self.plans[-1]


def on_host(answer):
    return {name: x if isinstance(x, np.ndarray) else emulator.download(x) for name, x in answer.items()}
