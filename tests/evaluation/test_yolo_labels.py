from pathlib import Path

import numpy as np
import pytest

from boxsieve.core.errors import BoxsieveError
from boxsieve.evaluation import read_labels
from tests.evaluation.data_sets import write_files

ROW, NAMES = "1 0.5 0.25 0.5 0.125\n", "names: [ant, bee]\n"


def splits(photos, labels):
    """Two splits whose photos have the same names. Only `val` has the second class."""
    return {
        f"{photos.format('val')}/a.jpg": "",
        f"{labels.format('val')}/a.txt": ROW,
        f"{photos.format('train')}/a.jpg": "",
        f"{labels.format('train')}/a.txt": "0 .5 .5 1 1",
    }


ULTRALYTICS = splits("images/{}", "labels/{}") | {"data.yaml": NAMES + "path: D:\\elsewhere\nval: images\\val"}
ROBOFLOW = splits("{}/images", "{}/labels") | {"data.yaml": NAMES + "val: ../val/images", "README.txt": "2 classes"}
LISTED = ULTRALYTICS | {"data.yaml": NAMES + "val: [val.txt]", "val.txt": "./images/val/a.jpg\n"}
LABELIMG = {"val/a.jpg": "", "val/a.txt": ROW, "val/classes.txt": "ant\nbee\n", "val/._a.jpg": ""}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(files, folder=".", labels="data.yaml"):
    write_files(Path(), files)
    return read_labels(Path(labels), Path(folder))


def annotations_of(text, settings=""):
    (photo,) = read({"a.jpg": "", "a.txt": text, "data.yaml": NAMES + settings}).photos
    return photo.annotations_at(200, 80)


@pytest.mark.parametrize(
    ("files", "folder", "labels"),
    [
        *((ULTRALYTICS, folder, "data.yaml") for folder in ("images/val", "images", ".")),
        *((ULTRALYTICS, folder, "labels/val") for folder in ("images/val", ".")),
        (ULTRALYTICS, "images/val", "labels"),
        (ULTRALYTICS, "images/val", "."),
        (ULTRALYTICS | {"cfg/set.yml": NAMES + "path: ..\nval: images/val"}, ".", "cfg/set.yml"),
        *((ROBOFLOW, folder, "data.yaml") for folder in ("val/images", "val", ".")),
        (ROBOFLOW, "val/images", "val/labels"),
        (LISTED, ".", "data.yaml"),
        (LISTED | {"val.txt": "C:\\set\\images\\val\\a.jpg"}, ".", "data.yaml"),
        (LABELIMG, "val", "val"),
        (LABELIMG, "val", "val/classes.txt"),
        ({"val/a.jpg": "", "txt/a.txt": ROW, "obj.names": "ant\nbee"}, "val", "txt"),
    ],
)
def test_every_layout_gives_the_validation_photo(files, folder, labels):
    found = read(files, folder, labels)

    (photo,) = found.photos
    (annotation,) = photo.annotations_at(200, 80)
    assert "val" in photo.path.parts
    assert (found.categories[annotation.category], annotation.box) == ((1, "bee"), [50, 15, 100, 10])
    assert not found.missing_photos


@pytest.mark.parametrize("files", [ULTRALYTICS, LISTED])
def test_another_split_is_scored_when_it_is_the_folder_and_else_named(files):
    (photo,) = read(files, "images/train").photos

    assert photo.annotations[0].category == 0
    assert read(files).unlabelled_photos == [Path("images/train/a.jpg")]


def test_training_photos_are_neither_missed_nor_scored_unnoticed():
    more = {"images/more/b.jpg": "", "labels/more/b.txt": ROW, "loose.jpg": ""}

    two = read(ULTRALYTICS | more | {"data.yaml": NAMES + "val: [images/val, images/more]"})
    every = read({"data.yaml": NAMES})

    assert (len(two.photos), two.missing_photos, two.notes) == (2, [], [])
    assert every.notes[-1] == "The figures include 1 photo from a folder called train"


def test_a_linked_folder_of_photos_keeps_its_labels():
    write_files(Path(), {"disk/a.jpg": "", "set/labels/val/a.txt": ROW, "set/images/train/a.jpg": ""})
    Path("set/images/val").symlink_to("../../disk")

    (photo,) = read({"set/data.yaml": NAMES + "val: images/val"}, "set", "set/data.yaml").photos

    assert (photo.path, len(photo.annotations)) == (Path("set/images/val/a.jpg"), 1)


def test_background_and_missing_photos_are_named():
    extra = {"images/val/empty.v1.png": "", "labels/val/empty.v1.txt": "", "images/val/sky.png": ""}

    labels = read(ULTRALYTICS | extra | {"labels/val/gone.txt": ROW}, "images/val")
    listed = read(LISTED | {"val.txt": "./images/val/a.jpg\n./images/val/lost.jpg"})

    assert {photo.id: len(photo.annotations) for photo in labels.photos} == {"a": 1, "empty.v1": 0, "sky": 0}
    assert labels.notes == ["1 photo without a label file, scored as empty: images/val/sky.png"]
    assert [Path(each).name for each in labels.missing_photos] == ["gone.txt"]
    assert listed.missing_photos == ["./images/val/lost.jpg"]


@pytest.mark.parametrize(
    ("names", "ids"), [(["007", "12"], [7, 12]), (["007", "7"], ["007", "7"]), (["a/1", "b/1"], ["a/1.jpg", "b/1.jpg"])]
)
def test_photos_get_distinct_ids(names, ids):
    files = {name + suffix: ROW for name in names for suffix in (".jpg", ".txt")}

    assert [photo.id for photo in read(files | {"data.yaml": NAMES}).photos] == ids


