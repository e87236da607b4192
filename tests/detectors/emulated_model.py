"""The boxsieve backend as a plain Python model, whose GPU is the emulated device. `root` is the checkout."""

import sys
from pathlib import Path


class TritonPythonModel:
    def initialize(self, arguments):
        sys.path.insert(0, Path(__file__).with_name("root").read_text())
        from boxsieve.backend.instance import Instance
        from tests import emulator
        from tests.emulator.plan import OnnxPlan

        self._installed = emulator.install()
        self._instance = Instance(arguments | {"model_instance_kind": "GPU"}, OnnxPlan)

    def execute(self, requests):
        return self._instance.execute(requests)

    def finalize(self):
        self._instance.close()
