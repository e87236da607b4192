"""Preprocessing comes from the flags, the file, its toolkit's config or a family, and is never guessed."""

import dataclasses
import json

import cv2
import numpy as np
import onnx
import pytest
import yaml
from onnx import helper

from boxsieve.core.errors import BoxsieveError
from boxsieve.detectors.options import IMAGENET_MEAN, IMAGENET_STD, Options
from boxsieve.detectors.sources.families import open_file, pipeline_of
from boxsieve.photos.scaling import SCALERS
from tests.detectors import heads
from tests.detectors.samples import photo

ROWS = {"output": heads.yolo().T}
COLUMNS = {"output": heads.yolo()}
YOLOV5 = {"stride": "32", "names": "['a', 'b']"}
OTHER_TOOLKIT = {"task": "detect", "model_family": "yolox", "names": "['a', 'b', 'c']"}
FREE = ("batch", 3, "height", "width")


def write(folder, outputs=ROWS, metadata=None, shape=("batch", 3, 320, 320), input_name="images", uint8=False):
    model = heads.graph(outputs, metadata, shape)
    model.graph.input[0].name = "given" if uint8 else input_name
    model.graph.node[0].input[0] = input_name
    if uint8:
        model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.UINT8
        model.graph.node.insert(0, helper.make_node("Cast", ["given"], [input_name], to=onnx.TensorProto.FLOAT))
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def canvas_of(path, **flags):
    return open_file(path, Options(**flags))[0].known_canvas()


def recipe(canvas):
    return canvas.resize, canvas.channel_order, canvas.pixel_range, canvas.mean[0], canvas.std[0]


@pytest.mark.parametrize(
    ("file", "flags", "expected"),
    [
        ({}, {"preprocess": "yolo"}, ("letterbox", "rgb", 1, 0, 1)),
        ({}, {"preprocess": "yolox"}, ("pad", "bgr", 255, 0, 1)),
        ({}, {"preprocess": "imagenet"}, ("stretch", "rgb", 1, 0.485, 0.229)),
        ({}, {"preprocess": "imagenet", "resize": "pad", "pixel_range": 1}, ("pad", "rgb", 1, 0.485, 0.229)),
        ({}, {"preprocess": "yolox", "std": [0.5] * 3}, ("pad", "bgr", 1, 0, 0.5)),
        ({}, {"resize": "pad", "channel_order": "bgr", "mean": [0.5] * 3}, ("pad", "bgr", 1, 0.5, 1)),
        ({"uint8": True}, {"resize": "pad", "channel_order": "bgr"}, ("pad", "bgr", 255, 0, 1)),
        ({"uint8": True}, {"preprocess": "imagenet"}, ("stretch", "rgb", 255, 0, 1)),
        ({"shape": (1, 1, 320, 320)}, {"resize": "pad", "pixel_range": 255}, ("pad", "rgb", 255, 0, 1)),
        ({"metadata": YOLOV5}, {"num_classes": 2}, ("letterbox", "rgb", 1, 0, 1)),
        ({"metadata": heads.ULTRALYTICS | {"onnx.infer": "onnxruntime.quant"}}, {}, ("letterbox", "rgb", 1, 0, 1)),
        ({"outputs": COLUMNS}, {"resize": "stretch"}, ("stretch", "rgb", 1, 0, 1)),
        ({"outputs": COLUMNS, "metadata": heads.ULTRALYTICS}, {"preprocess": "yolox"}, ("pad", "bgr", 255, 0, 1)),
    ],
)
def test_each_fact_comes_from_the_first_that_states_it(file, flags, expected, tmp_path):
    pipeline = pipeline_of(str(write(tmp_path, **file)), Options(**{"num_classes": 3} | flags))

    assert recipe(pipeline.canvas) == expected


@pytest.mark.parametrize(
    ("file", "flags", "unknown"),
    [
        ({}, {}, ["geometry", "channel order", "values"]),
        ({"metadata": {"names": "['a', 'b', 'c']"}}, {"resize": "pad"}, ["channel order", "values"]),
        ({}, {"resize": "pad", "channel_order": "rgb", "mean": [0] * 3}, ["values"]),
        ({"metadata": OTHER_TOOLKIT}, {}, ["geometry", "channel order", "values"]),
        ({"metadata": OTHER_TOOLKIT | {"stride": "32"}}, {}, ["geometry", "channel order", "values"]),
        ({"metadata": {"task": "object-detection"}}, {}, ["geometry", "channel order", "values"]),
        ({"uint8": True}, {}, ["geometry", "channel order"]),
        ({"shape": (1, 1, 320, 320)}, {}, ["geometry", "values"]),
    ],
)
def test_what_stays_unknown_is_named_with_the_presets(file, flags, unknown, tmp_path):
    with pytest.raises(BoxsieveError) as refusal:
        pipeline_of(str(write(tmp_path, **file)), Options(num_classes=3, **flags))

    first_line, advice = str(refusal.value).split("\n", 1)
    assert [each for each in ("geometry", "channel order", "values") if f"the {each}" in first_line] == unknown
    assert all(f"--preprocess {name} " in advice for name in ("yolo", "yolox", "imagenet"))


