"""The manual's page on production, command by command, with a real server, a camera and clients that never retry."""

import collections
import contextlib
import json
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np
import onnx
import pytest
from tritonclient.grpc import InferRequestedOutput

from boxsieve.client import Client as PhotoClient
from boxsieve.core.class_names import read_class_names
from tests.client.cameras import RtspCamera, film
from tests.detectors.cascades import PAGE, as_imagenet, by_hand, on_the_page, trained_classifier
from tests.detectors.repositories import run
from tests.detectors.samples import as_request, encode, photo
from tests.detectors.test_yolox import LABELS, YOLOX
from tests.serving.live import Client, assert_same, wait_for
from tests.test_manual import blocks

pytestmark = pytest.mark.skipif(not YOLOX.is_file(), reason="needs the trained detectors in ../shared")

CAT = photo("chelsea")
PAUSE_SECONDS = 0.05  # leaves the cores some time to load each revision
FREE_PORTS = [word for service in ("http", "grpc", "metrics") for word in (f"--{service}-port", "0")]


def write_the_users_files():
    for path in (YOLOX, *trained_classifier()):
        shutil.copy(path, path.name)
    Path("coco.txt").write_text("\n".join(read_class_names(LABELS)))
    model = onnx.load(YOLOX)
    for weights in model.graph.initializer:
        if len(weights.dims) == 4:
            values = onnx.numpy_helper.to_array(weights) * np.float32(1.002)
            weights.CopyFrom(onnx.numpy_helper.from_array(values, weights.name))
    onnx.save(model, "retrained.onnx")


def write_the_users_models():
    for name, holding in {"areas": '"python"', "measured": '"ensemble"'}.items():
        Path("models", name, "1").mkdir(parents=True)
        Path("models", name, "config.pbtxt").write_text(on_the_page("protobuf", holding))
    Path("models/areas/1/model.py").write_text(on_the_page("python", "TritonPythonModel"))


@contextlib.contextmanager
def in_background(words, output):
    with open(output, "w") as file:
        process = subprocess.Popen([Path(sys.executable).with_name("boxsieve"), *words], stdout=file)
    try:
        yield process
    finally:
        process.send_signal(signal.SIGINT)
        try:
            process.wait(120)
        finally:
            process.kill()


def lines_of(path):
    return Path(path).read_text().split("\n")[:-1]


def test_export_attach_follow_update_and_roll_back(tmp_path, monkeypatch, capsys):
    lines = [line.removesuffix("&") for block in blocks(PAGE, "sh") for line in block.splitlines()]
    export, serve, attach, follow, update, models, rollback = (shlex.split(line)[1:] for line in lines)
    monkeypatch.chdir(tmp_path)
    write_the_users_files()
    answers, ended = {"yard": [], "measured": []}, threading.Event()

    def keep_asking(model):
        with Client(url) as client:
            while not ended.wait(PAUSE_SECONDS):
                answers[model].append(client.ask(model, as_request(encode(CAT, "BMP"))))

    def wait_until_serving(revision, followers):
        def is_serving():
            assert not any(each.done() and each.result() is None for each in askers)
            assert all(each.poll() is None for each in (server, *followers))
            seen = [[each["revision"].item() for each in own[-1:]] for own in answers.values()]
            seen += [[json.loads(line)["revision"] for line in lines_of("frames")[-1:]] for _ in followers]
            return all(each == [revision] for each in seen)

        wait_for(is_serving)

    assert run(*export) == 0
    write_the_users_models()
    with (
        RtspCamera(film("h264", size=(256, 256)), rate=10) as camera,
        in_background([*serve, *FREE_PORTS], "served") as server,
        ThreadPoolExecutor() as threads,
    ):
        wait_for(lambda: lines_of("served") or server.poll() is not None)
        url = re.search(r"gRPC (\S+),", Path("served").read_text())[1]
        askers = [threads.submit(keep_asking, model) for model in answers]
        try:
            wait_until_serving(1, [])
            assert run(*attach) == 0
            with in_background([follow[0], camera.url, *follow[2:], "--url", url], "frames") as follower:
                for command, revision in ((models, 2), (update, 3), (rollback, 2)):
                    assert run(*command) == 0
                    wait_until_serving(revision, [follower])
            with PhotoClient(url) as client:
                measured = client.detect("measured", CAT)
            with Client(url) as client:
                only_areas = client.ask(
                    "measured", as_request(encode(CAT)), outputs=[InferRequestedOutput("detection_area")]
                )
        finally:
            ended.set()

    assert [each.result() for each in askers] == [None, None]
    assert (follower.returncode, server.returncode) == (130, 0)
    by_revision = collections.defaultdict(list)
    for answer in answers["yard"]:
        by_revision[answer["revision"].item()].append(answer)
    for first, *others in by_revision.values():
        for answer in others:
            assert_same(answer, first)
    plain, attached, retrained = (by_revision[number][0] for number in (1, 2, 3))
    assert "detection_kind" not in plain
    assert plain["detection_scores"][0, 0] == attached["detection_scores"][0, 0] != retrained["detection_scores"][0, 0]
    for answer in (attached, retrained):
        logits, _ = by_hand(
            "resnet18.onnx", CAT, answer, classes=[0, 15, 16], prepare=lambda x: as_imagenet(x, (224, 224))
        )
        np.testing.assert_allclose(
            answer["detection_kind"][0, 0], np.exp(logits[0]) / np.exp(logits[0]).sum(), atol=1e-4
        )

    frames = [json.loads(line) for line in lines_of("frames")]
    people = [x for frame in frames if frame["revision"] > 1 for x in frame["detections"] if x["label"] == "person"]
    assert people
    assert {each["classified"]["kind"]["label"] for each in people} <= {*lines_of("imagenet.txt")}
    (clip,) = Path("recordings").iterdir()
    with av.open(clip) as container:
        assert sum(1 for _ in container.decode(video=0)) >= len(frames) - 1
    assert (measured.revision, measured.labels[0]) == (2, "cat")
    assert only_areas["detection_area"][0, 0] == measured.attributes["area"][0]
    np.testing.assert_allclose(measured.attributes["area"], (measured.boxes[:, 2:] - measured.boxes[:, :2]).prod(1))
    assert "boxsieve attach DIR yard resnet18.onnx" in capsys.readouterr().out
