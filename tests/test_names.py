"""A type's name means one thing in the whole package."""

import ast
import collections
import re
from pathlib import Path

import boxsieve

PACKAGE = Path(boxsieve.__file__).parent
FIXED = {
    "TritonPythonModel",  # Triton looks for this name in each model's file
    "Detections",  # public twice: an operator's padded arrays, and a client's objects
}


def definitions(path):
    """Yield the name of each class and type alias, with what tells it from another. Aliases may repeat."""
    for node in ast.parse(path.read_text(encoding="utf-8")).body:
        if isinstance(node, ast.ClassDef):
            yield node.name, f"a class of {path}"
        elif alias := re.fullmatch(r"(_?[A-Z][a-z]\w*)(?:: TypeAlias)? = (.*)", ast.unparse(node)):
            yield alias[1], alias[2].replace("Mapping[", "dict[")


def test_no_name_has_two_meanings():
    meanings = collections.defaultdict(set)
    for path in PACKAGE.rglob("*.py"):
        for name, meaning in definitions(path):
            meanings[name].add(meaning)
    repeated = {name: found for name, found in meanings.items() if len(found) > 1}
    assert repeated.keys() == FIXED, {name: repeated.get(name) for name in repeated.keys() ^ FIXED}