def test_a_mean_is_not_carried_over_to_another_range(tmp_path):
    with pytest.raises(BoxsieveError, match="the mean of --preprocess imagenet is for pixels of 0 to 1, not 0 to 255"):
        canvas_of(write(tmp_path), preprocess="imagenet", pixel_range=255)

    path = with_paddle_config(tmp_path, [{"type": "WarpAffine"}, BY_IMAGENET], (1, 3, 64, 96))
    with pytest.raises(BoxsieveError, match="give --pixel-range, --mean and --std together"):
        canvas_of(path, resize="stretch", channel_order="rgb", pixel_range=255)


def tensor_of(canvas, image):
    """What the network gets, as [H,W,C]."""
    place = canvas.place(*image.size)
    width, height = canvas.size_around([place])
    pixels, indices = SCALERS[canvas.filter]().scale(image, place.width, place.height), np.full((height, width, 3), 256)
    order = [0, 1, 2] if canvas.channel_order == "rgb" else [2, 1, 0]
    indices[place.top :, place.left :][: place.height, : place.width] = pixels[..., order]
    return canvas.value_table()[np.arange(3), indices]


def with_paddle_config(folder, transforms, shape=FREE):
    settings = {"draw_threshold": 0.5, "Preprocess": transforms, "label_list": ["no", "007", "Käfer"]}
    (folder / "infer_cfg.yml").write_text(yaml.safe_dump(settings))
    return write(folder, shape=shape, input_name="image")


def with_mmdeploy_config(folder, transforms, shape=FREE):
    first, last = {"type": "LoadImageFromFile", "backend_args": None}, {"type": "Collect", "keys": ["img"]}
    tasks = [
        {"transforms": [first, *transforms, {"type": "DefaultFormatBundle"}, last]},
        {"input_map": {"img": "input"}},
    ]
    (folder / "pipeline.json").write_text(json.dumps({"pipeline": {"tasks": tasks}}))
    return write(folder, shape=shape, input_name="input")


def padded(pixels, height, width, value):
    return np.pad(pixels, [(0, height - len(pixels)), (0, width - pixels.shape[1]), (0, 0)], constant_values=value)


STRETCH = {"type": "Resize", "target_size": [64, 96], "keep_ratio": False, "interp": 2}
BY_IMAGENET = {"type": "NormalizeImage", "mean": list(IMAGENET_MEAN), "std": list(IMAGENET_STD), "is_scale": True}
PERMUTE, TO_STRIDE = {"type": "Permute"}, {"type": "PadStride", "stride": 32}
PADDLE = {
    "PicoDet": (
        [STRETCH, BY_IMAGENET, PERMUTE, TO_STRIDE],
        lambda x: (cv2.resize(x, (96, 64), interpolation=cv2.INTER_CUBIC) / 255 - IMAGENET_MEAN) / IMAGENET_STD,
    ),
    "PP-YOLOE+": (
        [STRETCH, BY_IMAGENET | {"norm_type": "none"}, PERMUTE],
        lambda x: cv2.resize(x, (96, 64), interpolation=cv2.INTER_CUBIC) / 255,
    ),
    "YOLOX": (
        [{"type": "Resize", "target_size": [96, 96]}, {"type": "Pad", "size": [96, 96]}, PERMUTE],
        lambda x: padded(cv2.resize(x, None, fx=0.16, fy=0.16), 96, 96, 114),
    ),
    "FCOS": (
        [{"type": "Resize", "target_size": [80, 133], "keep_ratio": True}, BY_IMAGENET, PERMUTE, TO_STRIDE],
        lambda x: padded((cv2.resize(x, None, fx=0.2, fy=0.2) / 255 - IMAGENET_MEAN) / IMAGENET_STD, 96, 128, 0),
    ),
}


@pytest.mark.parametrize("name", PADDLE)
def test_paddles_config_gives_its_tensor_and_labels(name, tmp_path):
    transforms, prepare = PADDLE[name]
    file, _ = open_file(with_paddle_config(tmp_path, transforms), Options())

    tensor = tensor_of(file.known_canvas(), photo("coffee"))

    np.testing.assert_allclose(tensor, prepare(np.asarray(photo("coffee"))), atol=1e-5)
    assert file.class_names(3) == ["no", "007", "Käfer"]


KEEP_RATIO = {"type": "Resize", "keep_ratio": True, "size": [96, 96]}
IN_BYTES = {"type": "Normalize", "mean": [123.675, 116.28, 103.53], "std": [58.395, 57.12, 57.375], "to_rgb": True}
GREY = {"type": "Pad", "pad_val": {"img": [114.0] * 3}}
MMDEPLOY = {
    "RetinaNet": ([KEEP_RATIO | {"size": [133, 80]}, IN_BYTES, {"type": "Pad", "size_divisor": 32}], FREE),
    "DETR": ([KEEP_RATIO | {"size": [133, 80]}, IN_BYTES, {"type": "Pad", "size_divisor": 1}], FREE),
    "RTMDet": ([KEEP_RATIO, GREY | {"size": [96, 96]}, IN_BYTES | {"to_rgb": False}], FREE),
    "YOLOX": ([KEEP_RATIO, GREY | {"pad_to_square": True}, {"type": "Pad", "size_divisor": 32}], (1, 3, 96, 96)),
    "SSD": ([{"type": "Resize", "size": [96, 64], "interpolation": "bicubic"}, IN_BYTES], (1, 3, 64, 96)),
}


