"""A repository's recipes as a script of `trtexec` commands, for NVIDIA's image, which has no Python TensorRT."""

import shlex
from collections.abc import Sequence

from boxsieve.tensorrt.recipes import CHECKSUM_FILE, GRAPH_FILE, PLAN_FILE, PlanRecipe

BUILD_SCRIPT = "build_plans.sh"
_SHAPE_OPTIONS = ("--minShapes", "--optShapes", "--maxShapes")
_CONTINUED = " \\\n    "

_HEAD = f"""\
#!/bin/sh
# {BUILD_SCRIPT} [--rebuild] [ARGUMENTS FOR TRTEXEC]
# Builds the TensorRT plans that are missing, or with --rebuild all of them. A plan loads only in the TensorRT version
# and on the kind of card that built it, so run this where Triton runs.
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
    graph=$(cksum <"$folder/{GRAPH_FILE}")
    # The plan gets its name last, so that an interrupted build is not taken for a finished one.
    "$trtexec" --onnx="$folder/{GRAPH_FILE}" --saveEngine="$folder/{PLAN_FILE}.partial" \\
        --stronglyTyped --skipInference "$@"
    if [ "$graph" != "$(cksum <"$folder/{GRAPH_FILE}")" ]; then
        rm -f -- "$folder/{PLAN_FILE}.partial"
        echo "$folder/{GRAPH_FILE} changed during the build, as by an export or a rollback: run this again" >&2
        exit 1
    fi
    sha256sum <"$folder/{PLAN_FILE}.partial" >"$folder/{CHECKSUM_FILE}"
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


def _build_words(recipe: PlanRecipe) -> list[str]:
    words = [recipe.folder]
    if recipe.dynamic_inputs:
        for index, option in enumerate(_SHAPE_OPTIONS):
            shapes = (f"{name}:{'x'.join(map(str, recipe.profile(name)[index]))}" for name in recipe.dynamic_inputs)
            words.append(f"{option}={','.join(shapes)}")
    return words
