"""Photos as base64 in JSON, against a live server."""

import base64
import json
import subprocess

import numpy as np
import pytest
import requests
from PIL import Image

from boxsieve.launcher.server import Server
from boxsieve.photos.limits import PhotoLimits
from boxsieve.steps.step import Request
from tests.detectors.repositories import export
from tests.detectors.samples import as_request, encode, photo
from tests.detectors.test_preprocess import make_step
from tests.detectors.test_results import FLAGS, with_prototypes
from tests.detectors.tiny_detectors import TinyHead, save
from tests.released.test_released import STORED
from tests.serving.live import PATIENCE, Client
from tests.test_manual import ROOT, blocks

PHOTO = encode(photo("coffee", 192, 100))
BASE64 = {"image_encoding": "base64"}
MODELS = {"a stored ensemble": "yolo", "a fused model with masks": "yolo11n"}
SPELLINGS = {
    "one line": base64.b64encode,
    "lines": base64.encodebytes,
    "Windows' lines": lambda data: base64.encodebytes(data).replace(b"\n", b"\r\n"),
    "URL-safe, without padding": lambda data: base64.urlsafe_b64encode(data).rstrip(b"="),
    "data URL": lambda data: b"data:image/png;base64," + base64.b64encode(data),
    "data URL of an unknown type": lambda data: b"data:;base64," + base64.b64encode(data),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, metadata = tmp_path_factory.mktemp("http"), {"names": ["a", "b", "c"], "task": "segment"}
    file = save(TinyHead(with_prototypes, extras=2), folder / "yolo11n.onnx", ["output0", "protos"], metadata=metadata)
    with Server([STORED / "yolo", export(file, folder / "models", "--fuse", *FLAGS)], models=[*MODELS.values()]) as up:
        yield up


def post(server, model, texts, parameters, content_type="text/plain"):
    """By default as a browser sends a string."""
    image = {"name": "image", "datatype": "BYTES", "shape": [len(texts), 1], "data": [each.decode() for each in texts]}
    body, headers = json.dumps({"inputs": [image], "parameters": parameters}), {"Content-Type": content_type}
    return requests.post(f"http://{server.http_url}/v2/models/{model}/infer", body, headers=headers, timeout=PATIENCE)


def assert_as_over_grpc(answer, server, model, photos, parameters=None):
    with Client(server.grpc_url) as client:
        expected = client.ask(model, as_request(*photos), parameters)
    assert expected["num_detections"].all()
    for output in answer["outputs"]:
        array = expected[output["name"]]
        data = [each.encode() for each in output["data"]] if output["datatype"] == "BYTES" else output["data"]
        np.testing.assert_array_equal(np.array(data, array.dtype).reshape(output["shape"]), array, output["name"])
    return {output["name"] for output in answer["outputs"]}


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_json_gives_the_answer_of_grpc(model, server):
    photos, limit = [PHOTO, encode(photo("astronaut", 70, 128), "JPEG")], {"max_detections": 3}

    response = post(server, model, [base64.encodebytes(each) for each in photos], BASE64 | limit)

    outputs = assert_as_over_grpc(response.json(), server, model, photos, limit)
    assert "detection_boxes" in outputs
    assert ("detection_masks" in outputs) == (model == "yolo11n")
    assert "Access-Control-Allow-Origin" not in response.headers  # which is why the manual asks for a proxy


def test_the_manuals_curl_line_sends_a_photo_larger_than_any_argument(server, tmp_path):
    (script,) = (each for each in blocks(ROOT / "docs" / "clients.md", "sh") if "curl" in each)
    noisy = np.asarray(photo("coffee", 2000, 1500)) ^ np.random.default_rng(0).integers(
        32, size=(1500, 2000, 3), dtype=np.uint8
    )
    large = encode(Image.fromarray(noisy), "JPEG", quality=100)
    (tmp_path / "photo.jpg").write_bytes(large)
    assert len(large) > 2 << 20  # what Linux gives all arguments together

    words = ["sh", "-c", script.replace("localhost:8000", server.http_url)]
    answer = json.loads(subprocess.run(words, cwd=tmp_path, capture_output=True, check=True, timeout=PATIENCE).stdout)

    outputs = assert_as_over_grpc(answer, server, "yolo11n", [large], {"score_threshold": "0.4"})
    assert outputs == {"num_detections", "detection_boxes", "detection_scores", "detection_classes"}


def test_the_largest_photo_is_served_under_curls_default_content_type(server):
    largest = PHOTO.ljust(PhotoLimits().photo_bytes, b"\0")

    response = post(server, "yolo11n", [base64.b64encode(largest)], BASE64, "application/x-www-form-urlencoded")

    assert_as_over_grpc(response.json(), server, "yolo11n", [PHOTO])


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_base64_without_the_parameter_is_told_its_name(model, server):
    response = post(server, model, [base64.b64encode(PHOTO)], {})

    assert response.status_code == 400
    assert "set the request parameter 'image_encoding' to 'base64'" in response.json()["error"]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_photo_and_the_limit_counts_its_bytes(spelling):
    for photo_bytes in (PHOTO, PHOTO + b"\xff", PHOTO + b"\xff\xff"):  # each length of padding
        text, too_long = (SPELLINGS[spelling](each) for each in (photo_bytes, photo_bytes + b"\0"))
        batch = [(photo_bytes, {}), (text, BASE64), (text, {}), (too_long, BASE64)]

        plain, spelt, unannounced, refused = make_step(limit_photo_bytes=len(photo_bytes)).execute(
            [Request(as_request(each), parameters) for each, parameters in batch]
        )

        np.testing.assert_array_equal(spelt["images"], plain["images"])
        assert "'image_encoding'" in str(unannounced)
        assert f"has {len(photo_bytes) + 1:,} bytes, over this model's limit_photo_bytes" in str(refused)


@pytest.mark.parametrize(
    ("text", "encoding", "cause"),
    [
        (base64.b64encode(PHOTO), "hex", "request parameter 'image_encoding': expected 'base64', got 'hex'"),
        (base64.b64encode(PHOTO), True, "request parameter 'image_encoding': expected 'base64', got True"),
        (PHOTO, "base64", "image: expected base64, as the request parameter 'image_encoding' says"),
        (b"b'" + base64.b64encode(PHOTO) + b"'", "base64", "image: expected base64"),
        (b"QQ==QQ==", "base64", "image: expected base64"),
        (b"*" * 10**6, "base64", "over this model's limit_photo_bytes"),  # so the limit comes before decoding
        (base64.b64encode(b"hello"), "base64", "image: not a photo: expected one of"),
        (base64.b64encode(encode(Image.new("RGB", (400, 400)))), "base64", "limit_photo_pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_text_is_refused_with_the_cause(text, encoding, cause):
    step = make_step(limit_photo_bytes=100_000, limit_photo_pixels=100_000)

    refused, good = step.execute(
        [Request(as_request(text), {"image_encoding": encoding}), Request(as_request(PHOTO), {})]
    )

    assert isinstance(refused, ValueError)
    assert cause in str(refused)
    assert good["output_size"].tolist() == [[100, 192]]
