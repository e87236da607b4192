"""RF-DETR's own exports with seeded weights, against its `predict`."""

import json
import warnings

import onnx
import pytest
import torch
from pycocotools import mask as coco

from boxsieve.launcher.server import Server
from tests.detectors.emulated_server import EmulatedServer
from tests.detectors.repositories import FOR_TENSORRT, export, parameters_of, read_configs, run
from tests.detectors.samples import as_request, assert_same_detections, detections_of, encode, photo
from tests.serving.live import Client

SIDE = 96
# Its `predict` scales floats, and the server bytes. Seeded weights magnify that, so blocks keep the two alike.
PHOTOS = [
    photo(name, SIDE, SIDE).resize((x * SIDE, y * SIDE), 0) for name, x, y in [("coffee", 3, 2), ("rocket", 1, 4)]
]
SMALL = {"resolution": SIDE, "num_queries": 20, "num_select": 30, "dec_layers": 1, "num_classes": 3, "group_detr": 1}


@pytest.fixture(scope="module")
def detectors(tmp_path_factory):
    found = {}
    with warnings.catch_warnings(), torch.random.fork_rng():
        warnings.simplefilter("ignore")
        rfdetr = pytest.importorskip("rfdetr")
        for name, make, patch in [("boxes", rfdetr.RFDETRNano, 16), ("masks", rfdetr.RFDETRSegNano, 12)]:
            torch.manual_seed(0)
            layers = {"out_feature_indexes": [1, 2], "positional_encoding_size": SIDE // patch}
            model = make(pretrain_weights=None, device="cpu", **SMALL, **layers)
            _spread(model.model.model)
            path = model.export(tmp_path_factory.mktemp(name), verbose=False, dynamic_batch=name == "masks")
            found[name] = model, path
    return found


def _spread(network):
    """Fresh weights give every query the same box, and no score above 0.01."""
    torch.nn.init.normal_(network.class_embed.weight, std=0.1)
    torch.nn.init.constant_(network.class_embed.bias, -1)
    torch.nn.init.normal_(network.bbox_embed.layers[-1].weight, std=0.3)
    torch.nn.init.normal_(network.query_feat.weight)


def assert_as_predict(answer, model, image, threshold=0.5):
    own, found = model.predict(image, threshold), detections_of(answer)
    assert_same_detections(found, (own.xyxy, own.confidence, own.class_id), 0.05)
    if own.mask is not None:
        runs = [{"size": image.size[::-1], "counts": each} for each in answer["detection_masks"][0, : len(own)]]
        masks = coco.decode(runs).transpose(2, 0, 1)
        assert 0.05 < own.mask.mean() < 0.95
        assert (masks != own.mask).mean((1, 2)).max() < 1e-3


def test_through_triton_with_no_flags_each_answers_as_predict(detectors, tmp_path):
    for name, (_, path) in detectors.items():
        export(path, tmp_path / "models", "--name", name, *(["--fuse"] if name == "boxes" else []))

    with Server([tmp_path / "models"], models=list(detectors)) as server, Client(server.grpc_url) as client:
        for name, (model, _) in detectors.items():
            for image in PHOTOS:
                assert_as_predict(client.ask(name, as_request(encode(image))), model, image)
            all_selected = client.ask(name, as_request(encode(image)), {"score_threshold": 0})
            assert_as_predict(all_selected, model, image, 0)
            assert all_selected["num_detections"] == SMALL["num_select"]


def test_masks_fused_on_an_emulated_gpu_with_the_users_names(detectors, gpu, tmp_path):
    model, path = detectors["masks"]
    (tmp_path / "names.txt").write_text("ant\nbee\ncow\ndog\n")

    out = export(
        path, tmp_path / "out", "--name", "m", "--class-names", tmp_path / "names.txt", "--fuse", *FOR_TENSORRT
    )

    assert_as_predict(EmulatedServer(out).ask("m", as_request(encode(PHOTOS[0]))), model, PHOTOS[0])
    assert json.loads(parameters_of(read_configs(out)["m"])["class_names"]) == ["ant", "bee", "cow", "dog"]


def changed(path, folder, **changes):
    model = onnx.load(path)
    entry = next(each for each in model.metadata_props if each.key == "rfdetr_inference")
    entry.value = json.dumps(json.loads(entry.value) | changes)
    onnx.save(model, folder / "m.onnx")
    return folder / "m.onnx"


def test_labels_follow_their_ids_and_antialiasing_is_pillows_filter(detectors, tmp_path):
    path = changed(detectors["boxes"][1], tmp_path, class_id_to_name={1: "ant", 3: "cow"}, resize_antialias=True)

    configs = read_configs(export(path, tmp_path / "models"))

    assert json.loads(parameters_of(configs["m"])["class_names"]) == ["0", "ant", "2", "cow"]
    assert parameters_of(configs["m_preprocess"])["filter"] == "pillow"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"task": "keypoints"}, "has the task 'keypoints'"),
        ({"schema_version": 2}, "has the schema_version 2"),
        ({"outputs": {}}, "'pred_boxes' is missing"),
    ],
)
def test_metadata_that_is_not_understood_is_refused(changes, cause, detectors, tmp_path, capsys):
    assert run("export", changed(detectors["boxes"][1], tmp_path, **changes), "--out", tmp_path / "models") == 1
    assert cause in capsys.readouterr().err
