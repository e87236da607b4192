"""The programs that `scripts/system_tools.sh` provides, and the files under test."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FETCHED = Path(sys.prefix, "tools")


def required(program):
    if found := shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin"):
        return found
    return _missing(program)


def _missing(tool):
    give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
    return give_up(f"{tool} is missing: source scripts/system_tools.sh")


def haproxy():
    return required("haproxy")


def compose():
    if shutil.which("docker") and subprocess.run(["docker", "compose", "version"], capture_output=True).returncode == 0:
        return ["docker", "compose"]
    return [required(FETCHED / "compose/bin/docker-compose")]


def python_3_12(numpy):
    """It has boxsieve's dependencies, with NumPy 1 or 2 and without torch, but not boxsieve."""
    return required(FETCHED / f"numpy{numpy}/bin/python")


def numpy_2_package():
    """The package's folder, for this Python."""
    folder = FETCHED / "numpy2_package/numpy"
    return folder if folder.is_dir() else _missing(folder)


def python_with_trackers():
    """It has the client's dependencies and Roboflow's `trackers`, but not boxsieve."""
    return required(FETCHED / "tracking/bin/python")


def rtsp_camera():
    """The command that starts one. Only the system's Python has GStreamer."""
    command = [required("/usr/bin/python3"), ROOT / "tests/client/rtsp_camera.py"]
    is_there = subprocess.run([*command, "--check"], capture_output=True).returncode == 0
    return command if is_there else _missing("GStreamer's RTSP server")
