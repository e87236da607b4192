"""The manifests against the Kubernetes schemas, against each other, and against a live Triton. No cluster runs."""

import copy
import re

import kubernetes_validate
import pytest
import yaml

from boxsieve.configs.config_text import write_model
from boxsieve.configs.operator_config import operator_config
from boxsieve.launcher import server as serving
from boxsieve.launcher.probes import fetch
from tests.deploy.commands import parse
from tests.deploy.tools import ROOT
from tests.serving.live import Client, metric, wait_for
from tests.serving.traffic import separate_boxes

RESOURCES = [each for path in (ROOT / "deploy/kubernetes").iterdir() for each in yaml.safe_load_all(path.read_text())]
BY_KIND = {each["kind"]: each for each in RESOURCES}
TEMPLATE, JOB = BY_KIND["Deployment"]["spec"]["template"], BY_KIND["Job"]["spec"]["template"]["spec"]
[TRITON] = TEMPLATE["spec"]["containers"]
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


def test_the_replicas_serve_what_the_job_builds():
    [export], [plans] = JOB["initContainers"], JOB["containers"]
    serve, repository = parse(TRITON["args"]), parse(export["args"]).out

    assert (serve.repositories, plans["args"]) == ([repository], [str(repository / "build_plans.sh")])
    assert plans["image"] == TRITON["image"]
    assert {port["name"]: port["containerPort"] for port in TRITON["ports"]} == {
        "http": serve.http_port,
        "grpc": serve.grpc_port,
        "metrics": serve.metrics_port,
    }


@pytest.mark.parametrize("pod", [TEMPLATE["spec"], JOB], ids=["Deployment", "Job"])
def test_runs_as_the_images_user_with_every_mount_declared(pod):
    user = pod["securityContext"]["runAsUser"]
    containers = pod.get("initContainers", []) + pod["containers"]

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
