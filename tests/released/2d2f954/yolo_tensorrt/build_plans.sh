#!/bin/sh
# Builds the TensorRT plans that are missing. A plan loads only in the TensorRT version that built it,
# so run this where Triton runs, and delete the plans after an upgrade. Arguments are passed on to trtexec.
set -eu
cd -- "$(dirname -- "$0")"

trtexec=${TRTEXEC:-$(command -v trtexec || echo /usr/src/tensorrt/bin/trtexec)}

build() {
    folder=$1
    shift
    if [ -s "$folder/model.plan" ]; then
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

build yolo_network/1 \
    --minShapes=images:1x3x64x96 \
    --optShapes=images:8x3x64x96 \
    --maxShapes=images:8x3x64x96 \
    "$@"
