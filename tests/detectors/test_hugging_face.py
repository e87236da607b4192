"""Hugging Face's detectors as ONNX files, with tiny seeded networks, against their own image processors."""

import json
import shutil
import warnings

import numpy as np
import onnx
import pytest
import torch
import transformers
from transformers.models.yolos.image_processing_yolos import get_size_with_aspect_ratio_yolos

from boxsieve.launcher.server import Server
from boxsieve.repository.revisions import read_recipes
from boxsieve.steps.canvas import Canvas
from tests.detectors.emulated_server import EmulatedServer
from tests.detectors.repositories import FOR_TENSORRT, export, parameters_of, run
from tests.detectors.samples import as_request, assert_same_detections, detections_of, encode, photo
from tests.detectors.test_real_plans import check_plan
from tests.serving.live import Client

PHOTOS = [photo("coffee"), photo("astronaut", 200, 330), photo("rocket", 400, 130)]
LABELS = {"id2label": dict(enumerate(["ant", "bee", "cow", "dog", "elk"]))}
EDGES = {"shortest_edge": 96, "longest_edge": 160}
LAYERS = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "d_model": 32}
LAYERS |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "num_queries": 12}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 8, 16, 16], "depths": [1] * 4, "layer_type": "basic"}
THRESHOLD = 0.2
IMAGENET = ("--preprocess", "imagenet")


def detr():
    backbone = transformers.ResNetConfig(**RESNET, out_features=["stage4"])
    config = transformers.DetrConfig(backbone_config=backbone, init_std=0.3, **LAYERS, **LABELS)
    return transformers.DetrForObjectDetection(config), transformers.DetrImageProcessorPil(size=EDGES)


def yolos():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.YolosConfig(
        image_size=[96, 160], num_detection_tokens=12, initializer_range=0.3, **sizes, **LABELS
    )
    model = transformers.YolosForObjectDetection(config)
    for embedding in (model.vit.embeddings.detection_tokens, model.vit.embeddings.position_embeddings):
        torch.nn.init.normal_(embedding)
    return model, transformers.YolosImageProcessorPil(size=EDGES)


def rt_detr():
    backbone = transformers.RTDetrResNetConfig(**RESNET, out_indices=[2, 3, 4])
    sizes = {"encoder_in_channels": [8, 16, 16], "encoder_hidden_dim": 32, "decoder_in_channels": [32] * 3}
    config = transformers.RTDetrConfig(backbone_config=backbone, initializer_range=0.1, **sizes, **LAYERS, **LABELS)
    processor = transformers.RTDetrImageProcessorPil(size={"height": 96, "width": 128})
    return transformers.RTDetrForObjectDetection(config), processor


