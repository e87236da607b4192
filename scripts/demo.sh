#!/usr/bin/env bash
# Sets up .venv if needed, with TensorRT where there is a GPU, then runs `boxsieve demo` with the given arguments.
set -euo pipefail
# shellcheck source=scripts/venv.sh
source "$(dirname "${BASH_SOURCE[0]}")/venv.sh"

wants_gpu() {
  local word previous='' target=''
  for word; do
    case $word in
      -h | --help) return 1 ;;
      --target=*) target=${word#*=} ;;
    esac
    [ "$previous" != --target ] || target=$word
    previous=$word
  done
  [ "$target" != cpu ]
}

# Prints the extra for the first GPU. Without one that TensorRT can use, it fails.
gpu_extra() {
  local answer driver capability name extra=tensorrt
  command -v nvidia-smi >/dev/null || return
  if ! answer=$(nvidia-smi --query-gpu=driver_version,compute_cap,name --format=csv,noheader 2>&1); then
    echo "Not installing TensorRT, since nvidia-smi failed: ${answer%%$'\n'*}" >&2
    return 1
  fi
  if [[ $answer =~ ^([0-9]+)[0-9.]*,\ *([0-9]+)\.([0-9]),\ *([^$'\n']*) ]]; then
    driver=${BASH_REMATCH[1]} capability=${BASH_REMATCH[2]}${BASH_REMATCH[3]} name=${BASH_REMATCH[4]}
    if ((driver < 535)); then
      echo "Not installing TensorRT, since it needs driver 535 or later, and this is $driver." >&2
      return 1
    elif ((capability < 75)); then
      echo "Not installing TensorRT, since it needs a Turing card or later, and this is a $name." >&2
      return 1
    elif ((driver < 580)); then
      extra=tensorrt-cuda12
    elif [[ $name == *RTX* && $capability =~ ^(86|89|120)$ ]]; then
      extra=tensorrt-rtx # a far smaller download, for the cards that it supports in full
    fi
  fi
  echo "$extra"
}

ensure_venv demo
# Both extras in one request, so that pip keeps the demo's versions.
if wants_gpu "$@" && extra=$(gpu_extra) && ! ensure_venv "demo,$extra"; then
  echo "Installing boxsieve[$extra] failed, as pip says above. Going on without it; --target cpu skips this step." >&2
fi
exec boxsieve demo "$@"
