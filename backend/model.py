"""The entry point that Triton loads for every model with `backend: "boxsieve"`."""

from typing import Any


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        # Imported here because Triton also loads this file in a short-lived process, to complete the config.
        from boxsieve.backend.instance import Instance

        self._instance = Instance(arguments)

    def execute(self, requests: list[Any]) -> list[Any]:
        return self._instance.execute(requests)

    def finalize(self) -> None:
        self._instance.close()
