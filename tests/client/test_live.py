"""The clients against a live Triton: its outputs, its queues and its restarts."""

import contextlib
import itertools
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import supervision
from pycocotools import mask as coco

from boxsieve.client import Client
from boxsieve.launcher.server import Server
from tests.detectors.repositories import ROOT, export
from tests.detectors.samples import as_request, detections_of, encode, photo
from tests.detectors.tiny_detectors import TinyHead, save, with_points, with_prototypes, yolo_columns
from tests.serving import live

PHOTO = photo("coffee", 192, 100)
FEW = ("--score-threshold", "0.8", "--max-detections", "20")
OUTPUTS = {"pose": "keypoints", "segment": "masks", "obb": "corners"}


def add_gate_and_short_queue(folder):
    """The model's batches wait while its folder holds a file `closed`."""
    text = (folder / "config.pbtxt").read_text()
    for name, value in {"backend": '"python"', "max_queue_size": 2, "default_timeout_microseconds": 200_000}.items():
        text, count = re.subn(rf"\b{name}: \S+", f"{name}: {value}", text)
        assert count == 1
    (folder / "config.pbtxt").write_text(text)
    code = (ROOT / "tests" / "serving" / "gated_model.py").read_text()
    own_folder = 'arguments["model_repository"]'  # that is the server's private copy of an export
    assert own_folder in code
    (folder / "1" / "model.py").write_text(code.replace(own_folder, repr(str(folder))))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("client") / "models"


@pytest.fixture(scope="module")
def server(yolo_file, models):
    heads = {
        "pose": (TinyHead(with_points, extras=1), ["output0"], {"kpt_shape": [2, 3]}),
        "segment": (TinyHead(with_prototypes, extras=2), ["output0", "protos"], {}),
        "obb": (TinyHead(yolo_columns, extras=1), ["output0"], {}),
    }
    for task, (head, outputs, metadata) in heads.items():
        metadata |= {"task": task, "names": ["ant", "bee", "çow"]}
        export(save(head, models.with_name(f"{task}.onnx"), outputs, metadata=metadata), models, "--fuse", *FEW)
    export(yolo_file, models, "--max-batch-size", 1, *FEW)
    add_gate_and_short_queue(models / "yolo_nms")
    with Server([models], models=[*heads, "yolo"]) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with Client(server.grpc_url) as client:
        yield client


@pytest.fixture(scope="module")
def ask_plainly(server):
    with live.Client(server.grpc_url) as client:
        yield lambda model: client.ask(model, as_request(encode(PHOTO)))


@pytest.mark.parametrize("model", OUTPUTS)
def test_a_result_holds_what_the_model_has_and_answers(model, client, ask_plainly):
    answer, description = ask_plainly(model), client.describe(model)

    found = client.detect(model, np.asarray(PHOTO))

    assert (description.labels, description.max_batch_size) == (("ant", "bee", "çow"), 8)
    assert len(found) > 3
    assert (found.revision, found.attributes, found.outputs) == (1, {}, {})  # no raw prototypes or extras
    for mine, theirs in zip((found.boxes, found.scores, found.class_ids), detections_of(answer), strict=True):
        np.testing.assert_array_equal(mine, theirs, strict=True)
    assert found.labels == [description.labels[each] for each in found.class_ids]
    for name in OUTPUTS.values():
        assert getattr(description, f"has_{name}") == (getattr(found, name) is not None) == (name == OUTPUTS[model])
    expected = answer[f"detection_{OUTPUTS[model]}"][0, : len(found)]
    if model == "segment":
        expected = np.stack([coco.decode({"size": [100, 192], "counts": each}) for each in expected]).astype(bool)
        assert expected.any()
    np.testing.assert_array_equal(getattr(found, OUTPUTS[model]), expected, strict=True)
    assert list(found[found.scores < found.scores[1]]) == list(found[2:]) == list(found)[2:]


@pytest.mark.parametrize("model", OUTPUTS)
def test_supervision_takes_a_result_and_draws_it(model, client):
    found = client.detect(model, PHOTO)

    converted = found.to_supervision()[1:]

    found = found[1:]
    np.testing.assert_array_equal(converted.xyxy, found.boxes)
    np.testing.assert_array_equal(converted.confidence, found.scores)
    np.testing.assert_array_equal(converted.class_id, found.class_ids)
    assert converted[supervision.config.CLASS_NAME_DATA_FIELD].tolist() == found.labels
    if model == "pose":
        annotator, converted = supervision.VertexAnnotator(), supervision.KeyPoints.from_detections(converted)
        np.testing.assert_array_equal(np.dstack([converted.xy, converted.keypoint_confidence]), found.keypoints)
    elif model == "segment":
        annotator = supervision.MaskAnnotator()
        assert converted.area.tolist() == [coco.area({"size": [100, 192], "counts": each.mask}) for each in found]
    else:
        annotator = supervision.OrientedBoxAnnotator()
        np.testing.assert_array_equal(converted[supervision.config.ORIENTED_BOX_COORDINATES], found.corners)
    assert annotator.annotate(np.zeros((100, 192, 3), np.uint8), converted).any()


