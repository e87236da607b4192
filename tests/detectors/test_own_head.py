"""`--head FILE.py`: the manual's example, keypoints, and what a faulty head is told."""

import re

import numpy as np
import onnx
import pytest
from PIL import Image

from boxsieve.launcher.server import Server
from tests.detectors import heads
from tests.detectors.emulated_server import EmulatedServer
from tests.detectors.repositories import AS_YOLO, ROOT, export, read_configs, run
from tests.detectors.samples import as_request, detections_of, encode, photo
from tests.detectors.tiny_detectors import AnySize, save_any_size
from tests.serving.live import Client

PAGE = (ROOT / "docs" / "own-detectors.md").read_text(encoding="utf-8")
ULTRAFACE = ROOT.parent / "shared" / "models" / "ultraface_undecoded.onnx"
WIDE_PHOTO = as_request(encode(Image.new("RGB", (640, 600))))  # on the canvas: halved, and 10 pixels down
FACES = """
import numpy as np
import torch

HALF = torch.from_numpy(np.array([0.5, 0.5]))  # float64

def decode(outputs):
    rows = outputs["output"]
    centres, halves = rows[..., :2], rows[..., 2:4] * HALF
    return {
        "boxes": torch.cat([centres - halves, centres + halves], -1),
        "scores": rows[..., 4:5] * rows[..., 15:],
        "keypoints": rows[..., 5:15].unflatten(-1, (5, 2)),
    }
"""


def write_faces(folder, head=FACES):
    onnx.save(heads.landmarks_before_class().model, folder / "faces.onnx")
    (folder / "head.py").write_text(head, encoding="utf-8-sig")  # as Notepad saves it
    return folder / "faces.onnx", folder / "head.py"


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own_head")
    graph, head = write_faces(folder)
    models = ["faces", "fused"]
    export(graph, folder / "models", *AS_YOLO, "--head", head, *heads.THRESHOLDS.split())
    export(graph, folder / "models", *AS_YOLO, "--head", head, *heads.THRESHOLDS.split(), "--name", "fused", "--fuse")
    if ULTRAFACE.is_file():
        head.write_text(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1])
        export(
            ULTRAFACE,
            folder / "models",
            "--head",
            head,
            *re.search("--head ultraface.py (.*)", PAGE)[1].split(),
            "--fuse",
        )
        models.append(ULTRAFACE.stem)
    head.unlink()  # the server does not need it
    with Server([folder / "models"], models=models) as server, Client(server.grpc_url) as client:
        yield client


@pytest.mark.skipif(not ULTRAFACE.is_file(), reason="needs the trained detectors in ../shared")
def test_the_manuals_ultraface_finds_the_face(client):
    boxes, _, classes = detections_of(client.ask(ULTRAFACE.stem, as_request(encode(photo("astronaut")))))

    np.testing.assert_allclose(boxes, [[178, 62, 273, 174]], atol=1)
    assert classes.tolist() == [0]


@pytest.mark.parametrize("model", ["faces", "fused"])
def test_landmarks_before_the_class_come_back_in_the_photos_pixels(model, client):
    expected = heads.landmarks_before_class().expected
    boxes = 2 * (expected[:, :4] - [0, 10, 0, 10])

    answer = client.ask(model, WIDE_PHOTO)

    np.testing.assert_allclose(np.column_stack(detections_of(answer)), np.hstack([boxes, expected[:, 4:]]), atol=1e-4)
    points = np.column_stack([heads.centred(boxes)[:, :2], np.ones(3)])
    np.testing.assert_allclose(answer["detection_keypoints"][0, :3], points[:, None].repeat(5, 1), atol=1e-4)


def test_a_head_may_change_its_input_import_its_neighbours_and_leave_a_background(tmp_path):
    (tmp_path / "neighbour_of_a_head.py").write_text("SCORES = [15, 4]\n")
    head = """
from neighbour_of_a_head import SCORES

def decode(outputs):
    rows = outputs["output"]
    rows[..., :2] -= rows[..., 2:4] / 2
    rows[..., 2:4] += rows[..., :2]
    return {"boxes": rows[..., :4], "scores": rows[..., SCORES]}
"""
    graph, head = write_faces(tmp_path, head)

    server = EmulatedServer(export(graph, tmp_path / "models", *AS_YOLO, "--head", head, "--background-class", 0))

    boxes, _, classes = detections_of(server.ask("faces_tensor", {"images": np.zeros((3, 3, 320, 320), np.float32)}), 2)
    np.testing.assert_allclose(boxes, heads.KEPT_AT_045[:, :4], atol=1e-4)
    assert classes.tolist() == [1, 1, 1]


