"""Files and flags that could pass for others: each is served rightly, or refused with the way out."""

import numpy as np
import onnx
import pytest
from PIL import Image

from boxsieve.launcher.server import Server
from tests.detectors import heads
from tests.detectors.emulated_server import EmulatedServer
from tests.detectors.heads import OBJECTS, SIZE, ULTRALYTICS, candidates, centred, graph
from tests.detectors.repositories import AS_YOLO, export, run
from tests.detectors.samples import as_request, detections_of, encode

BOXES, SCORES = candidates(300)
MARGINS = np.log(SCORES.max(1) / (1 - SCORES.max(1)))
FROM_ONE = graph({"rows": OBJECTS[[0, 4]] + np.float32([0, 0, 0, 0, 0, 1])})
REFUSED = {
    "a name on the background": (
        heads.softmax_logits().model,
        f"{heads.softmax_logits().flags} --class-names names.txt",
        "'bird' the id 3",
    ),
    "ids from 1": (
        FROM_ONE,
        "--preprocess yolo --layout rows --class-names names.txt",
        "--num-classes 4 if the model gives those ids",
    ),
    "a heading in the place of objectness": (
        graph({"output0": np.hstack([centred(BOXES), SCORES.max(1, keepdims=True), SCORES])}),
        "--preprocess yolox --class-names names.csv",
        "starts with 'Tierart'. If that is a heading",
    ),
    "a background under a sigmoid": (
        graph({"boxes": BOXES, "scores": np.stack([-MARGINS, MARGINS], 1)}),
        "--preprocess yolo --box-format xyxy --score-format logits",
        "--background-class 0",
    ),
    "stretched angles": (
        graph({"output0": np.full((8, 2100), 0.1)}, ULTRALYTICS | {"task": "obb"}),
        "--resize stretch",
        "oriented head",
    ),
    "a split Ultralytics head": (
        graph({"b": centred(BOXES), "s": SCORES}, ULTRALYTICS),
        "--box-format xyxy",
        "--box-format cxcywh",
    ),
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "names.txt").write_text("1. cat\n2. dog\n3. bird\n")
    (tmp_path / "names.csv").write_text("Tierart\ncat\ndog\nbird\n")


@pytest.mark.parametrize("case", REFUSED)
def test_a_doubtful_reading_is_refused(case, capsys):
    model, flags, remedy = REFUSED[case]
    onnx.save(model, "own.onnx")

    assert run("export", "own.onnx", "--out", "models", *flags.split()) == 1

    assert remedy in capsys.readouterr().err


@pytest.mark.parametrize(("classes", "best"), [(4, "cat"), (3, "dog")])
def test_the_class_count_tells_ids_from_places(classes, best, tmp_path, capsys):
    onnx.save(FROM_ONE, "own.onnx")

    export(
        tmp_path / "own.onnx",
        tmp_path / "models",
        "--layout",
        "rows",
        *AS_YOLO,
        "--class-names",
        "names.txt",
        "--num-classes",
        classes,
    )

    assert f"astronaut:\n  {best} " in capsys.readouterr().err


def test_objectness_is_no_background_of_one_class(tmp_path, capsys):
    objectness = np.random.default_rng(0).uniform(1e-6, 5e-3, (6300, 1))
    rows = np.hstack([centred(candidates(6300)[0]), objectness, np.full((6300, 1), 0.99998)])
    onnx.save(graph({"output0": rows}, {"stride": "32", "names": "{0: 'plate'}"}), "own.onnx")

    export(tmp_path / "own.onnx", tmp_path / "models")

    assert "It finds nothing" in capsys.readouterr().err


@pytest.mark.parametrize("classes", [2, 3])
def test_an_earlier_rt_detr_is_stretched_and_not_suppressed(classes, tmp_path):
    scores = SCORES[:, :classes]
    metadata = ULTRALYTICS | {
        "description": "Ultralytics rtdetr-l model",
        "names": str(dict(enumerate("abc"[:classes]))),
    }
    metadata.pop("head", None)
    onnx.save(graph({"output0": np.hstack([centred(BOXES) / SIZE, scores])}, metadata), "own.onnx")
    kept = [row for row in np.argsort(-scores.max(1)) if scores[row].max() > 0.25]

    server = EmulatedServer(export(tmp_path / "own.onnx", tmp_path / "models"))
    boxes, _, labels = detections_of(server.ask("own", as_request(encode(Image.new("RGB", (4 * SIZE, SIZE))))))

    assert len(kept) > 2
    np.testing.assert_allclose(boxes, BOXES[kept] * [4, 1, 4, 1], atol=0.01)
    np.testing.assert_array_equal(labels, scores[kept].argmax(1))


def test_a_graphs_own_outputs_may_have_the_names_of_results(tmp_path, capsys):
    own = {f"detection_{name}": np.zeros((32, 8, 3)) for name in ("masks", "keypoints", "corners")}
    onnx.save(graph({"output0": heads.yolo(), **own}), "own.onnx")
    out = export(
        tmp_path / "own.onnx",
        tmp_path / "models",
        "--num-classes",
        3,
        "--extra-channels",
        0,
        "--fuse",
        "--draw",
        "trial.png",
    )

    with Server([out], models=["own"]) as server:
        capsys.readouterr()
        assert run("detect", "trial.png", "--model", "own", "--url", server.grpc_url, "--json", "--draw", "drawn") == 0

    printed = capsys.readouterr().out
    assert '"box"' in printed
    assert not any(key in printed for key in ('"mask"', '"keypoints"', '"corners"'))
