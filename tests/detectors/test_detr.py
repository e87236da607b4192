import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from huggingface_hub.constants import HF_HUB_CACHE
from PIL import Image
from torchvision.ops import batched_nms, box_convert, box_iou
from torchvision.transforms.functional import normalize
from transformers import DetrImageProcessorPil

from boxsieve.detectors import detr
from boxsieve.detectors.sources.source import Source
from boxsieve.launcher.server import Server
from tests.detectors.emulated_server import EmulatedServer
from tests.detectors.repositories import FOR_TENSORRT, ROOT, assert_matches_committed, export, read_configs, run
from tests.detectors.samples import as_request, assert_same_detections, channels_first, detections_of, encode, photo
from tests.detectors.test_canvas import on_canvas
from tests.evaluation.data_sets import evaluate
from tests.serving.live import PATIENCE, Client, assert_same

COCO_SAMPLE = Path(os.environ.get("BOXSIEVE_COCO_SAMPLE", ROOT.parent / "shared" / "coco_sample"))
REFERENCE_AP = 0.4454  # transformers on each photo alone, with its own processor and no threshold
CANVAS = 320, 448


@pytest.fixture(scope="module")
def repositories(tmp_path_factory):
    folder, pipeline = tmp_path_factory.mktemp("detr"), detr.pipeline(Source())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(detr, "pipeline", lambda _: pipeline)  # traced once for all
        forms = {"cpu": [], "tensorrt": [*FOR_TENSORRT, "--fp16"], "fused": ["--fuse"]}
        return [export("detr", folder / name, *flags) for name, flags in forms.items()]


@pytest.fixture(scope="module")
def with_nms(tmp_path_factory):
    flags = "--iou-threshold", 0.7, "--size", "{}x{}".format(*CANVAS), "--name", "with_nms", "--fuse"
    return export("detr", tmp_path_factory.mktemp("with_nms") / "models", *flags)


@pytest.fixture(scope="module")
def server(repositories, with_nms):
    with Server([repositories[0], with_nms], models=["detr", "with_nms"]) as server:
        yield server


def normalised(image, width, height):
    pixels = torch.from_numpy(channels_first(image.resize((width, height), Image.Resampling.BILINEAR)))
    return normalize(pixels, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))[None]


def test_the_committed_configs_are_what_export_writes(repositories):
    assert_matches_committed(repositories[1], "detr")


def test_the_ensembles_depend_on_the_target_only_in_how_photos_reach_the_network(repositories):
    cpu, tensorrt = map(read_configs, repositories[:2])
    for ensemble in (cpu["detr"], tensorrt["detr"]):
        preprocess, network, _ = ensemble.ensemble_scheduling.step
        for name in ("images", "scaled_pixels", "scaled_pixels_dims", "canvas_placement"):
            assert preprocess.output_map.pop(name, None) == network.input_map.pop(name, None)

    assert (cpu["detr"], cpu["detr_tensor"]) == (tensorrt["detr"], tensorrt["detr_tensor"])


def test_the_fused_model_gives_the_ensembles_answer(repositories, server):
    request = as_request(encode(photo("coffee")))
    with Client(server.grpc_url) as client:
        assert_same(EmulatedServer(repositories[2]).ask("detr", request), client.ask("detr", request))


def test_with_nms_and_a_fixed_canvas_padding_still_has_no_effect(server):
    """The graph is traced with one image, so two show that its batch axis is really free."""
    photos, sizes, model = [photo("coffee"), photo("astronaut", 300, 400)], [(448, 299), (240, 320)], detr.load_model()

    with Client(server.grpc_url) as client:
        answer = client.ask("with_nms", as_request(*map(encode, photos)), {"score_threshold": "0.01"})

    for row, (image, size) in enumerate(zip(photos, sizes, strict=True)):
        with torch.no_grad():
            result = model(pixel_values=normalised(image, *size))
        scores, classes = result.logits[0].softmax(-1)[:, :-1].max(-1)
        boxes = box_convert(result.pred_boxes[0], "cxcywh", "xyxy")
        kept = [index for index in batched_nms(boxes, scores, classes, 0.7).tolist() if scores[index] > 0.01]
        assert len(kept) < (scores > 0.01).sum()
        expected = boxes[kept] * torch.tensor(image.size * 2), scores[kept], classes[kept]
        assert_same_detections(detections_of(answer, row), expected, box_tolerance=0.05)


