"""The figures against pycocotools on its own, and what the report says about them."""

import json
from dataclasses import replace

import numpy as np
import pytest
from pycocotools import mask as coco_masks

from boxsieve.core.errors import BoxsieveError
from tests.evaluation.data_sets import (
    HEIGHT,
    NAMES,
    WIDTH,
    by_pycocotools,
    detections,
    figures_of,
    random_set,
    tally_of,
    write_coco,
    write_files,
    yolo_files,
)

SHAPES = ("masks", "keypoints", "corners")


def report_of(folder, document, found, **settings):
    return tally_of(write_coco(folder, document), found, **settings).report().as_json()


def all_figures(report, shapes=SHAPES):
    return [value for section in (report, *(report[shape] for shape in shapes)) for value in figures_of(section)]


def has_note(report, text):
    return any(text in note for note in report["notes"])


@pytest.mark.parametrize("seed", range(4))
def test_every_figure_is_that_of_pycocotools_on_the_saved_results(seed, tmp_path, capsys):
    document, found = random_set(seed)
    labels, saved = write_coco(tmp_path, document), tmp_path / "results.json"
    tally = tally_of(labels, found)

    report = tally.report().as_json()
    tally.save(saved)

    assert not capsys.readouterr().out
    assert len(json.loads(saved.read_text())) == sum(map(len, found.values()))
    for overlap, section in {"bbox": report, "segm": report["masks"], "keypoints": report["keypoints"]}.items():
        assert 0.1 < section["AP"] < 0.9
        assert figures_of(section) == pytest.approx(by_pycocotools(labels, saved, overlap), abs=1e-12)
        for each in section["classes"]:
            assert figures_of(each) == pytest.approx(by_pycocotools(labels, saved, overlap, catIds=[each["id"]]))


@pytest.mark.parametrize(
    ("form", "shapes", "keys"),
    [
        ("boxes", [], []),
        ("polygons", ["masks", "corners"], ["segmentation"]),
        ("keypoints", ["keypoints"], ["keypoints"]),
    ],
)
def test_yolos_form_of_the_labels_gives_the_same_figures(form, shapes, keys, tmp_path):
    document, found = random_set(5, crowds=False)
    files, names = yolo_files(document, form)
    settings = f"names: {names}\n" + ("kpt_shape: [17, 3]" if form == "keypoints" else "")
    write_files(tmp_path / "yolo/labels", files)
    write_files(tmp_path / "yolo", {"data.yaml": settings} | {f"images/{name}": "" for name in found})
    kept = ["image_id", "category_id", "bbox", *keys]
    document["annotations"] = [{key: each[key] for key in kept} for each in document["annotations"]]

    report = tally_of(tmp_path / "yolo/data.yaml", found).report().as_json()

    assert report.keys() & SHAPES == set(shapes)
    assert all_figures(report, shapes) == pytest.approx(all_figures(report_of(tmp_path, document, found), shapes))


def _compressed(each):
    outline = coco_masks.frPyObjects(each["segmentation"], HEIGHT, WIDTH)
    mask = outline if each["iscrowd"] else coco_masks.merge(outline)
    return each | {"segmentation": mask | {"counts": mask["counts"].decode()}}


def _without(key):
    return lambda each: {name: value for name, value in each.items() if name != key}


def _with_polygons(change):
    return lambda each: each if each["iscrowd"] else each | {"segmentation": change(each["segmentation"][0])}


SAME_OBJECTS = {
    "ids from 0": lambda each: each | {"id": each["id"] - 1},
    "one id for all": lambda each: each | {"id": 0},
    "no id": _without("id"),
    "no area": _without("area"),
    "an area of 0": lambda each: each | {"area": 0},
    "no num_keypoints": _without("num_keypoints"),
    "iscrowd only where true": lambda each: each | {"iscrowd": True} if each["iscrowd"] else _without("iscrowd")(each),
    "no box": lambda each: each if each["iscrowd"] else each | {"bbox": []},
    "numbers as text": lambda each: each | json.loads(json.dumps(_without("segmentation")(each)), parse_int=str),
    "ids with a point": lambda each: each | {"image_id": float(each["image_id"])},
    "compressed run lengths": _compressed,
    "a flat polygon": _with_polygons(lambda polygon: polygon),
    "a stray line first": _with_polygons(lambda polygon: [[1, 1, 90, 90], polygon]),
}


@pytest.mark.parametrize("change", SAME_OBJECTS.values(), ids=SAME_OBJECTS)
def test_other_tools_spellings_give_the_same_figures(change, tmp_path):
    document, found = random_set(6, photos=5)
    expected = all_figures(report_of(tmp_path, document, found), SHAPES[:2])

    report = report_of(tmp_path, document | {"annotations": list(map(change, document["annotations"]))}, found)

    assert all_figures(report, SHAPES[:2]) == expected


