import json

import pytest

from boxsieve.core.errors import BoxsieveError
from boxsieve.evaluation import read_labels
from tests.evaluation.data_sets import write_coco, write_files


def document_of(*file_names, **annotation):
    return {
        "images": [{"id": id, "file_name": name} for id, name in enumerate(file_names)],
        "annotations": [
            {"image_id": id, "category_id": 1, "bbox": [1, 2, 30, 40]} | annotation for id in range(len(file_names))
        ],
        "categories": [{"id": 1, "name": "Käfer"}],
    }


@pytest.mark.parametrize("name", ["instances.json", "instances.JSON", "instances.json.txt"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_the_same(name, encoding, tmp_path):
    (tmp_path / name).write_text(
        json.dumps(document_of("ä.jpg"), ensure_ascii=False, indent=1), encoding, newline="\r\n"
    )

    labels = read_labels(tmp_path / name, write_files(tmp_path, {"ä.jpg": ""}))

    (photo,) = labels.photos
    assert (labels.categories, photo.path.name, photo.annotations[0].box) == ([(1, "Käfer")], "ä.jpg", [1, 2, 30, 40])


@pytest.mark.parametrize(
    ("names", "files", "expected"),
    [
        (["a/1.jpg", "b\\1.jpg", "./2"], ["a/1.jpg", "b/1.jpg", "2"], ["a/1.jpg", "b/1.jpg", "2"]),
        (["C:\\set\\1.jpg", "/home/x/2.jpg", "../x/3.jpg"], ["1.jpg", "2.jpg", "3.jpg"], ["1.jpg", "2.jpg", "3.jpg"]),
        (["1.jpg", "Ä.JPG"], ["a/1.jpg", "a\N{COMBINING DIAERESIS}.jpg"], ["a/1.jpg", "a\N{COMBINING DIAERESIS}.jpg"]),
        (["train/1.jpg", "val/1.jpg"], ["1.jpg"], [None, "1.jpg"]),  # the folder is called val
        (["1.jpg", "a/1.jpg"], ["1.jpg"], ["1.jpg", None]),
        (["a/1.jpg", "2.jpg"], ["b/1.jpg", "2.jpg"], [None, "2.jpg"]),
        (["a/1.jpg", "b/1.jpg", "2.jpg"], ["1.jpg", "2.jpg"], [None, None, "2.jpg"]),
        (["1.jpg", "2.jpg", "", "x" * 300], ["a/1.jpg", "b/1.jpg", "2.jpg"], [None, "2.jpg", None, None]),
    ],
)
def test_a_name_finds_its_photo_and_never_another(names, files, expected, tmp_path):
    folder = write_files(tmp_path / "val", dict.fromkeys(files, ""))
    write_files(tmp_path, {"labels.json": json.dumps(document_of(*names))})

    labels = read_labels(tmp_path / "labels.json", folder)

    assert {each.id: each.path for each in labels.photos} == {id: folder / x for id, x in enumerate(expected) if x}
    assert labels.missing_photos == [name for name, file in zip(names, expected, strict=True) if file is None]
    assert labels.unlabelled_photos == [folder / file for file in files if file not in expected]


def test_annotations_of_unlisted_photos_and_photos_listed_twice_are_named(tmp_path):
    document = document_of("a.jpg", "a.jpg", "b.jpg")
    document["images"].pop()

    strays, twice = read_labels(write_coco(tmp_path, document), tmp_path).notes

    assert strays.endswith("does not list are left out: 2")
    assert twice.endswith(f"scored for each: {tmp_path / 'a.jpg'}")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("{", "not JSON"),
        ([{"image_id": 1, "score": 1}], "expected COCO's labels"),
        ({"images": [], "categories": []}, "expected COCO's labels"),
        (document_of("a.jpg", bbox=[1, 2, "wide", 4]), r"annotations\[0\].bbox\[2\]: .*got 'wide'"),
        (document_of("a.jpg", bbox=[1, 2, float("nan"), 4]), r"bbox\[2\]: input should be a finite number"),
        (document_of("a.jpg", bbox=[1, 2, -3, 4]), r"annotations\[0\]: expected a bbox of x, y, width and height"),
        (document_of("a.jpg", bbox=None), "expected a bbox"),
        (document_of("a.jpg", bbox=[0.1, 0.1, 0.5, 0.5]), "expected boxes in pixels"),
        (document_of("a.jpg", category_id=0), "no category has the id 0"),
        (document_of("a.jpg", image_id=None), r"annotations\[0\].image_id: "),
        (document_of("a.jpg", keypoints=[1, 2]), "visibility for each keypoint, got 2 numbers"),
        (document_of("a.jpg", iscrowd=1), "labels no object"),
        (document_of("b.jpg"), "none of the photos of .*: b.jpg"),
        (document_of("a.jpg") | {"images": [{"id": 0}]}, r"images\[0\].file_name: field required"),
        (document_of("a.jpg") | {"images": [{"id": x, "file_name": "a"} for x in (0, "0")]}, "both have the id '0'"),
    ],
)
def test_wrong_labels_are_refused_with_the_place(content, cause, tmp_path):
    write_files(tmp_path, {"a.jpg": "", "labels.json": content if isinstance(content, str) else json.dumps(content)})

    with pytest.raises(BoxsieveError, match=cause) as refusal:
        read_labels(tmp_path / "labels.json", tmp_path)

    assert "labels.json" in str(refusal.value)
