"""The entry point that Triton loads for every model with `backend: "boxsieve"`."""

import os
import sys
from typing import Any


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        sys.path[:] = filter(None, sys.path)  # a file or folder where Triton was started must not pass for a package
        # Settings for a whole process, so they are made only where the process is ours.
        os.environ.setdefault("PILLOW_BLOCK_SIZE", "2047m")  # a photo in one piece, which OpenCV can read in place
        os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")  # each instance's pool would take all cores
        # Imported here because Triton also loads this file in a short-lived process, to complete the config.
        from boxsieve.backend.instance import Instance

        self._instance = Instance(arguments)

    def execute(self, requests: list[Any]) -> list[Any]:
        return self._instance.execute(requests)

    def finalize(self) -> None:
        self._instance.close()
