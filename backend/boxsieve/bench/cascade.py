"""A classifier on each of 20 detections: attached to the detector, or called by a client that crops."""

import functools
import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import onnx
import tritonclient.grpc as grpc

from boxsieve.bench.photo_models import ENSEMBLE, FUSED, photo_sets
from boxsieve.bench.photo_requests import Measurement
from boxsieve.configs.config_text import write_model
from boxsieve.core.errors import BoxsieveError
from boxsieve.detectors.attach import attach
from boxsieve.detectors.export import export
from boxsieve.detectors.graphs import Tensor
from boxsieve.detectors.options import IMAGENET_MEAN, IMAGENET_STD, Options
from boxsieve.detectors.runtimes.onnx_runtime import RUNTIME
from boxsieve.detectors.sources.crop_network import read_crop_network
from boxsieve.detectors.writers.step_configs import graph_config
from boxsieve.launcher.server import Server
from boxsieve.steps.canvas_config import IMAGES
from boxsieve.steps.crops import VALUES, crop_of
from boxsieve.tensorrt.recipes import GRAPH_FILE

FORMS, _DETECTIONS = (ENSEMBLE, FUSED), 20
_CLASSIFIER, _PREPROCESSING = "classifier", Options(preprocess="imagenet")
_MEAN, _STD = (np.array(each, np.float32)[:, None, None] * 255 for each in (IMAGENET_MEAN, IMAGENET_STD))
_TURNS_PER_ROUND = 3


def measure_cascade(
    folder: Path, paths: Sequence[Path], rounds: int, yolox: Path, classifier: Path
) -> list[Measurement]:
    """One client. The contenders take turns, so that a busy machine slows them all alike."""
    detector = Options(layout="yolox", score_threshold=0.0, max_detections=_DETECTIONS)
    for form, ending in itertools.product(FORMS, ("", "_attached")):
        name = export(str(yolox), folder, detector, name=form + ending, fuse=form == FUSED)
        if ending:
            attach(folder, name, classifier, "kind", _PREPROCESSING)
    crop_and_call = functools.partial(_crop_and_call, *_write_classifier(folder, classifier))
    models = [*FORMS, *(f"{form}_attached" for form in FORMS), _CLASSIFIER]
    rows: list[Measurement] = []
    with Server([folder], models=models) as server, grpc.InferenceServerClient(server.grpc_url) as client:
        for (name, photos), form in itertools.product(photo_sets(paths).items(), FORMS):
            ours, theirs = _medians(
                [functools.partial(each, client, form) for each in (_ask_attached, crop_and_call)], photos, rounds
            )
            times = {"attached_ms": ours, "cropping_ms": theirs, "times_faster": theirs / ours}
            rows.append({"input": f"{name}, {form}", **times})
    return rows


def _medians(contenders: Sequence[Callable[[bytes], np.ndarray]], photos: Sequence[bytes], rounds: int) -> list[float]:
    for photo in photos:
        ours, theirs = (run(photo) for run in contenders)
        if ours.shape != theirs.shape or not np.allclose(ours, theirs, rtol=0, atol=1e-3 * np.abs(theirs).max()):
            raise BoxsieveError("the attached classifier and the client that crops give different answers")
    times = defaultdict(list)
    for photo, run in itertools.product(list(photos) * rounds * _TURNS_PER_ROUND, contenders):
        start = time.perf_counter()
        run(photo)
        times[run].append(1000 * (time.perf_counter() - start))
    return [statistics.median(times[run]) for run in contenders]


def _write_classifier(repository: Path, path: Path) -> tuple[tuple[int, int], int]:
    """Serve the same graph as a model of its own. Return its input's width and height, and its largest batch."""
    file, step = read_crop_network(path, _PREPROCESSING, _CLASSIFIER)
    step, images = RUNTIME.edited_step(step), Tensor.declared_by(step.graph.graph.input[0])
    if images.dtype != np.float32 or images.dims[0] != 3:
        raise BoxsieveError(f"--classifier: expected an input of float32 [N,3,H,W], got {images}")
    batch_size = file.fixed_batch or _DETECTIONS
    model = write_model(repository, graph_config(step, _CLASSIFIER, batch_size, RUNTIME))
    onnx.save(step.graph, model / "1" / GRAPH_FILE)
    return (images.dims[2], images.dims[1]), batch_size


def _ask_attached(client: Any, form: str, photo: bytes) -> np.ndarray:
    answer = _ask(client, f"{form}_attached", "image", np.array([[photo]], object), "BYTES")
    return answer.as_numpy("detection_kind")[0, : answer.as_numpy("num_detections").item()]


def _crop_and_call(size: tuple[int, int], batch_size: int, client: Any, form: str, photo: bytes) -> np.ndarray:
    found = _ask(client, form, "image", np.array([[photo]], object), "BYTES")
    if found.as_numpy("num_detections").item() != _DETECTIONS:
        raise BoxsieveError(f"the detector finds fewer than {_DETECTIONS} objects in a photo")
    pixels = np.asarray(cv2.imdecode(np.frombuffer(photo, np.uint8), cv2.IMREAD_COLOR))
    crops = [cv2.resize(crop_of(pixels, box, 0), size) for box in found.as_numpy("detection_boxes")[0]]
    images: np.ndarray = cv2.dnn.blobFromImages(crops, swapRB=True)
    images -= _MEAN
    images /= _STD
    pieces = (images[start : start + batch_size] for start in range(0, len(images), batch_size))
    return np.concatenate([_ask(client, _CLASSIFIER, IMAGES, each, "FP32").as_numpy(VALUES) for each in pieces])


def _ask(client: Any, model: str, name: str, array: np.ndarray, datatype: str) -> Any:
    return client.infer(model, [grpc.InferInput(name, array.shape, datatype).set_data_from_numpy(array)])