def test_the_tensor_model_takes_only_the_size_that_the_head_was_written_for(tmp_path):
    graph = save_any_size(AnySize(lambda boxes, scores, _: (boxes / 64, scores)), tmp_path / "own.onnx", ["b", "s"])
    (head := tmp_path / "head.py").write_text("def decode(x): return {'boxes': 64 * x['b'], 'scores': x['s']}")

    configs = read_configs(export(graph, tmp_path / "models", *AS_YOLO, "--head", head, "--size", 64))

    assert configs["own_tensor"].input[0].dims == [3, 64, 64]


def returning(boxes="b", scores="s", more="", statement="pass"):
    return f"""import torch
def decode(outputs):
    x = outputs["output"]
    b, s = torch.cat([x[..., :2], x[..., :2] + 9], -1), x[..., 4:5]
    {statement}
    return {{"boxes": {boxes}, "scores": {scores}, {more}}}
"""


FAULTS = {
    "syntax": ("\ndef decode(outputs)\n", "head.py, line 2: SyntaxError"),
    "on import": ("import no_such_module", "head.py, line 1: ModuleNotFoundError"),
    "no function": ("decode = 3", "define a function decode(outputs)"),
    "another signature": ("def decode(): pass", "takes 0 positional arguments"),
    "another name": (
        returning(statement="outputs['y']"),
        "line 5: KeyError: 'y'\n  outputs['y']\ndecode() got 'output'",
    ),
    "inside torch": (returning(statement="x.reshape(7, 11)"), "head.py, line 5: RuntimeError"),
    "a tuple": ("def decode(outputs): return 1, 2", "a dict of 'boxes' and 'scores', got tuple"),
    "no scores": ("def decode(x): return {'boxes': x['output']}", "returns no 'scores'"),
    "another key": (returning(more="'labels': s"), "returns the key 'labels'"),
    "a list": (returning(boxes="[b]"), "expected 'boxes' to be a torch tensor [N,B,4], got list"),
    "five columns": (returning(boxes="x[..., :5]"), "expected 'boxes' to be [N,B,4] with N = 2, got [2, 2100, 5]"),
    "one image": (returning("b[:1]", "s[:1]"), "expected 'boxes' to be [N,B,4] with N = 2, got [1, 2100, 4]"),
    "no class axis": (returning(scores="s[..., 0]"), "expected 'scores' to be [N,B,C]"),
    "classes first": (returning(scores="s.transpose(1, 2)"), "B = 2100, as in 'boxes', got [2, 1, 2100]"),
    "flat keypoints": (returning(more="'keypoints': x[..., 5:15]"), "expected 'keypoints' to be [N,B,P,2 or 3]"),
    "a branch": (returning(statement="if s.max() > 1: s = s.sigmoid()"), "line 5: TypeError: a value of the outputs"),
    "NumPy": (returning(scores="torch.from_numpy(s.numpy())"), "line 6: TypeError: a value of the outputs"),
    "a mask": (returning(statement="k = s[0, :, 0] > 0.3; b, s = b[:, k], s[:, k]"), "picks values by a mask"),
    "a fixed batch": (returning(boxes="b.reshape(len(b), -1, 4)"), "take the batch size from x.shape[0]"),
    "no ONNX operator": (returning(scores="s.digamma()"), "torch cannot write decode() as ONNX"),
    "sizes as corners": (returning(boxes="x[..., :4]"), "negative width or height. With --head, decode() must"),
    "logits": (returning(scores="s.logit()"), "With --head, decode() must apply the sigmoid"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_head_is_told_the_line_or_the_key(fault, tmp_path, capsys):
    graph, head = write_faces(tmp_path, FAULTS[fault][0])

    assert run("export", graph, "--out", tmp_path / "models", *AS_YOLO, "--head", head) == 1

    assert FAULTS[fault][1] in capsys.readouterr().err
    assert not (tmp_path / "models").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--layout yolo", "--layout does not apply to --head"),
        ("--num-classes 2", "2 classes are named, but 'scores' has 1"),
        ("--head missing.py", "missing.py is no file"),
    ],
)
def test_flags_that_do_not_fit_a_head_are_refused(flags, cause, tmp_path, capsys):
    graph, head = write_faces(tmp_path)

    assert run("export", graph, "--out", tmp_path / "models", "--head", head, *flags.split()) == 1

    assert cause in capsys.readouterr().err
