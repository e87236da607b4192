"""As the benchmark's `torch_plan_model.py`, with the emulated device as its GPU. `root` is the checkout."""

import sys
from pathlib import Path


class TritonPythonModel:
    def initialize(self, arguments):
        sys.path.insert(0, Path(__file__).with_name("root").read_text())
        from boxsieve.backend import instance
        from tests import emulator
        from tests.cuda.emulated_rig import HostTorchPlan

        output = instance._output  # Triton would take the emulated device's memory for a real GPU's
        instance._output = lambda name, x: output(name, emulator.download(x) if hasattr(x, "memory") else x)
        self._installed = emulator.install()
        self._instance = instance.Instance(arguments | {"model_instance_kind": "GPU"}, HostTorchPlan)

    def execute(self, requests):
        return self._instance.execute(requests)

    def finalize(self):
        self._instance.close()
