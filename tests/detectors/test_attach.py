"""`boxsieve attach`, against cropping and running the network by hand."""

import base64
import functools
import json
import os
import shutil
import subprocess
import sys

import cv2
import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from torch import nn
from tritonclient.grpc import InferRequestedOutput

from boxsieve.client import Client as PhotoClient
from boxsieve.launcher.server import Server
from boxsieve.repository.revisions import current_revisions
from boxsieve.steps import crops, encoded_photos, onnx_step
from boxsieve.steps.step import Request
from tests.detectors.cascades import SIDES, as_imagenet, attach, by_hand, tiny_classifier, trained_classifier
from tests.detectors.emulated_server import EmulatedServer
from tests.detectors.repositories import FOR_TENSORRT, ROOT, export, parameters_of, read_configs, run
from tests.detectors.samples import as_request, encode, photo
from tests.detectors.test_raw_heads import SEGMENTER
from tests.detectors.test_yolox import COCO_SAMPLE, LABELS, YOLOX
from tests.detectors.tiny_detectors import AnySize, TinyHead, save, save_any_size, yolo_columns
from tests.serving.live import Client, assert_same
from tests.serving.photo_traffic import ORIENTATION, in_process

IMAGES = [photo("coffee"), photo("astronaut", 100, 200), photo("chelsea", 333, 90)]
PHOTOS = list(map(encode, IMAGES))
IMAGENET = "--preprocess", "imagenet"
NAMES = {0: "ant", 1: "bee", 2: "cow"}
EXAMPLE = torch.zeros(2, 3, *SIDES)
assert_close = functools.partial(np.testing.assert_allclose, atol=1e-4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("attach")


@pytest.fixture(scope="module")
def network(folder):
    return save(tiny_classifier(), folder / "tiny.onnx", example=EXAMPLE)


@pytest.fixture(scope="module")
def cascade(folder, yolo_file, network):
    """Return a repository whose detector has the network twice: as `every`, and as `bees`."""
    (folder / "names.txt").write_text("a\nb\nc\nd\ne\n")

    @functools.cache
    def cascade(name, *flags):
        out, build = export(yolo_file, folder / name, "--name", name, *flags), {"--no-build"} & {*flags}
        attach(out, name, network, "every", *IMAGENET, *build)
        bees = "--for-classes", 1, "--margin", 0.25, "--class-names", folder / "names.txt", "--max-batch-size", 3
        attach(out, name, network, "bees", *IMAGENET, *bees, *build)
        return out

    return cascade


@pytest.fixture
def copy(cascade, tmp_path):
    return shutil.copytree(cascade("fused", "--fuse"), tmp_path / "models")


def assert_as_by_hand(answer, network, images=IMAGES):
    for row, image in enumerate(images):
        assert_close(answer["detection_every"][row], by_hand(network, image, answer, row)[0])
        assert_close(answer["detection_bees"][row], by_hand(network, image, answer, row, classes=[1], margin=0.25)[0])


def ask(model, *photos, **parameters):
    (answer,) = model.execute([Request(as_request(*photos), parameters)])
    assert not isinstance(answer, Exception), answer
    return answer


def spy(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or original(*arguments))
    return calls


@pytest.fixture(scope="module")
def server(cascade):
    repositories = [cascade("ensemble"), cascade("fused", "--fuse")]
    for path in (path for each in repositories for path in each.glob("*/config.pbtxt")):
        path.write_text(path.read_text().replace("count: 2", "count: 1"))  # each instance is a process to start
    with Server(repositories, models=["ensemble", "fused"]) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with Client(server.grpc_url) as client:
        yield client


def test_both_forms_give_what_cropping_by_hand_gives(client, network):
    answer = client.ask("ensemble", as_request(*PHOTOS))

    assert_as_by_hand(answer, network)
    assert_same(client.ask("fused", as_request(*PHOTOS)), answer)
    assert answer["revision"].tolist() == [[3]] * 3
    assert answer["detection_bees"].any((1, 2)).all()


def save_segmenter(path):
    """Its last step drops detections."""
    return save(SEGMENTER, path, ["output0", "protos"], metadata={"names": NAMES, "task": "segment"})


def save_for_own_sizes(path):
    head = AnySize(lambda boxes, scores, _: torch.cat([boxes, scores], 2).transpose(1, 2))
    model = onnx.load(save_any_size(head, path, ["output0"]))
    onnx.helper.set_model_props(model, {"names": str(NAMES), "task": "detect", "stride": "8", "imgsz": "[64, 64]"})
    onnx.save(model, path)
    return path


@pytest.mark.parametrize("save_detector", [save_segmenter, save_for_own_sizes])
def test_behind_other_detectors_where_only_some_photos_are_kept(save_detector, network, tmp_path):
    out = export(save_detector(tmp_path / "other.onnx"), tmp_path / "models")
    attach(out, "other", network, "every", *IMAGENET)
    with (out / "other_preprocess" / "config.pbtxt").open("a") as config:
        config.write('parameters { key: "kept_pixels" value { string_value: "25000" } }')

    answer = EmulatedServer(out).ask("other", as_request(*PHOTOS))

    for row, image in enumerate(IMAGES):
        assert_close(answer["detection_every"][row], by_hand(network, image, answer, row)[0])


@pytest.mark.parametrize("model", ["ensemble", "fused"])
@pytest.mark.parametrize("output", ["detection_bees", "detection_boxes"])
def test_one_output_can_be_asked_for(model, output, client):
    alone = client.ask(model, as_request(PHOTOS[0]), outputs=[InferRequestedOutput(output)])
    assert_same(alone, {output: client.ask(model, as_request(PHOTOS[0]))[output]})


@pytest.mark.parametrize("model", ["ensemble", "fused"])
def test_the_client_labels_only_the_chosen_classes(model, server):
    with PhotoClient(server.grpc_url) as client:
        found = client.detect(model, PHOTOS[0])

    best = [
        "abcde"[row.argmax()] if label == "bee" else None
        for label, row in zip(found.labels, found.attributes["bees"], strict=True)
    ]
    assert [each and each.label for each in found.classified["bees"]] == best
    assert any(best)
    assert found.attributes["every"].shape == (len(found), 5)


@pytest.mark.parametrize("flags", [(), ("--fuse",)], ids=["ensemble", "fused"])
def test_on_the_emulated_gpu(flags, cascade, network, gpu):
    name = "gpu" + "_fused" * len(flags)
    server = EmulatedServer(cascade(name, *FOR_TENSORRT, *flags))

    answer = server.ask(name, as_request(*PHOTOS))

    assert_as_by_hand(answer, network)
    bees = sum(by_hand(network, image, answer, row, classes=[1], margin=0.25)[1] for row, image in enumerate(IMAGES))
    _, *pieces = (shapes["images"][0] for shapes in server.plans[-1].executions)  # the first is at load
    assert pieces == [min(3, bees - start) for start in range(0, bees, 3)]


def test_a_batch_is_decoded_once_and_its_crops_share_pieces(copy, network, monkeypatch):
    model = in_process(copy / "fused")
    decodings, runs = spy(monkeypatch, encoded_photos, "decode_in_place"), spy(monkeypatch, crops.CropsStep, "_run")

    answers = model.execute([Request(as_request(each), {"max_detections": 3, "classes": "[1]"}) for each in PHOTOS])

    assert len(decodings) == 3
    assert sum(by_hand(network, *each)[1] for each in zip(IMAGES, answers, strict=True)) == 5  # the rest are empty
    assert [len(piece) for _, piece in runs] == [5, 3, 2]  # `every` takes eight at a time, and `bees` three
    for answer, image in zip(answers, IMAGES, strict=True):
        assert_as_by_hand(answer, network, [image])


def test_without_a_chosen_detection_nothing_runs(copy, monkeypatch):
    model, runs = in_process(copy / "fused"), spy(monkeypatch, onnx_step.OnnxStep, "execute")

    nothing = ask(model, PHOTOS[0], score_threshold=1)
    assert len(runs) == 1  # the detector
    cow = ask(model, PHOTOS[0], classes="[2]", max_detections=1)

    assert len(runs) == 3
    assert [each["detection_every"].any() for each in (nothing, cow)] == [False, True]
    assert not cow["detection_bees"].any()


def test_a_photo_too_large_to_keep_gives_the_same_and_a_bad_one_fails_alone(copy):
    exif = Image.Exif()
    exif[ORIENTATION] = 6
    photos = [encode(IMAGES[0], "JPEG", exif=exif), encode(IMAGES[2].convert("RGBA").rotate(9)), PHOTOS[1]]
    kept, config = ask(in_process(copy / "fused"), *photos), copy / "fused" / "config.pbtxt"
    config.write_text(
        config.read_text() + 'parameters { key: "preprocess.kept_pixels" value { string_value: "20000" } }'
    )
    text = Request(as_request(*map(base64.b64encode, photos)), {"image_encoding": "base64"})

    bad, again = in_process(copy / "fused").execute([Request(as_request(b"\xff" * 99), {}), text])

    assert_same(again, kept)
    assert "not a photo" in str(bad)


@pytest.mark.parametrize(
    ("box", "margin", "corners"),
    [
        ((1.9, 2, 4.1, 5), 0, (1, 2, 5, 5)),
        ((-30, 2, 4, 50), 0.25, (0, 0, 5, 10)),  # the margin is of the clipped box
        ((3.5, 3.5, 3.5, 3.5), 0, (3, 3, 4, 4)),
        ((25, 2, 30, 5), 1, None),
        ((9, 9, 2, 2), 2, None),
        ((np.nan,) * 4, 0, None),
    ],
)
def test_a_crop_is_rounded_outwards(box, margin, corners):
    pixels = np.arange(200).reshape(10, 20, 1)
    left, top, right, bottom = corners or (0, 0, 0, 0)
    assert (
        crops.crop_of(pixels, np.float32(box), margin).ravel().tolist()
        == pixels[top:bottom, left:right].ravel().tolist()
    )


class Lambda(nn.Module):
    def __init__(self, function, channels=3):
        super().__init__()
        self.function, self.network = function, tiny_classifier(channels)

    def forward(self, images):
        return self.function(self.network, images)


def padded(crop):
    scale = min(SIDES[0] / crop.height, SIDES[1] / crop.width)
    width, height = (max(round(side * scale), 1) for side in crop.size)
    canvas = np.full((*SIDES, 3), 7, np.float32)
    canvas[:height, :width] = np.asarray(crop.resize((width, height), Image.Resampling.BILINEAR))[..., ::-1]
    return canvas.transpose(2, 0, 1)


KINDS = {
    "one at a time": (tiny_classifier(), EXAMPLE[:1], {"batch": 1}, IMAGENET, as_imagenet),
    "squeezed": (Lambda(lambda net, x: net(x).squeeze()), EXAMPLE[:1], {}, IMAGENET, as_imagenet),
    "mixing its batch": (Lambda(lambda net, x: net(x - x.mean())), EXAMPLE, {}, IMAGENET, as_imagenet),
    "a map": (Lambda(lambda net, x: net[0](x)), EXAMPLE, {}, IMAGENET, as_imagenet),
    "padded": (
        Lambda(lambda net, x: net(x / 255)),
        EXAMPLE,
        {},
        ["--resize", "pad", "--pad-value", "7", "--channel-order", "bgr", "--pixel-range", "255", "--filter", "pillow"],
        padded,
    ),
    "grey bytes": (
        Lambda(lambda net, x: net(x.float().permute(0, 3, 1, 2) / 255), channels=1),
        torch.zeros(2, *SIDES, 1, dtype=torch.uint8),
        {},
        ["--resize", "stretch"],
        lambda crop: cv2.resize(np.asarray(crop.convert("L")), SIDES[::-1])[..., None],
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_other_networks_replace_the_one_of_their_name(kind, copy, tmp_path):
    module, example, keywords, flags, prepare = KINDS[kind]
    file = save(module, tmp_path / "other.onnx", example=example, **keywords)

    attach(copy, "fused", file, "every", *flags)

    answer = ask(in_process(copy / "fused"), PHOTOS[0], max_detections=10)
    assert_close(answer["detection_every"][0], by_hand(file, IMAGES[0], answer, prepare=prepare)[0])


def test_a_fixed_batch_one_of_two_outputs_and_a_softmax(copy, network, tmp_path):
    module = Lambda(lambda net, x: (x.mean((2, 3)), net(x)))
    file = save(module, tmp_path / "two.onnx", ["colour", "logits"], batch=4, example=torch.zeros(4, 3, *SIDES))

    attach(copy, "fused", file, "soft", *IMAGENET, "--use-output", "logits", "--score-format", "softmax")

    answer = ask(in_process(copy / "fused"), PHOTOS[0], max_detections=6)
    assert_close(answer["detection_soft"][0, :6], torch.tensor(answer["detection_every"][0, :6]).softmax(1))


@pytest.mark.parametrize(
    ("module", "words", "cause"),
    [
        (None, "--as x", "Unknown: the geometry (--resize), the channel order (--channel-order), the values"),
        (None, "--as x --resize stretch --pixel-range 1", "Unknown: the channel order"),
        (None, "--as scores --preprocess imagenet", "--as: expected"),
        (None, "--as ../x --preprocess imagenet", "--as: expected"),
        (None, "--as x --preprocess imagenet --margin nan", "--margin: expected"),
        (None, "--as x --preprocess imagenet --for-classes 3", "--for-classes: expected ids below 3, got 3"),
        (None, "--as x --preprocess imagenet --class-names two.txt", "lists 2 names"),
        (None, "--as x --preprocess imagenet --fp16", "--fp16 needs --target tensorrt"),
        (lambda net, x: (net(x), x + 1), "--as x --preprocess imagenet", "--use-output: 'output0' float"),
        (lambda net, x: net(x.sqrt()), "--as x --preprocess imagenet --for-classes 2", "values that are not finite"),
        (lambda _, x: x.repeat(1, 30, 1, 1), "--as x --preprocess imagenet", "limit_output_values"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(module, words, cause, copy, network, monkeypatch, capsys):
    monkeypatch.chdir(copy.parent)
    (copy.parent / "two.txt").write_text("yes\nno\n")
    file = save(Lambda(module), copy.parent / "other.onnx", example=EXAMPLE) if module else network

    assert run("attach", copy, "fused", file, *words.split()) == 1

    assert cause in capsys.readouterr().err
    assert current_revisions(copy)["fused"].number == 3


def test_a_detector_that_is_not_there_is_refused(network, tmp_path, capsys):
    assert run("attach", tmp_path / "none", "yolo", network, "--as", "x", *IMAGENET) == 1
    assert "has no detector 'yolo'" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_a_new_export_keeps_them_also_in_another_form(copy, yolo_file, network, gpu, capsys):
    export(yolo_file, copy, "--name", "fused", "--max-detections", 9, *FOR_TENSORRT)

    assert "On all of a photo of an astronaut, bees: " in capsys.readouterr().err
    answer = EmulatedServer(copy).ask("fused", as_request(*PHOTOS))
    assert answer["detection_bees"].shape == (3, 9, 5)
    assert_as_by_hand(answer, network)


def test_a_new_export_refuses_classes_that_no_longer_fit(copy, tmp_path, capsys):
    renamed = save(TinyHead(yolo_columns), tmp_path / "new.onnx", metadata={"names": NAMES | {1: "wasp"}})
    words = "export", renamed, "--out", copy, "--name", "fused", "--fuse"

    assert (run(*words), run(*words, "--detach", "wasps")) == (1, 1)
    errors = capsys.readouterr().err
    assert "class 1, which was 'bee' and would be 'wasp'. Export with --detach bees" in errors
    assert "nothing is attached as 'wasps': expected every or bees" in errors

    assert run(*words, "--detach", "bees") == 0
    attached = json.loads(parameters_of(read_configs(copy)["fused"])["attached"])
    assert attached == {"every": {"class_names": None, "for_classes": None}}


def test_without_names_the_number_of_classes_must_stay(network, tmp_path, capsys):
    three, two = (save(TinyHead(yolo_columns, channels=count), tmp_path / f"{count}.onnx") for count in (3, 2))
    flags = "--name", "plain", "--fuse", "--num-classes"
    attach(export(three, tmp_path / "models", *flags, 3), "plain", network, "x", *IMAGENET, "--for-classes", 0)

    assert run("export", two, "--out", tmp_path / "models", *flags, 2) == 1
    assert "was one of 3 without names and would be one of 2 without names" in capsys.readouterr().err


def test_the_detectors_plan_is_reused_and_the_networks_is_built(yolo_file, network, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    out = export(yolo_file, tmp_path / "models", *FOR_TENSORRT)
    (out / "yolo_network" / "1" / "model.plan").write_bytes(b"built elsewhere")

    attach(out, "yolo", network, "x", *IMAGENET, "--fp16", "--max-batch-size", 32)

    assert (out / "yolo_network" / "1" / "model.plan").read_bytes() == b"built elsewhere"
    assert (out / "yolo_attached_x" / "1" / "network" / "model.plan").stat().st_size > 1000
    assert len([*out.glob("yolo_*/1/**/trial.npz")]) == 2
    assert [each.max_batch_size for each in current_revisions(out)["yolo"].plans()] == [8, 32]
    assert run("export", yolo_file, "--out", out) == 1  # FP16 is not for the CPU


PROGRAM = """
import pathlib, re, sys
from boxsieve.steps.step import Request
from tests.detectors.samples import as_request, encode, photo
from tests.serving.photo_traffic import in_process
def status(key):
    return int(re.search(key + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
model, large = in_process(pathlib.Path(sys.argv[1])), open(sys.argv[2], "rb").read()
model.execute([Request(as_request(encode(photo("coffee"))), {"max_detections": 8})])
open("/proc/self/clear_refs", "w").write("5")
idle = status("VmRSS")
(answer,) = model.execute([Request(as_request(large), {})])
print(status("VmHWM") - idle, answer["detection_x"].any(2).sum())
"""


def test_300_crops_of_a_large_photo_take_little_more_than_the_photo(tmp_path):
    """Their canvases would take 180 MB together, and the crops at their own size several GB."""
    many = TinyHead(lambda *parts: yolo_columns(*parts).repeat(1, 1, 4))
    detector = save(many, tmp_path / "many.onnx", metadata={"names": NAMES})
    pooled = nn.Sequential(nn.AvgPool2d(56), nn.Flatten())
    pooled = save(pooled, tmp_path / "pooled.onnx", example=torch.zeros(2, 3, 224, 224))
    out = export(detector, tmp_path / "models", "--fuse", "--no-nms", "--score-threshold", 0)
    attach(out, "many", pooled, "x", *IMAGENET)
    IMAGES[0].resize((6000, 4000), Image.Resampling.NEAREST).save(tmp_path / "large.jpg")
    command = [sys.executable, "-c", PROGRAM, out / "many", tmp_path / "large.jpg"]

    output = subprocess.check_output(command, cwd=ROOT, env=os.environ | {"PILLOW_BLOCK_SIZE": "2047m"}, text=True)

    added, count = map(int, output.split())
    assert count == 300
    assert 0.9 < added / (6000 * 4000 * 4) < 1.3


@pytest.mark.skipif(not YOLOX.is_file(), reason="needs the trained detectors in ../shared")
def test_a_trained_classifier_behind_a_trained_detector(tmp_path, capsys):
    resnet, names = trained_classifier()
    out = export(YOLOX, tmp_path, "--layout", "yolox", "--class-names", LABELS, "--score-threshold", 0.3, "--fuse")
    attach(out, "yolox_nano", resnet, "kind", *IMAGENET, "--class-names", names, "--margin", 0.1)
    assert "person 0." in capsys.readouterr().err.partition("Attaching")[2]
    images = [photo("chelsea"), photo("coffee"), Image.open(COCO_SAMPLE / "000000397133.jpg")]

    answers = in_process(out / "yolox_nano").execute([Request(as_request(encode(each)), {}) for each in images])

    for answer, image in zip(answers, images, strict=True):
        expected, _ = by_hand(resnet, image, answer, margin=0.1, prepare=lambda x: as_imagenet(x, (224, 224)))
        assert_close(answer["detection_kind"][0], expected, atol=1e-3)
    cat, cup = (names.read_text().splitlines()[each["detection_kind"][0, 0].argmax()] for each in answers[:2])
    assert cat in ("tabby", "tiger cat", "Egyptian cat")
    assert cup in ("espresso", "cup")
