"""Seeded labels and detections, their files, and pycocotools run on those files."""

import contextlib
import io
import json

import numpy as np
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from boxsieve.cli.main import main
from boxsieve.client import Detections
from boxsieve.evaluation import Tally, read_labels

WIDTH, HEIGHT = 320, 240
NAMES = ("ant", "honey bee", "cow")  # the model's
CATEGORIES = [{"id": 7, "name": "cow"}, {"id": 2, "name": "ant"}, {"id": 40, "name": "honey bee"}]
CLASS_OF = {each["id"]: NAMES.index(each["name"]) for each in CATEGORIES}


def random_set(seed, photos=8, points=17, crowds=True):
    """Return COCO's labels, and by file name detections that are right, nearly right or wrong. Scores often tie."""
    random = np.random.default_rng(seed)
    images = [
        {"id": id, "file_name": f"{id}.jpg", "width": WIDTH, "height": HEIGHT}
        for id in random.permutation(100)[:photos].tolist()
    ]
    annotations, found = [], {}
    for number, image in enumerate(images):
        objects = [_random_object(random, points) for _ in range(random.integers(3, 8) if number else 0)]
        for category, polygon, keypoints in objects:
            mask, is_crowd = _mask(polygon), crowds and random.random() < 0.15
            visible = random.integers(0, 3, (points, 1)) * (random.random() > 0.1)
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image["id"],
                    "category_id": category,
                    "bbox": [*polygon.min(0).tolist(), *np.ptp(polygon, axis=0).tolist()],
                    "area": int(coco_masks.area(mask)),
                    "iscrowd": int(is_crowd),
                    "segmentation": plain_runs(mask) if is_crowd else [polygon.ravel().tolist()],
                    "keypoints": np.hstack([keypoints * (visible > 0), visible]).ravel().tolist(),
                    "num_keypoints": int((visible > 0).sum()),
                }
            )
        guesses = objects[1:] + objects[2:4] + [_random_object(random, points) for _ in range(3)]
        found[image["file_name"]] = _noisy_detections(random, guesses)
    return {"images": images, "annotations": annotations, "categories": [*CATEGORIES]}, found


def _random_object(random, points):
    size = random.choice([20, 70, 200]) * random.uniform(0.7, 1, 2)
    corner = random.uniform(0, np.subtract((WIDTH, HEIGHT), size))
    a, b, c, d = random.uniform(0.1, 0.9, 4)
    polygon = corner + size * np.array([(a, 0), (1, b), (c, 1), (0, d)])
    return CATEGORIES[random.integers(3)]["id"], polygon, corner + size * random.random((points, 2))


def _noisy_detections(random, objects):
    def noisy(points):
        return np.float32(points + random.normal(0, 0.04, points.shape) * np.ptp(points, axis=0))

    categories, polygons, keypoints = zip(*objects, strict=True)
    polygons = np.stack([noisy(each) for each in polygons])
    return detections(
        np.hstack([polygons.min(1), polygons.max(1)]),
        [CLASS_OF[each] for each in categories],
        np.sort(random.random(len(objects)).round(1))[::-1],
        keypoints=np.pad([noisy(each) for each in keypoints], ((0, 0), (0, 0), (0, 1)), constant_values=1),
        corners=polygons,
        run_lengths=[_mask(each)["counts"] for each in polygons],
    )


def detections(boxes, class_ids, scores=None, size=(WIDTH, HEIGHT), **further):
    scores = np.float32(np.linspace(0.9, 0.5, len(class_ids)) if scores is None else scores)
    boxes, labels = np.float32(boxes).reshape(-1, 4), list(map(str, class_ids))
    return Detections(*size, boxes, scores, np.int32(class_ids), labels, **further)


def _mask(polygon):
    return coco_masks.frPyObjects([polygon.ravel().tolist()], HEIGHT, WIDTH)[0]


def plain_runs(mask):
    pixels = coco_masks.decode(mask).ravel("F")
    edges = np.flatnonzero(np.diff(pixels, prepend=0))
    return {"size": mask["size"], "counts": np.diff(edges, prepend=0, append=pixels.size).tolist()}


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, "utf-8")
    return folder


def write_coco(folder, document):
    """The photos are empty files, since only a server opens them."""
    photos = dict.fromkeys((image["file_name"] for image in document["images"]), "")
    return write_files(folder, photos | {"instances.json": json.dumps(document)}) / "instances.json"


def yolo_files(document, form="boxes"):
    """Return the text of each label file by its name, and the classes' names."""
    ids, files = [each["id"] for each in document["categories"]], {}
    for image in document["images"]:
        size, rows = np.array([image["width"], image["height"]]), []
        for each in (each for each in document["annotations"] if each["image_id"] == image["id"]):
            corner, sides = np.reshape(each["bbox"], (2, 2)) / size
            numbers = [*(corner + sides / 2), *sides]
            if form == "polygons":
                numbers = (np.reshape(each["segmentation"], (-1, 2)) / size).ravel()
            if form == "keypoints":
                numbers += (np.reshape(each["keypoints"], (-1, 3)) / (*size, 1)).ravel().tolist()
            rows.append(" ".join(map(str, [ids.index(each["category_id"]), *numbers])) + "\n")
        if rows:
            files[image["file_name"].replace(".jpg", ".txt")] = "".join(rows)
    return files, [each["name"] for each in document["categories"]]


def tally_of(labels, found, names=NAMES, folder=None, **settings):
    labels = read_labels(labels, folder or labels.parent)
    tally = Tally(labels, names, **settings)
    for photo in labels.photos:
        tally.add(photo, found[photo.path.name])
    return tally


def evaluate(server, folder, labels, *flags, status=0):
    """Run `boxsieve eval --json`."""
    words = ["eval", folder, "--labels", labels, "--url", server.grpc_url, "--json", *flags]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(list(map(str, words))) == status
    return json.loads(printed.getvalue())


def by_pycocotools(labels, results, overlap="bbox", **params):
    truth = COCO(labels)
    evaluation = COCOeval(truth, truth.loadRes(str(results)), overlap)
    vars(evaluation.params).update(params)
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return [None if value < 0 else value for value in evaluation.stats]


def figures_of(section):
    return [value for key, value in section.items() if key[:2] in ("AP", "AR")]
