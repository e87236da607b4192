"""Inputs and files as toolkits write them. Each gives what the plain file gives, or what its toolkit feeds it."""

import shutil

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from torch import nn

from tests.detectors.emulated_server import EmulatedServer
from tests.detectors.repositories import AS_YOLO, FOR_TENSORRT, export, run
from tests.detectors.samples import as_request, assert_same_detections, channels_first, detections_of, encode, photo
from tests.detectors.tiny_detectors import HEIGHT, WIDTH, TinyHead, save, yolo_columns
from tests.detectors.toolkit_graphs import PAIR, PIXELS, TARGET_SIZES, rt_detr, save_with_inputs

PHOTO = photo("coffee", 288, 128)  # three times as wide as the canvas, and twice as high
REQUEST = as_request(encode(PHOTO))
FLAGS = (*AS_YOLO, "--num-classes", 3, "--score-threshold", 0.7)
YOLO = TinyHead(yolo_columns)
FORMS = pytest.mark.parametrize("form", [[], ["--fuse", *FOR_TENSORRT]], ids=["ensemble", "fused on a GPU"])


def served(path, *flags):
    return EmulatedServer(export(path, path.with_suffix(""), "--name", "m", *FLAGS, *flags))


def detect(path, *flags):
    return detections_of(served(path, *flags).ask("m", REQUEST))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return detect(save(YOLO, tmp_path_factory.mktemp("plain") / "m.onnx"))


def name_the_channels(model):
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "num_channels"


@pytest.mark.parametrize("change", [lambda model: model.graph.node.reverse(), name_the_channels])
def test_node_order_and_a_named_channel_axis_change_nothing(change, plain, tmp_path):
    model = onnx.load(path := save(YOLO, tmp_path / "m.onnx"))
    change(model)
    onnx.save(model, path)

    assert_same_detections(detect(path), plain)


@pytest.mark.parametrize(
    ("forward", "example"),
    [
        (lambda pixels: YOLO(pixels)[0], PIXELS),
        (lambda pixels: YOLO(pixels).transpose(0, 1).reshape(1, 7, -1), PIXELS),
        (lambda pixels: YOLO(pixels[None])[0], PIXELS[0]),
    ],
    ids=["dropped", "merged into the boxes", "never there"],
)
def test_a_graph_that_folds_its_batch_axis_takes_one_image(forward, example, plain, tmp_path):
    path = save_with_inputs(forward, tmp_path / "m.onnx", {"pixels": example}, dynamic=example.ndim == 4)

    server = served(path)

    assert server.configs["m"].max_batch_size == 1
    assert_same_detections(detections_of(server.ask("m", REQUEST)), plain)


def test_a_fixed_batch_of_several_that_is_folded_away_is_refused(tmp_path, capsys):
    two = {"pixels": PIXELS.repeat(2, 1, 1, 1)}
    path = save_with_inputs(lambda pixels: YOLO(pixels).flatten(0, 1), tmp_path / "m.onnx", two, dynamic=False)

    assert run("export", path, "--out", tmp_path / "out", *FLAGS) == 1
    assert "expected batch-first outputs" in capsys.readouterr().err


def save_linked(folder):
    folder.mkdir()
    model = onnx.load(path := save(YOLO, folder / "m.onnx"))
    onnx.save(model, path, save_as_external_data=True, location="m.data", size_threshold=64, convert_attribute=True)
    return path


@pytest.mark.parametrize("links", [[], ["m.onnx"], ["m.onnx", "m.data"]], ids=["plain", "linked model", "hub cache"])
def test_weights_in_linked_files_go_into_a_repository_that_can_be_moved(links, plain, tmp_path):
    path = save_linked(tmp_path / "blobs")
    for name in links:
        blob = (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / f"{name}.hash") if len(links) == 2 else path
        (tmp_path / name).symlink_to(blob)

    out = export(tmp_path / "m.onnx" if links else path, tmp_path / "out", *FLAGS)

    shutil.rmtree(tmp_path / "blobs")
    assert_same_detections(detections_of(EmulatedServer(out.rename(tmp_path / "moved")).ask("m", REQUEST)), plain)


def point_outside(path):
    model = onnx.load(path, load_external_data=False)
    linked = next(tensor for tensor in model.graph.initializer if tensor.external_data)
    linked.external_data[0].value = "../files/m.data"
    path.write_bytes(model.SerializeToString())


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.with_suffix(".data").unlink(), "its weights are in 'm.data', which is not beside it"),
        (lambda path: path.with_suffix(".data").write_bytes(b"version 1"), "m.data ends before the weights"),
        (point_outside, "expected its weights within its own folder"),
    ],
)
def test_weights_that_cannot_be_read_are_named(damage, cause, tmp_path, capsys):
    damage(path := save_linked(tmp_path / "files"))

    assert run("export", path, "--out", tmp_path / "out", *FLAGS) == 1
    assert cause in capsys.readouterr().err


