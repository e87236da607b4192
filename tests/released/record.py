"""Stores a release's exports and its answers. From that release's checkout: python PATH/record.py FOLDER"""

import sys
import tempfile
from pathlib import Path

import numpy as np

sys.path.insert(0, ".")
from boxsieve.serving.server import Server
from tests.detectors.repositories import FOR_TENSORRT, export
from tests.detectors.samples import as_request, channels_first, encode, photo
from tests.detectors.tiny_detectors import HEIGHT, WIDTH, TinyHead, add_plugin_node, corners, save, yolo_columns
from tests.serving.live import Client


def requests():
    photos = as_request(encode(photo("coffee")), encode(photo("astronaut", 300, 400)))
    tensor = {"pixels": channels_first(photo("chelsea", WIDTH, HEIGHT))[None]}
    return {"yolo": photos, "yolo_tensor": tensor, "yolo_preprocess": photos, "cut": photos, "cut_tensor": tensor}


def record(folder, scratch):
    yolo = save(TinyHead(yolo_columns), scratch / "yolo.onnx", metadata={"names": {0: "ant", 1: "bee", 2: "cow"}})
    head = TinyHead(lambda xy, wh, logits, _: (corners(xy, wh), logits.sigmoid()))
    cut = save(head, scratch / "cut.onnx", ["b", "s"])
    add_plugin_node(cut, score_threshold=0.5, iou_threshold=0.5, max_output_boxes=20)
    export(yolo, folder / "yolo_tensorrt", *FOR_TENSORRT)
    served = [export(yolo, folder / "yolo", "--max-detections", 20), export(cut, folder / "cut", "--resize", "pad")]
    with Server(served) as server, Client(server.grpc_url) as client:
        answers = {model: client.ask(model, tensors) for model, tensors in requests().items()}
    arrays = {f"{model}.{name}": array for model, answer in answers.items() for name, array in answer.items()}
    np.savez_compressed(folder / "answers.npz", **arrays)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        record(Path(sys.argv[1]), Path(temporary))
