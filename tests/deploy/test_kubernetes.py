"""The manifests against the Kubernetes schemas, against each other, and against a live Triton. No cluster runs."""

import copy
import os
import re
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from boxsieve.configs.config_text import write_model
from boxsieve.configs.operator_config import operator_config
from boxsieve.launcher import server as serving
from boxsieve.launcher.probes import fetch
from boxsieve.repository.revisions import all_revisions
from tests.deploy.commands import parse
from tests.deploy.tools import ROOT
from tests.detectors.tiny_detectors import save_constant_graph, yolo_values
from tests.serving.live import Client, metric, wait_for
from tests.serving.traffic import separate_boxes

RESOURCES = [each for path in (ROOT / "deploy/kubernetes").iterdir() for each in yaml.safe_load_all(path.read_text())]
BY_KIND = {each["kind"]: each for each in RESOURCES}
TEMPLATE = BY_KIND["Deployment"]["spec"]["template"]
[TRITON], [EXPORT, PLANS] = TEMPLATE["spec"]["containers"], TEMPLATE["spec"]["initContainers"]
[METRIC_RULE] = yaml.safe_load((ROOT / "deploy/prometheus-adapter-values.yaml").read_text())["rules"]["custom"]


@pytest.mark.parametrize("version", ["1.30", "1.34"])
@pytest.mark.parametrize("resource", RESOURCES, ids=lambda each: each["kind"])
def test_fits_the_schema(resource, version):
    kubernetes_validate.validate(resource, version, strict=True)


def test_the_schema_check_catches_a_misspelt_field():
    deployment = copy.deepcopy(BY_KIND["Deployment"])
    deployment["spec"]["template"]["spec"]["containers"][0]["readynessProbe"] = {}

    with pytest.raises(kubernetes_validate.ValidationError, match="readynessProbe"):
        kubernetes_validate.validate(deployment, "1.34", strict=True)


def test_every_selector_finds_the_replicas():
    assert (
        TEMPLATE["metadata"]["labels"]
        == BY_KIND["Deployment"]["spec"]["selector"]["matchLabels"]
        == BY_KIND["Service"]["spec"]["selector"]
        == BY_KIND["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"]
        == BY_KIND["NetworkPolicy"]["spec"]["podSelector"]["matchLabels"]
    )


def arguments_of(container, template_hash, volume="/models"):
    """As the kubelet fills in the variables."""
    values = {}

    def filled(text):
        return re.sub(r"\$\((\w+)\)", lambda found: values[found[1]], text)

    for each in container["env"]:
        if "valueFrom" in each:
            assert each["valueFrom"] == {"fieldRef": {"fieldPath": "metadata.labels['pod-template-hash']"}}
        values[each["name"]] = filled(each.get("value", template_hash)).replace("/models", str(volume))
    return [filled(word) for word in container["args"]]


def test_each_rollout_exports_once_and_leaves_the_last_ones_as_they_are(tmp_path):
    graph = save_constant_graph(
        tmp_path / "a.onnx", {"output0": yolo_values(1, 7, 21, axis=1)}, metadata={"names": {0: "a", 1: "b", 2: "c"}}
    )
    environment = os.environ | {"PATH": f"{ROOT / 'deploy'}:{Path(sys.executable).parent}:{os.environ['PATH']}"}
    rollouts = tmp_path / "rollouts"
    for age, name in enumerate(["fourth", "fifth", "sixth", "seventh"], 1):
        (rollouts / name).mkdir(parents=True)
        (rollouts / f"{name}.used").touch()
        os.utime(rollouts / f"{name}.used", (0, 100 - age))

    def start_replicas(template_hash, count):
        command = [str(graph) if word == "detr" else word for word in arguments_of(EXPORT, template_hash, tmp_path)]
        replicas = [subprocess.Popen(command, env=environment) for _ in range(count)]
        assert [replica.wait() for replica in replicas] == [0] * count
        [served] = parse(arguments_of(TRITON, template_hash, tmp_path)).repositories
        assert os.access(arguments_of(PLANS, template_hash, tmp_path)[-1], os.X_OK)
        return [revision.number for revision in all_revisions(served)]

    assert [start_replicas("old", 2), start_replicas("new", 1), start_replicas("old", 1)] == [[1], [2], [1]]
    assert {path.name for path in rollouts.glob("*/")} == {"new", "old", "fourth", "fifth", "sixth"}


def test_a_new_detector_changes_nothing_that_kubernetes_holds_immutable():
    assert "Job" not in BY_KIND
    assert "export_once.sh" in (ROOT / "Dockerfile").read_text()
    assert parse([*EXPORT["args"][2:], "--out", "anywhere"]).no_build


def test_the_replicas_build_their_plans_and_open_their_ports():
    serve = parse(TRITON["args"])

    assert PLANS["image"] == TRITON["image"]
    assert {port["name"]: port["containerPort"] for port in TRITON["ports"]} == {
        "http": serve.http_port,
        "grpc": serve.grpc_port,
        "metrics": serve.metrics_port,
    }


def test_runs_as_the_images_user_with_every_mount_declared():
    pod = TEMPLATE["spec"]
    user = pod["securityContext"]["runAsUser"]
    containers = pod["initContainers"] + pod["containers"]

    assert re.findall(r"^USER (\d+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE) == [str(user)] * 2
    assert user != 0
    assert {mount["name"] for each in containers for mount in each["volumeMounts"]} == {
        volume["name"] for volume in pod["volumes"]
    }


def test_a_pod_has_time_to_drain():
    pause = int(TRITON["lifecycle"]["preStop"]["exec"]["command"][1])
    [connection_age] = re.findall(r"--grpc-max-connection-age=(\d+)", " ".join(TRITON["args"]))

    assert pause > int(connection_age) / 1000
    longest_stop = serving._IDLE_WAIT_SECONDS + 2 * serving._DRAIN_SECONDS
    assert TEMPLATE["spec"]["terminationGracePeriodSeconds"] > pause + longest_stop


def test_triton_takes_the_arguments_and_answers_the_probes_and_the_autoscaler(tmp_path):
    write_model(tmp_path, operator_config("nms", "efficient_nms"))
    [scaling] = BY_KIND["HorizontalPodAutoscaler"]["spec"]["metrics"]
    series = set(re.findall(r"nv_\w+", METRIC_RULE["seriesQuery"] + METRIC_RULE["metricsQuery"]))

    assert scaling["pods"]["metric"]["name"] == METRIC_RULE["name"]["as"]
    assert len(series) == 2
    with serving.Server([tmp_path], triton_arguments=parse(TRITON["args"]).triton_args) as server:
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            assert fetch(server.http_url, TRITON[probe]["httpGet"]["path"]) is not None
        with Client(server.grpc_url) as client:
            client.ask("nms", separate_boxes([0.5]))
        wait_for(lambda: all(metric(server.metrics_url, name, "nms") > 0 for name in series))
