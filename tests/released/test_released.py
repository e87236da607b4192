"""What users stored with a release keeps its answers. Each folder is from the commit of its name: edit none."""

import json
from pathlib import Path

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from boxsieve.launcher.server import Server
from tests.detectors.samples import as_request, encode, photo
from tests.released.record import request_for, storable
from tests.serving.live import Client, assert_gives_any_subset

HERE = Path(__file__).parent
STORED = HERE / "2d2f954"
NAMES = ["ant", "bee", "cow"]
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


@pytest.mark.parametrize("model", ["yolo", "ensemble_detect", "ensemble_pose", "ensemble_segment", "fused_detect"])
def test_a_stored_repository_chooses_classes_by_name(model, client):
    def ask(**parameters):
        answer = client.ask(model, request_for(model), {"score_threshold": "0"} | parameters)
        count = answer["num_detections"][0, 0]
        return answer["detection_classes"][0, :count].tolist(), answer["detection_scores"][0, :count].tolist()

    classes, scores = ask()
    other = next(each for each in classes if each != classes[0])
    best = [other], [scores[classes.index(other)]]
    assert ask(classes=json.dumps([NAMES[other]]), max_detections=1) == best
    assert classes[0] not in ask(class_thresholds=json.dumps({NAMES[classes[0]]: 1}))[0]
    for parameters, words in [
        ({"classes": '["cows"]'}, "the nearest are 'cow'"),
        ({"score_threshold": 50}, "expected a number from 0 to 1, got 50"),
        ({"conf_thres": "0.5"}, "use 'score_threshold'"),
    ]:
        with pytest.raises(InferenceServerException, match=f"INVALID_ARGUMENT.*{words}"):
            ask(**parameters)


@pytest.mark.parametrize("model", ["ensemble_pose", "ensemble_segment"])
def test_a_stored_ensemble_gives_any_subset_of_its_outputs(model, client):
    assert_gives_any_subset(client, model, as_request(encode(photo("coffee", 96, 64))))