@pytest.mark.parametrize("model", OUTPUTS)
def test_each_tiled_detection_is_one_views_own_moved_into_the_photo(model, client):
    pixels, expected = np.asarray(PHOTO), {}
    for left, right in ((0, 192), (0, 100), (92, 192)):
        own = client.detect(model, pixels[:, left:right])
        values = getattr(own, OUTPUTS[model])
        if model == "segment":
            values = np.pad(values, ((0, 0), (0, 0), (left, 192 - right)))
        else:
            values[..., 0] += left
        boxes = (own.boxes + np.float32([left, 0, left, 0])).tolist()
        expected |= {tuple(box): (left, value) for box, value in zip(boxes, values, strict=True)}

    found = client.detect(model, pixels, tile=100, tile_overlap=0)

    assert {expected[tuple(each.box)][0] for each in found} == {0, 92}
    for each, value in zip(found, getattr(found, OUTPUTS[model]), strict=True):
        np.testing.assert_array_equal(value, expected[tuple(each.box)][1])


def test_no_photo_is_lost_to_an_ensembles_full_queues_or_their_timeouts(models, client, caplog):
    caplog.set_level("DEBUG", "boxsieve.client")
    photos = [encode(PHOTO.resize((60 + 10 * index, 100)), "BMP") for index in range(5)]
    expected = [client.detect("yolo", each).as_json() for each in photos]
    closed = models / "yolo_nms" / "closed"

    with ThreadPoolExecutor(1) as thread, contextlib.ExitStack() as stalled:
        closed.touch()
        stalled.callback(closed.unlink)
        answers = thread.submit(list, client.detect_many("yolo", photos * 60, in_flight=32))
        live.wait_for(lambda: all(words in caplog.text for words in ("maximum queue size", "timeout expired")))
        assert not answers.done()

    assert [each.as_json() for each in answers.result()] == expected * 60


def test_a_run_outlasts_a_restart_and_takes_the_new_labels(yolo_file, tmp_path, caplog):
    (tmp_path / "names.txt").write_text("x\ny\nz\n")
    before = export(yolo_file, tmp_path / "before", "--fuse")
    after = export(yolo_file, tmp_path / "after", "--fuse", "--class-names", tmp_path / "names.txt")
    labels, stop = [], threading.Event()

    def watch(url):
        photos = itertools.takewhile(lambda _: not stop.is_set(), itertools.repeat(encode(PHOTO, "BMP")))
        try:
            with Client(url) as client:
                for each in client.detect_many("yolo", photos, in_flight=2):
                    labels.append(each.labels[0])
        finally:
            stop.set()

    with contextlib.ExitStack() as cleanup:
        cleanup.callback(stop.set)
        with Server([before], models=["yolo"]) as server:
            watcher = threading.Thread(target=watch, args=[server.grpc_url])
            watcher.start()
            live.wait_for(lambda: labels or stop.is_set())
        with Server([after], models=["yolo"], grpc_port=int(server.grpc_url.rpartition(":")[2])):
            answered = len(labels)
            live.wait_for(lambda: len(labels) > answered + 5 or stop.is_set())
            assert not stop.is_set()
            stop.set()
            watcher.join()

    assert labels[0] in ("ant", "bee", "cow")
    assert set(labels[answered + 3 :]) == {"xyz"[("ant", "bee", "cow").index(labels[0])]}
    assert f"{server.grpc_url} is away" in caplog.text


def test_the_client_extra_is_enough_and_only_tiles_load_the_engine(server):
    program = f"""
import sys
sys.modules.update(dict.fromkeys(["cv2", "onnx", "onnxruntime", "pytriton", "nanoarrow", "skimage", "supervision"]))
import numpy as np
from boxsieve.client import Client
pixels = np.zeros((100, 150, 3), np.uint8)
with Client("{server.grpc_url}") as client:
    found = client.detect("segment", pixels, score_threshold=0)
    assert found.masks.shape[0] > 0 and found.draw(pixels).getbbox()
    assert not {{"numba", "torch"}} & set(sys.modules)
    assert len(client.detect("segment", pixels, score_threshold=0, tile=100))
    assert "numba" in sys.modules and "torch" not in sys.modules
found.to_supervision()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)

    assert "add boxsieve's 'supervision' extra" in result.stderr.splitlines()[-1], result.stderr
