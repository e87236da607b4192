"""The boxsieve backend as a plain Python model, whose batches wait while the model's folder holds a file `closed`."""

import time
from pathlib import Path

from boxsieve.backend.instance import Instance
from boxsieve.steps.operator_step import BatchedOperatorStep


class TritonPythonModel:
    def initialize(self, arguments):
        folder, execute = Path(arguments["model_repository"]), BatchedOperatorStep.execute

        def execute_when_open(step, requests):
            (folder / "reached").touch()
            while (folder / "closed").exists():
                time.sleep(0.01)
            return execute(step, requests)

        BatchedOperatorStep.execute = execute_when_open
        self._instance = Instance(arguments)

    def execute(self, requests):
        return self._instance.execute(requests)

    def finalize(self):
        self._instance.close()
