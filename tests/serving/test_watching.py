"""Revisions under a running server: `watch` follows them, and without it they stay as they were."""

import json
import os
import re
import shutil
import signal

import numpy as np
import pytest
from google.protobuf.json_format import MessageToDict
from tritonclient.utils import InferenceServerException

from boxsieve.client import Client as PhotoClient
from boxsieve.configs.config_text import write_model
from boxsieve.core.errors import BoxsieveError
from boxsieve.launcher import snapshot
from boxsieve.launcher.probes import fetch
from boxsieve.launcher.repositories import read_config
from boxsieve.launcher.server import Server
from boxsieve.repository.revisions import all_revisions
from tests.deploy.commands import parse
from tests.detectors.repositories import run
from tests.released.record import request_for, storable
from tests.released.test_released import ANSWERS
from tests.released.test_released import HERE as RELEASED
from tests.serving.live import Client, metric, processes, wait_for
from tests.serving.revisions import Load, TinyRevisions, tune_to_one_instance

# Each served model, and the detector that it answers as.
MODELS = [("first", "first"), ("second", "second"), ("over_first", "first"), ("over_steps", "second")]
OUTPUTS = [
    {"name": "detection_boxes", "data_type": "TYPE_FP32", "dims": [-1, 4]},
    {"name": "detection_scores", "data_type": "TYPE_FP32", "dims": [-1]},
    {"name": "detection_classes", "data_type": "TYPE_INT32", "dims": [-1]},
    {"name": "num_detections", "data_type": "TYPE_INT32", "dims": [1]},
    {"name": "revision", "data_type": "TYPE_INT32", "dims": [1]},
]
DYING_MODEL = """import os
import re
class TritonPythonModel:
    def initialize(self, arguments): os.kill(os.getpid(), 9)
    def execute(self, requests): pass
"""
FAILING_MODEL = "class TritonPythonModel:\n    def execute(self, requests): raise RuntimeError('no luck')\n"


def own_ensemble(name, steps):
    """`steps` may name more outputs than the ensemble needs."""
    outputs = {each["name"]: each["name"] for each in OUTPUTS}
    steps = [step | {"model_version": -1} for step in [*steps[:-1], steps[-1] | {"output_map": outputs}]]
    photos = {"name": "image", "data_type": "TYPE_STRING", "dims": [1]}
    config = {"name": name, "platform": "ensemble", "max_batch_size": 1, "input": [photos], "output": OUTPUTS}
    return config | {"ensemble_scheduling": {"step": steps}}