def test_a_photo_gets_what_transformers_gives_it_alone(server):
    photos, processor, model = (
        [photo("coffee"), photo("astronaut", 300, 400)],
        DetrImageProcessorPil(),
        detr.load_model(),
    )

    with Client(server.grpc_url) as client:
        answer = client.ask("detr", as_request(*map(encode, photos)), {"score_threshold": "0", "iou_threshold": "0.1"})

    for row, image in enumerate(photos):
        with torch.no_grad():
            outputs = model(**processor(image, return_tensors="pt"))
        (result,) = processor.post_process_object_detection(outputs, 0, [image.size[::-1]])
        assert len(result["scores"]) == 100
        assert result["boxes"].min() < -0.1
        expected = result["boxes"], result["scores"], result["labels"]
        assert_same_detections(detections_of(answer, row), expected, box_tolerance=0.05)


@pytest.mark.parametrize(
    "settings",
    [
        {"size": {"shortest_edge": 100, "longest_edge": 140}, "image_mean": [0.5] * 3, "image_std": [0.25] * 3},
        {"size": {"height": 64, "width": 96}, "do_normalize": False},
    ],
)
def test_a_saved_folders_processor_prepares_the_photos(settings, tmp_path):
    processor, image = DetrImageProcessorPil(**settings), photo("coffee")
    processor.save_pretrained(tmp_path)

    pixels = on_canvas(detr.canvas_for(Source(weights=tmp_path)), image)

    np.testing.assert_allclose(pixels, processor(image, return_tensors="np")["pixel_values"][0], atol=1e-5)


def test_half_precision_finds_the_same_objects(repositories):
    feeds = {"images": normalised(photo("coffee"), 1200, 800).numpy(), "im_shape": np.float32([[800, 1200]])}
    graphs = [folder / "detr_network" / "1" / "model.onnx" for folder in repositories[:2]]

    (scores, boxes), (half_scores, half_boxes) = (onnxruntime.InferenceSession(x).run(None, feeds) for x in graphs)

    assert graphs[1].stat().st_size < 0.55 * graphs[0].stat().st_size
    confident = scores[0, :, :-1].max(-1) > 0.9
    assert confident.sum() == 3
    np.testing.assert_allclose(half_scores[0, confident], scores[0, confident], atol=0.01)
    np.testing.assert_allclose(half_boxes[0, confident], boxes[0, confident], atol=2)


@pytest.mark.skipif(not COCO_SAMPLE.is_dir(), reason="set BOXSIEVE_COCO_SAMPLE to the folder of the COCO sample")
def test_average_precision_on_the_coco_sample(server):
    flags = "--model", "detr", "--score-threshold", 0

    report = evaluate(server, COCO_SAMPLE, COCO_SAMPLE / "instances.json", *flags)

    assert report["AP"] == pytest.approx(REFERENCE_AP, abs=0.001)


def test_the_demo_prints_and_draws_the_objects_and_exports_once(tmp_path):
    # The hub's cache stays where it is, although the demo's moves.
    hub = {"HF_HUB_CACHE": HF_HUB_CACHE}
    environment = os.environ | hub | {"XDG_CACHE_HOME": str(tmp_path / "cache")}

    def demo(*words):
        command = [Path(sys.executable).with_name("boxsieve"), "demo", "--size", "480", *words]
        result = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=2 * PATIENCE
        )
        assert result.returncode == 0, result.stderr
        return result

    first = demo("--json")
    lines = [json.loads(line) for line in first.stdout.splitlines()]
    second = demo(lines[0]["image"])

    found = [{each["label"]: each["box"] for each in line["detections"]} for line in lines]
    expected = [("person", [20, 15, 365, 510]), ("cup", [172, 18, 410, 290]), ("cat", [0, 0, 451, 300])]
    for boxes, (label, box) in zip(found, expected, strict=True):
        assert box_iou(torch.tensor([boxes[label]]), torch.tensor([box])) > 0.7
    assert sorted(path.name for path in (tmp_path / "out" / "demo").iterdir()) == [
        f"{name}_boxes.jpg" for name in ("astronaut", "chelsea", "coffee")
    ]
    assert "Exporting" in first.stderr
    assert "Exporting" not in second.stderr
    assert "  person " in second.stdout


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--size", "500"], "--size: expected multiples of 32, got 500x500"),
        (["--resize", "stretch"], "--resize does not apply to detr"),
        (["--no-nms", "--iou-threshold", "0.5"], "--iou-threshold does not apply with --no-nms"),
        (["--weights", "missing"], "--weights: expected a folder"),
    ],
)
def test_unfit_flags_are_refused(flags, cause, tmp_path, capsys):
    assert run("export", "detr", "--out", tmp_path / "models", *flags) == 1

    assert cause in capsys.readouterr().err
