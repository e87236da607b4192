"""The benchmark's own machinery. It asserts answers and structure, never a time."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image

from boxsieve.bench import answers, cases, limit, operators, photo_models, report, tensorrt_peer
from boxsieve.bench.by_hand import Yolox
from boxsieve.cli.main import main
from boxsieve.ops import OPERATORS
from tests.detectors.cascades import SIDES, tiny_classifier
from tests.detectors.test_yolox import COCO_SAMPLE, YOLOX
from tests.detectors.tiny_detectors import save

QUICK = operators.Settings("cpu", seeds=1, rounds=1)
CASES = cases.WORKLOADS + cases.HARD + cases.OTHER_OPERATORS


def test_every_operator_is_measured():
    assert {case.operator for case in CASES} == set(OPERATORS)


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.operator}-{case.name}")
def test_the_peer_gives_the_same_answer(case):
    assert operators.measure(case, 2 if case in cases.WORKLOADS else 1, QUICK)["differing_images"] == 0


def test_a_different_answer_fails_the_command(monkeypatch, capsys):
    case = cases.OTHER_OPERATORS[-1]
    monkeypatch.setitem(cases.GROUPS, "operators", (case._replace(parameters={"iou_threshold": 0.9}),))
    assert main(["bench", "--groups", "operators", "--seeds", "2", "--rounds", "1"]) == 1
    assert "differs from torchvision in 2 of 2 images" in capsys.readouterr().err


def test_answers_differ_by_order_count_or_a_missing_image():
    table = np.array([[0, 5], [0, 7], [1, 2]], float)
    assert answers.differing_images(table, table) == []
    assert answers.differing_images(table, table[[1, 0, 2]]) == [0]
    assert answers.differing_images(table, table[1:]) == [0]
    assert answers.differing_images(table[:2], table) == [1]


def test_the_command_writes_a_table_json_and_a_chart(tmp_path, capsys):
    results, chart = tmp_path / "new" / "bench.json", tmp_path / "bench.png"
    words = ["--only", "roi_head", "--batch", "1", "2", "--seeds", "1", "--rounds", "1"]
    assert main(["bench", *words, "--json", str(results), "--chart", str(chart)]) == 0
    written = json.loads(results.read_text())
    assert [(row["operator"], row["batch"]) for row in written["workloads"]] == [
        ("box_with_nms_limit", 1),
        ("box_with_nms_limit", 2),
    ]
    assert all(row["times_faster"] == row["peer_ms"] / row["boxsieve_ms"] for row in written["workloads"])
    assert all(1 <= row["launches"] <= 8 for row in written["launch"])
    assert report.table(written["workloads"]) in capsys.readouterr().out
    assert len(Image.open(chart).getcolors(1 << 16)) > 2


def test_an_unknown_name_is_refused(capsys):
    assert main(["bench", "--only", "sparse"]) == 1
    assert "no input or operator is called sparse" in capsys.readouterr().err


def test_the_plugin_contender_is_a_valid_graph():
    onnx.checker.check_model(tensorrt_peer.plugin_model(8, 8400, 80))


def test_perf_analyzer_drives_each_model_over_both_transports(tmp_path):
    results, chart = tmp_path / "serving.json", tmp_path / "serving.svg"
    words = ["--only", "roi_head", "ensemble", "--concurrency", "4", "--seconds", "1", "--seeds", "1"]
    assert main(["bench", "--serving", *words, "--json", str(results), "--chart", str(chart)]) == 0
    written = json.loads(results.read_text())
    models = [("roi_head", "boxsieve"), ("roi_head", "nothing"), ("roi_head", "torchvision"), ("ensemble", "boxsieve")]
    expected = {(*model, transport) for model in models for transport in ("gRPC", "shared memory")}
    assert {(row["input"], row["model"], row["transport"]) for row in written["serving"]} == expected
    largest = {row["model"]: row["largest_batch"] for row in written["scheduling"]}
    assert largest["unbatched"] == 1 < largest["delay_2ms"]
    assert "<svg" in chart.read_text()


@pytest.mark.skipif(not YOLOX.is_file(), reason="needs the trained detectors in ../shared")
def test_an_attached_classifier_is_measured_beside_a_client_that_crops(tmp_path, monkeypatch):
    """The benchmark itself fails if their answers differ."""
    monkeypatch.setattr("boxsieve.bench.cascade.FORMS", ["fused"])  # the ensembles would be 14 more processes
    network = save(tiny_classifier(), tmp_path / "tiny.onnx", example=torch.zeros(2, 3, *SIDES))
    words = ["--only", "cascade", "--yolox", YOLOX, "--classifier", network, "--json", tmp_path / "results.json"]
    assert main(["bench", "--serving", *map(str, words), "--photos", str(COCO_SAMPLE / "000000397133.jpg")]) == 0
    rows = json.loads((tmp_path / "results.json").read_text())["cascade"]
    assert [row["input"] for row in rows] == ["photos, fused", "1080p, fused"]
    assert all(row["times_faster"] == row["cropping_ms"] / row["attached_ms"] for row in rows)


@pytest.mark.skipif(not YOLOX.is_file(), reason="needs the trained detectors in ../shared")
def test_a_trained_yolox_is_measured_beside_the_limit_and_its_peers(tmp_path):
    results, chart = tmp_path / "yolox.json", tmp_path / "yolox.svg"
    words = ["--only", "yolox", "--yolox", str(YOLOX), "--concurrency", "2", "--seconds", "1"]
    assert main(["bench", "--serving", *words, "--json", str(results), "--chart", str(chart)]) == 0
    rows = json.loads(results.read_text())["limit"]
    assert [row["model"] for row in rows] == [limit.LIMIT, "fused", "ensemble", "by_hand", limit.PREDICT]
    assert all(row["share_of_limit"] == row["photos_per_s"] / rows[0]["photos_per_s"] > 0 for row in rows)
    assert "<svg" in chart.read_text()


@pytest.mark.skipif(not YOLOX.is_file(), reason="needs the trained detectors in ../shared")
def test_the_graph_for_ultralytics_is_the_same_detector(tmp_path):
    detector, photo = Yolox(YOLOX), (COCO_SAMPLE / "000000397133.jpg").read_bytes()
    session = onnxruntime.InferenceSession(photo_models.write_yolox_for_ultralytics(YOLOX, tmp_path / "yolo.onnx"))
    (images, scale, _), expected = detector.prepare(photo), detector.detect(photo)
    rows = session.run(None, {"rgb": images[:, ::-1] / 255})[0][0].T
    best = rows[rows[:, 4:].max(1).argmax()]
    assert best[4 + expected["detection_classes"][0, 0]] == pytest.approx(expected["detection_scores"][0, 0], abs=1e-4)
    np.testing.assert_allclose((best[:2] - best[2:4] / 2) / scale, expected["detection_boxes"][0, 0, :2], atol=0.01)


def test_photo_requests_are_measured_in_both_forms_beside_their_peers(tmp_path):
    results = tmp_path / "photos.json"
    assert main(["bench", "--serving", "--only", "photos", "nms", "--requests", "20", "--json", str(results)]) == 0
    written, models = json.loads(results.read_text()), ["fused", "ensemble", "by_hand"]
    for name in ("photos", "1080p"):
        baseline, *served = (row for row in written["latency"] if row["input"] == name)
        assert [(row["model"], row["over_baseline"]) for row in served] == [
            (model, row["median_ms"] / baseline["median_ms"]) for model, row in zip(models, served, strict=True)
        ]
    assert [(row["model"], row["requests"]) for row in written["stalls"]] == [("fused", 20), ("ensemble", 20)]
    assert written["fresh_sizes"]
