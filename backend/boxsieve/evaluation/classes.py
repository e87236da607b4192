"""Matching a model's classes to the labels' by name, since their ids rarely agree."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from boxsieve.core.errors import BoxsieveError
from boxsieve.evaluation.labels import Labels, some_of


class ClassMatch(NamedTuple):
    categories: dict[int, int]  # for a class id of the model, a place in `Labels.categories`
    only_in_labels: list[str]
    only_in_model: list[str]


def match_classes(model_names: Sequence[str], labels: Labels) -> ClassMatch:
    """Pair equal names first, and then the rest regardless of case and of what stands between words."""
    names = [category.name for category in labels.categories]
    used = {each.category for photo in labels.photos for each in photo.annotations}
    model = dict(enumerate(model_names)) or _numerals(names)
    matched = _namesakes_in_order(model, names)
    # Categories with objects go first: Roboflow's files start with an empty one, often of a real one's name.
    for places, must_be_clear in ((sorted(used), True), (sorted(set(range(len(names))) - used), False)):
        for key in (str, _plain):
            taken = set(matched.values())
            free = _grouped(((place, names[place]) for place in places if place not in taken), key)
            for name, class_ids in _grouped(((x, model[x]) for x in model if x not in matched), key).items():
                matched |= _pairs(class_ids, free.get(name, []), labels, must_be_clear)
    taken = set(matched.values())
    if not used & taken:
        raise BoxsieveError(
            f"the model and the labels share no class: the labels have {some_of([names[x] for x in sorted(used)])}, "
            f"and the model has {some_of(model_names) or 'no names'}. "
            "Name its classes with --class-names, here or at export"
        )
    known = {names[place] for place in taken}
    others = [place for place in range(len(names)) if place not in taken]
    return ClassMatch(
        matched,
        [names[place] for place in others if place in used or names[place] not in known],
        list(dict.fromkeys(name for class_id, name in enumerate(model_names) if class_id not in matched)),
    )


def _numerals(names: Sequence[str]) -> dict[int, str]:
    """A model without names calls its classes by their ids."""
    return {int(name): name for name in names if re.fullmatch("0|[1-9][0-9]{0,8}", name)}


def _namesakes_in_order(model: dict[int, str], names: Sequence[str]) -> dict[int, int]:
    """Where both sides repeat a name equally often, as for the bird and the machine "crane", order tells them apart."""
    places = _grouped(enumerate(names), _plain)
    return {
        class_id: place
        for name, class_ids in _grouped(model.items(), _plain).items()
        if len(class_ids) == len(places[name]) > 1 and len({model[each] for each in class_ids}) == 1
        for class_id, place in zip(class_ids, places[name], strict=True)
    }


def _plain(name: str) -> str:
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", "", unicodedata.normalize("NFKC", name).casefold().strip())


def _grouped(names: Iterable[tuple[int, str]], key: Callable[[str], str]) -> dict[str, list[int]]:
    groups = defaultdict(list)
    for number, name in names:
        groups[key(name)].append(number)
    return groups


def _pairs(class_ids: list[int], places: list[int], labels: Labels, must_be_clear: bool) -> dict[int, int]:
    """All of these have one name."""
    if len(places) > 1 and must_be_clear:
        first, second = (labels.categories[place] for place in places[:2])
        raise BoxsieveError(
            f"the labels' classes {first.id} ({first.name!r}) and {second.id} ({second.name!r}) "
            f"both match the model's class {class_ids[0]}: merge them, or rename one"
        )
    return dict.fromkeys(class_ids, places[0]) if places else {}
