"""A repository's recipes as a script of `trtexec` commands. It is their only record, so they are read back from it."""

import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from boxsieve.core.errors import BoxsieveError
from boxsieve.tensorrt.recipes import GRAPH_FILE, PLAN_FILE, PlanRecipe

BUILD_SCRIPT = "build_plans.sh"
_SHAPE_OPTIONS = ("--minShapes", "--optShapes", "--maxShapes")
_CONTINUED = " \\\n    "

_HEAD = f"""\
#!/bin/sh
# {BUILD_SCRIPT} [--rebuild] [ARGUMENTS FOR TRTEXEC]
# Builds the TensorRT plans that are missing, or with --rebuild all of them. A plan loads only in the TensorRT version
# and on the kind of card that built it, so run this where Triton runs. `boxsieve build` reads the commands at the end.
set -eu
cd -- "$(dirname -- "$0")"

trtexec=${{TRTEXEC:-$(command -v trtexec || echo /usr/src/tensorrt/bin/trtexec)}}
rebuild=false
if [ "${{1:-}}" = --rebuild ]; then
    rebuild=true
    shift
fi

build() {{
    folder=$1
    shift
    if ! $rebuild && [ -s "$folder/{PLAN_FILE}" ]; then
        echo "$folder/{PLAN_FILE} is already built"
        return
    fi
    if ! command -v "$trtexec" >/dev/null; then
        echo "trtexec was not found: run this in NVIDIA's Triton image, or set TRTEXEC to its path" >&2
        exit 1
    fi
    # The plan gets its name last, so that an interrupted build is not taken for a finished one.
    "$trtexec" --onnx="$folder/{GRAPH_FILE}" --saveEngine="$folder/{PLAN_FILE}.partial" \\
        --stronglyTyped --skipInference "$@"
    mv -- "$folder/{PLAN_FILE}.partial" "$folder/{PLAN_FILE}"
}}

copy() {{
    plan=$1/{PLAN_FILE}
    other=$2/{PLAN_FILE}
    if ! cmp -s -- "$plan" "$other"; then
        mkdir -p -- "$2"
        rm -f -- "$other.partial"
        ln -- "$plan" "$other.partial" 2>/dev/null || cp -- "$plan" "$other.partial"
        mv -- "$other.partial" "$other"
    fi
}}

"""


def build_script(recipes: Sequence[PlanRecipe]) -> str:
    """Return a shell script, for the root of the model repository, that needs only `trtexec`."""
    lines = []
    for recipe in recipes:
        lines.append("build " + _CONTINUED.join([*map(shlex.quote, _build_words(recipe)), '"$@"']))
        lines += [shlex.join(["copy", recipe.folder, folder]) for folder in recipe.copies]
    return _HEAD + "".join(f"{line}\n" for line in lines)


def read_recipes(repository: Path) -> list[PlanRecipe]:
    script = repository / BUILD_SCRIPT
    if not script.is_file():
        raise BoxsieveError(f"{repository} has no {BUILD_SCRIPT}: expected an export with --target tensorrt")
    recipes: dict[str, PlanRecipe] = {}
    for line in _commands(script.read_text(encoding="utf-8", errors="replace")):
        try:
            command, folder, *words = shlex.split(line)
            if command == "build":
                recipes[folder] = _recipe(folder, words)
            else:
                recipes[folder] = recipes[folder]._replace(copies=(*recipes[folder].copies, *words))
        except (ValueError, LookupError) as error:
            raise BoxsieveError(
                f"{script} has a command that export did not write, so run it itself: {line}"
            ) from error
    if not recipes:
        raise BoxsieveError(f"{script} has no build commands")
    return list(recipes.values())


def _commands(script: str) -> Iterator[str]:
    return (match[0] for match in re.finditer(r"^(build|copy) .*", re.sub(r" *\\\n *", " ", script), re.MULTILINE))


def _build_words(recipe: PlanRecipe) -> list[str]:
    words = [recipe.folder]
    if recipe.dynamic_inputs:
        for index, option in enumerate(_SHAPE_OPTIONS):
            shapes = (f"{name}:{'x'.join(map(str, recipe.profile(name)[index]))}" for name in recipe.dynamic_inputs)
            words.append(f"{option}={','.join(shapes)}")
    return words


def _recipe(folder: str, words: Sequence[str]) -> PlanRecipe:
    """The inverse of `_build_words`. A graph of fixed shapes has no use for a batch size."""
    dims: dict[str, list[tuple[int, ...]]] = {}
    batch = 1
    for word in words[:-1]:
        for shape in word.partition("=")[2].split(","):
            name, _, sizes = shape.rpartition(":")
            batch, *rest = map(int, sizes.split("x"))
            dims.setdefault(name, []).append(tuple(rest))
    recipe = PlanRecipe(folder, dims, batch)
    if [*_build_words(recipe), "$@"] != [folder, *words]:
        raise ValueError("a recipe cannot hold these arguments")
    return recipe
