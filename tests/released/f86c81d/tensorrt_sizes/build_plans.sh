#!/bin/sh
# build_plans.sh [--rebuild] [ARGUMENTS FOR TRTEXEC]
# Builds the TensorRT plans that are missing, or with --rebuild all of them. A plan loads only in the TensorRT version
# and on the kind of card that built it, so run this where Triton runs. `boxsieve build` reads the commands at the end.
set -eu
cd -- "$(dirname -- "$0")"

trtexec=${TRTEXEC:-$(command -v trtexec || echo /usr/src/tensorrt/bin/trtexec)}
rebuild=false
if [ "${1:-}" = --rebuild ]; then
    rebuild=true
    shift
fi

build() {
    folder=$1
    shift
    if ! $rebuild && [ -s "$folder/model.plan" ]; then
        echo "$folder/model.plan is already built"
        return
    fi
    if ! command -v "$trtexec" >/dev/null; then
        echo "trtexec was not found: run this in NVIDIA's Triton image, or set TRTEXEC to its path" >&2
        exit 1
    fi
    # The plan gets its name last, so that an interrupted build is not taken for a finished one.
    "$trtexec" --onnx="$folder/model.onnx" --saveEngine="$folder/model.plan.partial" \
        --stronglyTyped --skipInference "$@"
    mv -- "$folder/model.plan.partial" "$folder/model.plan"
}

copy() {
    plan=$1/model.plan
    other=$2/model.plan
    if ! cmp -s -- "$plan" "$other"; then
        mkdir -p -- "$2"
        rm -f -- "$other.partial"
        ln -- "$plan" "$other.partial" 2>/dev/null || cp -- "$plan" "$other.partial"
        mv -- "$other.partial" "$other"
    fi
}

build free/1/network \
    --minShapes=images:1x3x16x16 \
    --optShapes=images:8x3x32x48 \
    --maxShapes=images:8x3x64x96 \
    "$@"
copy free/1/network free_tensor/1/network
build fixed_network/1 \
    "$@"
build single_network/1 \
    --minShapes=images:1x3x64x96 \
    --optShapes=images:1x3x64x96 \
    --maxShapes=images:1x3x64x96 \
    "$@"