@pytest.mark.parametrize("name", MMDEPLOY)
def test_mmdeploys_config_gives_mmcvs_tensor(name, tmp_path):
    mmcv = pytest.importorskip("mmcv.transforms")
    canvas = canvas_of(with_mmdeploy_config(tmp_path, *MMDEPLOY[name]))

    for image in (photo("coffee"), photo("astronaut", 125, 192)):  # the second is halved to 62.5
        results = {"img": np.asarray(image)[..., ::-1].copy()}
        for transform in MMDEPLOY[name][0]:
            settings = {key: tuple(x) if isinstance(x, list) else x for key, x in transform.items()}
            if (kind := settings.pop("type")) == "Resize":
                settings["scale"] = settings.pop("size")
            elif "pad_val" in settings:
                settings["pad_val"] = 114
            results = getattr(mmcv, kind)(**settings)(results)
        np.testing.assert_allclose(tensor_of(canvas, image), results["img"], atol=1e-4)


def test_mmyolos_letterbox(tmp_path):
    letterbox = {"type": "LetterResize", "scale": [96, 96], "pad_val": {"img": 114}}
    to_fractions = {"type": "Normalize", "mean": [0, 0, 0], "std": [255, 255, 255], "to_rgb": True}

    canvas = canvas_of(with_mmdeploy_config(tmp_path, [letterbox, to_fractions]))

    yolo = canvas_of(write(tmp_path, shape=(1, 3, 96, 96)), preprocess="yolo")
    np.testing.assert_allclose(tensor_of(canvas, photo("coffee")), tensor_of(yolo, photo("coffee")), atol=1e-6)


@pytest.mark.parametrize(
    ("with_config", "transforms", "cause", "flags"),
    [
        (with_paddle_config, [{"type": "WarpAffine"}, BY_IMAGENET], "transform WarpAffine is not", {}),
        (with_paddle_config, [STRETCH | {"interp": 3}], "Resize with the interpolation 3", {"filter": "opencv"}),
        (with_paddle_config, [STRETCH, {"type": "PadStride", "stride": 64}], "PadStride, at this place", {}),
        (with_paddle_config, [BY_IMAGENET], "no transform that resizes", {"resize": "pad"}),
        (with_paddle_config, [STRETCH | {"target_size": [32, 32]}], "is for an input of 32x32", {}),
        (with_mmdeploy_config, [KEEP_RATIO, {"type": "CenterCrop"}], "transform CenterCrop is not", {}),
        (with_mmdeploy_config, [KEEP_RATIO, {"type": "Pad", "logical_or_val": 31}], "the logical_or_val 31", {}),
        (
            with_mmdeploy_config,
            [{"type": "LetterResize", "scale": [64, 96], "allow_scale_up": False}],
            "LetterResize with allow_scale_up false",
            {"resize": "letterbox"},
        ),
    ],
)
def test_a_transform_that_cannot_be_done_is_refused_by_name_until_a_flag_replaces_it(
    with_config, transforms, cause, flags, tmp_path
):
    path = with_config(tmp_path, transforms, (1, 3, 64, 96))

    with pytest.raises(BoxsieveError, match=cause):
        canvas_of(path)
    assert canvas_of(path, **flags or {"preprocess": "yolo"}).shape == (3, 64, 96)


def test_a_preset_leaves_nothing_of_the_configs_recipe(tmp_path):
    path = with_mmdeploy_config(tmp_path, *MMDEPLOY["RetinaNet"])
    canvas = canvas_of(path, preprocess="yolo", size=(64, 64))

    (tmp_path / "pipeline.json").unlink()

    assert dataclasses.asdict(canvas) == dataclasses.asdict(canvas_of(path, preprocess="yolo", size=(64, 64)))


@pytest.mark.parametrize("with_config", [with_paddle_config, with_mmdeploy_config])
def test_the_config_of_another_graph_in_the_folder_is_not_read(with_config, tmp_path):
    with_config(tmp_path, [STRETCH | {"size": [320, 320], "target_size": [320, 320]}])

    with pytest.raises(BoxsieveError, match="does not say how photos become its input"):
        canvas_of(write(tmp_path))


@pytest.mark.parametrize(
    ("transform", "cause"),
    [
        ({"type": "Resize"}, "'target_size' is missing"),
        (STRETCH | {"keep_ratio": "maybe"}, "'maybe' is neither true nor false"),
        (BY_IMAGENET | {"mean": [1, 2]}, "is not 3 numbers"),
        ("Resize", "each transform to have a type"),
    ],
)
def test_a_malformed_config_is_named(transform, cause, tmp_path):
    with pytest.raises(BoxsieveError, match=f"infer_cfg.yml: expected .*{cause}"):
        canvas_of(with_paddle_config(tmp_path, [transform]))