class Outputs(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        result = self.model(*inputs)
        return result.logits, result.pred_boxes


def save_as_optimum(model, processor, folder, mask=False, free_size=True):
    """With all axes named, and the two configs beside it."""
    axes = {0: "batch_size", 1: "num_channels"} | ({2: "height", 3: "width"} if free_size else {})
    inputs, free = {"pixel_values": torch.zeros(2, 3, 96, 128)}, {"pixel_values": axes}
    if mask:
        inputs["pixel_mask"] = torch.ones(2, 64, 64, dtype=torch.int64)
        free["pixel_mask"] = {0: "batch_size"} | ({1: "height", 2: "width"} if mask == "free" else {})
    model.config.save_pretrained(folder)
    processor.save_pretrained(folder)
    names = {"input_names": [*inputs], "output_names": ["logits", "pred_boxes"], "dynamic_axes": free}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(Outputs(model).eval(), (*inputs.values(),), folder / "model.onnx", dynamo=False, **names)
    return folder / "model.onnx"


@pytest.fixture(scope="module")
def detectors(tmp_path_factory):
    found = {}
    for make in (detr, yolos, rt_detr):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            model, processor = make()
        model.eval().requires_grad_(False).set_attn_implementation("eager")
        folder = tmp_path_factory.mktemp(make.__name__)
        found[make.__name__] = (
            model,
            processor,
            save_as_optimum(model, processor, folder, make is detr, make is not rt_detr),
        )
    return found


def own_detections(model, processor, image, threshold=THRESHOLD, **settings):
    outputs = model(pixel_values=processor(images=image, return_tensors="pt", **settings)["pixel_values"])
    (found,) = processor.post_process_object_detection(outputs, threshold, [image.size[::-1]])
    return found["boxes"].numpy(), found["scores"], found["labels"]


def ask(server, name, image, threshold=THRESHOLD):
    return detections_of(server.ask(name, as_request(encode(image)), {"score_threshold": threshold}))


def test_through_triton_each_gives_its_processors_result(detectors, tmp_path):
    for name, (_, _, path) in detectors.items():
        export(path, tmp_path / "models", "--name", name, *([] if name == "detr" else ["--fuse"]))

    with Server([tmp_path / "models"], models=list(detectors)) as server, Client(server.grpc_url) as client:
        for name, (model, processor, _) in detectors.items():
            for image in PHOTOS:
                assert_same_detections(ask(client, name, image), own_detections(model, processor, image), 0.05)


@pytest.mark.parametrize("name", ["detr", "yolos", "rt_detr"])
def test_each_builds_as_a_plan_and_takes_photos_of_any_shape_on_a_gpu(name, detectors, gpu, tmp_path):
    model, processor, path = detectors[name]
    out = export(path, tmp_path / "models", "--target", "tensorrt", *(["--fuse"] if name == "detr" else []))
    server = EmulatedServer(out)

    check_plan(out, *read_recipes(out))
    for image in PHOTOS:
        assert_same_detections(ask(server, "model", image), own_detections(model, processor, image), 0.05)
    assert json.loads(parameters_of(server.configs["model"])["class_names"]) == [*LABELS["id2label"].values()]


def test_the_default_threshold_is_the_processors(detectors, tmp_path):
    model, processor, path = detectors["detr"]
    server = EmulatedServer(export(path, tmp_path / "models"))

    found = detections_of(server.ask("model", as_request(encode(PHOTOS[0]))))

    assert_same_detections(found, own_detections(model, processor, PHOTOS[0], 0.5), 0.05)


def test_at_one_size_detr_gets_a_padded_photo_and_its_mask(detectors, gpu, tmp_path):
    model, processor, _ = detectors["detr"]
    path = save_as_optimum(model, processor, tmp_path, mask="free")
    padded = processor(images=PHOTOS[1], pad_size={"height": 160, "width": 160}, return_tensors="pt")
    (own,) = processor.post_process_object_detection(model(**padded), THRESHOLD, [PHOTOS[1].size[::-1]])

    server = EmulatedServer(export(path, tmp_path / "models", "--size", 160, *FOR_TENSORRT))

    expected = own["boxes"].numpy(), own["scores"], own["labels"]
    assert_same_detections(ask(server, "model", PHOTOS[1]), expected, 0.05)
    assert server.configs["model"].max_batch_size == 8


def test_yolos_sizes_are_its_processors():
    canvas = Canvas(1333, 1333, "fit", short_edge=800, long_edge=1333, rounding="yolos")
    for width, height in [(800, 900), (1333, 800), *np.random.default_rng(0).integers(100, 3000, (2000, 2)).tolist()]:
        assert canvas.place(width, height)[:1:-1] == get_size_with_aspect_ratio_yolos((height, width), 800, 1333)


@pytest.mark.parametrize(("name", "family"), [("detr", "DETR"), ("yolos", "YOLOS"), ("rt_detr", "RT-DETR")])
def test_without_configs_the_layers_names_tell_the_family(name, family, detectors, tmp_path, capsys):
    export(shutil.copy(detectors[name][2], tmp_path), tmp_path / "models", "--size", "96x128", *IMAGENET)

    assert f"By its layers' names it is Hugging Face's {family}\n" in capsys.readouterr().err


def test_d_fine_is_read_as_rt_detr_whose_processor_it_shares(detectors, tmp_path):
    model, processor, path = detectors["rt_detr"]
    config = shutil.copytree(path.parent, tmp_path / "hub") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": "d_fine"}))

    server = EmulatedServer(export(config.with_name("model.onnx"), tmp_path / "models"))

    assert_same_detections(ask(server, "model", PHOTOS[0]), own_detections(model, processor, PHOTOS[0]), 0.05)


def test_without_its_processors_file_the_preprocessing_is_asked_for(detectors, tmp_path, capsys):
    hub = shutil.copytree(detectors["rt_detr"][2].parent, tmp_path / "hub")
    (hub / "preprocessor_config.json").unlink()

    assert run("export", hub / "model.onnx", "--out", tmp_path / "models") == 1
    assert "--preprocess imagenet" in capsys.readouterr().err


def test_without_evidence_a_flag_must_tell_softmax_from_sigmoid(detectors, tmp_path, capsys):
    model, processor, path = detectors["yolos"]
    renamed = path.read_bytes().replace(b"class_labels_classifier", b"x" * 23)
    onnx.save(onnx.load_from_string(renamed), path := tmp_path / "model.onnx")

    assert run("export", path, "--out", tmp_path / "models", "--size", "96x128") == 1
    assert "no config.json lies beside it. Say how its logits become scores" in capsys.readouterr().err

    server = EmulatedServer(
        export(path, tmp_path / "models", "--size", "96x128", "--score-format", "softmax", *IMAGENET)
    )
    expected = own_detections(model, processor, PHOTOS[0], size={"height": 96, "width": 128})
    assert_same_detections(ask(server, "model", PHOTOS[0]), expected, 0.05)


@pytest.mark.parametrize(
    ("file", "changes", "flags", "cause"),
    [
        ("config", {}, ["--score-format", "logits"], "it is DETR and needs --score-format softmax"),
        ("config", {"model_type": "conditional_detr"}, [], "its model_type 'conditional_detr' is not known"),
        ("config", {"model_type": "rt_detr"}, [], "its logits have 6 classes, but the config.json beside it names 5"),
        ("preprocessor_config", {"resample": 3}, [], "resample 3 in its preprocessor_config.json is not supported"),
        ("preprocessor_config", {"size": {"max_height": 96, "max_width": 96}}, [], "choose with --resize and --size"),
        ("config", {}, ["--max-batch-size", 4], "each photo has its own size"),
    ],
)
def test_what_contradicts_the_configs_is_refused(file, changes, flags, cause, detectors, tmp_path, capsys):
    hub = shutil.copytree(detectors["detr"][2].parent, tmp_path / "hub")
    (hub / "onnx").mkdir()
    config = hub / f"{file}.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))

    assert (
        run("export", (hub / "model.onnx").rename(hub / "onnx" / "model.onnx"), "--out", tmp_path / "out", *flags) == 1
    )
    assert cause in capsys.readouterr().err
