"""Keypoints and masks from an exported file to `detect`: through Triton, fused, and on the emulated GPU."""

import copy
import json

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco

from boxsieve.client.detections import Detection
from boxsieve.client.drawing import draw_detections
from boxsieve.launcher.ensemble_repairs import repair_ensembles
from boxsieve.launcher.server import Server
from tests.detectors.emulated_server import EmulatedServer
from tests.detectors.repositories import FOR_TENSORRT, export, read_configs, run
from tests.detectors.samples import as_request, encode, photo
from tests.detectors.tiny_detectors import TinyHead, save, with_points, with_prototypes
from tests.serving.live import Client

PHOTO, TALL_PHOTO = photo("coffee", 192, 100), photo("astronaut", 70, 128)
FLAGS = ("--score-threshold", "0.8", "--max-detections", "20")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, names = tmp_path_factory.mktemp("results"), {"names": ["a", "b", "c"]}
    pose, segment = names | {"task": "pose", "kpt_shape": [2, 3]}, names | {"task": "segment"}
    return {
        "pose": save(TinyHead(with_points, extras=1), folder / "pose.onnx", metadata=pose),
        "seg": save(TinyHead(with_prototypes, extras=2), folder / "seg.onnx", ["output0", "protos"], metadata=segment),
    }


@pytest.fixture(scope="module")
def server(files):
    repositories = [export(path, path.with_suffix(""), *FLAGS) for path in files.values()]
    with Server(repositories, models=list(files)) as server:
        yield server


@pytest.mark.parametrize("flags", [["--fuse"], FOR_TENSORRT, ["--fuse", *FOR_TENSORRT]], ids=" ".join)
@pytest.mark.parametrize(("name", "output"), [("pose", "detection_keypoints"), ("seg", "detection_masks")])
def test_every_form_and_target_gives_the_ensembles_answer(name, output, flags, files, server, gpu, tmp_path):
    request = as_request(encode(PHOTO), encode(TALL_PHOTO))
    with Client(server.grpc_url) as client:
        expected = client.ask(name, request)
    emulated = EmulatedServer(export(files[name], tmp_path / "models", *FLAGS, *flags))
    emulated.ask(name, request)
    gpu.reset_counts()

    answer = emulated.ask(name, request)

    assert output in answer
    assert answer.keys() == expected.keys()
    assert (answer["num_detections"] > 3).all()
    for key, values in expected.items():
        np.testing.assert_array_equal(answer[key], values, key)
    if flags == ["--fuse", *FOR_TENSORRT]:
        assert gpu.waits == 1
    assert any(each.kernel == "mask_edges" for each in gpu.launches) == (name == "seg" and flags != ["--fuse"])


def test_a_tensor_model_gives_keypoints_on_the_canvas_and_no_masks(files):
    pixels = {"pixels": np.random.default_rng(0).random((1, 3, 64, 96), np.float32)}
    pose, seg = (
        EmulatedServer(export(path, path.with_suffix(".tensor"), *FLAGS)).ask(f"{name}_tensor", pixels)
        for name, path in files.items()
    )

    assert pose["detection_extras"].any()
    np.testing.assert_array_equal(pose["detection_keypoints"].reshape(1, 20, 6), pose["detection_extras"])
    assert {"protos", "detection_extras", "detection_masks"} - seg.keys() == {"detection_masks"}


@pytest.mark.parametrize("flags", [(), FOR_TENSORRT], ids=["cpu", "tensorrt"])
@pytest.mark.parametrize("name", ["pose", "seg"])
def test_an_ensemble_as_it_is_written_needs_no_repair(name, flags, files, tmp_path):
    """So a plain Triton too gives any subset of its outputs, and knows its classes by name."""
    written = read_configs(export(files[name], tmp_path / "models", *FLAGS, *flags))
    repaired = copy.deepcopy(written)
    repair_ensembles(repaired)

    assert repaired == written
    for ensemble in written[name], written[f"{name}_tensor"]:
        read = {tensor for step in ensemble.ensemble_scheduling.step for tensor in step.input_map.values()}
        assert read.isdisjoint(output.name for output in ensemble.output)


def test_detect_chooses_classes_by_name_and_id(server, tmp_path, capsys):
    def labels(*flags):
        assert run("detect", tmp_path / "photo.png", "--model", "pose", "--url", server.grpc_url, "--json", *flags) == 0
        return {each["label"] for each in json.loads(capsys.readouterr().out)["detections"]}

    PHOTO.save(tmp_path / "photo.png")
    everything = ("--score-threshold", 0)
    assert (labels(*everything, "--classes", "b"), labels(*everything, "--classes", 2)) == ({"b"}, {"c"})
    assert run("detect", tmp_path / "photo.png", "--model", "pose", "--url", server.grpc_url, "--classes", "bb") == 1
    assert "the nearest are 'b'" in capsys.readouterr().err


def test_detect_prints_keypoints_and_masks_in_the_photos_pixels(server, tmp_path, capsys):
    PHOTO.save(tmp_path / "photo.png")
    capsys.readouterr()
    for name in ("pose", "seg"):
        flags = "--model", name, "--url", server.grpc_url, "--json", "--draw", tmp_path / name
        assert run("detect", tmp_path / "photo.png", *flags) == 0
    poses, segments = (json.loads(line)["detections"] for line in capsys.readouterr().out.splitlines())

    whole = [each for each in poses if min(each["box"]) > 0 and each["box"][2] < 192 and each["box"][3] < 100]
    assert whole
    assert segments
    for each in whole:  # this network's first point is its box's centre
        assert list(each) == ["label", "class_id", "score", "box", "keypoints"]
        np.testing.assert_allclose(each["keypoints"][0][:2], np.reshape(each["box"], (2, 2)).mean(0), atol=1e-3)
    for each in segments:
        (x, y, width, height), (x1, y1, x2, y2) = coco.toBbox(each["mask"]), each["box"]
        assert each["mask"]["size"] == [100, 192]
        assert x1 <= x <= x + width - 1 < x2
        assert y1 <= y <= y + height - 1 < y2


def test_masks_keypoints_and_corners_are_drawn():
    mask = np.zeros((200, 300), np.uint8, "F")
    mask[120:130, 60:90] = 1

    def drawn(**parts):
        picture = Image.new("RGB", (300, 200))
        draw_detections(picture, [Detection("a", 1, 0.9, [50, 100, 150, 180], **parts)])
        return np.asarray(picture).any(2)

    np.testing.assert_array_equal(drawn(mask=coco.encode(mask)["counts"]) ^ drawn(), mask)
    assert (drawn(mask=coco.encode(0 * mask)["counts"]) == drawn()).all()
    assert drawn(keypoints=[[70, 150, 0.9], [120, 150, 0.1]])[150, [70, 120]].tolist() == [True, False]
    diamond = drawn(corners=[[100, 100], [150, 140], [100, 180], [50, 140]])
    assert (diamond[160, 125], diamond[120, 75], diamond[180, 150], drawn()[180, 150]) == (True, True, False, True)
