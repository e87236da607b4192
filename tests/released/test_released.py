"""What users stored with a release keeps its answers. Each folder is from the commit of its name: edit none."""

from pathlib import Path

import numpy as np
import pytest

from boxsieve.launcher.server import Server
from tests.released.record import request_for, storable
from tests.serving.live import Client

HERE = Path(__file__).parent
STORED = HERE / "2d2f954"
REPOSITORIES = {"2d2f954": ("yolo", "cut"), "f86c81d": ("ensemble", "fused")}


def stored_answers():
    answers = {}
    for release in REPOSITORIES:
        with np.load(HERE / release / "answers.npz") as stored:
            for key, array in stored.items():
                model, _, output = key.partition(".")
                answers.setdefault(model, {})[output] = array
    return answers


ANSWERS = stored_answers()


@pytest.fixture(scope="module")
def client():
    folders = [HERE / release / name for release, names in REPOSITORIES.items() for name in names]
    with Server(folders, models=list(ANSWERS)) as server, Client(server.grpc_url) as client:
        yield client


@pytest.mark.parametrize("model", ANSWERS)
def test_a_stored_repository_gives_the_stored_answers(model, client):
    answer = client.ask(model, request_for(model))

    assert answer.keys() == ANSWERS[model].keys()
    tolerance = 0 if model == "yolo_preprocess" else 1e-3  # ONNX Runtime rounds by the processor
    for name, array in ANSWERS[model].items():
        assert storable(answer[name]).dtype == array.dtype
        if array.dtype.kind == "S":
            np.testing.assert_array_equal(storable(answer[name]), array, err_msg=name)
        else:
            np.testing.assert_allclose(answer[name], array, rtol=0, atol=tolerance, err_msg=name)
