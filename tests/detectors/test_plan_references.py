"""The trial runs a graph as TensorRT gets it, and a plan must give the trial's answer before it serves."""

import shutil

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnxruntime import quantization

from boxsieve.core.errors import BoxsieveError
from boxsieve.launcher.server import Server
from boxsieve.steps.plan_reference import REFERENCE_FILE, PlanReference
from tests.detectors import toolkits
from tests.detectors.emulated_server import EmulatedServer
from tests.detectors.repositories import FOR_TENSORRT, export, run
from tests.detectors.samples import as_request, encode, photo
from tests.detectors.tiny_detectors import HEIGHT, WIDTH


def with_scaled_layers(source, target, *factors):
    model = onnx.load(source)
    weights = [each for each in model.graph.initializer if len(each.dims) == 4]
    for each, factor in zip(weights, factors, strict=False):
        each.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(each) * np.float32(factor), each.name))
    target.unlink(missing_ok=True)  # it may be linked to another model's
    onnx.save(model, target)
    return target


@pytest.mark.parametrize(("flags", "model"), [([], "yolo_network"), (["--fuse"], "yolo"), (["--fuse"], "yolo_tensor")])
def test_a_plan_that_answers_otherwise_does_not_load(flags, model, yolo_file, gpu, tmp_path):
    repository = export(yolo_file, tmp_path / "models", *FOR_TENSORRT, "--fp16", *flags)
    EmulatedServer(repository).model(model)
    (graph,) = (repository / model).rglob("model.onnx")
    with_scaled_layers(export(yolo_file, tmp_path / "other", *FOR_TENSORRT) / "yolo_network/1/model.onnx", graph, 1.5)

    with pytest.raises(BoxsieveError, match=r"model\.plan does not answer as its graph did in export's trial: values"):
        EmulatedServer(repository).model(model)

    graph.with_name(REFERENCE_FILE).unlink()
    EmulatedServer(repository).model(model)


def test_serve_checks_a_plan_whose_backend_does_not(yolo_file, tmp_path):
    """ONNX Runtime's step stands in for NVIDIA's backend: it knows nothing of references either."""
    repository, for_a_gpu = export(yolo_file, tmp_path / "models"), export(yolo_file, tmp_path / "gpu", *FOR_TENSORRT)
    folder = repository / "yolo_network" / "1"
    shutil.copy(for_a_gpu / "yolo_network" / "1" / REFERENCE_FILE, folder)
    with Server([repository], models=["yolo_network"]):
        pass
    with_scaled_layers(folder / "model.onnx", folder / "model.onnx", 1.5)

    with pytest.raises(BoxsieveError, match=f"{folder}/model.plan does not answer"):
        Server([repository], models=["yolo_network"]).__enter__()


def test_a_users_photo_is_never_stored(yolo_file, tmp_path):
    photo("coffee").save(tmp_path / "private.png")
    plain = export(yolo_file, tmp_path / "plain", *FOR_TENSORRT)
    sampled = export(yolo_file, tmp_path / "sampled", *FOR_TENSORRT, "--sample", tmp_path / "private.png")

    first, second = (PlanReference.read(each / "yolo_network" / "1").feeds() for each in (plain, sampled))

    np.testing.assert_equal(first, second)


def test_a_layer_that_overflows_half_precision_stops_export(yolo_file, tmp_path, capsys):
    file = with_scaled_layers(yolo_file, tmp_path / "large.onnx", 2e5, 1 / 2e5)

    assert run("export", file, "--out", tmp_path / "models", *FOR_TENSORRT, "--fp16") == 1

    assert "in half precision, the network gives other answers" in capsys.readouterr().err
    export(file, tmp_path / "models", *FOR_TENSORRT)


@pytest.mark.skipif(not toolkits.YOLOX.is_file(), reason="needs the trained detectors in ../shared")
def test_a_trained_network_passes_in_half_precision_and_fails_with_its_channels_swapped(gpu, tmp_path):
    repository = export(
        toolkits.YOLOX, tmp_path / "models", "--layout", "yolox", "--name", "x", *FOR_TENSORRT, "--fp16"
    )
    server, reference = EmulatedServer(repository), PlanReference.read(repository / "x_network" / "1")

    assert server.ask("x", as_request(encode(photo("astronaut"))))["num_detections"] > 0
    swapped = {name: array[:, ::-1].copy() for name, array in reference.feeds().items()}
    assert "are off by" in reference.difference(server.ask("x_network", swapped))


def test_a_few_scores_count_among_many_coordinates_and_rankings_may_reorder():
    random = np.random.default_rng(0)
    rows = np.c_[random.uniform(20, 600, (8400, 4)), random.uniform(0, 0.01, 8400)].astype(np.float32)
    rows[:8, 4] = 0.8
    plain, ranked = (PlanReference.of({}, {}, {"x": rows}, {"x": rows}, is_sorted) for is_sorted in (False, True))

    assert plain.difference({"x": rows * 1.01}) is None
    assert plain.difference({"x": rows[::-1]})
    assert ranked.difference({"x": rows[::-1]}) is None
    for reference in (plain, ranked):
        assert "near 0.8" in reference.difference({"x": rows * [1, 1, 1, 1, 0.5]})
        assert reference.difference({"x": rows * np.nan})
        assert reference.difference({"x": rows[:100]})


@pytest.mark.parametrize("scores", [[0.9], [0.9, 0.1], [6, -2, 0.5, 0.1, -3, 20, -0.3]])
def test_a_classifiers_few_scores_are_compared_and_a_count_is_not(scores):
    outputs = {"scores": np.float32([scores]), "count": np.int32([[3]])}
    reference = PlanReference.of({}, {}, outputs, outputs, is_sorted=False)

    assert reference.difference({"scores": outputs["scores"] * 1.01, "count": np.int32([[4]])}) is None
    assert "are off by" in reference.difference({"scores": 1 - outputs["scores"]})


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self._batches = iter([{"pixels": np.random.default_rng(0).random((1, 3, HEIGHT, WIDTH), np.float32)}])

    def get_next(self):
        return next(self._batches, None)


def quantised(file, target, **settings):
    quantization.quantize_static(file, target, Calibration(), op_types_to_quantize=["Conv"], **settings)
    return target


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "a bias of 32-bit integers"),
        ({"extra_options": {"QuantizeBias": False}}, "a zero point that is not 0"),
        ({"quant_format": quantization.QuantFormat.QOperator, "extra_options": {"ActivationSymmetric": True}}, "QLin"),
    ],
)
def test_a_quantised_file_that_tensorrt_cannot_build_is_refused(settings, cause, yolo_file, tmp_path, capsys):
    file = quantised(yolo_file, tmp_path / "int8.onnx", **settings)

    assert run("export", file, "--out", tmp_path / "models", *FOR_TENSORRT) == 1

    assert cause in capsys.readouterr().err.split("TensorRT cannot build this quantised graph")[1]


def test_the_quantising_that_the_refusal_names_builds(yolo_file, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    options = {"ActivationSymmetric": True, "QuantizeBias": False}
    file = quantised(yolo_file, tmp_path / "int8.onnx", extra_options=options)

    repository = export(file, tmp_path / "models", "--target", "tensorrt")

    assert (repository / "int8_network" / "1" / "model.plan").stat().st_size
