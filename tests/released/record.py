"""Stores a release's exports and its answers. From that release's checkout: python PATH/record.py FOLDER"""

import sys
import tempfile
from pathlib import Path

import numpy as np

sys.path.insert(0, ".")
from boxsieve.launcher.server import Server
from tests.detectors.repositories import FOR_TENSORRT, export
from tests.detectors.samples import as_request, channels_first, encode, photo
from tests.detectors.tiny_detectors import (
    HEIGHT,
    WIDTH,
    AnySize,
    TinyHead,
    save,
    save_any_size,
    with_points,
    with_prototypes,
    yolo_columns,
)
from tests.serving.live import Client


def request_for(model):
    if model.endswith("_tensor"):
        return {"pixels": channels_first(photo("chelsea", WIDTH, HEIGHT))[None]}
    return as_request(encode(photo("coffee")), encode(photo("astronaut", 300, 400)))


def storable(array):
    return array.astype(bytes) if array.dtype == object else array


def record(folder, scratch):
    def saved(name, finish, extras, outputs, **metadata):
        metadata |= {"author": "Ultralytics", "task": name, "names": {0: "ant", 1: "bee", 2: "cow"}}
        return save(TinyHead(finish, extras=extras), scratch / f"{name}.onnx", outputs, metadata=metadata)

    files = [
        saved("detect", yolo_columns, 0, ["output0"]),
        saved("segment", with_prototypes, 2, ["output0", "output1"]),
        saved("pose", with_points, 1, ["output0"], kpt_shape=[2, 3]),
    ]
    for kind, flags in {"ensemble": [], "fused": ["--fuse"]}.items():
        for file in files:
            export(file, folder / kind, "--name", f"{kind}_{file.stem}", "--max-detections", 20, *flags)
        export(files[0], folder / "tensorrt", "--name", kind, *FOR_TENSORRT, *flags)
    models = [
        f"{kind}_{name}" for kind in ("ensemble", "fused") for name in ("detect", "detect_tensor", "segment", "pose")
    ]
    with Server([folder / "ensemble", folder / "fused"], models=models) as server, Client(server.grpc_url) as client:
        answers = {model: client.ask(model, request_for(model)) for model in models}
    arrays = {f"{model}.{name}": array for model, answer in answers.items() for name, array in answer.items()}
    np.savez_compressed(folder / "answers.npz", **{key: storable(array) for key, array in arrays.items()})


def record_plan_sizes(folder, scratch):
    """Repositories whose plans take free sizes, or batches of one."""
    free = save_any_size(AnySize(lambda boxes, scores, _: (boxes, scores)), scratch / "free.onnx", ["b", "s"])
    sizes = ("--size", "32x48", "--size-range", "16", "64x96", "--box-format", "xyxy")
    export(free, folder / "tensorrt_sizes", "--fuse", *sizes, *FOR_TENSORRT)
    metadata = {"task": "detect", "names": {0: "ant", 1: "bee", 2: "cow"}}
    for name, batch in (("fixed", 1), ("single", None)):
        file = save(TinyHead(yolo_columns), scratch / f"{name}.onnx", batch=batch, metadata=metadata)
        export(file, folder / "tensorrt_sizes", "--max-batch-size", 1, *FOR_TENSORRT)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        record(Path(sys.argv[1]), Path(temporary))
        record_plan_sizes(Path(sys.argv[1]), Path(temporary))