def test_saved_results_keep_ids_that_are_text(tmp_path):
    document, found = random_set(7)
    for row in (*document["images"], *document["annotations"]):
        key = "id" if "file_name" in row else "image_id"
        row[key] = f"photo {row[key]}"
    labels = write_coco(tmp_path, document)
    tally = tally_of(labels, found)

    tally.save(tmp_path / "results.json")

    assert figures_of(tally.report().as_json()) == pytest.approx(by_pycocotools(labels, tmp_path / "results.json"))


def test_a_model_that_finds_nothing_scores_0(tmp_path):
    document, found = random_set(0)
    tally = tally_of(write_coco(tmp_path, document), {name: each[:0] for name, each in found.items()})

    tally.save(tmp_path / "results.json")

    assert set(all_figures(tally.report().as_json())) == {0}
    assert json.loads((tmp_path / "results.json").read_text()) == []


def test_unmatched_classes_are_named_and_those_of_the_labels_count_0(tmp_path):
    document, found = random_set(1)
    whole = {each["name"]: each["AP"] for each in report_of(tmp_path, document, found)["classes"]}
    tally = tally_of(write_coco(tmp_path, document), found, names=["ant", "wasp"])

    report = tally.report()
    tally.save(tmp_path / "results.json")

    assert report.as_json()["unmatched_classes"] == {"labels": ["cow", "honey bee"], "model": ["wasp", "2"]}
    assert report.as_json()["AP"] == pytest.approx(whole["ant"] / 3)
    assert report.as_json()["AP"] == pytest.approx(
        by_pycocotools(tmp_path / "instances.json", tmp_path / "results.json")[0]
    )
    warnings = "\n".join(report.warnings())
    assert f"over the other 1, AP is {whole['ant']:.3f}" in warnings
    assert "cow, honey bee" in warnings
    assert "wasp, 2" in warnings


@pytest.mark.parametrize(("size", "cause"), [((HEIGHT, WIDTH), "EXIF rotation"), ((160, 120), "resized copy")])
def test_photos_that_fail_or_have_another_size_are_named_and_left_out(size, cause, tmp_path):
    document, found = random_set(2)
    _, other, broken, *_ = found
    rest = document | {"images": [each for each in document["images"] if each["file_name"] not in (other, broken)]}
    expected = report_of(tmp_path / "rest", rest, found)
    found |= {other: replace(found[other], width=size[0], height=size[1]), broken: ValueError("damaged")}

    report = tally_of(write_coco(tmp_path / "all", document), found).report()

    first, second = report.as_json()["failed_photos"]
    assert (first["image"], second) == (
        str(tmp_path / "all" / other),
        {"image": str(tmp_path / "all" / broken), "error": "damaged"},
    )
    assert f"is {size[0]} x {size[1]}, but its labels are for {WIDTH} x {HEIGHT}" in first["error"]
    assert cause in first["error"]
    assert (report.photos, report.is_complete, all_figures(report.as_json())) == (6, False, all_figures(expected))


def test_nothing_is_reported_if_every_photo_failed(tmp_path):
    document, found = random_set(2)

    with pytest.raises(BoxsieveError, match="8 photos failed"):
        report_of(tmp_path, document, dict.fromkeys(found, OSError("gone")))


@pytest.mark.parametrize("given", [None, [0.02, 0.05, 0.1]])
def test_other_keypoints_than_cocos_take_sigmas(given, tmp_path):
    document, found = random_set(3, points=3)
    labels, saved = write_coco(tmp_path, document), tmp_path / "results.json"
    tally = tally_of(labels, found, keypoint_sigmas=given)

    report = tally.report().as_json()
    tally.save(saved)

    expected = by_pycocotools(labels, saved, "keypoints", kpt_oks_sigmas=np.array(given or [1 / 3] * 3))
    assert figures_of(report["keypoints"]) == pytest.approx(expected)
    assert has_note(report, "a sigma of 1/3") == (given is None)
    with pytest.raises(BoxsieveError, match="each of the labels' 3 keypoints, got 2"):
        tally_of(labels, found, keypoint_sigmas=[0.1, 0.1])


