"""Finding and running Triton's perf_analyzer."""

import base64
import csv
import importlib.metadata
import json
import os
import re
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from boxsieve.core.errors import BoxsieveError
from boxsieve.launcher.server import LOOPBACK

# The last client wheel that holds perf_analyzer, which also runs on older glibc than the `perf-analyzer` wheel.
_WHEEL = "tritonclient==2.51.0"
_LIBRARIES = {"libb64.so.0d": "libb64-*", "libcudart.so.12": "libcudart-*"}
_OF_A_THREAD = re.compile(r"Thread \[\d+\] had error: (\[request id: \w+\] )?")  # each repeats the cause
_ATTEMPTS = 3  # with shared memory it sometimes fails while it cleans up


class Load(NamedTuple):
    concurrencies: Sequence[int]
    seeds: int
    rounds: int
    seconds: float  # of one measurement


class Reading(NamedTuple):
    requests_per_second: float
    mean_ms: float
    p50_ms: float
    p99_ms: float
    command: str


def median_figures(runs: Sequence[Reading]) -> dict[str, float]:
    return {key: statistics.median(getattr(run, key) for run in runs) for key in ("requests_per_second", "p99_ms")}


class PerfAnalyzer:
    """The one on PATH, or else that of `_WHEEL`, unpacked into `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._environment = folder, os.environ | {"no_grpc_proxy": LOOPBACK}
        self._executable = shutil.which("perf_analyzer") or self._unpack()

    def write_inputs(self, name: str, requests: Sequence[Mapping[str, np.ndarray]]) -> Path:
        """Each request's tensors come without their batch axis."""
        steps = [
            {
                tensor: {"content": {"b64": base64.b64encode(array.tobytes()).decode()}, "shape": array.shape}
                for tensor, array in request.items()
            }
            for request in requests
        ]
        return self._write(name, steps)

    def write_photos(self, name: str, photos: Sequence[bytes]) -> Path:
        serialised = (len(photo).to_bytes(4, "little") + photo for photo in photos)  # as Triton holds BYTES
        return self._write(name, [{"image": {"b64": base64.b64encode(each).decode()}} for each in serialised])

    def _write(self, name: str, steps: Sequence[Mapping[str, Any]]) -> Path:
        path = self._folder / f"{name}.json"
        path.write_text(json.dumps({"data": steps}))
        return path

    def run(
        self, url: str, model: str, inputs: Path, concurrency: int, seconds: float, shared: bool = False
    ) -> Reading:
        """Measure over three windows that together last `seconds`."""
        result = self._folder / "result.csv"
        command = [self._executable, "-i", "grpc", "-u", url, "-m", model, "--input-data", str(inputs), "--async"]
        command += ["--concurrency-range", str(concurrency), "--measurement-interval", str(round(seconds * 1000 / 3))]
        command += ["--stability-percentage", "999", "--verbose-csv", "-f", str(result)]
        command += ["--shared-memory", "system", "--output-shared-memory-size", "65536"] if shared else []
        for _ in range(_ATTEMPTS if shared else 1):
            result.unlink(missing_ok=True)
            process = subprocess.run(command, env=self._environment, capture_output=True, text=True, check=False)
            for row in csv.DictReader(result.read_text().splitlines()) if result.exists() else ():
                mean, p50, p99 = (float(row[f"{name} latency"]) / 1000 for name in ("Avg", "p50", "p99"))
                return Reading(float(row["Inferences/Second"]), mean, p50, p99, shlex.join(command))
        lines = dict.fromkeys(_OF_A_THREAD.sub("", process.stderr or process.stdout).strip().splitlines())
        raise BoxsieveError(f"perf_analyzer failed on {model} at concurrency {concurrency}: {' '.join(lines)[-400:]}")

    def _unpack(self) -> str:
        with tempfile.TemporaryDirectory() as downloads:
            command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", downloads, _WHEEL]
            process = subprocess.run(command, capture_output=True, text=True, check=False)
            if process.returncode:
                raise BoxsieveError(
                    f"perf_analyzer is not on PATH, and pip cannot fetch {_WHEEL}: {process.stderr.strip()}"
                )
            with zipfile.ZipFile(next(Path(downloads).iterdir())) as wheel:
                members = [name for name in wheel.namelist() if name.endswith("/bin/perf_analyzer")]
                if not members:
                    raise BoxsieveError(f"perf_analyzer is not on PATH, and {_WHEEL} has none for this platform")
                executable = Path(wheel.extract(members[0], self._folder))
        executable.chmod(0o700)
        libraries = Path(str(importlib.metadata.distribution("nvidia-pytriton").locate_file("nvidia_pytriton.libs")))
        for name, pattern in _LIBRARIES.items():
            (self._folder / name).symlink_to(next(libraries.glob(pattern)))
        self._environment["LD_LIBRARY_PATH"] = str(self._folder)
        return str(executable)
