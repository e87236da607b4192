"""The compose file as Compose itself reads it, and the Dockerfile beside it. No container runs."""

import json
import os
import re
import subprocess
import sys
import tomllib

import pytest

from tests.deploy import tools
from tests.deploy.commands import parse

DOCKERFILE = (tools.ROOT / "Dockerfile").read_text()
SETTINGS = ("CONCURRENCY", "CUDA_POOL_MB", "DETECTOR", "PUBLISH_ON", "TRITON_VERSION")


def services(**settings):
    environment = {name: value for name, value in os.environ.items() if name not in SETTINGS} | settings
    command = [*tools.compose(), "--env-file", os.devnull, "--profile", "perf", "config", "--format", "json"]
    return json.loads(subprocess.check_output(command, cwd=tools.ROOT, env=environment))["services"]


def run_in_shell(service, folder, repository):
    """Run a service's command with a `boxsieve` that prints its arguments."""
    (folder / "boxsieve").write_text('#!/bin/sh\necho boxsieve "$@"\n')
    (folder / "boxsieve").chmod(0o755)
    environment = service["environment"] | {"REPOSITORY": str(repository), "PATH": f"{folder}:{os.defpath}"}
    command = [word.replace("$$", "$") for word in service["command"]]
    return subprocess.check_output(command, env=environment, text=True).split()


@pytest.mark.parametrize(("settings", "address"), [({}, "127.0.0.1"), ({"PUBLISH_ON": "192.0.2.7"}, "192.0.2.7")])
def test_publishes_on_loopback_unless_asked(settings, address):
    ports = [port for service in services(**settings).values() for port in service.get("ports", ())]

    assert [(port["host_ip"], port["target"]) for port in ports] == [(address, port) for port in (8000, 8001, 8002)]


def test_plans_are_built_by_the_image_that_serves_them():
    found = services(TRITON_VERSION="26.10", DETECTOR="faster_rcnn")
    plans, triton = found["plans"], found["triton"]

    assert (plans["build"], plans["deploy"]) == (triton["build"], triton["deploy"])
    assert triton["build"]["args"] == {"TRITON_VERSION": "26.10"}
    assert triton["depends_on"]["plans"]["condition"] == "service_completed_successfully"
    repositories = {found[name]["environment"]["REPOSITORY"] for name in ("export", "plans")}
    assert repositories == set(map(str, parse(triton["command"]).repositories)) == {"/models/faster_rcnn-26.10"}


@pytest.mark.parametrize(("settings", "pool_mb"), [({}, None), ({"CUDA_POOL_MB": "4096"}, 4096)])
def test_the_server_sizes_its_pool_unless_told(settings, pool_mb):
    assert parse(services(**settings)["triton"]["command"]).cuda_pool_mb == pool_mb


def test_exports_once(tmp_path):
    export, repository = services()["export"], tmp_path / "repository"

    arguments = parse(run_in_shell(export, tmp_path, repository))
    assert (arguments.detector, arguments.out, arguments.target) == ("detr", repository, "tensorrt")
    assert arguments.no_build
    repository.mkdir()
    assert run_in_shell(export, tmp_path, repository) == []


def test_the_dockerfile_has_the_stages_and_the_version_that_compose_names():
    builds = [service["build"] for service in services().values() if "build" in service]

    assert {build["target"] for build in builds} <= set(re.findall(r"^FROM \S+ AS (\w+)$", DOCKERFILE, re.MULTILINE))
    assert f"ARG TRITON_VERSION={services()['triton']['build']['args']['TRITON_VERSION']}\n" in DOCKERFILE


def test_the_dockerfile_names_real_extras_and_flags():
    extras = tomllib.loads((tools.ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    named = ",".join(re.findall(r"\.whl\)\[(.+?)\]", DOCKERFILE)).split(",")

    assert set(named) <= set(extras)
    assert parse(json.loads(re.search(r"^CMD (.+)$", DOCKERFILE, re.MULTILINE)[1])).host == "0.0.0.0"


def test_the_image_gets_bindings_for_its_own_tensorrt_and_no_second_library(tmp_path):
    """Run that step here, with a TensorRT that only knows its version and a pip that prints its arguments."""
    source = "int getInferLibMajorVersion() { return 11; } int getInferLibMinorVersion() { return 2; }"
    compiler = ["cc", "-shared", "-Wl,-soname,libnvinfer.so", "-x", "c", "-", "-o", tmp_path / "libnvinfer.so"]
    subprocess.run(compiler, input=source, text=True, check=True)
    (tmp_path / "python3").write_text(f'#!/bin/sh\n[ "$1" = -m ] && exec echo "$@"\nexec "{sys.executable}" "$@"\n')
    (tmp_path / "python3").chmod(0o755)
    [step] = re.findall(r"^RUN (.*tensorrt-cu13.*)$", DOCKERFILE.replace("\\\n", ""), re.MULTILINE)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "LD_LIBRARY_PATH": str(tmp_path)}

    words = subprocess.check_output(["sh", "-c", step], env=environment, text=True).split()

    assert words[-3:] == ["--no-deps", "tensorrt-cu13==11.2.*", "tensorrt-cu13-bindings==11.2.*"]