def test_what_only_one_side_has_is_named_and_not_scored(tmp_path):
    (document, _), (_, found) = random_set(3, points=3), random_set(3)
    document["annotations"] = [each | {"segmentation": []} for each in document["annotations"]]

    report = report_of(tmp_path, document, found)
    only_boxes = report_of(tmp_path, document, dict.fromkeys(found, detections([], [])))

    assert not report.keys() & SHAPES
    assert has_note(report, "Masks are not scored")
    assert has_note(report, "Keypoints are not scored: the model has 17, and the labels 3")
    assert only_boxes["notes"] == []


def one_photo(*annotations):
    return {
        "images": [{"id": 0, "file_name": "a.jpg"}],
        "annotations": [{"image_id": 0, "category_id": 0, **each} for each in annotations],
        "categories": [{"id": 0, "name": NAMES[0]}],
    }


@pytest.mark.parametrize(
    "outline",
    [
        None,
        [[]],
        [[100, 100, 150, 150]],
        [[100, 100, 150, 150, 100]],
        [[0, 0, 1e9, 0, 0, 1e9]],
        [[0, 0, float("nan"), 0, 0, 9]],
        {"size": [10, 10], "counts": [50, 50]},
        {"size": [HEIGHT, WIDTH], "counts": [5, 10**30]},
        {"size": [HEIGHT, WIDTH], "counts": "ooo"},
        {"size": [HEIGHT, WIDTH], "counts": ""},
        {"counts": None},
        "mask.png",
    ],
)
def test_an_object_without_a_readable_mask_is_neither_missed_nor_a_false_alarm(outline, tmp_path):
    boxes = np.array([[100.0, 100, 50, 50], [10, 10, 40, 40]])
    document = one_photo(
        {"bbox": [100, 100, 50, 50], "segmentation": outline},
        {"bbox": [10, 10, 40, 40], "segmentation": [[10, 10, 50, 10, 50, 50, 10, 50]]},
    )
    masks = [each["counts"] for each in coco_masks.frPyObjects(boxes, HEIGHT, WIDTH)]
    found = detections([[100, 100, 150, 150], [10, 10, 50, 50]], [0, 0], run_lengths=masks)

    report = report_of(tmp_path, document, {"a.jpg": found})

    assert (report["AP"], report["masks"]["AP"]) == pytest.approx((1, 1))
    assert (report["classes"][0]["objects"], report["masks"]["classes"][0]["objects"]) == (2, 1)
    assert has_note(report, "Masks leave out 1 object")


def test_oriented_boxes_are_compared_as_such(tmp_path):
    rising, falling = [20, 0, 200, 180, 180, 200, 0, 20], [180, 0, 200, 20, 20, 200, 0, 180]
    document = one_photo({"segmentation": [rising + rising[:2]]})

    right, wrong = (
        report_of(tmp_path, document, {"a.jpg": detections([0, 0, 200, 200], [0], corners=np.reshape(x, (1, 4, 2)))})
        for x in (rising, falling)
    )

    assert (right["AP"], right["corners"]["AP"], wrong["AP"], wrong["corners"]["AP"]) == pytest.approx((1, 1, 1, 0))


def test_limits_that_bound_the_figures_are_named(tmp_path):
    boxes = [[2 * x, 0, 2 * x + 2, 9] for x in range(120)]
    document = one_photo(*({"bbox": [x, 0, 2, 9]} for x, *_ in boxes))

    capped, free = (
        report_of(tmp_path, document, {"a.jpg": detections(boxes[:count], [0] * count)}, max_detections=30)
        for count in (30, 29)
    )

    assert has_note(capped, "1 photo reached the limit of 30 detections, which cut them off at scores of up to 0.500")
    assert not has_note(free, "reached the limit")
    assert has_note(free, "COCO counts 100 detections of a class in a photo")


def test_the_table_has_a_row_for_each_class_with_objects(tmp_path):
    document = one_photo({"bbox": [0, 0, 10, 10]}, {"bbox": [50, 50, 40, 40], "category_id": 1})
    document["categories"] += [{"id": 1, "name": "蜜蜂蜜蜂"}, {"id": 2, "name": "cow"}]
    found = {"a.jpg": detections([[0, 0, 10, 10], [50, 50, 90, 75]], [0, 1])}

    text = tally_of(write_coco(tmp_path, document), found, names=["ant", "蜜蜂蜜蜂", "cow"]).report().as_text()

    assert text.splitlines() == [
        "Boxes in 1 photo",
        "class     objects       AP     AP50     AP75    AR100",
        "ant             1    1.000    1.000    1.000    1.000",
        "蜜蜂蜜蜂        1    0.300    1.000    0.000    0.300",
        "all             2    0.650    1.000    0.500    0.650",
        "APs 1.000  APm 0.300  APl -  AR1 0.650  AR10 0.650  ARs 1.000  ARm 0.300  ARl -",
    ]