@pytest.mark.parametrize(
    "text",
    ["\ufeff1 0.5 0.25 0.5 0.125\r\n\r\n", "1.0\t5e-1  .25 0.50 0.125 # a bee", "1 0,5 0,25 0,5 0,125", ROW + ROW],
)
def test_a_row_reads_the_same_however_it_was_saved(text):
    assert [(each.category, each.box) for each in annotations_of(text)] == [(1, [50, 15, 100, 10])]


def test_polygons_may_overhang_and_stand_among_boxes():
    polygon, box = annotations_of("0 0.5 -0.25 1 0.5 0.5 1 0.25 0.5\n" + ROW)

    assert (polygon.box, polygon.segmentation) == ([50, -20, 150, 100], [[100, -20, 200, 40, 100, 80, 50, 40]])
    assert box.segmentation is None


@pytest.mark.parametrize(("numbers", "shape"), [("0.5 0.25 2 nan 9 0", [2, 3]), ("0.5 0.25 -1 -1", [2, 2])])
def test_keypoints_are_labelled_or_not(numbers, shape):
    (annotation,) = annotations_of(f"{ROW.strip()} {numbers}", f"kpt_shape: {shape}\nkpt_oks_sigmas: [0.1, 0.2]")

    np.testing.assert_array_equal(annotation.keypoints, [[100, 20, 1], [0, 0, 0]])
    assert read({}).keypoint_sigmas == [0.1, 0.2]


@pytest.mark.parametrize(
    ("text", "settings", "cause"),
    [
        (ROW + "2 .5 .5 .1 .1", "", "a.txt: line 2: class 2 has no name"),
        ("0.5 .5 .5 .1 .1", "", "class 0.5 has no name"),
        ("bee .5 .5 .1 .1", "", "expected numbers with spaces between, got 'bee'"),
        ("0 100 20 30 40", "", "expected fractions of the photo's size, from 0 to 1, got 100"),
        ("0 nan .5 .1 .1", "", "got nan"),
        ("0 .5 .5 -.1 .1", "", "expected a box's centre, width and height"),
        ("0 .5 .5 .1 .1 0.93", "", "got 5 after it"),
        ("0 .5 .5 .1 .1 .5 .5 2 .4 .4 2", "", "keypoints need kpt_shape"),
        ("0 .5 .5 .1 .1 .5 .5 2", "kpt_shape: [2, 3]", "expected 6 numbers after the box"),
        (ROW, "kpt_shape: [2, 4]", r"data.yaml: kpt_shape\[1\]"),
        ("", "", "labels no object"),
    ],
)
def test_a_wrong_row_is_refused_with_its_line(text, settings, cause):
    with pytest.raises(BoxsieveError, match=cause):
        annotations_of(text, settings)


@pytest.mark.parametrize(
    ("files", "folder", "labels", "cause"),
    [
        ({"images/a.jpg": "", "data.yaml": NAMES}, "images", "data.yaml", "has a label file, such as .*labels/a.txt"),
        ({"a/b/c/a.jpg": "", "a/b/c/a.txt": ROW}, "a/b/c", "a/b/c", "names its classes"),
        (ULTRALYTICS, "labels", "data.yaml", "holds no photos"),
        (ULTRALYTICS, "data.yaml", "data.yaml", "is not a folder"),
        (ULTRALYTICS, "images", "other.yaml", "other.yaml does not exist"),
    ],
)
def test_a_wrong_path_is_refused(files, folder, labels, cause):
    with pytest.raises(BoxsieveError, match=cause):
        read(files, folder, labels)


def names_of(found):
    return [found.categories[each.category].name for photo in found.photos for each in photo.annotations]


@pytest.mark.parametrize("above", ["names: [bee, ant]", "lr: 0.01"])
def test_the_labels_own_names_go_before_a_file_further_up(above):
    files = {"images/val/a.jpg": "", "labels/val/a.txt": ROW, "labels/val/classes.txt": "ant\nbee", "data.yaml": above}

    assert names_of(read(files, "images/val", "labels/val")) == ["bee"]


def test_a_data_yaml_with_the_same_names_still_gives_its_split():
    assert len(read(ULTRALYTICS | {"labels/classes.txt": "ant\nbee"}, "images", "labels").photos) == 1


def test_two_files_of_names_in_one_folder_must_agree():
    with pytest.raises(BoxsieveError, match=r"data\.yaml and .*classes\.txt name other classes"):
        read(LABELIMG | {"val/data.yaml": "names: [bee, ant]"}, "val", "val")


@pytest.mark.parametrize(
    ("file", "text", "ids", "expected"),
    [
        ("names.txt", "1. ant\n2. bee\n3. cow", [0, 1], ["ant", "bee"]),
        ("names.txt", "1. ant\n2. bee\n3. cow", [1, 3], ["ant", "cow"]),
        ("names.txt", "1 dollar\n5 dollars\n10 cents", [0, 1], ["1 dollar", "5 dollars"]),
        ("names.csv", "name\nant\nbee", [0], ["ant"]),
        ("names.csv", "ant\nbee", [1], ["bee"]),
        ("names.txt", "1. ant\n2. bee\n3. cow", [1, 2], "may count from there or from 0"),
        ("names.txt", "1. ant\n2. bee\n3. cow", [0, 3], "fit neither"),
        ("names.csv", "Tierart\nant\nbee", [0, 1], "'Tierart' may be a heading"),
    ],
)
def test_names_are_read_as_export_reads_them(file, text, ids, expected):
    files = {"a.jpg": "", "a.txt": "".join(f"{id} .5 .5 1 1\n" for id in ids), file: text}

    if isinstance(expected, list):
        assert names_of(read(files, labels=file)) == expected
    else:
        with pytest.raises(BoxsieveError, match=expected):
            read(files, labels=file)