@FORMS
@pytest.mark.parametrize("channels", ["first", "last", "named"])
def test_one_channel_gets_the_photo_as_opencv_reads_grey(channels, form, gpu, tmp_path):
    layer = nn.Conv2d(1, 3, 1).requires_grad_(False)
    nn.init.ones_(layer.weight), nn.init.zeros_(layer.bias)
    order = (0, 3, 1, 2) if channels == "last" else (0, 1, 2, 3)
    example = PIXELS[:, :1].permute(0, 2, 3, 1) if channels == "last" else PIXELS[:, :1]
    path = save_with_inputs(lambda x: YOLO(layer(x.permute(order))), tmp_path / "m.onnx", {"pixels": example})
    if channels == "named":
        name_the_channels(model := onnx.load(path))
        onnx.save(model, path)
    jpeg, canvas = encode(photo("coffee", 288, 144), "JPEG"), np.full((HEIGHT, WIDTH), 114, np.float32)
    canvas[8:56] = cv2.resize(cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_GRAYSCALE), (WIDTH, 48))
    server = served(path, *form)

    answer = server.ask("m", as_request(jpeg))

    expected = server.ask("m_tensor", {"pixels": (canvas / 255).reshape(example.shape)})
    assert answer["num_detections"] >= 5
    np.testing.assert_array_equal(answer["detection_scores"], expected["detection_scores"])


def as_paddle(pixels, im_shape, scale_factor):
    return as_rt_detr(pixels, (im_shape / scale_factor).flip(1))


def as_rt_detr(pixels, orig_target_sizes):
    boxes, scores = PAIR(pixels)
    return boxes / torch.tensor([WIDTH, HEIGHT] * 2) * orig_target_sizes.repeat(1, 2)[:, None], scores


def unscaled(pixels, scale_factor):
    boxes, scores = PAIR(pixels)
    return boxes + 0 * scale_factor.sum(), scores


SIZES = {
    as_paddle: {"im_shape": torch.tensor([[64.0, 96]]), "scale_factor": torch.tensor([[1 / 2, 1 / 3]])},
    as_rt_detr: TARGET_SIZES,
    unscaled: {"scale_factor": torch.tensor([[1 / 2, 1 / 3]])},
}


@pytest.mark.parametrize(
    ("forward", "flags"),
    [
        (as_paddle, []),
        (as_paddle, ["--fuse", *FOR_TENSORRT]),
        (as_rt_detr, FOR_TENSORRT),
        (as_rt_detr, ["--resize", "letterbox"]),
        (unscaled, ["--resize", "letterbox"]),
    ],
)
def test_boxes_reach_the_photo_once_whoever_scales_them(forward, flags, gpu, tmp_path):
    path = save_with_inputs(forward, tmp_path / "m.onnx", {"pixels": PIXELS, **SIZES[forward]}, "bs")
    usual = ["--box-format", "xyxy", "--resize", "stretch", "--filter", "opencv"]
    expected = detect(save(PAIR, tmp_path / "plain.onnx", "bs"), *usual, *flags)

    server = served(path, *usual, *flags)

    tolerance = 0.5 if "letterbox" in flags else 0.01  # the canvas is no whole number of the photo's pixels high
    assert_same_detections(detections_of(server.ask("m", REQUEST)), expected, tolerance)
    assert [each.name for each in server.configs["m_tensor"].input] == ["pixels", *SIZES[forward]]


def test_rt_detrs_own_export_needs_only_its_preprocessing(tmp_path):
    inputs = {"images": PIXELS, **TARGET_SIZES}
    path = save_with_inputs(rt_detr, tmp_path / "m.onnx", inputs, ["labels", "boxes", "scores"])
    pixels = torch.from_numpy(channels_first(PHOTO.resize((WIDTH, HEIGHT), Image.Resampling.BILINEAR)))
    (labels,), (boxes,), (scores,) = rt_detr(pixels[None], *TARGET_SIZES.values())

    answer = EmulatedServer(export(path, tmp_path / "models", *AS_YOLO, "--resize", "stretch")).ask("m", REQUEST)

    assert_same_detections(detections_of(answer), (boxes.numpy(), scores, labels))


@pytest.mark.parametrize(("size", "rows"), [((HEIGHT, WIDTH), 43), ((16, 16), 11)])
def test_a_pixel_mask_marks_the_photo(size, rows, tmp_path):
    inputs = {"pixels": PIXELS, "pixel_mask": torch.ones(1, *size, dtype=torch.int64)}
    path = save_with_inputs(
        lambda x, mask: YOLO(x * mask.float().mean((1, 2))[:, None, None, None]), tmp_path / "m.onnx", inputs
    )
    server = served(path, "--resize", "pad")

    prepared = server.ask("m_preprocess", REQUEST)

    assert (prepared["pixel_mask"].dtype, prepared["pixel_mask"].shape) == (np.int64, (1, *size))
    assert prepared["pixel_mask"][0, :rows].all() and not prepared["pixel_mask"][0, rows:].any()
    (head,) = onnxruntime.InferenceSession(path).run(
        None, {"pixels": prepared["images"], "pixel_mask": prepared["pixel_mask"]}
    )
    assert server.ask("m", REQUEST)["detection_scores"][0, 0] == pytest.approx(head[0, 4:].max(), abs=1e-5)


@pytest.mark.parametrize(
    ("name", "shape", "cause"),
    [
        ("conf", (1, 2), "nothing fills its input 'conf'"),
        ("scale_factor", (1, 4), "expected its input 'scale_factor' to be [N,2]"),
        ("scale_factor", (1, 2), "it reads scale_factor, but does not take its boxes to the photo's size"),
    ],
)
def test_a_further_input_that_is_not_understood_is_refused_by_name(name, shape, cause, tmp_path, capsys):
    inputs = {"pixels": PIXELS, name: torch.ones(shape)}
    path = save_with_inputs(lambda x, other: YOLO(x) * other[:, :1, None], tmp_path / "m.onnx", inputs)

    assert run("export", path, "--out", tmp_path / "out", *FLAGS) == 1
    assert cause in capsys.readouterr().err
