from pathlib import Path

import pytest

from boxsieve.core.errors import BoxsieveError
from boxsieve.evaluation import classes
from boxsieve.evaluation.classes import match_classes
from boxsieve.evaluation.labels import Annotation, Category, LabelledPhoto, Labels


def labels_of(names, empty=()):
    objects = [Annotation(place, [0, 0, 9, 9]) for place in range(len(names)) if place not in empty]
    return Labels([Category(*each) for each in enumerate(names)], [LabelledPhoto(0, Path("a.jpg"), objects)])


@pytest.mark.parametrize(
    ("model", "labels", "expected"),
    [
        (["traffic light", "Person"], ["person ", "Traffic_Light"], {0: 1, 1: 0}),
        (["potted plant", "hot-dog", "a b"], ["pottedplant", "hot dog", "a\N{NO-BREAK SPACE}b"], {0: 0, 1: 1, 2: 2}),
        (["Käfer"], ["Ka\N{COMBINING DIAERESIS}fer"], {0: 0}),
        (["a", "A", "b"], ["A", "a", "B"], {0: 1, 1: 0, 2: 2}),
        (["a", "A", "B-", "B"], ["A", "b"], {1: 0, 3: 1}),
        (["crane", "cat", "crane"], ["cat", "crane", "crane"], {0: 1, 1: 0, 2: 2}),
        (["car", "car"], ["car"], {0: 0, 1: 0}),
        ([], ["2", "0"], {2: 0, 0: 1}),
    ],
)
def test_classes_match_by_name(model, labels, expected):
    assert match_classes(model, labels_of(labels)).categories == expected


def test_a_namesake_without_objects_keeps_its_own_class():
    assert match_classes(["crane", "crane"], labels_of(["crane", "crane"], empty=[0])).categories == {0: 0, 1: 1}


def test_the_rest_is_named_once():
    match = match_classes(["N/A", "cat", "N/A", "dog"], labels_of(["cat", "fox"]))

    assert match == ({1: 0}, ["fox"], ["N/A", "dog"])


@pytest.mark.parametrize("first", ["cars", "Cars"])
def test_roboflows_empty_first_category_takes_no_class(first):
    assert match_classes(["Cars"], labels_of([first, "cars"], empty=[0])).categories == {0: 1}


@pytest.mark.parametrize(
    ("model", "labels", "cause"),
    [
        ([], ["cat"], "the labels have cat, and the model has no names. Name its classes with --class-names"),
        (["dog"], ["cat"], "the labels have cat, and the model has dog"),
        (["cat"], ["Cat", "CAT"], r"classes 0 \('Cat'\) and 1 \('CAT'\) both match"),
    ],
)
def test_no_match_or_a_doubtful_one_is_refused(model, labels, cause):
    with pytest.raises(BoxsieveError, match=cause):
        match_classes(model, labels_of(labels))


def test_many_classes_take_no_more_sorting_than_few(monkeypatch):
    sorts = []
    monkeypatch.setattr(classes, "sorted", lambda items: sorts.append(len(items)) or sorted(items), raising=False)
    names = [f"class {number}" for number in range(1000)]

    assert len(match_classes(names, labels_of(names)).categories) == 1000
    assert sum(sorts) <= 5 * 1000
