"""`--fuse`: the same tensors, request parameters and answers as the ensemble's, from one model."""

import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision.models.detection.rpn import RegionProposalNetwork
from tritonclient.utils import InferenceServerException, triton_to_np_dtype

from boxsieve.cuda.schedule import PLACED_PHOTO
from boxsieve.launcher.server import Server
from boxsieve.steps import encoded_photos, preprocess
from boxsieve.steps.step import Request
from tests.detectors import test_efficient_nms_cut as cut
from tests.detectors import test_raw_heads as raw
from tests.detectors.emulated_server import EmulatedServer
from tests.detectors.repositories import FOR_TENSORRT, ROOT, export, read_configs, run
from tests.detectors.samples import as_request, assert_same_detections, detections_of, encode, photo
from tests.detectors.seeded_torchvision import seeded_rcnn
from tests.detectors.test_free_sizes import CUT
from tests.detectors.tiny_detectors import HEIGHT, WIDTH, save, save_any_size
from tests.serving.live import Client, assert_same, metric, wait_for

PHOTOS = [encode(photo("coffee"), "JPEG"), encode(photo("astronaut", 100, 200)), encode(photo("chelsea", 90, 30))]
PARAMETERS = {"score_threshold": "0.1", "iou_threshold": "0.25", "max_detections": 3}
PROPOSALS = 40  # the box head's time grows with them
DETECTORS = {
    "seg": "--num-classes 3 --extra-channels 2 --mean 0.4 0.5 0.6 --std 0.2 0.3 0.4 --channel-order bgr",
    "bytes": "--preprocess yolo --box-format yxyx --box-units normalized --score-format logits --resize stretch",
    "busy": "--preprocess yolo --box-format yxyx",
    "free": "--preprocess yolo --size 32x48 --filter pillow",
    "faster_rcnn": "--size 96x128",
}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Return the export of a detector with further flags, under its name and a suffix."""
    folder = tmp_path_factory.mktemp("fused")
    save(raw.SEGMENTER, folder / "seg", ["output0", "protos"])
    save(raw.TWO_OUTPUTS, folder / "bytes", ["s", "b"], example=torch.zeros(2, HEIGHT, WIDTH, 3, dtype=torch.uint8))
    save(cut.BUSY, folder / "busy", ["dets", "mixed:0", "extras"], batch=3)
    save_any_size(CUT, folder / "free", ["dets", "masks"])
    torch.save(seeded_rcnn(4).state_dict(), folder / "weights.pth")

    def exported(detector, suffix="", *flags):
        out = folder / f"{detector}{suffix}.models"
        source = [detector, "--weights", folder / "weights.pth"] if detector == "faster_rcnn" else [folder / detector]
        if not out.exists():
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(RegionProposalNetwork, "post_nms_top_n", lambda _: PROPOSALS)
                export(source[0], out, *source[1:], "--name", detector + suffix, *DETECTORS[detector].split(), *flags)
        return out

    return exported


@pytest.fixture(scope="module")
def server(exported):
    repositories = [each for name in DETECTORS for each in (exported(name), exported(name, "_fused", "--fuse"))]
    with Server(repositories) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with Client(server.grpc_url) as client:
        yield client


def tensor_model_request(client, model):
    tensors = {}
    for each in client.get_model_metadata(model).inputs:
        values = np.random.default_rng(0).random([2, *(40 if size == -1 else size for size in each.shape[1:])])
        values = values * 255 if each.datatype == "UINT8" else values * 30 + 60 if each.name == "im_shape" else values
        tensors[each.name] = values.astype(triton_to_np_dtype(each.datatype))
    return tensors


def requests_for(client, detector):
    return {"": as_request(*PHOTOS), "_tensor": tensor_model_request(client, f"{detector}_tensor")}


def assert_close(answer, expected):
    """ONNX Runtime rounds a merged batch differently."""
    assert answer.keys() == expected.keys()
    if "num_detections" in expected:
        for row in range(len(expected["num_detections"])):
            assert_same_detections(detections_of(answer, row), detections_of(expected, row))
    else:
        for name, array in expected.items():
            np.testing.assert_allclose(answer[name], array, atol=1e-3, err_msg=name)


@pytest.mark.parametrize("detector", DETECTORS)
def test_two_models_have_the_ensembles_tensors_and_answers(detector, client, exported):
    assert len(read_configs(exported(detector, "_fused"))) == 2
    for suffix, tensors in requests_for(client, detector).items():
        names = f"{detector}{suffix}", f"{detector}_fused{suffix}"
        ensemble, fused = map(client.get_model_metadata, names)
        assert (list(fused.inputs), list(fused.outputs)) == (list(ensemble.inputs), list(ensemble.outputs))

        usual, changed = ([client.ask(name, tensors, each) for name in names] for each in (None, PARAMETERS))

        assert_same(*usual)
        assert_same(*changed)
        assert any(not np.array_equal(usual[1][name], changed[1][name]) for name in usual[1])


@pytest.mark.parametrize("detector", DETECTORS)
def test_on_a_gpu_both_forms_give_the_cpus_answers(detector, client, exported, gpu):
    ensemble = EmulatedServer(exported(detector, "_gpu", *FOR_TENSORRT))
    fused = EmulatedServer(exported(detector, "_gpu_fused", *FOR_TENSORRT, "--fuse"))
    for suffix, tensors in requests_for(client, f"{detector}").items():
        if (detector, suffix) == ("free", "_tensor"):  # without --size-range, a plan takes one size
            tensors = {name: np.resize(array, (2, 3, 32, 48)) for name, array in tensors.items()}

        answer = fused.ask(f"{detector}_gpu_fused{suffix}", tensors)

        assert_same(answer, ensemble.ask(f"{detector}_gpu{suffix}", tensors))
        assert_close(answer, client.ask(f"{detector}{suffix}", tensors))


@pytest.mark.parametrize(
    ("detector", "sizes"), [("seg", [(96, 64), (32, 64), (96, 32)]), ("faster_rcnn", [(128, 85), (48, 96), (128, 43)])]
)
def test_a_batch_on_a_gpu_waits_once_uploads_bytes_and_downloads_only_its_outputs(detector, sizes, exported, gpu):
    server = EmulatedServer(exported(detector, "_gpu_fused", *FOR_TENSORRT, "--fuse"))
    model = server.model(f"{detector}_gpu_fused")
    requests = [Request(as_request(each), {}) for each in (PHOTOS[0], b"not a photo", *PHOTOS[1:])]
    for plan in server.plans:
        plan.executions.clear()
    gpu.reset_counts()

    first, refusal, *rest = model.execute(requests)

    assert "not a photo" in str(refusal)
    assert gpu.waits == 1
    assert [[next(iter(shapes.values()))[0] for shapes in plan.executions] for plan in server.plans] in (
        [[3]],
        [[3], [3]],
    )
    assert gpu.copies[0] == sum(PLACED_PHOTO.size + 4 * width * height for width, height in sizes)
    # For each request: its proposals and size for the box head, its size for the proposals, and the way back.
    assert sum(gpu.copies[1:]) <= 3 * (PROPOSALS * 16 + 8 + 8 + 24)
    outputs = sum(array.nbytes for answer in (first, *rest) for array in answer.values())
    assert outputs < gpu.fetched_bytes < outputs + 400  # and the counts for the metrics
    assert server.totals.detections >= sum(answer["num_detections"].item() for answer in (first, *rest)) > 0


@pytest.mark.parametrize(("name", "flags"), [("_fused", []), ("_gpu_fused", FOR_TENSORRT)])
def test_only_a_tensor_model_on_a_gpu_is_handed_inputs_that_lie_on_one(name, flags, exported):
    configs = read_configs(exported("seg", name, *flags, "--fuse"))
    taking_them = [name for name, config in configs.items() if "FORCE_CPU_ONLY_INPUT_TENSORS" in config.parameters]
    assert taking_them == (["seg_gpu_fused_tensor"] if flags else [])


def test_a_batchs_photos_decode_in_parallel(exported, monkeypatch):
    monkeypatch.setattr(preprocess, "usable_cores", lambda: 2)
    model = EmulatedServer(exported("seg", "_fused", "--fuse")).model("seg_fused")
    both_started, decode = threading.Barrier(2, timeout=60), encoded_photos.decode_in_place
    monkeypatch.setattr(encoded_photos, "decode_in_place", lambda *given: (both_started.wait(), decode(*given))[1])

    answers = model.execute([Request(as_request(each), {}) for each in PHOTOS[:2]])

    assert all(answer["num_detections"] > 0 for answer in answers)


def edited(repository, folder, model, *replacements):
    config = shutil.copytree(repository, folder) / model / "config.pbtxt"
    text = config.read_text()
    for old, new in replacements:
        assert old in text
        text = text.replace(old, new, 1)
    config.write_text(text)
    return folder


def parameter(name, value):
    return "parameters {", f'parameters {{ key: "{name}" value {{ string_value: "{value}" }} }}\nparameters {{'


def test_under_triton_a_batch_on_a_gpu_keeps_its_requests_apart(exported, client, tmp_path):
    waiting = "preferred_batch_size: [4] max_queue_delay_microseconds: 300000000 #"
    changes = [('"boxsieve"', '"python"'), ("KIND_GPU", "KIND_CPU"), parameter("limit_photo_pixels", 240_000)]
    repository = exported("seg", "_gpu_fused", *FOR_TENSORRT, "--fuse")
    edited(repository, tmp_path / "models", "seg_gpu_fused", ("max_queue_delay_microseconds:", waiting), *changes)
    shutil.rmtree(tmp_path / "models" / "seg_gpu_fused_tensor")
    version = tmp_path / "models" / "seg_gpu_fused" / "1"
    shutil.copy(Path(__file__).with_name("emulated_model.py"), version / "model.py")
    (version / "root").write_text(str(ROOT))
    too_large = encode(photo("astronaut"))
    sent = [(PHOTOS[0], None), (too_large, None), (PHOTOS[1], PARAMETERS), (PHOTOS[2], {"iou_threshold": 7})]

    with Server([tmp_path / "models"]) as server, Client(server.grpc_url) as emulated:
        answers = [emulated.send("seg_gpu_fused", as_request(each), parameters) for each, parameters in sent]

        for index in (0, 2):
            assert_close(answers[index].result(), client.ask("seg", as_request(sent[index][0]), sent[index][1]))
        for index, cause in ((1, "limit_photo_pixels of 240,000"), (3, "iou_threshold")):
            with pytest.raises(InferenceServerException, match=f"INVALID_ARGUMENT.*{cause}"):
                answers[index].result()
        counts = {"refusals": 2, "engine_calls": 1, "images": 2}
        wait_for(
            lambda: all(
                metric(server.metrics_url, f"boxsieve_{x}_total", "seg_gpu_fused") == n for x, n in counts.items()
            )
        )


def test_detect_takes_a_fused_model_with_its_class_names(yolo_file, tmp_path, capsys):
    (tmp_path / "photo.jpg").write_bytes(PHOTOS[0])
    shutil.rmtree(export(yolo_file, tmp_path / "models", "--fuse") / "yolo_tensor")

    with Server([tmp_path / "models"]) as server:
        assert run("detect", tmp_path / "photo.jpg", "--model", "yolo", "--url", server.grpc_url) == 0

    assert "  bee " in capsys.readouterr().out


def test_a_steps_own_limit_comes_before_the_models(exported, tmp_path):
    changes = parameter("limit_boxes", 1), parameter("nms.limit_boxes", 95)
    server = EmulatedServer(edited(exported("seg", "_fused", "--fuse"), tmp_path / "models", "seg_fused", *changes))

    with pytest.raises(ValueError, match="96 boxes, over this model's limit_boxes of 95"):
        server.ask("seg_fused", as_request(PHOTOS[0]))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (parameter("nms.conf_tres", 0.5), "step 'nms': unknown parameter 'conf_tres': did you mean 'conf_thres'"),
        (parameter("conf_thres", 0.5), "unknown parameter 'conf_thres'"),
        (parameter("limit_photo_byte", 5), "did you mean 'limit_photo_bytes'"),
        (parameter("limit_photo_bytes", 0), "'limit_photo_bytes': expected a positive"),
        ((r"\"network\", ", ""), "input 'prediction' of step 'nms': expected 'network.prediction' to be"),
        ((r"\"tensor\"", r"\"from\""), "parameter 'preprocess.inputs': expected objects with"),
        (("dims: [300, 4]", "dims: [100, 4]"), r"output 'detection_boxes': expected TYPE_FP32 \[300, 4\]"),
    ],
)
def test_a_wrong_config_fails_the_load(exported, tmp_path, change, cause):
    server = EmulatedServer(edited(exported("seg", "_fused", "--fuse"), tmp_path / "models", "seg_fused", change))

    with pytest.raises(ValueError, match=cause):
        server.model("seg_fused")