@pytest.fixture(scope="module")
def revisions(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(snapshot, "tune", tune_to_one_instance)
        yield TinyRevisions(tmp_path_factory.mktemp("revisions"))


@pytest.fixture(scope="module")
def server(revisions):
    revisions.export("first", "boxes", "--fuse")
    revisions.export("second", "boxes")
    second = MessageToDict(read_config(revisions.repository / "second"), preserving_proto_field_name=True)
    write_model(revisions.repository, own_ensemble("over_steps", second["ensemble_scheduling"]["step"]))
    whole = {"model_name": "first", "input_map": {"image": "image"}}
    write_model(revisions.repository, own_ensemble("over_first", [whole]) | {"parameters": {"revision": 1}})
    with Server([revisions.repository], models=[model for model, _ in MODELS], watch=True) as running:
        yield running


@pytest.fixture
def load(revisions, server):
    """Throughout a test, no request fails and every answer is that of the revision that it names."""
    with Load(revisions, server.grpc_url, MODELS, pause_seconds=0.02).running() as running:
        wait_for(lambda: running.faults or len(running.latest) == len(MODELS))
        first_triton = server.pid
        yield running
    assert not running.faults
    assert server.pid == first_triton


def wait_until_serving(server, load, detector, number):
    def is_serving():
        assert not load.faults
        assert fetch(server.http_url, "/v2/health/ready") is not None
        return all(load.latest[model] == number for model, answers_as in MODELS if answers_as == detector)

    wait_for(is_serving)


def refusal_after(server, action):
    start = len(server.log())
    action()
    wait_for(lambda: " did not load" in server.log()[start:])
    return next(line for line in server.log()[start:].splitlines() if " did not load" in line)


def class_names(server, model):
    with Client(server.grpc_url) as client:
        return json.loads(client.get_model_config(model).config.parameters["class_names"].string_value)


def assert_labelled(revisions, server, model, revision, names):
    with PhotoClient(server.grpc_url, deadline=30) as client:
        found = client.detect(model, revisions.requests[0]["image"].item())
    assert len(found) > 0
    assert (found.revision, found.labels) == (revision, [names[each] for each in found.class_ids])


def test_an_ensemble_and_the_users_own_over_its_steps_follow_an_export(revisions, server, load):
    before = processes(server.pid).keys()
    wait_until_serving(server, load, "second", revisions.export("second", "poses"))
    assert class_names(server, "second") == ["dog", "eel"]
    assert_labelled(revisions, server, "over_steps", 2, ["dog", "eel"])
    wait_for(lambda: len(before - processes(server.pid).keys()) == 3)  # the old steps
    wait_for(lambda: metric(server.metrics_url, "boxsieve_images_total", "second_nms") > 0)


def test_a_revision_that_lacks_a_step_of_the_users_ensemble_is_refused(revisions, server, load):
    refusal = refusal_after(server, lambda: revisions.export("second", "boxes", "--fuse"))
    assert refusal.endswith("goes on serving: it has no model second_preprocess, which is a step of over_steps")


def test_a_fused_model_follows_an_export_and_a_rollback_once_it_is_mended(revisions, server, load):
    wait_until_serving(server, load, "first", revisions.export("first", "poses", "--fuse"))
    assert class_names(server, "first") == ["dog", "eel"]
    assert_labelled(revisions, server, "over_first", 2, ["dog", "eel"])
    graph = "1/network/model.onnx"
    shelved = revisions.repository / "first/revisions/1/first" / graph
    whole = shelved.read_bytes()
    shelved.write_bytes(whole[:100])

    refusal = refusal_after(server, lambda: run("rollback", revisions.repository, "first"))

    assert refusal.startswith("Revision 1 of first did not load, so revision 2 goes on serving: ")
    assert "Protobuf parsing failed" in refusal
    assert load.latest["first"] == 2
    (revisions.repository / "first" / graph).write_bytes(whole)
    wait_until_serving(server, load, "first", 1)
    assert_labelled(revisions, server, "over_first", 1, ["ant", "bee", "cow"])


@pytest.mark.parametrize(
    ("code", "cause"),
    [(DYING_MODEL, "not healthy|Killed"), (FAILING_MODEL, "fails on a photo.*no luck")],
    ids=["dies", "fails"],
)
def test_a_revision_whose_process_dies_or_that_cannot_answer_harms_no_request(revisions, server, load, code, cause):
    shelved = revisions.repository / "first/revisions/2/first"
    (shelved / "1" / "model.py").write_text(code)
    config = shelved / "config.pbtxt"
    config.write_text(config.read_text().replace('backend: "boxsieve"', 'backend: "python"'))

    refusal = refusal_after(server, lambda: run("rollback", revisions.repository, "first", "--to", 2))

    assert re.search(f"revision 1 goes on serving: .*({cause})", refusal)
    assert run("rollback", revisions.repository, "first") == 0


def test_clients_can_neither_load_nor_unload(server):
    with Client(server.grpc_url) as client:
        for control in (client.load_model, client.unload_model):
            with pytest.raises(InferenceServerException, match="not allowed"):
                control("first")


def test_without_watch_a_restart_serves_what_was_running_and_pruning_spares_it(revisions):
    revisions.export("still", "boxes", "--fuse")
    with Server([revisions.repository], models=["still"]) as server:
        revisions.export("still", "poses", "--keep", 1)
        revisions.export("still", "poses", "--keep", 1)
        assert [each.number for each in all_revisions(revisions.repository) if each.name == "still"] == [1, 3]
        os.kill(server.pid, signal.SIGKILL)
        wait_for(lambda: "ready again" in server.log())
        with Client(server.grpc_url) as client:
            answer = client.ask("still", revisions.requests[0])
    assert answer["revision"] == 1
    assert not revisions.wrong_outputs("still", 0, answer)


def test_a_new_detector_is_served_though_triton_crashes_while_it_loads(revisions, tmp_path, monkeypatch):
    monkeypatch.setattr(revisions, "repository", tmp_path)
    with Server([tmp_path], watch=True) as server:
        revisions.export("late", "boxes", "--fuse")
        wait_for(lambda: "loading: late@" in server.log())
        os.kill(server.pid, signal.SIGKILL)
        wait_for(lambda: "Revision 1 of late is serving" in server.log())
        with Client(server.grpc_url) as client:
            assert not revisions.wrong_outputs("late", 1, client.ask("late", revisions.requests[1]))


def test_a_released_repository_is_watched_and_gives_its_answers(revisions, tmp_path, monkeypatch):
    name = "ensemble_segment"
    monkeypatch.setattr(revisions, "repository", shutil.copytree(RELEASED / "f86c81d" / "ensemble", tmp_path / "old"))
    revisions.kinds[name][1] = "released"
    with Server([revisions.repository], models=[name], watch=True) as server, Client(server.grpc_url) as client:
        answer = client.ask(name, request_for(name))
        np.testing.assert_array_equal(storable(answer["detection_masks"]), ANSWERS[name]["detection_masks"])
        revisions.export(name, "boxes", "--fuse")
        wait_for(lambda: f"Revision 2 of {name} " in server.log())
        assert not revisions.wrong_outputs(name, 0, client.ask(name, revisions.requests[0]))


@pytest.mark.parametrize("option", ["--model-control-mode=explicit", "--log-info=false", "--allow-http=0"])
def test_tritons_options_that_would_blind_it_are_named(tmp_path, option):
    watch = parse(["boxsieve", "serve", "--watch"]).watch
    with pytest.raises(BoxsieveError, match=f"--watch .* {option.partition('=')[0]}"):
        Server([tmp_path], watch=watch, triton_arguments=[option]).__enter__()
