"""Small exported detectors, seeded requests for them, and the answers that each gets alone, in this process."""

import numpy as np
from PIL import Image

from boxsieve.launcher.repositories import read_config
from boxsieve.steps import step
from boxsieve.steps.model import Model
from boxsieve.steps.model_config import ModelConfig, TensorConfig
from boxsieve.steps.totals import Totals
from tests.detectors.repositories import export
from tests.detectors.samples import as_request, encode, photo
from tests.detectors.test_raw_heads import SEGMENTER
from tests.detectors.tiny_detectors import HEIGHT, WIDTH, TinyHead, save, yolo_columns
from tests.serving.traffic import Request

# Each served model, and the fused one that gives its expected answers.
PHOTO_MODELS = {
    "boxes": "fused_boxes",
    "fused_boxes": "fused_boxes",
    "fused_boxes_tensor": "fused_boxes_tensor",
    "fused_masks": "fused_masks",
    "fused_poses": "fused_poses",
}
KINDS = [
    *((name, "RGB") for name in ("JPEG", "JPEG", "JPEG", "PNG", "WEBP", "TIFF", "BMP")),
    *[("JPEG", "L"), ("JPEG", "CMYK"), ("PNG", "RGBA"), ("GIF", "P")],
]
ORIENTATION = 0x0112


class PhotoTraffic:
    def __init__(self, folder):
        names = {"names": {0: "ant", 1: "bee", 2: "cow"}}
        boxes = save(TinyHead(yolo_columns), folder / "boxes.onnx", metadata=names)
        masks = save(SEGMENTER, folder / "masks.onnx", ["output0", "protos"], metadata=names | {"task": "segment"})
        pose = names | {"task": "pose", "kpt_shape": [2, 3]}
        poses = save(TinyHead(yolo_columns, extras=6), folder / "poses.onnx", metadata=pose)
        self.repositories = [export(boxes, folder / "boxes", "--max-detections", 20)]
        for file in (boxes, masks, poses):
            name = f"fused_{file.stem}"
            self.repositories.append(export(file, folder / name, "--name", name, "--max-detections", 20, "--fuse"))
        self._alone = {name: in_process(*folder.glob(f"*/{name}")) for name in set(PHOTO_MODELS.values())}
        self._scenes = [photo(name) for name in ("astronaut", "coffee", "chelsea")]
        self._too_large = encode(Image.new("1", (11_000, 11_000)))

    def random_request(self, model, rng):
        names = [name for name in ("score_threshold", "iou_threshold") if rng.random() < 0.5]
        parameters, images = {name: float(rng.uniform(0.1, 0.7)) for name in names}, rng.integers(1, 4)
        if model.endswith("_tensor"):
            return Request(model, {"pixels": rng.random((images, 3, HEIGHT, WIDTH), np.float32)}, parameters)
        return Request(model, as_request(*(self._random_photo(rng) for _ in range(images))), parameters)

    def malformed_request(self, model, rng):
        """Return a request that must be refused, and the words of which its error must hold one."""
        request = self.random_request(model, rng)
        if rng.random() < 0.25:
            return request._replace(parameters={"iou_threshold": 50}), ["iou_threshold"]
        if model.endswith("_tensor"):
            return request._replace(tensors={"pixels": request.tensors["pixels"][:, :2].copy()}), ["pixels"]
        whole = encode(self._scenes[rng.integers(3)].reduce(4), str(rng.choice(["JPEG", "PNG", "WEBP", "BMP"])))
        files = [b"", b"text " + rng.bytes(999), whole[:20], whole[: len(whole) // 2], self._too_large]
        photos = request.tensors["image"]
        photos[row := rng.integers(len(photos)), 0] = files[rng.integers(len(files))]
        return request, ["image: " if len(photos) == 1 else f"image[{row}]: "]

    def expected_answer(self, request):
        (answer,) = self._alone[PHOTO_MODELS[request.model]].execute([step.Request(*request[1:])])
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _random_photo(self, rng):
        scene, (format, mode) = self._scenes[rng.integers(3)], KINDS[rng.integers(len(KINDS))]
        corner, exif = rng.integers(0, 100, 2), Image.Exif()
        exif[ORIENTATION] = int(rng.integers(1, 9))
        part = scene.crop((*corner, *(corner + rng.integers(1, 300, 2)))).convert(mode)
        return encode(part, format, **({"exif": exif} if format == "JPEG" else {}))


def in_process(folder):
    config = read_config(folder)
    type_name = config.DESCRIPTOR.file.enum_types_by_name["DataType"].values_by_number
    inputs, outputs = (
        {each.name: TensorConfig(type_name[each.data_type].name, tuple(each.dims)) for each in side}
        for side in (config.input, config.output)
    )
    parameters = {name: value.string_value for name, value in config.parameters.items()}
    fields = ModelConfig(config.name, parameters, inputs, outputs, folder, max_batch_size=config.max_batch_size)
    return Model(fields, Totals(), print)
