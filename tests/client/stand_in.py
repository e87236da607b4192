"""A gRPC service that answers as a served detector does, for what a live Triton cannot be made to do on demand.

Its objects are painted: all pixels of one `paint(number, class_id)`. Like a real detector it misses those that are
small beside the picture, and is surest of those that a border cuts.
"""

import io
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
from PIL import Image
from pycocotools import mask as coco
from tritonclient.grpc import model_config_pb2, service_pb2, service_pb2_grpc
from tritonclient.utils import np_to_triton_dtype, serialize_byte_tensor

from tests.serving.live import PATIENCE

MODEL = "shapes"
SMALLEST = 0.05  # of the picture's longer side
WHOLE_SCORE, CUT_SCORE = 0.5, 0.99
DIMS = {"scores": [9], "boxes": [9, 4], "classes": [9], "keypoints": [9, 1, 3], "corners": [9, 4, 2], "masks": [9]}


def paint(number, class_id=0):
    return number, class_id, 255


def find_painted(pixels):
    height, width = pixels.shape[:2]
    for number, class_id, _ in np.unique(pixels[pixels[..., 2] == 255], axis=0):
        mask = (pixels == paint(number, class_id)).all(2)
        ys, xs = np.nonzero(mask)
        left, top, right, bottom = xs.min(), ys.min(), xs.max() + 1, ys.max() + 1
        if max(right - left, bottom - top) >= SMALLEST * max(width, height):
            yield {
                "scores": CUT_SCORE if 0 in (left, top, width - right, height - bottom) else WHOLE_SCORE,
                "boxes": [left, top, right, bottom],
                "classes": class_id,
                "keypoints": [[left, bottom, 0.5]],
                "corners": [[right, bottom], [right, top], [left, top], [left, bottom]],
                "masks": coco.encode(np.asfortranarray(mask, np.uint8))["counts"],
            }


class StandIn(service_pb2_grpc.GRPCInferenceServiceServicer):
    """`before_answer(context)` runs for each request, and may wait or abort. `received` holds the encoded photos."""

    def __init__(self):
        self.parameters, self.further = {"class_names": json.dumps(["ant", "bee"])}, []
        self.before_answer, self.finds = lambda context: None, find_painted
        self.before_config = lambda context: None
        self.received, self.requests = [], []
        self.others = {}  # further outputs, by name: their dims, and a function of the photo's rows

    def __enter__(self):
        self._server = grpc.server(ThreadPoolExecutor(64), options=[("grpc.max_receive_message_length", -1)])
        service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(self, self._server)
        self.url = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()
        return self

    def __exit__(self, *_):
        self._server.stop(0).wait(PATIENCE)

    def ModelConfig(self, request, context):
        self.before_config(context)
        if request.name != MODEL:
            context.abort(grpc.StatusCode.NOT_FOUND, f"Request for unknown model: '{request.name}' is not found")
        outputs = [{"name": f"detection_{name}", "dims": DIMS[name]} for name in self._outputs()]
        outputs += [{"name": name, "dims": dims} for name, (dims, _) in self._others().items()]
        config = model_config_pb2.ModelConfig(
            name=MODEL,
            max_batch_size=4,
            input=[{"name": "image"}],
            output=[{"name": "num_detections", "dims": [1]}, *outputs],
            parameters={name: {"string_value": str(value)} for name, value in self.parameters.items()},
        )
        return service_pb2.ModelConfigResponse(config=config)

    def ModelInfer(self, request, context):
        encoded = request.raw_input_contents[0][4:]
        self.received.append(encoded)
        self.requests.append({name: value.string_param for name, value in request.parameters.items()})
        self.before_answer(context)
        rows = sorted(self.finds(np.asarray(Image.open(io.BytesIO(encoded)))), key=lambda row: -row["scores"])
        outputs = {"num_detections": np.int32([[len(rows)]])}
        for name in self._outputs():
            values = np.array([row[name] for row in rows], {"classes": np.int32, "masks": object}.get(name, np.float32))
            outputs[f"detection_{name}"] = np.zeros((1, len(rows) + 1, *DIMS[name][1:]), values.dtype)  # with padding
            outputs[f"detection_{name}"][0, :-1] = values.reshape(-1, *DIMS[name][1:])
        outputs |= {name: np.asarray(values(rows))[None] for name, (_, values) in self._others().items()}
        for each in request.outputs:
            if each.name not in outputs:
                context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"unexpected inference output '{each.name}' for model")
        outputs = {each.name: outputs[each.name] for each in request.outputs} or outputs
        response = service_pb2.ModelInferResponse()
        for name, array in outputs.items():
            response.outputs.add(name=name, datatype=np_to_triton_dtype(array.dtype), shape=array.shape)
            is_text = array.dtype == object
            response.raw_output_contents.append(serialize_byte_tensor(array).item() if is_text else array.tobytes())
        return response

    def _others(self):
        revision = self.parameters.get("revision")
        return self.others | ({"revision": ([1], lambda rows: np.int32([revision]))} if revision else {})

    def _outputs(self):
        return ["boxes", "scores", "classes", *self.further]


def save_painted(path, class_id=0):
    """A photo of 80 x 60 with one object, whose box is 20, 30, 40, 50. It is lossless under any name."""
    pixels = np.zeros((60, 80, 3), np.uint8)
    pixels[30:50, 20:40] = paint(1, class_id)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, "PNG")
