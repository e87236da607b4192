"""`boxsieve serve --model` and `Server(models=...)`."""

import subprocess

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from boxsieve.configs.config_text import write_model
from boxsieve.configs.operator_config import operator_config
from boxsieve.configs.scheduling import INSTANCES
from boxsieve.configs.stock_models import stock_configs
from boxsieve.core.errors import BoxsieveError
from boxsieve.launcher.repositories import Repositories
from boxsieve.launcher.server import Server
from tests.deploy.commands import parse
from tests.serving.live import Client, processes
from tests.serving.models import two_step_ensemble
from tests.serving.test_server import FREE_PORTS, SERVE, launch
from tests.serving.traffic import separate_boxes


def names_in_index(client):
    return sorted(model.name for model in client.get_model_repository_index().models)


def test_one_stock_model_costs_only_its_own_processes_and_clients_cannot_load_more():
    with launch([*SERVE, "--model", "efficient_nms", *FREE_PORTS]) as launched:
        grpc_url, *_ = launched.addresses()
        with Client(grpc_url) as client:
            assert client.ask("efficient_nms", separate_boxes([0.9]))["num_detections"] == 1
            assert names_in_index(client) == ["efficient_nms"]
            assert len(processes(launched.triton)) == 1 + INSTANCES
            for control, model in ((client.load_model, "yolo_nms"), (client.unload_model, "efficient_nms")):
                with pytest.raises(InferenceServerException, match="not allowed"):
                    control(model)


def test_an_ensemble_brings_its_steps_from_any_repository(tmp_path):
    first, second = tmp_path / "with a space", tmp_path / "second"
    write_model(first, two_step_ensemble("chain", "coarse", "fine"))
    write_model(first, operator_config("coarse", "efficient_nms", {"max_output_boxes": 2}, instances=1))
    write_model(first, operator_config("broken", "efficient_nms", {"box_coding": "centre"}))
    write_model(second, operator_config("fine", "efficient_nms", instances=1))
    tensors = separate_boxes([0.9, 0.8, 0.7]) | {"second_scores": np.ones((1, 2, 1), np.float32)}
    with Server([first, second], models=["chain"]) as server, Client(server.grpc_url) as client:
        assert client.ask("chain", tensors)["num_detections"] == 2
        assert names_in_index(client) == ["chain", "coarse", "fine"]
        assert len(processes(server.pid)) == 1 + 2


def test_steps_are_followed_through_nested_circular_and_newer_ensembles(tmp_path):
    newer = two_step_ensemble("inner", "step", "outer")
    newer["ensemble_scheduling"]["field_of_a_later_triton"] = 4
    for config in (two_step_ensemble("outer", "inner", "absent"), newer, {"name": "step"}, {"name": "other"}):
        write_model(tmp_path, config)
    assert [model.name for model in Repositories([tmp_path], ["outer"]).models] == ["inner", "outer", "step"]


def test_an_unknown_name_gets_the_list_of_names():
    finished = subprocess.run([*SERVE, "--model", "yolo_nms", "../yolo"], capture_output=True, text=True)
    assert finished.returncode == 1
    assert finished.stderr.startswith("boxsieve: there is no model '../yolo' in ")
    assert finished.stderr.endswith(f": expected one of {', '.join(sorted(stock_configs()))}\n")


def test_an_unreadable_ensemble_is_named(tmp_path):
    (write_model(tmp_path, {"name": "chain"}) / "config.pbtxt").write_text("ensemble_scheduling { step {")
    with pytest.raises(BoxsieveError, match=r"cannot read .*chain/config\.pbtxt"), Server([tmp_path], models=["chain"]):
        pass


def test_one_name_is_not_taken_for_a_list_of_letters():
    with pytest.raises(TypeError, match="models: expected a list of names"):
        Server(models="yolo_nms")


def test_the_flag_takes_several_names_and_may_be_repeated():
    assert parse(["boxsieve", "serve", "models", "--model", "a", "b", "--model", "c"]).models == ["a", "b", "c"]
