"""The boxsieve backend as a plain Python model, with torch in TensorRT's place."""

from typing import Any


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        from boxsieve.backend.instance import Instance
        from boxsieve.bench.torch_network import TorchPlan

        self._instance = Instance(arguments, TorchPlan)

    def execute(self, requests: list[Any]) -> list[Any]:
        return self._instance.execute(requests)

    def finalize(self) -> None:
        self._instance.close()
