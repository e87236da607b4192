"""Two tiny detectors that differ in size, tensors and classes, and clients that check which of them answers."""

import collections
import contextlib
import threading

import numpy as np
import torch
from tritonclient.utils import InferenceServerException

from boxsieve.launcher.tuning import tune
from boxsieve.steps.step import Request
from tests.detectors.repositories import export, run
from tests.detectors.samples import as_request, encode, photo
from tests.detectors.tiny_detectors import HEIGHT, WIDTH, TinyHead, save, yolo_columns
from tests.serving.live import Client
from tests.serving.photo_traffic import in_process

KINDS = ("boxes", "poses")


class TinyRevisions:
    """Exports them as revisions in `repository`, and knows what each revision answers alone, in this process."""

    def __init__(self, folder):
        upright = TinyHead(yolo_columns, channels=2, extras=6)
        upright.cells = upright.cells.flip(1)
        pose = {"names": {0: "dog", 1: "eel"}, "task": "pose", "kpt_shape": [2, 3]}
        boxes = save(TinyHead(yolo_columns), folder / "a.onnx", metadata={"names": {0: "ant", 1: "bee", 2: "cow"}})
        poses = save(upright, folder / "b.onnx", example=torch.zeros(2, 3, WIDTH, HEIGHT), metadata=pose)
        self._arguments = {"boxes": [boxes, "--max-detections", 20], "poses": [poses, "--max-detections", 7]}
        self.repository, self.kinds = folder / "models", collections.defaultdict(dict)
        self.requests = [as_request(encode(photo(name).reduce(4))) for name in ("astronaut", "coffee", "chelsea")]
        self._expected = {}
        for kind, (file, *flags) in self._arguments.items():
            model = in_process(export(file, folder / kind, "--name", kind, "--fuse", *flags) / kind)
            self._expected[kind] = [model.execute([Request(each, {})])[0] for each in self.requests]
            assert all(answer["num_detections"] > 0 for answer in self._expected[kind])

    def export(self, name, kind, *flags):
        """Return the new revision's number."""
        self.kinds[name][number := len(self.kinds[name]) + 1] = kind
        assert run("export", *self._arguments[kind], "--out", self.repository, "--name", name, *flags) == 0
        return number

    def wrong_outputs(self, name, request_index, answer):
        expected = self._expected[self.kinds[name][answer["revision"].item()]][request_index]
        return [key for key in answer.keys() - {"revision"} if not np.array_equal(answer[key], expected.get(key))]


class Load:
    """A client for each pair of a served model and the detector that it answers as. They never retry."""

    def __init__(self, revisions, grpc_url, models, pause_seconds=0.0):
        self.faults, self.answers, self.latest = [], 0, {}
        self._revisions, self._grpc_url, self._pause_seconds = revisions, grpc_url, pause_seconds
        self._ended = threading.Event()
        self._threads = [threading.Thread(target=self._ask, args=pair) for pair in models]

    @contextlib.contextmanager
    def running(self):
        for thread in self._threads:
            thread.start()
        try:
            yield self
        finally:
            self._ended.set()
            for thread in self._threads:
                thread.join()

    def _ask(self, model, detector):
        with Client(self._grpc_url) as client:
            while not self._ended.wait(self._pause_seconds):
                index = self.answers % len(self._revisions.requests)
                try:
                    answer = client.ask(model, self._revisions.requests[index])
                    if wrong := self._revisions.wrong_outputs(detector, index, answer):
                        self.faults.append(f"{model}: wrong {', '.join(wrong)}")
                except (InferenceServerException, KeyError) as error:
                    self.faults.append(f"{model}: {error!r}, {error}")
                else:
                    self.latest[model] = answer["revision"].item()
                self.answers += 1


def tune_to_one_instance(configs):
    """Each instance is a process, and starting those is most of a switch."""
    tune(configs)
    for config in configs.values():
        for group in config.instance_group:
            group.count = 1
